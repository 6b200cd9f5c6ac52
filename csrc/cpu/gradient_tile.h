// One tile of one sample's gradient. The register tiles go straight to the result, and a
// convolution's patches exist only as panels.
#pragma once

#include "cpu/packing.h"

namespace ntkit::cpu {
namespace {

// Like `pack_panels`, for a factor whose entry (j, k) is values[rows[j] + columns[k]].
template <class T>
void gather_panels(const T* values, const Index* rows, Index count, const Index* columns,
                   Index depth, T* panels) {
  constexpr int panel = kPanelColumns<T>, group = panel % 8 == 0 ? 8 : 2;
  for (Index j = 0; j < round_up(count, panel); j += group) {
    const T* from[group];  // The padding repeats the last row, and its products are dropped.
    NTKIT_UNROLL for (int i = 0; i < group; ++i) from[i] = values + rows[lesser(j + i, count - 1)];
    T* to = panels + j / panel * panel * depth + j % panel;
    for (Index k = 0; k < depth; ++k, to += panel) {
      const Index at = columns[k];
      NTKIT_UNROLL for (int i = 0; i < group; ++i) to[i] = from[i][at];
    }
  }
}

// A register tile of which only `rows` and `columns` lie inside the matrix.
template <class T>
void multiply_edge(Index depth, Strip<T> strip, const T* panel, bool first, Index rows,
                   Index columns, T* target, Index stride) {
  alignas(64) T edge[kStripRows * kPanelColumns<T>];
  multiply<Step::start, T>(depth, strip, panel, 0, nullptr, 0, edge, kPanelColumns<T>);
  for (Index i = 0; i < rows; ++i) {
    T* to = target + i * stride;
    const T* from = edge + i * kPanelColumns<T>;
    for (Index j = 0; j < columns; ++j) to[j] = first ? from[j] : to[j] + from[j];
  }
}

template <class T>
void gradient_tile(const Gradients& all, Index sample, const Tile& tile, void* scratch,
                   const Interrupt& interrupt) {
  static_assert(kLongestRun <= kStripStride<T>);
  const Factor down = shifted(all.down, sample * all.down_step);
  const Factor along = shifted(all.along, sample * all.along_step);
  const Index positions = down.width, stride = along.rows.samples;
  const Index run = divide_up(positions, divide_up(positions, kLongestRun));
  T* panels = static_cast<T*>(scratch);
  T* corner = static_cast<T*>(all.matrices) + sample * all.matrix_step + tile.row * stride;
  alignas(64) T buffer[kStripRows * kStripStride<T>];

  for (Index first = 0; first < positions; first += run) {
    if (interrupt.requested(interrupt.context)) return;
    const Index depth = lesser(run, positions - first);
    if (all.entries == nullptr) {
      pack_panels({along, tile.column, tile.columns, first, depth}, panels);
    } else {
      gather_panels(static_cast<const T*>(along.data), all.entries + tile.column, tile.columns,
                    all.positions + first, depth, panels);
    }
    for (Index i = 0; i < tile.rows; i += kStripRows) {
      const Index rows = lesser(kStripRows, tile.rows - i);
      const Strip<T> strip = strip_of({down, tile.row + i, rows, first, depth}, buffer);
      for (Index j = 0; j < tile.columns; j += kPanelColumns<T>) {
        const Index columns = lesser(kPanelColumns<T>, tile.columns - j);
        const T* panel = panels + j * depth;
        T* target = corner + i * stride + tile.column + j;
        if (rows < kStripRows || columns < kPanelColumns<T>) {
          multiply_edge(depth, strip, panel, first == 0, rows, columns, target, stride);
        } else if (first == 0) {
          multiply<Step::start, T>(depth, strip, panel, 0, nullptr, 0, target, stride);
        } else {
          multiply<Step::extend, T>(depth, strip, panel, 0, nullptr, 0, target, stride);
        }
      }
    }
  }
}

}  // namespace
}  // namespace ntkit::cpu
