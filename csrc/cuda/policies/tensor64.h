// float64 tensor cores: m16n8k4 from sm_90, or the same work as two m8n8k4 from sm_80.
//
// The warps form a 4 x 2 grid of 32 x 32 squares; three such squares of doubles are all that a
// warp's registers hold. A cell's body is four slices, each four columns deep:
//
//     body[slice][pair of rows][t][row of the pair]
//
// So a warp reads a fragment of 16 rows as 512 consecutive bytes, and lane (g, t) gets rows 2g and
// 2g + 1 at depth t. On the left these stand in for the instruction's rows g and g + 8. On the
// right, each is column g of an instruction of its own. No register has to be moved.
#pragma once

#include "cuda/panel.h"
#include "cuda/ptx.h"

namespace ntkit::cuda {

template <int kInstructionRows>
struct Tensor64 {
  using Number = double;
  using Sum = double;
  static constexpr bool kTall = kInstructionRows == 16, kTensorCores = true, kScaled = false,
                        kMayFollow = false;
  static constexpr const char* kName = kTall ? "f64-m16n8k4" : "f64-m8n8k4";
  static constexpr int kArchitecture = kTall ? 90 : 80;
  static constexpr unsigned kRows = 128, kColumns = 64, kStages = 4;
  static constexpr int kHalvesUnrolled = 2;

  // [4 m + 2 n + parity][the instruction's own index], for fragments m on the left, n on the right.
  using Sums = double[8][4];

  static NTKIT_DEVICE unsigned row(unsigned i, unsigned j) {
    return warp_row() + i / 4 * 16 + 2 * (thread_index() % 32 / 4) + j / 2;
  }
  static NTKIT_DEVICE unsigned column(unsigned i, unsigned j) {
    return warp_column() + i / 2 % 2 * 16 + 2 * (2 * (thread_index() % 4) + j % 2) + i % 2;
  }

  // Any order of depths will do, so long as both sides share it.
  static NTKIT_DEVICE void pack(const double (&values)[4], unsigned row, unsigned quarter,
                                std::byte* cell) {
#pragma unroll
    for (unsigned slice = 0; slice < 4; ++slice) {
      auto* first = reinterpret_cast<double*>(cell + slice * kSliceBytes);
      store_global(first + row / 2 * 8 + quarter * 2 + row % 2, values[slice]);
    }
  }

  static NTKIT_DEVICE void multiply(Shared left, Shared right, unsigned half, Sums& gram) {
    left += lane_offset(warp_row());
    right += lane_offset(warp_column());
#pragma unroll
    for (unsigned slice = 2 * half; slice < 2 * half + 2; ++slice) {
      Vector<double> a[2], b[2];
#pragma unroll
      for (unsigned f = 0; f < 2; ++f) {
        a[f] = load_shared<Vector<double>>(left + slice * kSliceBytes + f * 512);
        b[f] = load_shared<Vector<double>>(right + slice * kSliceBytes + f * 512);
      }
#pragma unroll
      for (unsigned i = 0; i < 8; ++i) {
        const double even = a[i / 4].at[0], odd = a[i / 4].at[1], other = b[i / 2 % 2].at[i % 2];
        if constexpr (kTall) {
          mma_m16n8k4(gram[i], even, odd, other);
        } else {
          mma_m8n8k4(gram[i][0], gram[i][1], even, other);
          mma_m8n8k4(gram[i][2], gram[i][3], odd, other);
        }
      }
    }
  }

 private:
  static constexpr unsigned kSliceBytes = kStripRows * 32;

  static NTKIT_DEVICE unsigned warp_row() { return thread_index() / 64 * 32; }
  static NTKIT_DEVICE unsigned warp_column() { return thread_index() / 32 % 2 * 32; }
  static NTKIT_DEVICE Shared lane_offset(unsigned first) {
    return first / kStripRows * kCellBytes + first % kStripRows * 32 + thread_index() % 32 * 16;
  }
};

}  // namespace ntkit::cuda
