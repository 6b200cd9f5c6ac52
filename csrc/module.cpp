// The Python border. Arrays arrive through the buffer protocol, never as bare addresses, so every
// size and stride can be checked here and the memory is held for the length of the call.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "cpu/assemble.h"
#include "cpu/dispatch.h"
#include "cpu/gradients.h"
#include "cpu/products.h"
#include "cpu/sweep.h"
#include "gil.h"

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
  Index size(std::size_t axis) const { return info_.shape[axis]; }
  Index stride(int axis) const { return info_.strides[axis] / info_.itemsize; }
  Rows rows(int axis) const { return {size(axis), size(axis + 1), stride(axis), stride(axis + 1)}; }

  Factor matrix() const {
    return {data(), scalar(), {size(0), 1, stride(0), 0}, size(1), stride(1)};
  }

  bool contiguous() const { return PyBuffer_IsContiguous(info_.view(), 'C'); }

 private:
  py::buffer_info info_;
};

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
  const WithoutGil released;
  cpu::assemble(cpu::usable_isa(isa), product, threads, [&](double done) {
    released.poll([&] {
      if (progress) (*progress)(done);
    });
  });
}

// Weight, bias, s, whether the activation is a cosine, values and backprops.
using LayerArrays = std::tuple<py::buffer, std::optional<py::buffer>, double, bool, py::buffer,
                               std::optional<py::buffer>>;

void sweep(const py::buffer& points, const std::vector<LayerArrays>& layers, const std::string& isa,
           int threads) {
  if (layers.empty()) throw py::value_error("a chain needs a layer");
  std::deque<Array> held;
  const Array x(points, 2, false, "x");
  const auto dense = [&](const py::buffer& buffer, bool writable, const std::vector<Index>& shape) {
    const Array& array = held.emplace_back(buffer, shape.size(), writable, "an array of the chain");
    bool fits = array.contiguous() && array.scalar() == x.scalar();
    for (std::size_t i = 0; i < shape.size(); ++i) fits &= array.size(i) == shape[i];
    if (!fits) throw py::value_error("an array of the chain has the wrong shape, type or layout");
    return array.data();
  };
  const Index samples = x.size(0);
  const Index outputs = Array(std::get<0>(layers.back()), 2, false, "a weight").size(0);
  Index width = x.size(1);
  cpu::Chain chain{dense(points, false, {samples, width}), x.scalar(), samples, {}};
  for (const auto& [matrix, bias, s, cosine, values, backprops] : layers) {
    const Array& weight = held.emplace_back(matrix, 2, false, "a weight");
    const Index units = weight.size(0);
    const bool last = chain.layers.size() + 1 == layers.size();
    if (weight.size(1) != width || width == 0 || units == 0 || weight.scalar() != x.scalar() ||
        last == backprops.has_value()) {
      throw py::value_error("the layers do not form a chain");
    }
    chain.layers.push_back({weight.matrix(), bias ? dense(*bias, false, {units}) : nullptr, s,
                            cosine, dense(values, true, {samples, units}),
                            last ? nullptr : dense(*backprops, true, {samples, outputs, units})});
    width = units;
  }
  const WithoutGil released;
  cpu::sweep(cpu::usable_isa(isa), chain, threads, [&] { released.poll(); });
}

// Left, right and matrices.
using OuterArrays = std::tuple<py::buffer, py::buffer, py::buffer>;

