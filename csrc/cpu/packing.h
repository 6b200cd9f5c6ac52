// Copies pieces of a factor into the layouts of micro_kernel.h. Strides, edges and the change of
// precision all end here: the micro-kernel sees whole tiles, padded with zeros.
#pragma once

#include "cpu/micro_kernel.h"

namespace ntkit::cpu {
namespace {

// Whether a column's entries are neighbours in memory.
NTKIT_INLINE bool is_transposed(const Factor& factor) {
  return factor.rows.outputs == 1 && factor.rows.sample_stride == 1;
}

// Rows [row, row + rows) and columns [column, column + depth) of a factor.
struct Piece {
  const Factor& factor;
  Index row, rows, column, depth;
};

template <class Source>
NTKIT_INLINE const Source* row_start(const Piece& piece, Index i) {
  const Factor& factor = piece.factor;
  return static_cast<const Source*>(factor.data) + row_offset(factor.rows, piece.row + i) +
         piece.column * factor.column_stride;
}

template <class Source, class T>
void pack_strip_from(const Piece& piece, T* strip) {
  const Index step = piece.factor.column_stride, depth = piece.depth;
  if (step != 1 && piece.rows >= kStripRows && is_transposed(piece.factor)) {
    const Source* from = row_start<Source>(piece, 0);
    for (Index k = 0; k < depth; ++k, from += step) {
      NTKIT_UNROLL for (int i = 0; i < kStripRows; ++i) {
        strip[i * kStripStride<T> + k] = static_cast<T>(from[i]);
      }
    }
    return;
  }
  for (Index i = 0; i < kStripRows; ++i) {
    T* to = strip + i * kStripStride<T>;
    if (i >= piece.rows) {
      __builtin_memset(to, 0, depth * sizeof(T));
      continue;
    }
    const Source* from = row_start<Source>(piece, i);
    Index k = 0;
    if (step == 1) {
      for (; k + kLanes<T> <= depth; k += kLanes<T>) store(to + k, load<T>(from + k));
    }
    for (; k < depth; ++k) to[k] = static_cast<T>(from[k * step]);
  }
}

template <class Source, class T>
void pack_panel_from(const Piece& piece, T* panel) {
  constexpr int columns = kPanelColumns<T>, side = kSquare<T>;
  const Index step = piece.factor.column_stride, depth = piece.depth;
  const Index rows = lesser(piece.rows, columns);
  const Source* from[columns];
  for (Index j = 0; j < rows; ++j) from[j] = row_start<Source>(piece, j);

  Index k = 0;
  if (rows < columns) {
    __builtin_memset(panel, 0, depth * columns * sizeof(T));
  } else if (step == 1) {
    // Packing waits on memory, so it fetches the next panel's rows as it goes.
    const Index next = piece.rows >= 2 * columns ? row_start<Source>(piece, columns) - from[0] : 0;
    for (; k + side <= depth; k += side) {
      if (k % kLine<Source> == 0) {
        NTKIT_UNROLL for (int j = 0; j < columns; ++j) __builtin_prefetch(from[j] + next + k, 0, 2);
      }
      NTKIT_UNROLL for (int j = 0; j < columns; j += side) {
        Vector<T, side> square[side];
        NTKIT_UNROLL for (int i = 0; i < side; ++i) square[i] = load<T, side>(from[j + i] + k);
        transpose(square);
        NTKIT_UNROLL for (int i = 0; i < side; ++i) store(panel + (k + i) * columns + j, square[i]);
      }
    }
  } else if (is_transposed(piece.factor)) {
    for (; k < depth; ++k) {
      NTKIT_UNROLL for (int j = 0; j < columns; j += kLanes<T>) {
        store(panel + k * columns + j, load<T>(from[0] + k * step + j));
      }
    }
  }
  for (; k < depth; ++k) {
    for (Index j = 0; j < rows; ++j) panel[k * columns + j] = static_cast<T>(from[j][k * step]);
  }
}

// The piece's first kStripRows rows: where they lie if the micro-kernel can read them there, else
// copied to `buffer`.
template <class T>
NTKIT_INLINE Strip<T> strip_of(const Piece& piece, T* buffer) {
  const Factor& factor = piece.factor;
  const Rows& rows = factor.rows;
  const bool single = factor.scalar == Scalar::float32;
  if (single == (sizeof(T) == 4) && piece.rows >= kStripRows && factor.column_stride == 1 &&
      (rows.outputs == 1 || rows.sample_stride == rows.outputs * rows.output_stride)) {
    return {row_start<T>(piece, 0), rows.outputs == 1 ? rows.sample_stride : rows.output_stride};
  }
  single ? pack_strip_from<float>(piece, buffer) : pack_strip_from<double>(piece, buffer);
  return {buffer, kStripStride<T>};
}

// The piece's first kPanelColumns rows.
template <class T>
void pack_panel(const Piece& piece, T* panel) {
  if (piece.factor.scalar == Scalar::float32) return pack_panel_from<float>(piece, panel);
  pack_panel_from<double>(piece, panel);
}

// All its rows, one panel after another.
template <class T>
void pack_panels(const Piece& piece, T* panels) {
  for (Index j = 0; j < piece.rows; j += kPanelColumns<T>) {
    pack_panel({piece.factor, piece.row + j, piece.rows - j, piece.column, piece.depth},
               panels + j * piece.depth);
  }
}

// Starts fetching row i of a piece, if it has one, from memory.
NTKIT_INLINE void prefetch_row(const Piece& piece, Index i) {
  if (i >= piece.rows || piece.factor.column_stride != 1) return;
  const bool single = piece.factor.scalar == Scalar::float32;
  const char* from = single ? reinterpret_cast<const char*>(row_start<float>(piece, i))
                            : reinterpret_cast<const char*>(row_start<double>(piece, i));
  const Index bytes = piece.depth * bytes_of(piece.factor.scalar);
  for (Index at = 0; at < bytes; at += 64) __builtin_prefetch(from + at, 0, 2);
}

}  // namespace
}  // namespace ntkit::cpu
