// A GPU on the host: one fiber for each thread of a block, and one block at a time.
//
// A warp runs as far as it can before the next one starts, so warps drift as far apart as barriers
// allow. An instruction of the whole warp is a meeting of its 32 fibers.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

// A place in the kernels' source.
struct Site {
  const char* file;
  int line;
  std::string text() const;
  bool operator==(const Site& other) const { return line == other.line && file == other.file; }
};
#define EMULATOR_SITE ::emulator::Site site = {__builtin_FILE(), __builtin_LINE()}

struct Settings {
  int capability = 90, architecture = 90;
  unsigned shared_limit = 227 * 1024;
  bool reversed = false;  // Blocks, warps and lanes run last to first.
  std::string scrambled;  // This instruction lays out its result otherwise than documented.
  std::string planted;    // The fault that a mutated build switches on.
  bool count_banks = false;
  int multiprocessors = 132;
};
inline Settings settings;

inline unsigned current_thread, current_block, current_blocks;
inline std::uint64_t epoch;  // Changes at every barrier, and with every block.

// Runs `body` in every thread of every block. Returns the first fault, or an empty string.
std::string run_grid(unsigned blocks, unsigned threads, unsigned shared_bytes,
                     const std::function<void()>& body);

// The rest is called from device code.

[[noreturn]] void fault(const std::string& what, const Site& site);
void require_architecture(int oldest, const char* instruction, const Site& site);
void wait_at_barrier(const Site& site);

// `execute` is called once, with every lane's `operands`, when all 32 have arrived.
using WarpInstruction = void (*)(void* const* operands);
void meet_warp(WarpInstruction execute, void* operands, const Site& site);

}  // namespace emulator
