// Writes a finished tile, and its mirror image, each entry once.
//
// The sums go through shared memory, in the place of the pipeline's stages, so that a warp can
// write consecutive entries of the result both along the tile's rows and along its columns:
//
//     Index line_offsets[kRows + kColumns];    Number values[kRows][kColumns + 1];
//
// The odd pitch keeps both directions of reading free of bank conflicts.
#pragma once

#include <type_traits>

#include "cuda/panel.h"
#include "cuda/ptx.h"

namespace ntkit::cuda {

// Calls `visit(i, j)` for each of a thread's entries.
template <class Sums, class Visit>
NTKIT_DEVICE void each_entry(const Visit& visit) {
#pragma unroll
  for (unsigned i = 0; i < std::extent_v<Sums, 0>; ++i) {
#pragma unroll
    for (unsigned j = 0; j < std::extent_v<Sums, 1>; ++j) visit(i, j);
  }
}

// Whether an entry of a tile lies within the result, and is no mirror image.
NTKIT_DEVICE bool is_computed(const Tile& tile, unsigned row, unsigned column, bool symmetric) {
  return row < tile.row + tile.rows && column < tile.column + tile.columns &&
         (!symmetric || column <= row);
}

// With `kToSlice`, whole tiles go to a stored slice, which keeps the sums' precision and stays in
// L2.
template <class Policy, bool kToSlice = false>
class Epilogue {
  using Number = std::conditional_t<kToSlice, typename Policy::Sum, typename Policy::Number>;
  using Sums = typename Policy::Sums;
  static constexpr unsigned kRows = Policy::kRows, kColumns = Policy::kColumns;
  static constexpr unsigned kSize = sizeof(Number), kPitch = (kColumns + 1) * kSize;
  static constexpr Shared kValuesAt = (kRows + kColumns) * sizeof(Index);
  static_assert(kRows + kColumns <= kThreads, "a thread computes one line's offset");

 public:
  static constexpr unsigned kBytes = kValuesAt + kRows * kPitch;

  // Sets `total` to what the result holds already, so that `write` rounds the whole sum only once.
  static NTKIT_DEVICE void read(Sums& total, const Result& result, const Tile& tile,
                                bool symmetric) {
    each_entry<Sums>([&](unsigned i, unsigned j) {
      const auto row = static_cast<unsigned>(tile.row) + Policy::row(i, j);
      const auto column = static_cast<unsigned>(tile.column) + Policy::column(i, j);
      const Index at = row_offset(result.rows, row) + row_offset(result.columns, column);
      if (is_computed(tile, row, column, symmetric)) {
        total[i][j] = load_global(static_cast<const Number*>(result.data) + at);
      }
    });
  }

  static NTKIT_DEVICE void write(const Sums& total, const Result& result, const Tile& tile,
                                 bool symmetric) {
    const auto top = static_cast<unsigned>(tile.row), side = static_cast<unsigned>(tile.column);
    const unsigned thread = thread_index();
    barrier();  // Slower warps may still be reading the last stage.
    if (thread < kRows + kColumns) {
      const unsigned line = thread < kRows ? top + thread : side + thread - kRows;
      store_shared(thread * 8, row_offset(result.rows, line));
    }
    each_entry<Sums>([&](unsigned i, unsigned j) {
      store_shared(kValuesAt + Policy::row(i, j) * kPitch + Policy::column(i, j) * kSize,
                   static_cast<Number>(total[i][j]));
    });
    barrier();

    // Of a symmetric tile, only the entries on and below the diagonal count.
    const auto below = static_cast<int>(tile.row - tile.column);
    auto* data = static_cast<Number*>(result.data);
    if (const unsigned column = thread % kColumns; column < tile.columns) {
      const int begin = symmetric ? static_cast<int>(column) - below : 0;
      write_lines<kRows, kColumns>(data + row_offset(result.columns, side + column), 0,
                                   kValuesAt + column * kSize, kPitch, begin,
                                   static_cast<int>(tile.rows));
    }
    if (const unsigned row = thread % kRows; symmetric && row < tile.rows) {
      write_lines<kColumns, kRows>(data + row_offset(result.columns, top + row), kRows * 8,
                                   kValuesAt + row * kPitch, kSize, 0,
                                   static_cast<int>(row) + below);
    }
  }

 private:
  // This thread keeps its place along the lines, which are rows of the result, and writes its share
  // of those from `begin` to `end`.
  template <unsigned kLines, unsigned kLength>
  static NTKIT_DEVICE void write_lines(Number* place, Shared offsets, Shared values, unsigned pitch,
                                       int begin, int end) {
    constexpr unsigned kTogether = kThreads / kLength;
#pragma unroll 8
    for (unsigned turn = 0; turn < kLines / kTogether; ++turn) {
      const unsigned line = turn * kTogether + thread_index() / kLength;
      const Index offset = load_shared<Index>(offsets + line * 8);
      const Number value = load_shared<Number>(values + line * pitch);
      const bool wanted = static_cast<int>(line) >= begin && static_cast<int>(line) < end;
      if constexpr (kToSlice) {
        store_global(place + offset, value);
      } else {
        store_streaming(wanted, place + offset, value);
      }
    }
  }
};

}  // namespace ntkit::cuda