template <bool pulling>
void half_product(const std::vector<OuterArrays>& arrays, const py::buffer& columns,
                  const std::string& isa, int threads) {
  std::deque<Array> held;
  const Array vectors(columns, 2, !pulling, "the vectors");
  std::vector<cpu::Outer> outers;
  for (const auto& [one, other, all] : arrays) {
    const Array& left = held.emplace_back(one, 2, false, "a factor");
    const Array& right = held.emplace_back(other, 2, false, "a factor");
    const Array& matrices = held.emplace_back(all, 3, pulling, "the matrices");
    if (left.size(0) != vectors.size(0) || right.size(0) != vectors.size(0) ||
        matrices.size(0) != vectors.size(1) || matrices.size(1) != left.size(1) ||
        matrices.size(2) != right.size(1) || matrices.scalar() != vectors.scalar() ||
        !matrices.contiguous()) {
      throw py::value_error("the factors, the matrices and the vectors do not fit");
    }
    outers.push_back({left.matrix(), right.matrix(), matrices.data()});
  }
  const Factor v = vectors.matrix();
  const WithoutGil released;
  const cpu::Poll poll = [&] { released.poll(); };
  if constexpr (pulling) {
    cpu::pull(cpu::usable_isa(isa), outers, v, threads, poll);
  } else {
    const Result out{vectors.data(), v.scalar, v.rows, cpu::transposed(v).rows};
    cpu::push(cpu::usable_isa(isa), outers, out, threads, poll);
  }
}

// For each axis of an array, its length and its stride.
using Axes = std::vector<std::pair<Index, Index>>;

// The offset of every entry of such an array, in order.
std::vector<Index> offsets_of(const Axes& axes) {
  std::vector<Index> offsets{0};
  for (const auto& [length, stride] : axes) {
    std::vector<Index> longer;
    longer.reserve(offsets.size() * length);
    for (const Index offset : offsets) {
      for (Index i = 0; i < length; ++i) longer.push_back(offset + i * stride);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

void gradients(const py::buffer& one, const py::buffer& other, int entry_axes,
               const py::buffer& out, const std::string& isa, int threads) {
  const int rank = static_cast<int>(other.request().ndim);
  if (entry_axes < 1 || entry_axes > rank - 2) throw py::value_error("along has too few axes");
  const Array down(one, 3, false, "down"), along(other, rank, false, "along");
  const Array matrices(out, 3, true, "out");
  const Index samples = matrices.size(0), rows = matrices.size(1), columns = matrices.size(2);
  Axes axes[2];
  double counts[2] = {1, 1};  // Which cannot overflow.
  for (int axis = 1; axis < rank; ++axis) {
    axes[axis > entry_axes].emplace_back(along.size(axis), along.stride(axis));
    counts[axis > entry_axes] *= static_cast<double>(along.size(axis));
  }
  const Index positions = down.size(2);
  if (down.size(0) != samples || along.size(0) != samples || down.size(1) != rows ||
      counts[0] != static_cast<double>(columns) || counts[1] != static_cast<double>(positions) ||
      positions == 0 || down.scalar() != matrices.scalar() || along.scalar() != matrices.scalar() ||
      (columns > 1 && matrices.stride(2) != 1) || (rows > 1 && matrices.stride(1) != columns)) {
    throw py::value_error("the factors and the gradients do not fit");
  }
  if (samples == 0 || rows == 0 || columns == 0) return;
  const bool gathered = rank > 3;
  const auto entries = gathered ? offsets_of(axes[0]) : std::vector<Index>{};
  const auto places = gathered ? offsets_of(axes[1]) : std::vector<Index>{};
  const auto first = [&](const Array& array, Index height) {
    return Factor{
        array.data(), array.scalar(), {height, 1, array.stride(1), 0}, positions, array.stride(2)};
  };
  const cpu::Gradients all{first(down, rows),
                           first(along, columns),
                           matrices.data(),
                           down.stride(0),
                           along.stride(0),
                           matrices.stride(0),
                           gathered ? entries.data() : nullptr,
                           places.data()};
  const WithoutGil released;
  cpu::write_gradients(cpu::usable_isa(isa), all, samples, threads, [&] { released.poll(); });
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
  module.def("sweep", &ntkit::sweep, py::arg("x"), py::arg("layers"), py::arg("isa"),
             py::arg("threads"));
  module.def("gradients", &ntkit::gradients, py::arg("down"), py::arg("along"),
             py::arg("entry_axes"), py::arg("out"), py::arg("isa"), py::arg("threads"));
  module.def("pull", &ntkit::half_product<true>, py::arg("outers"), py::arg("vectors"),
             py::arg("isa"), py::arg("threads"));
  module.def("push", &ntkit::half_product<false>, py::arg("outers"), py::arg("out"), py::arg("isa"),
             py::arg("threads"));
}
