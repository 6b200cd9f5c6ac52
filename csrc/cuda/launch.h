// The CUDA kernels, for callers that know nothing of CUDA. No call allocates device memory or waits
// for the device. A failure of the runtime throws std::runtime_error.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cuda/plan.h"

namespace ntkit::cuda {

// Where work is queued. The device is left as the calling thread's current one.
struct Queue {
  int device;
  std::uintptr_t stream;
};

struct Workspace {
  std::byte* data;  // On the device, aligned to 16 bytes, and the call's own until it has run.
  Index bytes;
};

std::vector<PolicyTraits> built_policies();
int runtime_version();  // 13000 for CUDA 13.0.
Device describe_device(int index);

Plan plan_product(const Method& method, const Product& product);

// Queues the whole product: its table, its survey if it has several passes, and then each pass.
void assemble(const Method& method, const Product& product, const Workspace& workspace,
              const Queue& queue);

void cosine_pass(const CosineArguments& arguments, Scalar scalar, const Queue& queue);

}  // namespace ntkit::cuda
