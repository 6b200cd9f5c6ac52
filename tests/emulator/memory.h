// Checked memory: bounds and alignment everywhere, and in shared memory also races, copies that
// have not landed, and bank conflicts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "machine.h"

namespace emulator {

// The only global memory that a kernel may touch.
struct Region {
  std::uintptr_t begin, end;
  bool writable;
};
inline std::vector<Region> regions;

struct Counts {
  std::uint64_t results_stored = 0;
  // Multiply-adds on tensor cores and outside them, and the blocks that used a tensor core.
  std::uint64_t tensor_products = 0, plain_products = 0, tensor_blocks = 0;
  // By site: requests of a warp, and the passes that they needed beyond the fewest possible.
  std::map<std::string, std::pair<std::uint64_t, std::uint64_t>> banks;
};
inline Counts counts;

void check_global(const void* address, std::size_t bytes, std::size_t alignment, bool write,
                  const Site& site);

// Fills it with NaN.
void reset_shared_memory(unsigned bytes, unsigned threads);
const std::byte* read_shared(std::uint32_t at, unsigned bytes, const Site& site);
std::byte* write_shared(std::uint32_t at, unsigned bytes, const Site& site);

// A copy lands at the last moment that the hardware allows: at the wait that covers it.
void begin_copy(std::uint32_t to, const void* from, const Site& site);
void commit_copies();
void land_copies(unsigned pending);
void require_no_copy_in_flight();

// For the accesses of the warp that has just run.
void tally_bank_conflicts();

}  // namespace emulator
