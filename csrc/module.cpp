// The Python border. Arrays arrive through the buffer protocol, never as bare addresses, so every
// size and stride can be checked here and the memory is held for the length of the call.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/drivers.h"

namespace py = pybind11;

namespace ntkit {
namespace {

// A checked float32 or float64 array.
class Array {
 public:
  Array(const py::buffer& buffer, py::ssize_t dimensions, bool writable, const std::string& name)
      : info_(buffer.request(writable)) {
    if (info_.ndim != dimensions) {
      throw py::value_error(name + " must have " + std::to_string(dimensions) + " dimensions");
    }
    if (!(info_.format == "f" && info_.itemsize == 4) &&
        !(info_.format == "d" && info_.itemsize == 8)) {
      throw py::type_error(name + " must hold aligned, native float32 or float64");
    }
    bool aligned = reinterpret_cast<std::uintptr_t>(info_.ptr) % info_.itemsize == 0;
    for (const py::ssize_t bytes : info_.strides) aligned &= bytes % info_.itemsize == 0;
    if (!aligned && info_.size > 0) throw py::value_error(name + " is not aligned");
    // Broadcast arrays can be of any size; this keeps sums of indices far from overflow.
    for (const py::ssize_t length : info_.shape) {
      if (length > INT32_MAX) throw py::value_error(name + " has an axis of 2^31 or more");
    }
  }

  void* data() const { return info_.ptr; }
  Scalar scalar() const { return info_.itemsize == 4 ? Scalar::float32 : Scalar::float64; }
  Index size(int axis) const { return info_.shape[axis]; }
  Index stride(int axis) const { return info_.strides[axis] / info_.itemsize; }
  Rows rows(int axis) const { return {size(axis), size(axis + 1), stride(axis), stride(axis + 1)}; }

  bool contiguous() const { return PyBuffer_IsContiguous(info_.view(), 'C'); }

 private:
  py::buffer_info info_;
};

// Runs with the GIL released. Lets Ctrl-C, or an exception from `callback`, stop the work.
cpu::Progress watch(const std::optional<py::function>& callback) {
  return [&callback](double done) {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (callback) (*callback)(done);
  };
}

using TermArrays = std::tuple<py::buffer, py::buffer, double, py::buffer, py::buffer>;

void assemble(const std::vector<TermArrays>& arrays, const py::buffer& out, bool symmetric,
              const std::string& isa, int threads, const std::optional<py::function>& progress) {
  std::deque<Array> held;
  const auto factor = [&held](const py::buffer& buffer) {
    const Array& array = held.emplace_back(buffer, 3, false, "a factor");
    return Factor{array.data(), array.scalar(), array.rows(0), array.size(2), array.stride(2)};
  };
  std::vector<Term> terms;
  for (const auto& [f_left, f_right, offset, g_left, g_right] : arrays) {
    terms.push_back({{factor(f_left), factor(f_right)}, offset, {factor(g_left), factor(g_right)}});
  }
  const Array result(out, 4, true, "out");
  const Product product{terms.data(),
                        static_cast<Index>(terms.size()),
                        {result.data(), result.scalar(), result.rows(0), result.rows(2)},
                        symmetric};
  const py::gil_scoped_release released;
  cpu::assemble(cpu::usable_isa(isa), product, threads, watch(progress));
}

void wave(const py::buffer& values, const py::buffer& slopes, const std::optional<py::buffer>& bias,
          double s, bool cosine, const std::string& isa, int threads) {
  const Array z(values, 2, true, "values"), derivative(slopes, 2, true, "slopes");
  const auto fits = [&z](const Array& array, int last_axis) {
    return array.contiguous() && array.scalar() == z.scalar() && array.size(last_axis) == z.size(1);
  };
  std::optional<Array> offsets;
  if (bias) offsets.emplace(*bias, 1, false, "bias");
  if (!fits(z, 1) || !fits(derivative, 1) || derivative.size(0) != z.size(0) ||
      (offsets && !fits(*offsets, 0))) {
    throw py::value_error("values, slopes and bias must be contiguous and agree in type and size");
  }
  const cpu::Wave layer{z.data(),   derivative.data(), offsets ? offsets->data() : nullptr,
                        z.scalar(), z.size(0),         z.size(1),
                        s,          cosine};
  const std::optional<py::function> silent;
  const py::gil_scoped_release released;
  cpu::wave(cpu::usable_isa(isa), layer, threads, watch(silent));
}

py::dict isas() {
  py::dict usable;
  for (const cpu::BuiltIsa& built : cpu::built_isas()) usable[built.isa->name] = built.usable;
  return usable;
}

}  // namespace
}  // namespace ntkit

PYBIND11_MODULE(_native, module) {
  module.doc() = "ntkit's native kernels. Private: _native.pyi describes each function.";
  module.def("isas", &ntkit::isas);
  module.def("assemble", &ntkit::assemble, py::arg("terms"), py::arg("out"), py::arg("symmetric"),
             py::arg("isa"), py::arg("threads"), py::arg("progress") = py::none());
  module.def("wave", &ntkit::wave, py::arg("values"), py::arg("slopes"), py::arg("bias"),
             py::arg("s"), py::arg("cosine"), py::arg("isa"), py::arg("threads"));
}
