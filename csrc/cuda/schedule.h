// How one pass spreads over the card: which slices it stores, and in how many patches it goes.
#pragma once

#include <vector>

#include "cuda/arguments.h"

namespace ntkit::cuda {

// What a schedule depends on, of the policy and the card.
struct Capacity {
  Index tile_rows, tile_columns, sum_bytes;
  Index multiprocessors;
  Index room;  // Bytes for slices. Shared Grams take 128 x 128 samples each, even if that is more.
};

struct StorePlan {
  Index slices, pitch, entries;
};

struct Schedule {
  Index patch_rows, patch_columns;  // In samples.
  Index patches;
  StorePlan stores[kLevels];  // With no slices by row, the fused kernel runs.
  Index bytes;
  Index blocks;  // Those that have work, in the first patch's launch by row.
};

// Also fills in the Grams' cuts for this pass. The result is not empty.
Schedule make_schedule(const Product& product, std::vector<GramJob>& grams, int pass,
                       const Capacity& capacity);

}  // namespace ntkit::cuda
