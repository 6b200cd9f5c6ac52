// float32 on float16 tensor cores, by an error-compensated split.
//
// Packing scales each stretch of a row by a power of two, so that its largest entry is just below
// 2^15, and writes x = high + low in two halves. They hold 23 of x's 24 bits, or all down to 2^-39
// of that largest entry. Then x y = high high' + high low' + low high', to float32's precision.
// Halves run twice as fast as TF32, which has no more bits, and take half the bytes.
//
// A tensor core truncates its sums, so errors would pile up in a running total. Here it starts from
// zero for every 16 columns, takes the small products first, and its result is added outside.
// That result still falls short by about 2^-24 of itself on average, always towards zero. So every
// second one is lifted by 2^-23 as it is added, at no cost.
//
// The warps form a 2 x 4 grid of 64 x 32 parts. A cell's body is eight columns of 16-byte pieces,
// so the eight rows that ldmatrix reads together are consecutive:
//
//     body[high or low][quarter of the step][row][8 halves]
#pragma once

#include "cuda/panel.h"
#include "cuda/ptx.h"

namespace ntkit::cuda {

struct Split32 {
  using Number = float;
  using Sum = float;
  static constexpr bool kTensorCores = true, kScaled = true, kMayFollow = false;
  static constexpr const char* kName = "f32-split";
  static constexpr int kArchitecture = 80;
  static constexpr unsigned kRows = 128, kColumns = 128, kStages = 3;
  static constexpr int kHalvesUnrolled = 1;  // Given both at once, the compiler spills registers.

  // [4 m + n][the instruction's own index], for 16 rows m and 8 columns n.
  using Sums = float[16][4];

  static NTKIT_DEVICE unsigned row(unsigned i, unsigned j) {
    return warp_row() + i / 4 * 16 + thread_index() % 32 / 4 + j / 2 * 8;
  }
  static NTKIT_DEVICE unsigned column(unsigned i, unsigned j) {
    return warp_column() + i % 4 * 8 + thread_index() % 4 * 2 + j % 2;
  }

  // The biased exponent of a row's unit. Both the unit and its inverse are normal numbers.
  static NTKIT_DEVICE unsigned scale_for(float largest) {
    const unsigned exponent = to_bits(largest) >> 23;
    return exponent > 15 ? exponent - 14 : 1;
  }

  // `values` are already in their row's unit.
  static NTKIT_DEVICE void pack(const float (&values)[8], unsigned row, unsigned quarter,
                                std::byte* cell) {
    Piece high = {}, low = {};
#pragma unroll
    for (unsigned i = 0; i < 8; ++i) {
      const std::uint16_t leading = to_half(values[i]);
      high.at[i / 2] |= std::uint32_t{leading} << i % 2 * 16;
      low.at[i / 2] |= std::uint32_t{to_half(values[i] - from_half(leading))} << i % 2 * 16;
    }
    cell += quarter * kQuarterBytes + row * 16;
    store_global(reinterpret_cast<Piece*>(cell), high);
    store_global(reinterpret_cast<Piece*>(cell + kLowAt), low);
  }

  static NTKIT_DEVICE void multiply(Shared left, Shared right, unsigned half, Sums& gram) {
    // One load on the left is a whole A: rows 0-7 and 8-15 of one quarter, then of the next. One
    // on the right is two Bs: eight rows of both quarters, high, then low.
    const unsigned lane = thread_index() % 32;
    left += piece_of(warp_row() + lane % 16) + (2 * half + lane / 16) * kQuarterBytes;
    right += piece_of(warp_column() + lane % 8) + (2 * half + lane / 8 % 2) * kQuarterBytes +
             lane / 16 * kLowAt;
    const float lift = half == 0 ? 1.f : 0x1.000002p0f;
    Piece b[4];
#pragma unroll
    for (unsigned n = 0; n < 4; ++n) b[n] = load_matrices(right + n * 8 * 16);
#pragma unroll
    for (unsigned m = 0; m < 4; ++m) {
      const Piece low = load_matrices(left + m * 16 * 16 + kLowAt);
      const Piece high = load_matrices(left + m * 16 * 16);
#pragma unroll
      for (unsigned n = 0; n < 4; ++n) {
        float part[4] = {};
        mma_m16n8k16(part, low, b[n].at[0], b[n].at[1]);
        mma_m16n8k16(part, high, b[n].at[2], b[n].at[3]);
        mma_m16n8k16(part, high, b[n].at[0], b[n].at[1]);
#pragma unroll
        for (unsigned j = 0; j < 4; ++j)
          gram[4 * m + n][j] = multiply_add(part[j], lift, gram[4 * m + n][j]);
      }
    }
  }

  // Exact. One unit after the other, because their product alone could underflow. Neither step can
  // overflow, since a factor whose own Gram would is refused before it gets here.
  static NTKIT_DEVICE void unscale(Shared left, Shared right, Sums& gram) {
#pragma unroll
    for (unsigned e = 0; e < 64; ++e) {
      const unsigned i = e / 4, j = e % 4;
      gram[i][j] =
          gram[i][j] * unit(left, warp_row(), row(i, j)) * unit(right, warp_column(), column(i, j));
    }
  }

 private:
  static constexpr unsigned kQuarterBytes = kStripRows * 16, kLowAt = 4 * kQuarterBytes;

  static NTKIT_DEVICE unsigned warp_row() { return thread_index() / 128 * 64; }
  static NTKIT_DEVICE unsigned warp_column() { return thread_index() / 32 % 4 * 32; }
  static NTKIT_DEVICE Shared piece_of(unsigned row) {
    return row / kStripRows * kCellBytes + row % kStripRows * 16;
  }
  // `row` is in the same strip as `first`.
  static NTKIT_DEVICE float unit(Shared cells, unsigned first, unsigned row) {
    const Shared scales = cells + first / kStripRows * (kCellBytes - kStripRows) + kScalesAt;
    return from_bits(std::uint32_t{load_shared<std::uint8_t>(scales + row)} << 23);
  }
};

}  // namespace ntkit::cuda
