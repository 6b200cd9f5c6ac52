#include "tensor_core.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "memory.h"

namespace emulator {
namespace {

// Calls `visit(operands, groupID, threadID_in_group)` for each lane.
template <class Operands, class Visit>
void each_lane(void* const* lanes, const Visit& visit) {
  for (int lane = 0; lane < 32; ++lane)
    visit(*static_cast<Operands*>(lanes[lane]), lane >> 2, lane % 4);
}

// Calls `visit(c_i, row, column)` for each accumulator. All three shapes share this formula.
template <class Operands, class Visit>
void each_accumulator(void* const* lanes, int count, const char* name, const Visit& visit) {
  const int twist = settings.scrambled == name;
  each_lane<Operands>(lanes, [&](Operands& own, int group, int thread) {
    for (int i = 0; i < count; ++i) {
      visit(own.c[i], i < 2 ? group : group + 8, thread * 2 + ((i & 1) ^ twist));
    }
  });
}

void mma_double(void* const* lanes, int rows, const char* name) {
  counts.tensor_products += rows * 8 * 4;
  double a[16][4], b[4][8];
  each_lane<MmaDouble>(lanes, [&](const MmaDouble& own, int group, int thread) {
    a[group][thread] = own.a[0];
    a[group + 8][thread] = own.a[1];
    b[thread][group] = own.b;
  });
  each_accumulator<MmaDouble>(lanes, rows / 4, name, [&](double& c, int row, int column) {
    for (int k = 0; k < 4; ++k) c = std::fma(a[row][k], b[k][column], c);
  });
}

template <class To, class From>
To reinterpret(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

float power_of_two(int exponent) { return reinterpret<float>((exponent + 127) << 23); }

// A row of A or a column of B.
struct Halves {
  float value[16];
  std::int16_t exponent[16];

  void set(int k, std::uint16_t half) {
    value[k] = widen_half(half);
    exponent[k] =
        static_cast<std::int16_t>(value[k] == 0 ? -60 : std::max(half >> 10 & 31, 1) - 15);
  }
};

// A float16 tensor core is no chain of IEEE additions. It multiplies `kCount` pairs exactly, aligns
// the products and c to the largest exponent, cuts each off `kBits` below it, adds them, and cuts
// the sum to float32. Khattak and Mikaitis (arXiv:2512.07004) measured 16 pairs and 25 bits on an
// H100, and 8 pairs and 24 bits on an A100.
template <int kCount, int kBits>
float truncating_sum(const Halves& a, const Halves& b, float c) {
  for (int first = 0; first < 16; first += kCount) {
    auto top = static_cast<std::int16_t>(std::max((reinterpret<int>(c) >> 23 & 255) - 127, -60));
    for (int k = first; k < first + kCount; ++k) {
      top = std::max(top, static_cast<std::int16_t>(a.exponent[k] + b.exponent[k]));
    }
    if (top > 60) return NAN;
    const float up = power_of_two(kBits - top);
    int products = 0;  // Each is below 2^(kBits + 2).
    for (int k = first; k < first + kCount; ++k) {
      products += static_cast<int>(a.value[k] * b.value[k] * up);
    }
    const double sum = static_cast<double>(products) + static_cast<int>(c * up);
    const auto cut = reinterpret<double>(reinterpret<std::uint64_t>(sum) >> 29 << 29);
    c = static_cast<float>(cut) * power_of_two(top - kBits);
  }
  return c;
}

}  // namespace

void ldmatrix_x4(void* const* lanes) {
  each_lane<LoadMatrices>(lanes, [&](LoadMatrices& own, int group, int thread) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto& source = *static_cast<const LoadMatrices*>(lanes[8 * matrix + group]);
      std::copy_n(source.row + 2 * thread, 2, own.held[matrix]);
    }
  });
}

void mma_m8n8k4(void* const* lanes) { mma_double(lanes, 8, "m8n8k4"); }
void mma_m16n8k4(void* const* lanes) { mma_double(lanes, 16, "m16n8k4"); }

void mma_m16n8k16(void* const* lanes) {
  counts.tensor_products += 16 * 8 * 16;
  bool finite = true;
  unsigned left_bits = 0, right_bits = 0;
  each_lane<MmaHalf>(lanes, [&](const MmaHalf& own, int, int) {
    for (const std::uint16_t half : own.a) left_bits |= half, finite &= (half & 0x7c00) != 0x7c00;
    for (const std::uint16_t half : own.b) right_bits |= half, finite &= (half & 0x7c00) != 0x7c00;
  });
  // Most of a small test's tile is padding, which adds nothing.
  if (finite && (left_bits == 0 || right_bits == 0)) return;

  Halves a[16], b[8];
  each_lane<MmaHalf>(lanes, [&](const MmaHalf& own, int group, int thread) {
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row].set(thread * 2 + (i & 1) + (i < 4 ? 0 : 8), own.a[i]);
    }
    for (int i = 0; i < 4; ++i) b[group].set(thread * 2 + (i & 1) + (i < 2 ? 0 : 8), own.b[i]);
  });
  const auto sum = settings.capability >= 90 ? truncating_sum<16, 25> : truncating_sum<8, 24>;
  each_accumulator<MmaHalf>(lanes, 4, "m16n8k16", [&](float& c, int row, int column) {
    c = finite ? sum(a[row], b[column], c) : NAN;  // Sound factors never lead to either.
  });
}

std::uint16_t round_to_half(float value) {
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::fabs(value);
  if (!(size < 65520))
    return static_cast<std::uint16_t>(sign | (std::isnan(size) ? 0x7e00 : 0x7c00));
  const int exponent = std::max((reinterpret<int>(size) >> 23) - 127, -14);
  const auto digits = static_cast<int>(std::lrint(size * power_of_two(10 - exponent)));
  return static_cast<std::uint16_t>(sign | (((exponent + 14) << 10) + digits));
}

float widen_half(std::uint16_t half) {
  const int field = half >> 10 & 31, fraction = half & 1023;
  const float size = field == 31 ? (fraction == 0 ? INFINITY : NAN)
                                 : static_cast<float>(fraction + (field == 0 ? 0 : 1024)) *
                                       power_of_two(std::max(field, 1) - 25);
  return reinterpret<float>(reinterpret<std::uint32_t>(size) | std::uint32_t{half} >> 15 << 31);
}

}  // namespace emulator
