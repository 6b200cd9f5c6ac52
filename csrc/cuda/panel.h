// A panel: one side's factors, F1 G1 F2 G2 ..., packed in the order that the fused kernel reads.
// Features that outputs share are in a second panel, which has one row for each sample.
//
// Each factor is read by N / 128 tiles, so everything irregular is done once, in packing: strides,
// conversion, splitting, and zeros beyond the edges. The main loop then copies whole cells, and has
// no edge, no term list and no bank conflict.
//
// A cell is a strip of 64 rows by one step, which is 128 bytes of each row; a factor takes a whole
// number of steps, at least one. The body is in the policy's own order. A note and the rows' scales
// follow it, so they reach shared memory through the same pipeline. The cells of two neighbouring
// strips alternate, so a tile of 128 rows reads one run of memory:
//
//     panel[pair of strips][step][strip of the pair] = body, note, scales
#pragma once

#include "core/tiles.h"

namespace ntkit::cuda {

constexpr unsigned kThreads = 256;  // In a block of any kernel.

constexpr unsigned kStripRows = 64;
constexpr unsigned kStepBytes = 128;
constexpr unsigned kPairRows = 2 * kStripRows;  // Every side of every policy's tile divides this.
constexpr unsigned kNoteAt = kStripRows * kStepBytes;
constexpr unsigned kScalesAt = kNoteAt + 64;  // A byte for each row: a float's biased exponent.
constexpr unsigned kCellBytes = kScalesAt + kStripRows;
constexpr unsigned kPairBytes = 2 * kCellBytes;
static_assert(kCellBytes % 128 == 0, "cells must start on cache lines");

// A Gram is summed in stretches, each from zero, which keeps a wide layer's rounding error small.
constexpr int kStretchColumns = 256;
enum class Ends : std::uint32_t { nothing, stretch, gram };

struct alignas(16) Note {
  double offset;  // Added to the Gram, with this step's stretch.
  Ends ends;
  std::uint32_t unused;
};

static constexpr Index strip_count(Index rows) { return 2 * divide_up(rows, kPairRows); }

static constexpr Index cell_offset(Index strip, Index step, Index steps) {
  return (strip / 2 * steps + step) * kPairBytes + strip % 2 * kCellBytes;
}

// In elements. The planner keeps the number of rows below 2^31, and 32-bit division is far quicker.
static constexpr Index row_offset(const Rows& rows, unsigned row) {
  const auto outputs = static_cast<unsigned>(rows.outputs);
  return row / outputs * rows.sample_stride + row % outputs * rows.output_stride;
}

}  // namespace ntkit::cuda
