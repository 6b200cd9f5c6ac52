// Plans the tiles of a product and hands them to threads.
#pragma once

#include <functional>

#include "cpu/isa.h"

namespace ntkit::cpu {

// Told the share of the work that is done, about every 50 ms, on the caller's thread. To stop the
// work, it throws.
using Progress = std::function<void(double done)>;

// Throws std::invalid_argument if the terms do not fit the result. Each entry is summed in an
// order that the shapes alone decide, so `threads` changes no bit.
void assemble(const Isa& isa, const Product& product, int threads, const Progress& progress);

}  // namespace ntkit::cpu
