// Compiler vector types at the width of the instruction set being compiled.
#pragma once

#include "core/terms.h"

#define NTKIT_UNROLL _Pragma("GCC unroll 32")
#define NTKIT_INLINE inline __attribute__((always_inline))

namespace ntkit::cpu {
namespace {

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T>
constexpr int kLanes = NTKIT_VECTOR_BYTES / sizeof(T);

// Numbers in a cache line.
template <class T>
constexpr int kLine = 64 / sizeof(T);

template <class T, int Lanes = kLanes<T>>
using Vector = typename VectorOf<T, Lanes>::Type;

// Reads `Lanes` numbers at any alignment and converts them to T.
template <class T, int Lanes = kLanes<T>, class Source>
NTKIT_INLINE Vector<T, Lanes> load(const Source* from) {
  Vector<Source, Lanes> value;
  __builtin_memcpy(&value, from, sizeof value);
  return __builtin_convertvector(value, Vector<T, Lanes>);
}

template <class T, class V>
NTKIT_INLINE void store(T* to, V value) {
  static_assert(sizeof(value[0]) == sizeof(T), "store does not convert");
  __builtin_memcpy(to, &value, sizeof value);
}

// The side of the squares that `transpose` turns: 16 bytes, which every instruction set shuffles
// in one step.
template <class T>
constexpr int kSquare = 16 / sizeof(T);

#ifdef __clang__
#define NTKIT_SHUFFLE(Mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define NTKIT_SHUFFLE(Mask, a, b, ...) __builtin_shuffle(a, b, Mask{__VA_ARGS__})
#endif

NTKIT_INLINE void transpose(Vector<double, 2> (&rows)[2]) {
  using Mask [[maybe_unused]] = Vector<std::int64_t, 2>;
  const auto first = NTKIT_SHUFFLE(Mask, rows[0], rows[1], 0, 2);
  rows[1] = NTKIT_SHUFFLE(Mask, rows[0], rows[1], 1, 3);
  rows[0] = first;
}

NTKIT_INLINE void transpose(Vector<float, 4> (&rows)[4]) {
  using Mask [[maybe_unused]] = Vector<std::int32_t, 4>;
  const auto low01 = NTKIT_SHUFFLE(Mask, rows[0], rows[1], 0, 4, 1, 5);
  const auto low23 = NTKIT_SHUFFLE(Mask, rows[2], rows[3], 0, 4, 1, 5);
  const auto high01 = NTKIT_SHUFFLE(Mask, rows[0], rows[1], 2, 6, 3, 7);
  const auto high23 = NTKIT_SHUFFLE(Mask, rows[2], rows[3], 2, 6, 3, 7);
  rows[0] = NTKIT_SHUFFLE(Mask, low01, low23, 0, 1, 4, 5);
  rows[1] = NTKIT_SHUFFLE(Mask, low01, low23, 2, 3, 6, 7);
  rows[2] = NTKIT_SHUFFLE(Mask, high01, high23, 0, 1, 4, 5);
  rows[3] = NTKIT_SHUFFLE(Mask, high01, high23, 2, 3, 6, 7);
}

}  // namespace
}  // namespace ntkit::cpu
