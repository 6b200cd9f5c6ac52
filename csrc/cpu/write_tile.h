// Writes a finished tile to the result: once, and once more transposed if that is symmetric.
#pragma once

#include "cpu/packing.h"

namespace ntkit::cpu {
namespace {

NTKIT_INLINE bool contiguous(const Rows& rows) {
  return rows.sample_stride == rows.outputs && (rows.outputs == 1 || rows.output_stride == 1);
}

template <class T>
NTKIT_INLINE T* result_row(const Result& result, Index row) {
  return static_cast<T*>(result.data) + row_offset(result.rows, row);
}

// Of a symmetric result, only entries on or below the diagonal.
template <class T>
void write_rows(const Product& product, const Tile& tile, const T* sums, Index stride) {
  const Result& result = product.result;
  for (Index i = 0; i < tile.rows; ++i) {
    const Index row = tile.row + i;
    const Index count =
        product.symmetric ? lesser(tile.columns, row - tile.column + 1) : tile.columns;
    T* to = result_row<T>(result, row);
    const T* from = sums + i * stride;
    if (contiguous(result.columns)) {
      // The hardware does not foresee the jump to the next row.
      const T* ahead = result_row<T>(result, lesser(row + 4, tile.row + tile.rows - 1));
      for (Index j = 0; j < count; j += kLine<T>) {
        __builtin_prefetch(ahead + tile.column + j, 1, 2);
      }
      __builtin_memcpy(to + tile.column, from, count * sizeof(T));
    } else {
      for (Index j = 0; j < count; ++j) to[row_offset(result.columns, tile.column + j)] = from[j];
    }
  }
}

// Copies the entries below the diagonal to their places above it, a cache line of the tile's
// columns at a time, so that each line is read once.
template <class T>
void write_mirror(const Result& result, const Tile& tile, const T* sums, Index stride) {
  constexpr int side = kSquare<T>, band = kLine<T>;
  for (Index j = 0; j < tile.columns; j += band) {
    const Index columns = lesser(band, tile.columns - j);
    T* to[band];
    for (Index c = 0; c < columns; ++c) to[c] = result_row<T>(result, tile.column + j + c);
    const bool whole = columns == band && contiguous(result.columns);

    for (Index i = 0; i < tile.rows;) {
      const Index row = tile.row + i, below = lesser(columns, row - tile.column - j);
      const T* from = sums + i * stride + j;
      if (whole && below == band && i + band <= tile.rows) {
        // A whole cache line of a few rows at once: rows a power of two apart share a cache set.
        for (int c = 0; c < band; c += side) {
          for (int r = 0; r < side; ++r) __builtin_prefetch(to[c + r] + row + 4 * band, 1, 2);
          NTKIT_UNROLL for (int down = 0; down < band; down += side) {
            Vector<T, side> square[side];
            NTKIT_UNROLL for (int r = 0; r < side; ++r) {
              square[r] = load<T, side>(from + (down + r) * stride + c);
            }
            transpose(square);
            NTKIT_UNROLL for (int r = 0; r < side; ++r) store(to[c + r] + row + down, square[r]);
          }
        }
        i += band;
      } else {
        const Index at = row_offset(result.columns, row);
        for (Index c = 0; c < below; ++c) to[c][at] = from[c];
        ++i;
      }
    }
  }
}

}  // namespace
}  // namespace ntkit::cpu
