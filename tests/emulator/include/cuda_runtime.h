// The part of the CUDA runtime that csrc/cuda/launch.cu calls, with the real one's limits. It has
// no call that allocates or synchronises, so a use of one would not compile.
#pragma once

#include <cstdint>
#include <cstdio>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "machine.h"

#define CUDART_VERSION 13000
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

namespace emulator {

constexpr int kDevices = 2;

struct Runtime {
  int device = 0;
  std::string error;
  std::map<std::pair<int, std::uintptr_t>, int> shared_allowed;     // By device and kernel.
  std::vector<std::tuple<int, std::uintptr_t, unsigned>> launches;  // Device, stream, blocks.
};
inline Runtime runtime;

}  // namespace emulator

enum cudaError_t { cudaSuccess, cudaErrorUnknown };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct CUstream_st*;

struct dim3 {
  explicit dim3(unsigned length) : x(length) {}
  unsigned x;
};
struct cudaDeviceProp {
  char name[256];
  int major, minor;
  std::size_t sharedMemPerBlockOptin;
  int multiProcessorCount;
};
struct cudaFuncAttributes {
  int ptxVersion;
};

inline cudaError_t cuda_outcome(const std::string& error) {
  if (error.empty()) return cudaSuccess;
  emulator::runtime.error = error;
  return cudaErrorUnknown;
}

inline const char* cudaGetErrorString(cudaError_t) { return emulator::runtime.error.c_str(); }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }

inline cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= emulator::kDevices) return cuda_outcome("invalid device ordinal");
  emulator::runtime.device = device;
  return cudaSuccess;
}

inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  const emulator::Settings& card = emulator::settings;
  *properties = {"emulator", card.capability / 10, card.capability % 10, card.shared_limit,
                 card.multiprocessors};
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = emulator::settings.architecture;
  const bool runs = emulator::settings.architecture <= emulator::settings.capability;
  return cuda_outcome(runs ? "" : "no kernel image is available for execution on the device");
}

template <class Kernel>
int& cuda_shared_allowed(Kernel* kernel) {
  const std::pair key(emulator::runtime.device, reinterpret_cast<std::uintptr_t>(kernel));
  return emulator::runtime.shared_allowed.try_emplace(key, 48 * 1024).first->second;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  if (static_cast<unsigned>(bytes) > emulator::settings.shared_limit) {
    return cuda_outcome("invalid argument");
  }
  cuda_shared_allowed(kernel) = bytes;
  return cudaSuccess;
}

template <class Arguments>
Arguments cuda_arguments(void (*)(Arguments), void** pointers) {
  return *static_cast<const Arguments*>(pointers[0]);
}

// With `const`, as in CUDA 11.8 to 12.5.
template <class Kernel>
cudaError_t cudaLaunchKernel(const Kernel* kernel, dim3 grid, dim3 block, void** pointers,
                             unsigned shared_bytes, cudaStream_t stream) {
  if (static_cast<int>(shared_bytes) > cuda_shared_allowed(kernel)) {
    return cuda_outcome("invalid argument");
  }
  emulator::runtime.launches.emplace_back(emulator::runtime.device,
                                          reinterpret_cast<std::uintptr_t>(stream), grid.x);
  const auto arguments = cuda_arguments(kernel, pointers);
  return cuda_outcome(
      emulator::run_grid(grid.x, block.x, shared_bytes, [&] { kernel(arguments); }));
}
