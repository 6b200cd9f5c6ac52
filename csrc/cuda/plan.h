// The host's decisions, which need no CUDA: the order of the policies, and a product's workspace.
#pragma once

#include <string>
#include <vector>

#include "cuda/schedule.h"

namespace ntkit::cuda {

struct PolicyTraits {
  std::string name;
  Scalar scalar;
  int architecture;  // The oldest that has its instructions.
  bool tensor_cores, may_follow;
  unsigned shared_bytes, tile_rows, tile_columns, sum_bytes;
};

struct Device {
  std::string name;
  int capability;    // 86 for compute capability 8.6.
  int architecture;  // Of the code that this build has for it, which may be older.
  unsigned shared_limit;
  int multiprocessors;
};

// Those of `built` that can run on the device, fastest first within each precision.
std::vector<PolicyTraits> rank_policies(const std::vector<PolicyTraits>& built,
                                        const Device& device);

// What the caller chooses about a product.
struct Method {
  std::vector<std::string> policies;  // One for each pass.
  Index multiprocessors;              // Those to keep busy.
  Index limit;  // Bytes of workspace. What the product cannot do without is taken even beyond it.
};

struct PanelPlan {
  Index at[2], strips[2];  // Of each side. Sides that are the same have one panel.
  Index steps;
};

// Places count bytes from the start of the workspace, which holds, in this order: the table's
// ends and Grams, the panels, and the slices of one pass and patch at a time. The soundings are
// done with before the panels are packed, and lie in their place.
struct Plan {
  static constexpr Index kGramsAt = 16;
  std::vector<GramJob> grams;
  Index stretches;
  Index soundings_at, slices_at, bytes;
  PanelPlan panels[kLevels];
  std::vector<Schedule> passes;  // None if the result is empty.
};

// Throws std::invalid_argument unless the product's sizes agree and are within the kernels' range.
// `policies` are those that `method` names.
Plan make_plan(const Product& product, const std::vector<PolicyTraits>& policies,
               const Method& method);

}  // namespace ntkit::cuda
