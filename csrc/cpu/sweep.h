// The factors of a chain of cosine or sine layers, forward and back, in one parallel pass.
#pragma once

#include <vector>

#include "cpu/parallel.h"

namespace ntkit::cpu {

// Everything but the weight is contiguous, and of the chain's scalar type.
struct ChainLayer {
  Factor weight;     // A row for each unit.
  const void* bias;  // A number for each unit, or null.
  double s;          // The last layer is linear: it has no use for this, `cosine` or `backprops`.
  bool cosine;
  void* values;     // Out: (samples, units), the next layer's features or the network's output.
  void* backprops;  // Out: (samples, outputs, units).
};

struct Chain {
  const void* x;  // (samples, the first weight's width)
  Scalar scalar;
  Index samples;
  std::vector<ChainLayer> layers;  // At least one; each as wide as the one before has units.
};

// A thread takes a block of samples through every layer, so the block stays in its cache. A
// sample's factors do not depend on the thread count or on the other samples.
void sweep(const Isa& isa, const Chain& chain, int threads, const Poll& poll);

}  // namespace ntkit::cpu
