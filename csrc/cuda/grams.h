// The main loop: one tile of one Gram after another, from two panels.
//
// A block's threads hold three copies of the tile in registers: the stretch being summed, the
// feature Gram and the total. The pipeline runs on from one Gram into the next without draining.
//
// A policy (policies/) says how a step is multiplied:
//   Number         the precision of the panels and the result
//   Sum, Sums      the precision of the sums, and one thread's entries of a tile, as a 2-D array
//   row, column    where entry [i][j] of that array lies in the tile
//   pack           writes a quarter of one row's step to a cell
//   multiply       adds half a step to a Gram
//   kTensorCores   whether it uses them
//   kScaled        if set, `scale_for` picks each row's unit and `unscale` undoes it
//   kMayFollow     if set, it can take a pass after the first
#pragma once

#include "cuda/epilogue.h"
#include "cuda/pipeline.h"
#include "cuda/table.h"

namespace ntkit::cuda {

template <class Policy>
NTKIT_DEVICE Pipeline<Policy> open_pipeline(const Panels& panels, const Tile& tile, Span span) {
  return {panels.sides[0] + cell_offset(tile.row / kStripRows, span.first, panels.steps),
          panels.sides[1] + cell_offset(tile.column / kStripRows, span.first, panels.steps),
          span.steps};
}

// Calls `take(sums, offset)` with each stretch of the pipeline's next Gram.
template <class Policy, class Take>
NTKIT_DEVICE void next_gram(Pipeline<Policy>& pipeline, const Take& take) {
  constexpr Shared kRight = Pipeline<Policy>::kLeftBytes;
  Ends ends = Ends::nothing;
  do {
    typename Policy::Sums stretch = {};
    Shared stage;
    do {
      stage = pipeline.step([&](Shared cells, unsigned half) {
        ends = load_shared<Ends>(cells + kNoteAt + offsetof(Note, ends));
        Policy::multiply(cells, cells + kRight, half, stretch);
      });
    } while (ends == Ends::nothing && pipeline.has_more());
    if constexpr (Policy::kScaled) Policy::unscale(stage, stage + kRight, stretch);
    take(stretch, load_shared<double>(stage + kNoteAt + offsetof(Note, offset)));
  } while (ends != Ends::gram &&
           pipeline.has_more());  // Even a damaged panel cannot hang the card.
}

// Adds the next Gram and its offset to `sums`, or as much of that Gram as the pipeline has.
template <class Policy, class Sums = typename Policy::Sums>
NTKIT_DEVICE void add_gram(Pipeline<Policy>& pipeline, Sums& sums) {
  next_gram(pipeline, [&](const Sums& stretch, double offset) {
    each_entry<Sums>([&](unsigned i, unsigned j) {
      sums[i][j] += stretch[i][j] + static_cast<typename Policy::Sum>(offset);
    });
  });
}

// Adds the next Gram, times `features`, to `total`.
template <class Policy, class Sums = typename Policy::Sums>
NTKIT_DEVICE void add_term(Pipeline<Policy>& pipeline, const Sums& features, Sums& total) {
  next_gram(pipeline, [&](const Sums& stretch, double) {
    each_entry<Sums>([&](unsigned i, unsigned j) {
      total[i][j] = multiply_add(features[i][j], stretch[i][j], total[i][j]);
    });
  });
}

}  // namespace ntkit::cuda
