#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <memory>
#include <vector>

#include "memory.h"

namespace emulator {
namespace {

constexpr std::size_t kStackBytes = 64 * 1024 + 320;  // Uneven, so stacks use different cache sets.
constexpr unsigned kMostThreads = 1024;

enum class State { ready, at_warp, at_barrier, finished };

struct Fiber {
  jmp_buf context;
  State state;
  Site site;
  WarpInstruction instruction;
  void* operands;
};

std::vector<Fiber> fibers;
jmp_buf scheduler;
const std::function<void()>* kernel;
std::string first_fault;

// Contexts only start the fibers. Switching by them costs a system call each time.
[[gnu::noinline]] void pause(State state, const Site& site) {
  Fiber& own = fibers[current_thread];
  own.state = state;
  own.site = site;
  if (_setjmp(own.context) == 0) _longjmp(scheduler, 1);
}

[[gnu::noinline]] void resume(unsigned thread) {
  current_thread = thread;
  if (_setjmp(scheduler) == 0) _longjmp(fibers[thread].context, 1);
}

void fiber_main() {
  while (true) {
    pause(State::finished, {});
    (*kernel)();
    require_no_copy_in_flight();
  }
}

[[gnu::noinline]] void start_fiber(unsigned thread) {
  static const std::unique_ptr<char[]> stacks(new char[kMostThreads * kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks.get() + thread * kStackBytes;
  context.uc_stack.ss_size = kStackBytes;
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  current_thread = thread;
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

unsigned in_order(unsigned i, unsigned count) { return settings.reversed ? count - 1 - i : i; }

bool all_at(State state, unsigned first, unsigned count) {
  for (unsigned i = first; i < first + count; ++i) {
    if (fibers[i].state != state || !(fibers[i].site == fibers[first].site)) return false;
  }
  return true;
}

void run_warp(unsigned first) {
  while (true) {
    for (unsigned lane = 0; lane < 32 && first_fault.empty(); ++lane) {
      resume(first + in_order(lane, 32));
    }
    if (!first_fault.empty() || !all_at(State::at_warp, first, 32)) break;
    void* operands[32];
    for (unsigned lane = 0; lane < 32; ++lane) operands[lane] = fibers[first + lane].operands;
    fibers[first].instruction(operands);
  }
  tally_bank_conflicts();
}

std::string describe(unsigned thread) {
  const Fiber& fiber = fibers[thread];
  return "thread " + std::to_string(thread) +
         (fiber.state == State::finished ? " has ended" : " waits at " + fiber.site.text());
}

void run_block(unsigned threads) {
  do {
    ++epoch;
    for (unsigned warp = 0; warp < threads / 32 && first_fault.empty(); ++warp) {
      run_warp(32 * in_order(warp, threads / 32));
    }
  } while (first_fault.empty() && all_at(State::at_barrier, 0, threads));
  if (!first_fault.empty() || all_at(State::finished, 0, threads)) return;
  unsigned other = 1;
  while (fibers[other].state == fibers[0].state && fibers[other].site == fibers[0].site) ++other;
  first_fault = "deadlock: " + describe(0) + ", and " + describe(other);
}

}  // namespace

std::string Site::text() const {
  const char* slash = std::strrchr(file, '/');
  return std::string(slash == nullptr ? file : slash + 1) + ":" + std::to_string(line);
}

std::string run_grid(unsigned blocks, unsigned threads, unsigned shared_bytes,
                     const std::function<void()>& body) {
  if (blocks == 0 || threads == 0 || threads % 32 != 0 || threads > kMostThreads) {
    return "invalid configuration";
  }
  kernel = &body;
  current_blocks = blocks;
  first_fault.clear();
  fibers.resize(threads);
  for (unsigned thread = 0; thread < threads; ++thread) start_fiber(thread);
  for (unsigned block = 0; block < blocks && first_fault.empty(); ++block) {
    current_block = in_order(block, blocks);
    reset_shared_memory(shared_bytes, threads);
    const std::uint64_t before = counts.tensor_products;
    run_block(threads);
    counts.tensor_blocks += counts.tensor_products > before;
  }
  return first_fault;
}

void fault(const std::string& what, const Site& site) {
  first_fault = what + " at " + site.text() + ", in thread " + std::to_string(current_thread) +
                " of block " + std::to_string(current_block);
  _longjmp(scheduler, 1);
}

void require_architecture(int oldest, const char* instruction, const Site& site) {
  if (settings.architecture < oldest)
    fault(std::string("illegal instruction ") + instruction, site);
}

void wait_at_barrier(const Site& site) { pause(State::at_barrier, site); }

void meet_warp(WarpInstruction execute, void* operands, const Site& site) {
  fibers[current_thread].instruction = execute;
  fibers[current_thread].operands = operands;
  pause(State::at_warp, site);
}

}  // namespace emulator
