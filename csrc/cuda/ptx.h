// Everything that device code asks of the hardware: all PTX, every memory access, and the thread's
// own position. The emulator in tests/ replaces this one header, and runs the others unchanged.
//
// Sections are those of NVIDIA's PTX ISA, by title; the numbers move between releases. In the
// fragment layouts, g is the ISA's groupID (lane / 4) and t its threadID_in_group (lane % 4).
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/words.h"

#define NTKIT_DEVICE __device__ __forceinline__

#ifdef __CUDA_ARCH__
#define NTKIT_ARCHITECTURE (__CUDA_ARCH__ / 10)
#else
#define NTKIT_ARCHITECTURE 0
#endif

// An instruction that the target lacks is a trap there. The planner never launches such a kernel.
#if NTKIT_ARCHITECTURE >= 80
#define NTKIT_SM80(...) asm volatile(__VA_ARGS__)
#else
#define NTKIT_SM80(...) __trap()
#endif
#if NTKIT_ARCHITECTURE >= 90
#define NTKIT_SM90(...) asm volatile(__VA_ARGS__)
#else
#define NTKIT_SM90(...) __trap()
#endif

namespace ntkit::cuda {

// What this code is being compiled for: 75 for sm_75.
NTKIT_DEVICE int architecture() { return NTKIT_ARCHITECTURE; }
NTKIT_DEVICE void trap() { __trap(); }

NTKIT_DEVICE unsigned thread_index() { return threadIdx.x; }
// Read anew at each call, so that what follows from it can be recomputed and need not be held.
NTKIT_DEVICE unsigned block_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}
NTKIT_DEVICE unsigned blocks_launched() { return gridDim.x; }
NTKIT_DEVICE void barrier() { __syncthreads(); }

NTKIT_DEVICE std::byte* shared_pointer(Shared at) {
  extern __shared__ __align__(128) std::byte memory[];
  return memory + at;
}
NTKIT_DEVICE std::uint32_t shared_address(Shared at) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared_pointer(at)));
}

template <class T>
NTKIT_DEVICE T load_shared(Shared at) {
  return *reinterpret_cast<const T*>(shared_pointer(at));
}
template <class T>
NTKIT_DEVICE void store_shared(Shared at, const T& value) {
  *reinterpret_cast<T*>(shared_pointer(at)) = value;
}
template <class T>
NTKIT_DEVICE T load_global(const T* from) {
  return *from;
}
template <class T>
NTKIT_DEVICE void store_global(T* to, const T& value) {
  *to = value;
}
// For what will not be read again: it is evicted from L2 first ("Cache Operators", st.cs). Given a
// branch instead of a predicate, the compiler moves the loads inside it, and waits for each.
NTKIT_DEVICE void store_streaming(bool wanted, float* to, float value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cs.f32 [%1], %2; }" ::"r"(int{wanted}),
      "l"(__cvta_generic_to_global(to)), "f"(value));
}
NTKIT_DEVICE void store_streaming(bool wanted, double* to, double value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cs.f64 [%1], %2; }" ::"r"(int{wanted}),
      "l"(__cvta_generic_to_global(to)), "d"(value));
}

// "Data Movement and Conversion Instructions: cp.async". Both addresses are multiples of 16. A
// predicate, because a branch would keep the compiler from mixing copies with arithmetic.
NTKIT_DEVICE void copy_async([[maybe_unused]] bool wanted, [[maybe_unused]] Shared to,
                             [[maybe_unused]] const Piece* from) {
  NTKIT_SM80(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16; }" ::"r"(
          int{wanted}),
      "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)) : "memory");
}
// "cp.async.commit_group": this thread's copies since the last commit, even none, become a group.
NTKIT_DEVICE void commit_copies() { NTKIT_SM80("cp.async.commit_group;" :: : "memory"); }
// "cp.async.wait_group": all but this thread's latest `kPending` groups have landed. Other threads
// see them only after a barrier.
template <int kPending>
NTKIT_DEVICE void wait_for_copies() {
  NTKIT_SM80("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// "Warp-level matrix load instruction: ldmatrix". Lane l gives the address of row l % 8 of matrix
// l / 8, eight halves. Register j receives elements 2t and 2t + 1 of row g of matrix j.
NTKIT_DEVICE Piece load_matrices(Shared row) {
  Piece r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.at[0]), "=r"(r.at[1]), "=r"(r.at[2]), "=r"(r.at[3])
               : "r"(shared_address(row))
               : "memory");
  return r;
}

// "Matrix Fragments for mma.m8n8k4 with .f64 floating point type" (9.7.14.5.2).
//   a = A[g][t]    b = B[t][g]    c0, c1 = C[g][2t], C[g][2t + 1]
NTKIT_DEVICE void mma_m8n8k4([[maybe_unused]] double& c0, [[maybe_unused]] double& c1,
                             [[maybe_unused]] double a, [[maybe_unused]] double b) {
  NTKIT_SM80(
      "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+d"(c0),
      "+d"(c1) : "d"(a), "d"(b));
}

// "Matrix Fragments for mma.m16n8k4" (9.7.14.5.6), .f64.
//   a0, a1 = A[g][t], A[g + 8][t]    b = B[t][g]    c[i] = C[g + 8 (i / 2)][2t + i % 2]
NTKIT_DEVICE void mma_m16n8k4([[maybe_unused]] double (&c)[4], [[maybe_unused]] double a0,
                              [[maybe_unused]] double a1, [[maybe_unused]] double b) {
  NTKIT_SM90(
      "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" : "+d"(c[0]),
      "+d"(c[1]), "+d"(c[2]), "+d"(c[3]) : "d"(a0), "d"(a1), "d"(b));
}

// "Matrix Fragments for mma.m16n8k16 with floating point type" (9.7.14.5.8), .f16 into .f32. Each
// register holds the half at the k shown, and above it the one at k + 1.
//   a[j] = A[g + 8 (j % 2)][2t + 8 (j / 2)]    b0, b1 = B[2t][g], B[2t + 8][g]    c as above
NTKIT_DEVICE void mma_m16n8k16([[maybe_unused]] float (&c)[4], [[maybe_unused]] const Piece& a,
                               [[maybe_unused]] std::uint32_t b0,
                               [[maybe_unused]] std::uint32_t b1) {
  NTKIT_SM80(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c[0]),
      "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]),
      "r"(b0), "r"(b1));
}

// "Data Movement and Conversion Instructions: cvt". To nearest, and subnormals are kept.
NTKIT_DEVICE std::uint16_t to_half(float value) {
  std::uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}
NTKIT_DEVICE float from_half(std::uint16_t half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}
NTKIT_DEVICE std::uint32_t to_bits(float value) { return __float_as_uint(value); }
NTKIT_DEVICE float from_bits(std::uint32_t bits) { return __uint_as_float(bits); }

NTKIT_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
NTKIT_DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
NTKIT_DEVICE float square_root(float value) { return sqrtf(value); }

// The library functions, with full argument reduction: never build with --use_fast_math.
NTKIT_DEVICE void sine_and_cosine(float u, float& sine, float& cosine) {
  sincosf(u, &sine, &cosine);
}
NTKIT_DEVICE void sine_and_cosine(double u, double& sine, double& cosine) {
  sincos(u, &sine, &cosine);
}

}  // namespace ntkit::cuda
