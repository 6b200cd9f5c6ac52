// A second module in the emulated extension's file, by which tests set up and question the machine.
#include <cuda_runtime.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda/order.h"
#include "memory.h"
#include "tensor_core.h"

namespace py = pybind11;
using namespace emulator;

namespace {

void configure(int capability, int architecture, unsigned shared_limit, bool reversed,
               const std::string& scrambled, const std::string& planted, bool count_banks,
               int multiprocessors) {
  settings = {capability, architecture, shared_limit, reversed,
              scrambled,  planted,      count_banks,  multiprocessors};
  runtime = {};
  counts = {};
}

void allow(const std::vector<std::tuple<std::uintptr_t, std::uintptr_t, bool>>& spans) {
  regions.clear();
  for (const auto& [begin, end, writable] : spans) regions.push_back({begin, end, writable});
}

// The order of results far too large to emulate.
std::vector<std::tuple<long, long, long, long>> tiles(long rows, long columns, long tile_rows,
                                                      long tile_columns, bool symmetric) {
  const ntkit::TileGrid grid{rows, columns, tile_rows, tile_columns, symmetric};
  std::vector<std::tuple<long, long, long, long>> all;
  for (long block = 0; block < ntkit::cuda::block_count(grid); ++block) {
    const ntkit::Tile tile = ntkit::cuda::tile_of_block(grid, block);
    all.emplace_back(tile.row, tile.column, tile.rows, tile.columns);
  }
  return all;
}

}  // namespace

PYBIND11_MODULE(_control, module) {
  module.def("configure", &configure);
  module.def("allow", &allow);
  module.def("launches", [] { return runtime.launches; });
  module.def("results_stored", [] { return counts.results_stored; });
  module.def("tensor_products", [] { return counts.tensor_products; });
  module.def("plain_products", [] { return counts.plain_products; });
  module.def("tensor_blocks", [] { return counts.tensor_blocks; });
  module.def("banks", [] { return counts.banks; });
  module.def("tiles", &tiles);
  module.def("round_to_half", &round_to_half);
  module.def("widen_half", &widen_half);
}
