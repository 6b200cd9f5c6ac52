// Compiled once for each instruction set, with that set's flags and register tile (see
// CMakeLists.txt). Everything but the table has internal linkage, and the headers below use no
// library template: the linker would keep one copy of it, perhaps with instructions that the
// user's processor lacks.
#include "cpu/isa.h"

#include "cpu/fused_tile.h"
#include "cpu/gradient_tile.h"
#include "cpu/outer_runs.h"
#include "cpu/sincos.h"

#define NTKIT_QUOTED(name) #name
#define NTKIT_NAME(name) NTKIT_QUOTED(name)

namespace ntkit::cpu {
namespace {

template <class T>
constexpr Kernels kKernels{kPanelColumns<T>, scratch_bytes<T>, assemble_tile<T>, activate<T>,
                           pull_run<T>,      push_run<T>,      gradient_tile<T>};

}  // namespace

extern const Isa NTKIT_ISA;
const Isa NTKIT_ISA{NTKIT_NAME(NTKIT_ISA), kKernels<float>, kKernels<double>};

}  // namespace ntkit::cpu
