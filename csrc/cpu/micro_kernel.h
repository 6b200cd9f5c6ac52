// The innermost loop: a register tile of one Gram, and what becomes of it.
//
//   strip   kStripRows rows of the left factor; stays in the L1 cache
//   panel   kPanelColumns rows of the right factor, transposed; streams from the L2 cache
#pragma once

#include "cpu/isa.h"
#include "cpu/vector.h"

namespace ntkit::cpu {
namespace {

constexpr int kStripRows = NTKIT_TILE_ROWS;
constexpr int kPanelVectors = NTKIT_TILE_VECTORS;

template <class T>
constexpr int kPanelColumns = kPanelVectors * kLanes<T>;

// Of a packed strip: one cache line more than a power of two, so that the rows fall into different
// cache sets.
template <class T>
constexpr Index kStripStride = kDepth + 64 / sizeof(T);

template <class T>
struct Strip {
  const T* data;
  Index stride;
};

enum class Step {
  start,       // target = product + offset: a feature Gram's first run
  extend,      // target += product: its later runs
  accumulate,  // target += weights o product: any run of a backprop Gram
};

// Products are added in stretches of this many, each from zero. One running sum over a whole run
// errs more than twice as much as MKL's does; each stretch costs about 1% of the speed.
template <class T>
constexpr Index kStretch = sizeof(T) == 4 ? 64 : 128;

template <class T>
NTKIT_INLINE void add_stretch(Index first, Index last, Strip<T> strip, const T* panel,
                              Vector<T> (&totals)[kStripRows][kPanelVectors]) {
  Vector<T> sums[kStripRows][kPanelVectors] = {};
#pragma GCC unroll 4
  for (Index k = first; k < last; ++k) {
    Vector<T> right[kPanelVectors];
    NTKIT_UNROLL for (int j = 0; j < kPanelVectors; ++j) {
      right[j] = load<T>(panel + k * kPanelColumns<T> + j * kLanes<T>);
    }
    NTKIT_UNROLL for (int i = 0; i < kStripRows; ++i) {
      const T left = strip.data[i * strip.stride + k];
      NTKIT_UNROLL for (int j = 0; j < kPanelVectors; ++j) sums[i][j] += left * right[j];
    }
  }
  NTKIT_UNROLL for (int i = 0; i < kStripRows; ++i) {
    NTKIT_UNROLL for (int j = 0; j < kPanelVectors; ++j) totals[i][j] += sums[i][j];
  }
}

// `target` and `weights` point to the register tile's corner in buffers of `stride` columns.
template <Step step, class T>
NTKIT_INLINE void multiply(Index depth, Strip<T> strip, const T* panel, T offset, const T* weights,
                           T* target, Index stride) {
  Vector<T> sums[kStripRows][kPanelVectors] = {};
  NTKIT_UNROLL for (int i = 0; i < kStripRows; ++i) {
    for (int j = 0; j < kPanelColumns<T>; j += 64 / static_cast<int>(sizeof(T))) {
      __builtin_prefetch(target + i * stride + j, 1);
      if constexpr (step == Step::accumulate) __builtin_prefetch(weights + i * stride + j);
    }
  }
  for (Index first = 0; first < depth; first += kStretch<T>) {
    add_stretch(first, lesser(first + kStretch<T>, depth), strip, panel, sums);
  }
  NTKIT_UNROLL for (int i = 0; i < kStripRows; ++i) {
    NTKIT_UNROLL for (int j = 0; j < kPanelVectors; ++j) {
      const Index at = i * stride + j * kLanes<T>;
      if constexpr (step == Step::start) {
        store(target + at, sums[i][j] + offset);
      } else if constexpr (step == Step::extend) {
        store(target + at, load<T>(target + at) + sums[i][j]);
      } else {
        store(target + at, load<T>(target + at) + load<T>(weights + at) * sums[i][j]);
      }
    }
  }
}

}  // namespace
}  // namespace ntkit::cpu
