// The sizes that work is cut to, and the scratch memory that each thread does it in.
#pragma once

#include <cstddef>
#include <memory>

#if __has_include(<unistd.h>)
#include <unistd.h>
#endif

#include "core/tiles.h"
#include "cpu/isa.h"

namespace ntkit::cpu {

// Packing a tile's panels costs about as much as multiplying eight rows by them.
constexpr Index kTileRows = 768;
constexpr Index kRowMultiple = 24;  // Of every instruction set's strip.

// A run of panels takes about three eighths of a core's L2 cache. A wider tile reads the left
// factors less often, but its buffers grow, so it is at most twice the usual width.
inline Index widest_tile(Scalar scalar) {
  constexpr Index kUsualCache = 512 * 1024;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  constexpr Index cache = 0;
#endif
  const Index halves = cache > 0 ? greater(lesser(2 * cache / kUsualCache, 4), 1) : 2;
  return halves * (kPanelBytes / 2) / bytes_of(scalar);
}

// Waking a thread takes about as long as a million multiply-adds. The cap is there because OpenMP
// ends the process if the system refuses it a thread.
constexpr int worthwhile_threads(double multiplies, int threads) {
  const double worth = multiplies / 1e6;
  const Index wanted = worth < threads ? static_cast<Index>(worth) : threads;
  return static_cast<int>(greater(lesser(wanted, 512), 1));
}

// Uninitialised, and aligned to a cache line for each worker.
class Workspace {
 public:
  Workspace(Index bytes, int workers)
      : lines_(divide_up(bytes, sizeof(Line))), memory_(new Line[lines_ * workers]) {}

  void* of(int worker) const { return memory_.get() + worker * lines_; }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  Index lines_;
  std::unique_ptr<Line[]> memory_;
};

}  // namespace ntkit::cpu
