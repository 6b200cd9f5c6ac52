#include "cuda/plan.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/validate.h"
#include "cuda/panel.h"

namespace ntkit::cuda {
namespace {

constexpr Index kMost = INT32_MAX - 1024;  // Rows or steps, with room for a tile's overhang.

// Elsewhere the float64 tensor instructions exist only for compatibility, and are no faster.
bool has_float64_tensor_cores(const Device& device) {
  return device.capability == 80 || device.capability == 90 || device.capability == 100;
}

auto fields(const Factor& f) {
  return std::tie(f.data, f.scalar, f.rows.samples, f.rows.outputs, f.rows.sample_stride,
                  f.rows.output_stride, f.width, f.column_stride);
}

Factor by_row(Factor factor, const Rows& rows) {
  if (factor.rows.outputs == 1) factor.rows.output_stride = 0;
  factor.rows.outputs = rows.outputs;
  return factor;
}

// Enters the product's Grams in the plan, all in the first pass.
void list_grams(const Product& product, Plan& plan) {
  const Result& result = product.result;
  const Index depth = kStepBytes / (result.scalar == Scalar::float32 ? 4 : 8);
  const auto add = [&](const Gram& gram, double offset, bool may_share) {
    GramJob job{};
    job.sides[0] = by_row(gram.left, result.rows);
    job.sides[1] = by_row(gram.right, result.columns);
    job.offset = offset;
    const Index steps = greater(divide_up(gram.left.width, depth), 1);
    // A Gram of one step is multiplied again as quickly as it would be stored and read.
    const bool shared = may_share && steps > 1 && job.sides[0].rows.output_stride == 0 &&
                        job.sides[1].rows.output_stride == 0;
    job.level = shared ? kBySample : kByRow;
    require(plan.panels[kByRow].steps + plan.panels[kBySample].steps + steps <= kMost,
            "the terms are too wide");
    job.steps = static_cast<int>(steps);
    job.first_step = static_cast<int>(plan.panels[job.level].steps);
    job.first_stretch = static_cast<int>(plan.stretches);
    plan.panels[job.level].steps += steps;
    plan.stretches += divide_up(steps * depth, kStretchColumns);
    plan.grams.push_back(job);
  };
  for (Index t = 0; t < product.term_count; ++t) {
    const Term& term = product.terms[t];
    add(term.features, term.offset, result.rows.outputs * result.columns.outputs > 1);
    add(term.backprops, 0, false);
  }
}

// Takes `count` items from the end of the workspace, and returns their place, on a cache line.
Index reserve(Plan& plan, Index count, Index item_bytes) {
  require(count <= INT64_MAX / 8 / item_bytes, "the factors are too large");
  const Index at = plan.bytes;
  plan.bytes += round_up(count * item_bytes, 128);
  return at;
}

}  // namespace

std::vector<PolicyTraits> rank_policies(const std::vector<PolicyTraits>& built,
                                        const Device& device) {
  std::vector<PolicyTraits> ranked;
  std::copy_if(built.begin(), built.end(), std::back_inserter(ranked), [&](const auto& policy) {
    return policy.architecture <= device.architecture && policy.shared_bytes <= device.shared_limit;
  });
  const auto merit = [&](const PolicyTraits& policy) {
    if (!policy.tensor_cores) return 1;
    const bool token = policy.scalar == Scalar::float64 && !has_float64_tensor_cores(device);
    return token ? 0 : policy.architecture;
  };
  std::stable_sort(ranked.begin(), ranked.end(),
                   [&](const auto& a, const auto& b) { return merit(a) > merit(b); });
  return ranked;
}

Plan make_plan(const Product& product, const std::vector<PolicyTraits>& policies,
               const Method& method) {
  validate(product);
  const Rows sides[] = {product.result.rows, product.result.columns};
  const Index longer = greater(count(sides[0]), count(sides[1]));
  require(longer <= kMost, "the result has 2^31 rows or columns, or more");
  require(method.multiprocessors > 0 && method.limit >= 0, "the method's sizes are out of range");
  const auto may_follow = [](const PolicyTraits& policy) { return policy.may_follow; };
  require(!policies.empty() && policies.size() <= kPasses &&
              std::all_of(policies.begin() + 1, policies.end(), may_follow),
          "these policies cannot share a product");
  const bool surveyed = policies.size() > 1;

  Plan plan{};
  list_grams(product, plan);
  reserve(plan, Plan::kGramsAt + plan.grams.size() * sizeof(GramJob), 1);
  plan.soundings_at = reserve(plan, surveyed ? plan.stretches * longer : 0, sizeof(Sounding));
  const Index soundings_end = std::exchange(plan.bytes, plan.soundings_at);
  const bool one_panel = std::all_of(plan.grams.begin(), plan.grams.end(), [](const GramJob& gram) {
    return fields(gram.sides[0]) == fields(gram.sides[1]);
  });
  for (const Level level : {kByRow, kBySample}) {
    PanelPlan& panel = plan.panels[level];
    for (const int side : {0, 1}) {
      panel.strips[side] = strip_count(level == kByRow ? count(sides[side]) : sides[side].samples);
      panel.at[side] = side == 1 && one_panel
                           ? panel.at[0]
                           : reserve(plan, panel.strips[side] * panel.steps, kCellBytes);
    }
  }

  plan.slices_at = plan.bytes;
  plan.bytes = greater(plan.bytes, soundings_end);
  if (count(sides[0]) == 0 || count(sides[1]) == 0) return plan;
  const Index room = greater(method.limit - plan.slices_at, 0);
  for (const PolicyTraits& policy : policies) {
    const Capacity capacity{policy.tile_rows, policy.tile_columns, policy.sum_bytes,
                            method.multiprocessors, room};
    const auto pass = static_cast<int>(plan.passes.size());
    plan.passes.push_back(make_schedule(product, plan.grams, pass, capacity));
    plan.bytes = greater(plan.bytes, plan.slices_at + plan.passes.back().bytes);
  }
  return plan;
}

}  // namespace ntkit::cuda
