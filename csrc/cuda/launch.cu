#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "core/validate.h"
#include "cuda/cosine.h"
#include "cuda/fused.h"
#include "cuda/launch.h"
#include "cuda/pack.h"
#include "cuda/policies/fma.h"
#include "cuda/policies/split32.h"
#include "cuda/policies/tensor64.h"
#include "cuda/slices.h"
#include "cuda/survey.h"

namespace ntkit::cuda {
namespace {

// A later pass launches this many blocks for each multiprocessor, at most.
constexpr Index kFollowingWaves = 4;

void check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Else a later call would report it again.
  throw std::runtime_error(std::string(doing) + ": " + cudaGetErrorString(error));
}

template <class Arguments>
void launch(void (*kernel)(Arguments), Index blocks, unsigned shared_bytes, Arguments arguments,
            const Queue& queue) {
  require(blocks <= INT32_MAX, "the work needs 2^31 blocks or more");
  if (blocks == 0) return;
  check(cudaSetDevice(queue.device), "selecting the device");
  if (shared_bytes > 48 * 1024) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_bytes)),
          "reserving shared memory");
  }
  void* pointers[] = {&arguments};
  // Before CUDA 12.6 the type of a function cannot be deduced here.
  check(cudaLaunchKernel<void(Arguments)>(kernel, dim3(static_cast<unsigned>(blocks)),
                                          dim3(kThreads), pointers, shared_bytes,
                                          reinterpret_cast<cudaStream_t>(queue.stream)),
        "launching a kernel");
}

// A product on its way to the device.
struct Call {
  const Product& product;
  const Method& method;
  const Plan& plan;
  std::byte* workspace;
  Queue queue;

  Table table() const {
    return {reinterpret_cast<GramJob*>(workspace + Plan::kGramsAt),
            static_cast<int>(plan.grams.size()), reinterpret_cast<int*>(workspace)};
  }

  Panels panels(Level level) const {
    const PanelPlan& panel = plan.panels[level];
    return {{workspace + panel.at[0], workspace + panel.at[1]},
            {static_cast<unsigned>(panel.strips[0]), static_cast<unsigned>(panel.strips[1])},
            static_cast<int>(panel.steps)};
  }
};

void upload_table(const Call& call) {
  static_assert(Plan::kGramsAt == sizeof(Piece) && kPasses <= Piece::kLength,
                "the ends of the passes take the first piece");
  const std::vector<GramJob>& grams = call.plan.grams;
  std::vector<Piece> pieces(1 + grams.size() * sizeof(GramJob) / sizeof(Piece));
  std::fill_n(pieces[0].at, kPasses, static_cast<std::uint32_t>(call.plan.panels[kByRow].steps));
  if (!grams.empty()) std::memcpy(&pieces[1], grams.data(), grams.size() * sizeof(GramJob));
  for (std::size_t first = 0; first < pieces.size(); first += UploadArguments::kCapacity) {
    const Index batch = lesser(UploadArguments::kCapacity, pieces.size() - first);
    UploadArguments arguments{
        {}, reinterpret_cast<Piece*>(call.workspace) + first, static_cast<unsigned>(batch)};
    std::copy_n(pieces.begin() + first, batch, arguments.pieces);
    launch(upload_kernel, 1, 0, arguments, call.queue);
  }
}

void survey(const Call& call) {
  const SurveyArguments arguments{
      call.table(), reinterpret_cast<Sounding*>(call.workspace + call.plan.soundings_at),
      static_cast<unsigned>(count(call.product.result.rows)),
      static_cast<unsigned>(count(call.product.result.columns)),
      static_cast<int>(call.plan.passes.size())};
  const Index blocks = divide_up(pair_count(arguments), kThreads);
  launch(sound_kernel, call.plan.stretches * blocks, 0, arguments, call.queue);
  launch(judge_kernel, call.product.term_count, kJudgeSharedBytes, arguments, call.queue);
  launch(arrange_kernel, arguments.table.count / kThreads + 1, 0, arguments.table, call.queue);
}

template <class Policy>
void pack(const Call& call, int pass) {
  const Panels by_row = call.panels(kByRow);
  for (int side = 0; side < (by_row.sides[0] == by_row.sides[1] ? 1 : 2); ++side) {
    launch(pack_kernel<Policy>, call.plan.stretches * by_row.strips[side], kPackSharedBytes,
           PackArguments{call.table(), {by_row, call.panels(kBySample)}, side, pass}, call.queue);
  }
}

// Points `arguments` at one level's entries for some samples, in tiles of this shape.
template <class Shape>
ProductArguments aimed(ProductArguments arguments, Level level, const Tile& samples) {
  const Index down = level == kByRow ? arguments.result.rows.outputs : 1;
  const Index across = level == kByRow ? arguments.result.columns.outputs : 1;
  arguments.level = level;
  arguments.patch = {samples.row * down, samples.column * across, samples.rows * down,
                     samples.columns * across,
                     arguments.symmetric && samples.row == samples.column};
  const Index tiles = block_count(grid_of<Shape>(arguments.patch));
  require(tiles <= INT32_MAX, "the work needs 2^31 blocks or more");
  arguments.tiles = static_cast<unsigned>(tiles);
  return arguments;
}

