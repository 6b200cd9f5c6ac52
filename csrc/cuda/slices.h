// A product cut along its width, for when it has too few tiles to fill the card.
//
// A slice is a run of steps: part of one Gram, or some whole terms. A block sums one tile of one
// slice, and stores it in the workspace. A second kernel adds each Gram's slices in the order of
// their numbers, and multiplies the Grams, so no bit depends on the order in which blocks ran.
//
// Feature Grams that outputs share are stored in the same way, at any size, with a row for each
// sample.
#pragma once

#include "cuda/grams.h"
#include "cuda/order.h"

namespace ntkit::cuda {

template <class Policy>
constexpr auto kSliceSharedBytes =
    static_cast<unsigned>(greater(Pipeline<Policy>::kBytes, Epilogue<Policy, true>::kBytes));

// Given both halves of a step at once, the compiler spills the tensor cores' sums in this kernel.
template <class Policy>
struct ByHalves : Policy {
  static constexpr int kHalvesUnrolled = Policy::kTensorCores ? 1 : Policy::kHalvesUnrolled;
};

struct Slice {
  Span span;
  bool whole_terms;  // Else it lies within one Gram.
};

// It leaves out other passes' terms. The rest lie together in the panels.
NTKIT_DEVICE Slice find_slice(const ProductArguments& arguments, int slice) {
  const auto first_slice = [&](const GramJob* gram) {
    return gram->cuts[arguments.pass].before + arguments.level;
  };
  const GramJob* leader = find_gram(arguments.table, slice, first_slice);
  const Cut* cut = leader->cuts + arguments.pass;
  const int grams = load_global(&cut->grams);
  Span whole{0, 0};
  for (const GramJob* gram = leader + grams; gram-- != leader;) {
    if (load_global(&gram->pass) != arguments.pass) continue;
    whole = {load_global(&gram->first_step), whole.steps + load_global(&gram->steps)};
  }
  // The first `longer` slices take a step more than the others.
  const int slices = load_global(&cut->slices), own = slice - load_global(first_slice(leader));
  const int steps = whole.steps / slices, longer = whole.steps % slices;
  const int first = whole.first + own * steps + (own < longer ? own : longer);
  return {{first, steps + (own < longer)}, grams > 1};
}

// The tile is found again, because the main loop has no registers to spare for it.
template <class Policy>
NTKIT_DEVICE void store_tile(const ProductArguments& arguments, const typename Policy::Sums& sums) {
  const Tile tile =
      tile_of_block(grid_of<Policy>(arguments.patch), block_index() % arguments.tiles);
  const Store& store = arguments.stores[arguments.level];
  Result matrix{};
  matrix.data = static_cast<typename Policy::Sum*>(store.data) +
                block_index() / arguments.tiles * store.entries;
  matrix.rows = {0, 1, store.pitch, 0};
  matrix.columns = {0, 1, 1, 0};
  Epilogue<Policy, true>::write(sums, matrix,
                                {tile.row, tile.column, Policy::kRows, Policy::kColumns}, false);
}

template <class Policy>
__global__ void __launch_bounds__(kThreads, 1)
    slice_kernel(const __grid_constant__ ProductArguments arguments) {
  using Sums = typename Policy::Sums;
  if (architecture() < Policy::kArchitecture) return trap();

  const Tile tile = tile_in_patch<Policy>(arguments.patch, block_index() % arguments.tiles);
  if (tile.rows == 0 || is_needless(arguments)) return;
  const Slice slice = find_slice(arguments, static_cast<int>(block_index() / arguments.tiles));
  auto pipeline =
      open_pipeline<ByHalves<Policy>>(arguments.panels[arguments.level], tile, slice.span);

  if (slice.whole_terms) {
    Sums total = {};
    while (pipeline.has_more()) {
      Sums features = {};
      add_gram(pipeline, features);
      add_term(pipeline, features, total);
    }
    store_tile<Policy>(arguments, total);
  } else {
    Sums part = {};
    if (pipeline.has_more()) add_gram(pipeline, part);
    store_tile<Policy>(arguments, part);
  }
}

// The combining kernel's tile, as the epilogue takes it. One entry a thread makes for many blocks.
template <class T, class S>
struct Combining {
  using Number = T;
  using Sum = S;
  using Sums = S[1][1];
  static constexpr unsigned kRows = 16, kColumns = kThreads / kRows;
  static NTKIT_DEVICE unsigned row(unsigned, unsigned) { return thread_index() / kColumns; }
  static NTKIT_DEVICE unsigned column(unsigned, unsigned) { return thread_index() % kColumns; }
};

// The sum of a Gram's slices at one entry of the result.
template <class Sum>
NTKIT_DEVICE Sum sum_slices(const ProductArguments& arguments, const GramJob* gram, unsigned row,
                            unsigned column) {
  const Cut* cut = gram->cuts + arguments.pass;
  const Level level = load_global(&gram->level);
  if (level == kBySample) {
    row /= static_cast<unsigned>(arguments.result.rows.outputs);
    column /= static_cast<unsigned>(arguments.result.columns.outputs);
  }
  const Store& store = arguments.stores[level];
  const Sum* entry = static_cast<const Sum*>(store.data) + row * store.pitch + column +
                     load_global(cut->before + level) * store.entries;
  const int slices = load_global(&cut->slices);
  Sum sum = 0;
#pragma unroll 8
  for (int slice = 0; slice < slices; ++slice) sum += load_global(entry + slice * store.entries);
  return sum;
}

// Its patch is the whole result. The slices of other passes' terms hold zeros.
template <class Shape>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const __grid_constant__ ProductArguments arguments) {
  using Sum = typename Shape::Sum;
  const Tile tile = tile_in_patch<Shape>(arguments.patch, block_index());
  if (tile.rows == 0 || is_needless(arguments)) return;

  typename Shape::Sums total = {};
  if (arguments.pass != 0)
    Epilogue<Shape>::read(total, arguments.result, tile, arguments.symmetric);
  const auto row = static_cast<unsigned>(tile.row) + Shape::row(0, 0);
  const auto column = static_cast<unsigned>(tile.column) + Shape::column(0, 0);
  if (is_computed(tile, row, column, arguments.symmetric)) {
    for (int next = 0; next < arguments.table.count;) {
      const GramJob* gram = arguments.table.grams + next;
      const int grams = load_global(&gram->cuts[arguments.pass].grams);
      const Sum first = sum_slices<Sum>(arguments, gram, row, column);
      const Sum second = grams > 1 ? 1 : sum_slices<Sum>(arguments, gram + 1, row, column);
      total[0][0] = multiply_add(first, second, total[0][0]);
      next += grams > 1 ? grams : 2;
    }
  }
  Epilogue<Shape>::write(total, arguments.result, tile, arguments.symmetric);
}

}  // namespace ntkit::cuda
