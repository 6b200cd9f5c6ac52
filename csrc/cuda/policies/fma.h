// Plain fused multiply-adds, with numbers of type T and sums of type S.
//
// A cell's body is [k][row]. The threads form a 16 x 16 square, and each holds the outer product of
// a few vectors of rows with a few of columns. The lanes of a warp read either one vector or
// neighbouring ones, so they never conflict.
#pragma once

#include "cuda/panel.h"
#include "cuda/ptx.h"

namespace ntkit::cuda {

template <class T, class S = T>
struct Fma {
  using Number = T;
  using Sum = S;
  static constexpr bool kSingle = sizeof(T) == 4, kTensorCores = false, kScaled = false,
                        kMayFollow = kSingle;
  static constexpr const char* kName = !kSingle         ? "f64-fma"
                                       : sizeof(S) == 4 ? "f32-fma"
                                                        : "f32-fma64";
  // Wider sums leave no registers for sm_75's copies.
  static constexpr int kArchitecture = sizeof(S) > sizeof(T) ? 80 : 75;
  // A step takes longer than a read from memory, so two stages are enough. They fit sm_75's 64 KiB.
  static constexpr unsigned kRows = kSingle ? 128 : 64, kColumns = 64, kStages = 2;
  static constexpr int kHalvesUnrolled = 2;

  static constexpr unsigned kDepth = kStepBytes / sizeof(T), kVector = Vector<T>::kLength;
  static constexpr unsigned kDown = kRows / 16, kAcross = kColumns / 16;
  using Sums = S[kDown][kAcross];

  static NTKIT_DEVICE unsigned row(unsigned i, unsigned) { return place(thread_index() / 16, i); }
  static NTKIT_DEVICE unsigned column(unsigned, unsigned j) {
    return place(thread_index() % 16, j);
  }

  static NTKIT_DEVICE void pack(const T (&values)[kDepth / 4], unsigned row, unsigned quarter,
                                std::byte* cell) {
#pragma unroll
    for (unsigned i = 0; i < kDepth / 4; ++i) {
      const unsigned k = quarter * (kDepth / 4) + i;
      store_global(reinterpret_cast<T*>(cell) + k * kStripRows + row, values[i]);
    }
  }

  static NTKIT_DEVICE void multiply(Shared left, Shared right, unsigned half, Sums& gram) {
    left += half * kNoteAt / 2;
    right += half * kNoteAt / 2;
    if constexpr (sizeof(S) == 4) {
      // Each half is summed on its own, which keeps a wide layer's rounding error small.
      Sums part = {};
      add_products(left, right, part);
#pragma unroll
      for (unsigned i = 0; i < kDown; ++i) {
#pragma unroll
        for (unsigned j = 0; j < kAcross; ++j) gram[i][j] += part[i][j];
      }
    } else {
      add_products(left, right, gram);
    }
  }

 private:
  static NTKIT_DEVICE unsigned place(unsigned owner, unsigned i) {
    return (i / kVector * 16 + owner) * kVector + i % kVector;
  }

  template <unsigned kCount>
  static NTKIT_DEVICE void read(Shared cells, unsigned owner, unsigned k, S (&values)[kCount]) {
#pragma unroll
    for (unsigned i = 0; i < kCount; i += kVector) {
      const unsigned first = place(0, i);
      const unsigned element = k * kStripRows + first % kStripRows + owner * kVector;
      const auto vector = load_shared<Vector<T>>(cells + first / kStripRows * kCellBytes +
                                                 element * unsigned{sizeof(T)});
#pragma unroll
      for (unsigned v = 0; v < kVector; ++v) values[i + v] = vector.at[v];
    }
  }

  static NTKIT_DEVICE void add_products(Shared left, Shared right, Sums& sums) {
#pragma unroll 8
    for (unsigned k = 0; k < kDepth / 2; ++k) {
      S a[kDown], b[kAcross];
      read(left, thread_index() / 16, k, a);
      read(right, thread_index() % 16, k, b);
#pragma unroll
      for (unsigned i = 0; i < kDown; ++i) {
#pragma unroll
        for (unsigned j = 0; j < kAcross; ++j) sums[i][j] = multiply_add(a[i], b[j], sums[i][j]);
      }
    }
  }
};

}  // namespace ntkit::cuda