template <class Policy>
void run_patch(const Call& call, const ProductArguments& common, const Tile& samples) {
  const StorePlan* stores = call.plan.passes[common.pass].stores;
  for (const Level level : {kBySample, kByRow}) {
    const ProductArguments arguments = aimed<Policy>(common, level, samples);
    launch(slice_kernel<Policy>, stores[level].slices * arguments.tiles, kSliceSharedBytes<Policy>,
           arguments, call.queue);
  }
  if (stores[kByRow].slices > 0) {
    using Shape = Combining<typename Policy::Number, typename Policy::Sum>;
    const ProductArguments arguments = aimed<Shape>(common, kByRow, samples);
    launch(combine_kernel<Shape>, arguments.tiles, Epilogue<Shape>::kBytes, arguments, call.queue);
  } else {
    const ProductArguments arguments = aimed<Policy>(common, kByRow, samples);
    const Index most = common.pass == 0 ? INT32_MAX : kFollowingWaves * call.method.multiprocessors;
    launch(stores[kBySample].slices > 0 ? fused_kernel<Policy, true> : fused_kernel<Policy, false>,
           lesser(arguments.tiles, most), kFusedSharedBytes<Policy>, arguments, call.queue);
  }
}

template <class Policy>
void run_pass(const Call& call, int pass) {
  pack<Policy>(call, pass);
  const Product& product = call.product;
  const Schedule& schedule = call.plan.passes[pass];
  ProductArguments common{};
  common.table = call.table();
  common.pass = pass;
  common.symmetric = product.symmetric;
  common.result = product.result;
  auto* slices = reinterpret_cast<typename Policy::Sum*>(call.workspace + call.plan.slices_at);
  for (const Level level : {kByRow, kBySample}) {
    const StorePlan& store = schedule.stores[level];
    common.panels[level] = call.panels(level);
    common.stores[level] = {slices, static_cast<unsigned>(store.pitch), store.entries};
    slices += store.slices * store.entries;
  }

  const Index rows = product.result.rows.samples, columns = product.result.columns.samples;
  for (Index row = 0; row < rows; row += schedule.patch_rows) {
    const Index end = product.symmetric ? row + 1 : columns;
    for (Index column = 0; column < end; column += schedule.patch_columns) {
      run_patch<Policy>(call, common,
                        {row, column, lesser(schedule.patch_rows, rows - row),
                         lesser(schedule.patch_columns, columns - column)});
    }
  }
}

struct Entry {
  PolicyTraits traits;
  void (*run_pass)(const Call&, int);
};

template <class Policy>
Entry entry() {
  const Scalar scalar = sizeof(typename Policy::Number) == 4 ? Scalar::float32 : Scalar::float64;
  return {{Policy::kName, scalar, Policy::kArchitecture, Policy::kTensorCores, Policy::kMayFollow,
           std::max(kFusedSharedBytes<Policy>, kSliceSharedBytes<Policy>), Policy::kRows,
           Policy::kColumns, sizeof(typename Policy::Sum)},
          run_pass<Policy>};
}

std::vector<Entry> entries() {
  return {entry<Split32>(),      entry<Fma<float>>(),  entry<Fma<float, double>>(),
          entry<Tensor64<16>>(), entry<Tensor64<8>>(), entry<Fma<double>>()};
}

Entry entry_for(const std::string& policy, const Product& product) {
  const std::vector<Entry> all = entries();
  const auto found = std::find_if(all.begin(), all.end(), [&](const Entry& one) {
    return one.traits.name == policy && one.traits.scalar == product.result.scalar;
  });
  require(found != all.end(), "no such policy for the result's precision");
  return *found;
}

}  // namespace

std::vector<PolicyTraits> built_policies() {
  std::vector<PolicyTraits> all;
  for (const Entry& one : entries()) all.push_back(one.traits);
  return all;
}

int runtime_version() { return CUDART_VERSION; }

Device describe_device(int index) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, index), "finding the device");
  check(cudaSetDevice(index), "selecting the device");
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, cosine_kernel<float>), "loading the kernels");
  return {properties.name, 10 * properties.major + properties.minor, code.ptxVersion,
          static_cast<unsigned>(properties.sharedMemPerBlockOptin), properties.multiProcessorCount};
}

Plan plan_product(const Method& method, const Product& product) {
  std::vector<PolicyTraits> policies;
  for (const std::string& name : method.policies)
    policies.push_back(entry_for(name, product).traits);
  return make_plan(product, policies, method);
}

void assemble(const Method& method, const Product& product, const Workspace& workspace,
              const Queue& queue) {
  const Plan plan = plan_product(method, product);
  if (plan.passes.empty()) return;
  require(workspace.bytes >= plan.bytes, "the workspace is too small");
  require(reinterpret_cast<std::uintptr_t>(workspace.data) % sizeof(Piece) == 0,
          "the workspace is not aligned");
  const Call call{product, method, plan, workspace.data, queue};
  upload_table(call);
  if (plan.passes.size() > 1) survey(call);
  for (int pass = 0; pass < static_cast<int>(plan.passes.size()); ++pass) {
    entry_for(method.policies[pass], product).run_pass(call, pass);
  }
}

void cosine_pass(const CosineArguments& arguments, Scalar scalar, const Queue& queue) {
  const Index blocks = divide_up(arguments.samples * arguments.units, kCosineTurns * kThreads);
  launch(scalar == Scalar::float32 ? cosine_kernel<float> : cosine_kernel<double>, blocks, 0,
         arguments, queue);
}

}  // namespace ntkit::cuda
