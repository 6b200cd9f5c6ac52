// Where threads come from.
#pragma once

namespace ntkit::cpu {

// Calls `body(context)` once on the caller's thread and once on each of up to `threads` - 1
// others, and returns when all have. `body` must not throw.
void run_together(int threads, void (*body)(void*), void* context);

}  // namespace ntkit::cpu
