// Runs numbered jobs on several threads, and stops them soon when asked.
#pragma once

#include <functional>

#include "cpu/isa.h"

namespace ntkit::cpu {

// Called on the caller's thread about every 50 ms. To stop the work, it throws.
using Poll = std::function<void()>;

// `worker` is below `threads`, and no two jobs run with the same one at once.
using Job = std::function<void(Index job, int worker, const Interrupt&)>;

// The caller is worker 0, and calls from several threads share nothing. What `poll` throws is
// rethrown once every worker has stopped; `run` must not throw.
void parallel_for(Index jobs, int threads, const Job& run, const Poll& poll);

}  // namespace ntkit::cpu
