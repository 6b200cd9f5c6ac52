// The fused kernel: K = sum over terms of (F F'^T + offset) o (G G'^T), with one block for a tile.
//
// With `kShares`, the feature Grams that outputs share have been stored by sample (slices.h), and
// are read instead of multiplied. Where each row and column of the tile lies in a stored slice is
// worked out once, and kept in shared memory after the pipeline's stages:
//
//     unsigned places[kRows + kColumns];
#pragma once

#include "cuda/grams.h"
#include "cuda/order.h"

namespace ntkit::cuda {

template <class Policy>
constexpr auto kFusedSharedBytes = static_cast<unsigned>(greater(
    Pipeline<Policy>::kBytes + 4 * (Policy::kRows + Policy::kColumns), Epilogue<Policy>::kBytes));

template <class Policy>
class SharedFeatures {
  using Sum = typename Policy::Sum;
  using Sums = typename Policy::Sums;
  static constexpr Shared kRowsAt = Pipeline<Policy>::kBytes;
  static constexpr Shared kColumnsAt = kRowsAt + 4 * Policy::kRows;

 public:
  static NTKIT_DEVICE void locate(const ProductArguments& arguments, const Tile& tile) {
    const auto sample = [](Index line, const Rows& rows) {
      return static_cast<unsigned>(line) / static_cast<unsigned>(rows.outputs);
    };
    const unsigned thread = thread_index();
    if (thread < Policy::kRows) {
      const unsigned row = sample(tile.row - arguments.patch.row + thread, arguments.result.rows);
      store_shared(kRowsAt + 4 * thread, row * arguments.stores[kBySample].pitch);
    }
    if (thread < Policy::kColumns) {
      store_shared(kColumnsAt + 4 * thread,
                   sample(tile.column - arguments.patch.column + thread, arguments.result.columns));
    }
    barrier();
  }

  static NTKIT_DEVICE void read(const Store& store, const Cut* cut, Sums& features) {
    const Sum* slice =
        static_cast<const Sum*>(store.data) + load_global(cut->before + kBySample) * store.entries;
#pragma unroll 1
    for (int unread = load_global(&cut->slices); unread > 0; --unread, slice += store.entries) {
      each_entry<Sums>([&](unsigned i, unsigned j) {
        const unsigned place = load_shared<unsigned>(kRowsAt + 4 * Policy::row(i, j)) +
                               load_shared<unsigned>(kColumnsAt + 4 * Policy::column(i, j));
        features[i][j] += load_global(slice + place);
      });
    }
  }
};

// `own_tile()` is called again for the epilogue, because the loop has no registers to spare.
template <class Policy, bool kShares, class OwnTile>
NTKIT_DEVICE void sum_tile(const ProductArguments& arguments, const OwnTile& own_tile) {
  using Sums = typename Policy::Sums;
  const int pass = Policy::kMayFollow ? arguments.pass : 0;
  const Span span = span_of_pass(arguments.table, pass);
  const Tile tile = own_tile();
  if (tile.rows == 0) return;
  auto pipeline = open_pipeline<Policy>(arguments.panels[kByRow], tile, span);
  if constexpr (kShares) SharedFeatures<Policy>::locate(arguments, tile);

  Sums total = {};
  if (pass != 0) Epilogue<Policy>::read(total, arguments.result, tile, arguments.symmetric);
  for (int term = 0; pipeline.has_more(); ++term) {
    const GramJob* gram = arguments.table.grams + 2 * term;
    if (kShares && load_global(&gram->pass) != pass) continue;
    Sums features = {};
    if (kShares && load_global(&gram->level) == kBySample) {
      SharedFeatures<Policy>::read(arguments.stores[kBySample], gram->cuts + pass, features);
    } else {
      add_gram(pipeline, features);
    }
    add_term(pipeline, features, total);
  }
  Epilogue<Policy>::write(total, arguments.result, own_tile(), arguments.symmetric);
}

template <class Policy, bool kShares>
__global__ void __launch_bounds__(kThreads, 1)
    fused_kernel(const __grid_constant__ ProductArguments arguments) {
  if (architecture() < Policy::kArchitecture) return trap();
  if constexpr (Policy::kMayFollow) {
    // A later pass is often needless, so it is launched with few blocks, of several tiles each.
    if (is_needless(arguments)) return;
    for (unsigned block = block_index(); block < arguments.tiles; block += blocks_launched()) {
      sum_tile<Policy, kShares>(arguments,
                                [&] { return tile_in_patch<Policy>(arguments.patch, block); });
      barrier();  // Slower warps may still be writing the last tile out.
    }
  } else {
    sum_tile<Policy, kShares>(
        arguments, [&] { return tile_in_patch<Policy>(arguments.patch, block_index()); });
  }
}

}  // namespace ntkit::cuda
