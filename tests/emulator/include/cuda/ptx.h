// Stands in for csrc/cuda/ptx.h, which says what each function means.
#pragma once

#include <cmath>
#include <cstring>

#include "cuda/words.h"
#include "machine.h"
#include "memory.h"
#include "tensor_core.h"

#define NTKIT_DEVICE inline

namespace ntkit::cuda {

inline int architecture() { return emulator::settings.architecture; }
inline void trap(EMULATOR_SITE) { emulator::fault("trap", site); }

inline unsigned thread_index() { return emulator::current_thread; }
inline unsigned block_index() { return emulator::current_block; }
inline unsigned blocks_launched() { return emulator::current_blocks; }
inline void barrier(EMULATOR_SITE) { emulator::wait_at_barrier(site); }

// Only the mutated build, which the emulator's own tests make, calls this.
inline bool planted(const char* fault) { return emulator::settings.planted == fault; }

template <class T>
T load_shared(Shared at, EMULATOR_SITE) {
  T value;
  std::memcpy(&value, emulator::read_shared(at, sizeof value, site), sizeof value);
  return value;
}
template <class T>
void store_shared(Shared at, const T& value, EMULATOR_SITE) {
  std::memcpy(emulator::write_shared(at, sizeof value, site), &value, sizeof value);
}
template <class T>
T load_global(const T* from, EMULATOR_SITE) {
  emulator::check_global(from, sizeof(T), alignof(T), false, site);
  return *from;
}
template <class T>
void store_global(T* to, const T& value, EMULATOR_SITE) {
  emulator::check_global(to, sizeof(T), alignof(T), true, site);
  *to = value;
}
template <class T>
void store_streaming(bool wanted, T* to, T value, EMULATOR_SITE) {
  if (!wanted) return;
  store_global(to, value, site);
  ++emulator::counts.results_stored;
}

inline void copy_async(bool wanted, Shared to, const Piece* from, EMULATOR_SITE) {
  emulator::require_architecture(80, "cp.async", site);
  if (wanted) emulator::begin_copy(to, from, site);
}
inline void commit_copies(EMULATOR_SITE) {
  emulator::require_architecture(80, "cp.async.commit_group", site);
  emulator::commit_copies();
}
template <int kPending>
void wait_for_copies(EMULATOR_SITE) {
  emulator::require_architecture(80, "cp.async.wait_group", site);
  emulator::land_copies(kPending);
}

inline Piece load_matrices(Shared row, EMULATOR_SITE) {
  emulator::LoadMatrices operands;
  std::memcpy(operands.row, emulator::read_shared(row, 16, site), 16);
  emulator::meet_warp(emulator::ldmatrix_x4, &operands, site);
  Piece held;
  std::memcpy(&held, operands.held, 16);
  return held;
}

inline void mma_m8n8k4(double& c0, double& c1, double a, double b, EMULATOR_SITE) {
  emulator::require_architecture(80, "mma.m8n8k4", site);
  emulator::MmaDouble operands{{a}, b, {c0, c1}};
  emulator::meet_warp(emulator::mma_m8n8k4, &operands, site);
  c0 = operands.c[0];
  c1 = operands.c[1];
}

inline void mma_m16n8k4(double (&c)[4], double a0, double a1, double b, EMULATOR_SITE) {
  emulator::require_architecture(90, "mma.m16n8k4", site);
  emulator::MmaDouble operands{{a0, a1}, b, {c[0], c[1], c[2], c[3]}};
  emulator::meet_warp(emulator::mma_m16n8k4, &operands, site);
  std::memcpy(c, operands.c, sizeof c);
}

inline void mma_m16n8k16(float (&c)[4], const Piece& a, std::uint32_t b0, std::uint32_t b1,
                         EMULATOR_SITE) {
  emulator::require_architecture(80, "mma.m16n8k16", site);
  emulator::MmaHalf operands;
  std::memcpy(operands.a, &a, 16);
  std::memcpy(operands.b, &b0, 4);
  std::memcpy(operands.b + 2, &b1, 4);
  std::memcpy(operands.c, c, sizeof c);
  emulator::meet_warp(emulator::mma_m16n8k16, &operands, site);
  std::memcpy(c, operands.c, sizeof c);
}

inline std::uint16_t to_half(float value) { return emulator::round_to_half(value); }
inline float from_half(std::uint16_t half) { return emulator::widen_half(half); }
inline std::uint32_t to_bits(float value) {
  std::uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return bits;
}
inline float from_bits(std::uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

template <class T>
T multiply_add(T a, T b, T c) {
  ++emulator::counts.plain_products;
  return std::fma(a, b, c);
}
inline float square_root(float value) { return std::sqrt(value); }

template <class T>
void sine_and_cosine(T u, T& sine, T& cosine) {
  sine = std::sin(u);
  cosine = std::cos(u);
}

}  // namespace ntkit::cuda
