// A periodic layer's activation and its slope, from one argument reduction.
//
// The argument s (z + bias) is rounded as the network itself would round it. Everything after
// that is in float64 for both precisions, so float32 results are all but correctly rounded, and
// arguments in the thousands (s = 30 with unit-variance weights) lose nothing.
#pragma once

#include "core/tiles.h"
#include "cpu/isa.h"
#include "cpu/vector.h"

namespace ntkit::cpu {
namespace {

constexpr int kAngles = kLanes<double>;
using Angles = Vector<double>;
using Bits = Vector<std::uint64_t, kAngles>;

// pi/2 as a sum. The first three parts have 33 bits, so their products with a count of quarter
// turns below 2^20 are exact, with or without a fused multiply-add.
constexpr double kQuarterTurn[] = {0x1.921fb544p+0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69,
                                   0x1.b839a252049c1p-104};
constexpr double kLargestReduced = 1.6e6;  // Under 2^20 quarter turns; the C library does the rest.

constexpr double inverse_factorial(int n) {
  double factorial = 1;  // Exact up to 22!.
  for (int i = 2; i <= n; ++i) factorial *= i;
  return 1 / factorial;
}

// 1/first! - x/(first + 2)! + x^2/(first + 4)! - ..., up to last!.
template <int first, int last>
NTKIT_INLINE Angles series(Angles x) {
  constexpr double coefficient = inverse_factorial(first);
  if constexpr (first == last) {
    return Angles{} + coefficient;
  } else {
    return coefficient - x * series<first + 2, last>(x);
  }
}

// sin and cos of (angle + quarters pi/2). On [-pi/4, pi/4] the first Taylor term left out is
// below 3e-18 with `order` 16, and below 2e-10 with 10.
template <int order>
NTKIT_INLINE void sincos(Angles angle, std::uint64_t quarters, Angles& sine, Angles& cosine) {
  // Adding 1.5 * 2^52 rounds to an integer and leaves it in the low bits.
  constexpr double shift = 0x1.8p52;
  const Angles shifted = angle * 0x1.45f306dc9c883p-1 + shift;  // 2/pi
  const Angles turns = shifted - shift;
  Angles r = angle;
  NTKIT_UNROLL for (int i = 0; i < 4; ++i) r -= turns * kQuarterTurn[i];

  const Angles square = r * r;
  const Bits odd = (Bits)(r - r * square * series<3, order + 1>(square));
  const Bits even = (Bits)(1.0 - square * series<2, order>(square));
  const Bits quadrant = (Bits)shifted + quarters;
  const Bits swap = (odd ^ even) & -(quadrant & 1);
  sine = (Angles)(odd ^ swap ^ ((quadrant & 2) << 62));
  cosine = (Angles)(even ^ swap ^ (((quadrant + 1) & 2) << 62));
}

// Up to kDepth entries of one row.
template <class T>
void wave_run(const Wave& wave, const T* bias, Index count, T* values, T* slopes) {
  constexpr int order = sizeof(T) == sizeof(double) ? 16 : 10;
  const T s = static_cast<T>(wave.s);
  alignas(64) T angles[kDepth], sines[kDepth], cosines[kDepth];
  int beyond = 0;
  for (Index j = 0; j < count; ++j) {
    angles[j] = s * (bias ? values[j] + bias[j] : values[j]);
    beyond |= (angles[j] > T(kLargestReduced)) | (angles[j] < T(-kLargestReduced));
  }
  for (Index j = count; j % kAngles != 0; ++j) angles[j] = 0;

  for (Index j = 0; j < count; j += kAngles) {
    Angles sine, cosine;
    sincos<order>(load<double>(angles + j), wave.cosine, sine, cosine);
    store(sines + j, __builtin_convertvector(sine, Vector<T, kAngles>));
    store(cosines + j, __builtin_convertvector(cosine, Vector<T, kAngles>));
  }
  for (Index j = 0; beyond && j < count; ++j) {
    const double angle = angles[j];
    if (__builtin_fabs(angle) <= kLargestReduced) continue;
    const double sine = __builtin_sin(angle), cosine = __builtin_cos(angle);
    sines[j] = static_cast<T>(wave.cosine ? cosine : sine);
    cosines[j] = static_cast<T>(wave.cosine ? -sine : cosine);
  }
  for (Index j = 0; j < count; ++j) values[j] = sines[j];
  for (Index j = 0; j < count; ++j) slopes[j] = s * cosines[j];
}

template <class T>
void activate(const Wave& wave) {
  const T* bias = static_cast<const T*>(wave.bias);
  for (Index i = 0; i < wave.rows; ++i) {
    for (Index j = 0; j < wave.width; j += kDepth) {
      const Index at = i * wave.width + j;
      wave_run(wave, bias ? bias + j : nullptr, lesser(kDepth, wave.width - j),
               static_cast<T*>(wave.values) + at, static_cast<T*>(wave.slopes) + at);
    }
  }
}

}  // namespace
}  // namespace ntkit::cpu
