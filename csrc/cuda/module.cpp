// The Python border of the CUDA kernels: addresses, sizes and a stream. It is a module of its own,
// so that work on a CPU never loads the CUDA runtime.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "core/validate.h"
#include "cuda/launch.h"
#include "gil.h"

namespace py = pybind11;

namespace ntkit::cuda {
namespace {

// Address, bytes in an element, shape, and strides in elements.
using View = std::tuple<std::uintptr_t, int, std::vector<Index>, std::vector<Index>>;

// A checked float32 or float64 array on the device.
class Array {
 public:
  Array(const View& view, std::size_t dimensions) {
    std::tie(address_, element_, shape_, strides_) = view;
    require(shape_.size() == dimensions && strides_.size() == dimensions,
            "an array has the wrong number of dimensions");
    require(element_ == 4 || element_ == 8, "an array must hold float32 or float64");
    require(address_ % element_ == 0, "an array is not aligned");
    for (const Index length : shape_) {
      require(length >= 0 && length <= INT32_MAX, "an array has an axis of 2^31 or more");
    }
  }

  void* data() const { return reinterpret_cast<void*>(address_); }
  Scalar scalar() const { return element_ == 4 ? Scalar::float32 : Scalar::float64; }
  Index size(int axis) const { return shape_[axis]; }
  Rows rows(int axis) const { return {size(axis), size(axis + 1), step(axis), step(axis + 1)}; }
  Factor factor() const { return {data(), scalar(), rows(0), size(2), step(2)}; }

  bool is_dense(const std::vector<Index>& shape, Scalar wanted) const {
    Index span = 1;
    bool dense = true;
    for (auto axis = static_cast<int>(shape_.size()); axis-- > 0; span *= size(axis)) {
      dense &= size(axis) == 1 || step(axis) == span;
    }
    return shape_ == shape && scalar() == wanted && (dense || span == 0);
  }

 private:
  Index step(int axis) const { return strides_[axis]; }

  std::uintptr_t address_;
  int element_;
  std::vector<Index> shape_, strides_;
};

using TermViews = std::vector<std::tuple<View, View, double, View, View>>;

std::vector<Term> read_terms(const TermViews& views) {
  const auto gram = [](const View& left, const View& right) {
    return Gram{Array(left, 3).factor(), Array(right, 3).factor()};
  };
  std::vector<Term> terms;
  for (const auto& [f_left, f_right, offset, g_left, g_right] : views) {
    terms.push_back({gram(f_left, f_right), offset, gram(g_left, g_right)});
  }
  return terms;
}

Product product_of(const std::vector<Term>& terms, const View& out, bool symmetric) {
  const Array result(out, 4);
  return {terms.data(),
          static_cast<Index>(terms.size()),
          {result.data(), result.scalar(), result.rows(0), result.rows(2)},
          symmetric};
}

using MethodView = std::tuple<std::vector<std::string>, Index, Index>;

Method method_of(const MethodView& view) {
  return {std::get<0>(view), std::get<1>(view), std::get<2>(view)};
}

py::tuple bind_plan(const TermViews& views, const View& out, bool symmetric,
                    const MethodView& method) {
  const Plan plan = plan_product(method_of(method), product_of(read_terms(views), out, symmetric));
  const Schedule first = plan.passes.empty() ? Schedule{} : plan.passes[0];
  return py::make_tuple(plan.bytes, first.blocks, first.stores[kByRow].slices, first.patches);
}

void bind_assemble(const TermViews& views, const View& out, bool symmetric,
                   const MethodView& method, std::pair<std::uintptr_t, Index> workspace, int device,
                   std::uintptr_t stream) {
  const std::vector<Term> terms = read_terms(views);
  const Product product = product_of(terms, out, symmetric);
  const WithoutGil released;  // A launch blocks when the device's queue is full.
  assemble(method_of(method), product,
           {reinterpret_cast<std::byte*>(workspace.first), workspace.second}, {device, stream});
}

void bind_cosine_pass(const View& z, const std::optional<View>& bias, double s, bool cosine,
                      const View& out, int device, std::uintptr_t stream) {
  const Array values(z, 2), slopes(out, 2);
  const Index samples = values.size(0), units = values.size(1);
  const Scalar scalar = values.scalar();
  require(values.is_dense({samples, units}, scalar) && slopes.is_dense({samples, units}, scalar) &&
              (!bias || Array(*bias, 1).is_dense({units}, scalar)),
          "an array of the cosine pass has the wrong shape, type or layout");
  const void* added = bias ? Array(*bias, 1).data() : nullptr;
  const WithoutGil released;
  cosine_pass({values.data(), slopes.data(), added, samples, units, s, cosine}, scalar,
              {device, stream});
}

py::dict bind_policies() {
  py::dict all;
  for (const PolicyTraits& policy : built_policies()) {
    all[policy.name.c_str()] = py::make_tuple(policy.architecture, policy.shared_bytes);
  }
  return all;
}

py::tuple bind_device(int index) {
  const Device device = describe_device(index);
  py::list names;
  for (const PolicyTraits& policy : rank_policies(built_policies(), device)) {
    names.append(policy.name);
  }
  return py::make_tuple(device.name, device.capability, device.architecture, device.multiprocessors,
                        names);
}

}  // namespace
}  // namespace ntkit::cuda

PYBIND11_MODULE(_cuda, module) {
  using namespace ntkit::cuda;
  module.doc() = "ntkit's CUDA kernels. Private: _cuda.pyi describes each function.";
  module.attr("ARCHITECTURES") = NTKIT_CUDA_ARCHITECTURES;
  module.attr("RUNTIME_VERSION") = runtime_version();
  module.def("policies", &bind_policies);
  module.def("device", &bind_device);
  module.def("plan", &bind_plan);
  module.def("assemble", &bind_assemble);
  module.def("cosine_pass", &bind_cosine_pass);
}
