// One tile of the result, from every term, in one thread's scratch memory:
//
//   panels    a run of the right factor's rows for this tile, packed; sized for the L2 cache
//   weights   F F'^T + offset for the current term
//   sums      the sum so far of weights o (G G'^T)
//   shared    F F'^T + offset by sample, when outputs share features; spread into `weights`
//
// A backprop Gram is never stored: it goes from the registers into `sums`. Nothing reaches the
// result until every term is in.
#pragma once

#include "cpu/write_tile.h"

namespace ntkit::cpu {
namespace {

template <class T>
struct Scratch {
  T *panels, *sums, *weights, *shared;
  Index stride;  // Of the last three.
};

template <class T>
constexpr Index buffer_size(Index rows, Index columns) {
  return round_up(rows, kStripRows) * round_up(columns, kPanelColumns<T>);
}

template <class T>
Index scratch_bytes(Index rows, Index columns, bool shared_features) {
  const Index panels = kDepth * round_up(columns, kPanelColumns<T>);
  return (panels + (shared_features ? 3 : 2) * buffer_size<T>(rows, columns)) * sizeof(T);
}

template <class T>
Scratch<T> carve(void* memory, const Tile& tile) {
  const Index stride = round_up(tile.columns, kPanelColumns<T>);
  const Index size = buffer_size<T>(tile.rows, tile.columns);
  T* panels = static_cast<T*>(memory);
  T* sums = panels + kDepth * stride;
  return {panels, sums, sums + size, sums + 2 * size, stride};
}

// One run of a Gram's columns, over a block of its entries. With `lower`, register tiles wholly
// above the diagonal are left as they were.
template <Step step, class T>
void multiply_run(const Gram& gram, Index first, const Tile& block, bool lower, T offset,
                  const Scratch<T>& scratch, T* target) {
  constexpr Index width = kPanelColumns<T>;
  const Index depth = lesser(kDepth, gram.left.width - first), stride = scratch.stride;
  for (Index j = 0; j < block.columns; j += width) {
    pack_panel({gram.right, block.column + j, block.columns - j, first, depth},
               scratch.panels + j * depth);
  }
  alignas(64) T buffer[kStripRows * kStripStride<T>];
  for (Index i = 0; i < block.rows; i += kStripRows) {
    const Piece left{gram.left, block.row + i, block.rows - i, first, depth};
    const Strip<T> strip = strip_of(left, buffer);
    const Index reach = block.row + i + kStripRows - block.column;
    const Index columns = lower ? lesser(block.columns, reach) : block.columns;
    // Each register tile fetches one row of the next strip.
    for (Index j = 0, ahead = kStripRows; j < columns; j += width, ++ahead) {
      if (ahead < 2 * kStripRows) prefetch_row(left, ahead);
      const Index at = i * stride + j;
      multiply<step>(depth, strip, scratch.panels + j * depth, offset, scratch.weights + at,
                     target + at, stride);
    }
  }
}

// Fills `weights` from `shared`, whose entries each stand for `down` rows and `across` columns.
template <class T>
void spread(const Tile& tile, Index down, Index across, const Scratch<T>& scratch) {
  const Index stride = scratch.stride;
  for (Index i = 0; i < tile.rows; ++i) {
    T* to = scratch.weights + i * stride;
    if (i > 0 && (tile.row + i) % down != 0) {
      __builtin_memcpy(to, to - stride, tile.columns * sizeof(T));
      continue;
    }
    const T* from = scratch.shared + ((tile.row + i) / down - tile.row / down) * stride;
    for (Index j = 0, output = tile.column % across; j < tile.columns; ++j) {
      to[j] = *from;
      if (++output == across) output = 0, ++from;
    }
  }
}

// Adds one term to `sums`. False if interrupted.
template <class T>
bool add_term(const Product& product, const Term& term, const Tile& tile, const Scratch<T>& scratch,
              const Interrupt& interrupt) {
  const Index down = product.result.rows.outputs / term.features.left.rows.outputs;
  const Index across = product.result.columns.outputs / term.features.right.rows.outputs;
  const bool shared = down > 1 || across > 1;
  const Index row = tile.row / down, column = tile.column / across;
  const Tile block{row, column, divide_up(tile.row + tile.rows, down) - row,
                   divide_up(tile.column + tile.columns, across) - column};
  const bool lower = product.symmetric && !shared;
  const T offset = static_cast<T>(term.offset);
  T* features = shared ? scratch.shared : scratch.weights;

  multiply_run<Step::start>(term.features, 0, block, lower, offset, scratch, features);
  for (Index k = kDepth; k < term.features.left.width; k += kDepth) {
    if (interrupt.requested(interrupt.context)) return false;
    multiply_run<Step::extend>(term.features, k, block, lower, offset, scratch, features);
  }
  if (shared) spread(tile, down, across, scratch);
  for (Index k = 0; k < term.backprops.left.width; k += kDepth) {
    if (interrupt.requested(interrupt.context)) return false;
    multiply_run<Step::accumulate>(term.backprops, k, tile, product.symmetric, offset, scratch,
                                   scratch.sums);
  }
  return true;
}

template <class T>
void assemble_tile(const Product& product, const Tile& tile, void* memory,
                   const Interrupt& interrupt) {
  const Scratch<T> scratch = carve<T>(memory, tile);
  // `spread` leaves the padding alone, and stale bytes there could be slow subnormal numbers.
  const Result& result = product.result;
  const Index cleared = result.rows.outputs > 1 || result.columns.outputs > 1 ? 2 : 1;
  __builtin_memset(scratch.sums, 0, cleared * buffer_size<T>(tile.rows, tile.columns) * sizeof(T));
  for (Index t = 0; t < product.term_count; ++t) {
    if (!add_term(product, product.terms[t], tile, scratch, interrupt)) return;
  }
  write_rows(product, tile, scratch.sums, scratch.stride);
  if (product.symmetric) write_mirror(result, tile, scratch.sums, scratch.stride);
}

}  // namespace
}  // namespace ntkit::cpu
