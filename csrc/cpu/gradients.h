// Each sample's gradient of a weight that the sample uses at many positions, written out.
#pragma once

#include "cpu/parallel.h"

namespace ntkit::cpu {

// Writes the matrix of each of the `samples`. One thread owns an entry, so the thread count changes
// no bit. Both factors have the matrices' precision, and at least one position.
void write_gradients(const Isa& isa, const Gradients& gradients, Index samples, int threads,
                     const Poll& poll);

}  // namespace ntkit::cpu
