#include "cpu/gradients.h"

#include "cpu/blocking.h"

namespace ntkit::cpu {

void write_gradients(const Isa& isa, const Gradients& gradients, Index samples, int threads,
                     const Poll& poll) {
  const Index rows = gradients.down.rows.samples, columns = gradients.along.rows.samples;
  if (samples == 0 || rows == 0 || columns == 0) return;
  const Scalar scalar = gradients.down.scalar;
  const Kernels& kernels = kernels_for(isa, scalar);
  const double entries = static_cast<double>(samples) * static_cast<double>(rows * columns);
  threads = worthwhile_threads(entries * static_cast<double>(gradients.down.width + 8), threads);

  // Columns are cut first, because each cut between rows means packing the panels again.
  const Index wanted = threads == 1 ? 1 : divide_up(4 * threads, samples);
  const Index across = greater(divide_up(columns, widest_tile(scalar)),
                               lesser(wanted, columns / kernels.panel_columns));
  const Index down = greater(divide_up(rows, kTileRows), divide_up(wanted, across));
  const TileGrid grid{rows, columns, round_up(divide_up(rows, down), kRowMultiple),
                      round_up(divide_up(columns, across), kernels.panel_columns), false};
  const Index tiles = tile_count(grid);
  threads = static_cast<int>(lesser(threads, samples * tiles));

  const Workspace scratch(kLongestRun * grid.tile_columns * bytes_of(scalar), threads);
  const auto run = [&](Index job, int worker, const Interrupt& interrupt) {
    kernels.gradient_tile(gradients, job / tiles, tile_at(grid, job % tiles), scratch.of(worker),
                          interrupt);
  };
  parallel_for(samples * tiles, threads, run, poll);
}

}  // namespace ntkit::cpu
