#include "cpu/dispatch.h"

#include <stdexcept>

namespace ntkit::cpu {

extern const Isa avx512, avx2, neon, baseline;

const std::vector<BuiltIsa>& built_isas() {
  // __builtin_cpu_supports also checks that the operating system saves the wider registers.
  static const std::vector<BuiltIsa> isas{
#ifdef NTKIT_HAS_AVX512
      {&avx512, __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("fma")},
#endif
#ifdef NTKIT_HAS_AVX2
      {&avx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")},
#endif
#ifdef NTKIT_HAS_NEON
      {&neon, true},  // Part of every 64-bit Arm processor.
#endif
      {&baseline, true},
  };
  return isas;
}

const Isa& usable_isa(const std::string& name) {
  for (const BuiltIsa& built : built_isas()) {
    if (built.usable && name == built.isa->name) return *built.isa;
  }
  throw std::invalid_argument("instruction set '" + name + "' cannot run here");
}

}  // namespace ntkit::cpu
