// Which instruction sets were compiled in, and which of them this processor can run.
#pragma once

#include <string>
#include <vector>

#include "cpu/isa.h"

namespace ntkit::cpu {

struct BuiltIsa {
  const Isa* isa;
  bool usable;
};

// Fastest first.
const std::vector<BuiltIsa>& built_isas();

// Throws std::invalid_argument unless `name` is built and usable.
const Isa& usable_isa(const std::string& name);

}  // namespace ntkit::cpu
