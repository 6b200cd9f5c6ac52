#include "cpu/drivers.h"

#include <atomic>
#include <cstddef>
#include <memory>
#include <stdexcept>

#include "cpu/parallel.h"

namespace ntkit::cpu {
namespace {

// A run of panels is kDepth times this: 192 KiB, which leaves room in a 512 KiB L2 cache. It is a
// multiple of every instruction set's panel.
constexpr Index kTileRowBytes = 768;
// Packing the panels costs about as much as multiplying eight rows by them.
constexpr Index kTileRows = 768;
constexpr Index kSmallestTile = 48;
constexpr Index kRowMultiple = 24;  // Of every instruction set's strip.
// Waking a thread takes about as long as this many multiply-adds, or sines.
constexpr double kMultipliesPerThread = 1e6;
constexpr Index kSinesPerJob = 1 << 14;

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

const Kernels& kernels_for(const Isa& isa, Scalar scalar) {
  return scalar == Scalar::float32 ? isa.float32 : isa.float64;
}

Index count(const Rows& rows) { return rows.samples * rows.outputs; }

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

void validate_side(const Factor& features, const Factor& backprops, const Rows& rows) {
  require(features.rows.samples == rows.samples && backprops.rows.samples == rows.samples,
          "a factor's samples differ from the result's");
  require(backprops.rows.outputs == rows.outputs &&
              (features.rows.outputs == rows.outputs || features.rows.outputs == 1),
          "a factor's outputs differ from the result's");
}

void validate(const Product& product) {
  const Rows &rows = product.result.rows, &columns = product.result.columns;
  require(!product.symmetric || (rows.samples == columns.samples && rows.outputs == columns.outputs),
          "a symmetric result must be square");
  for (Index t = 0; t < product.term_count; ++t) {
    const Gram &features = product.terms[t].features, &backprops = product.terms[t].backprops;
    require(features.left.width == features.right.width &&
                backprops.left.width == backprops.right.width,
            "the two sides of a Gram differ in width");
    validate_side(features.left, backprops.left, rows);
    validate_side(features.right, backprops.right, columns);
  }
}

int worthwhile_threads(const Product& product, double entries, int threads) {
  double depth = 8;  // About what writing an entry costs.
  for (Index t = 0; t < product.term_count; ++t) {
    depth += static_cast<double>(product.terms[t].features.left.width) +
             static_cast<double>(product.terms[t].backprops.left.width);
  }
  const double worth = entries * depth / kMultipliesPerThread;
  return static_cast<int>(greater(worth < threads ? static_cast<Index>(worth) : threads, 1));
}

// The largest tiles, of even sizes, that still give every thread a few. Columns are cut first,
// because each cut between rows means packing the panels again.
TileGrid plan(const Product& product, Index panel_columns, int threads) {
  const Result& result = product.result;
  const Index rows = count(result.rows), columns = count(result.columns);
  const Index widest = kTileRowBytes / (result.scalar == Scalar::float32 ? 4 : 8);
  const Index wanted = threads == 1 ? 1 : threads * (product.symmetric ? 4 : 2);
  Index down = divide_up(rows, kTileRows), across = divide_up(columns, widest);
  across = greater(across, lesser(divide_up(wanted, down), columns / kSmallestTile));
  down = greater(down, lesser(divide_up(wanted, across), rows / kSmallestTile));
  return {rows, columns, round_up(divide_up(rows, down), kRowMultiple),
          round_up(divide_up(columns, across), panel_columns), product.symmetric};
}

}  // namespace

void assemble(const Isa& isa, const Product& product, int threads, const Progress& progress) {
  validate(product);
  const Result& result = product.result;
  if (count(result.rows) == 0 || count(result.columns) == 0) return;

  const double entries = static_cast<double>(count(result.rows)) *
                         static_cast<double>(count(result.columns)) / (product.symmetric ? 2 : 1);
  const Kernels& kernels = kernels_for(isa, result.scalar);
  threads = worthwhile_threads(product, entries, threads);
  const TileGrid grid = plan(product, kernels.panel_columns, threads);
  threads = static_cast<int>(lesser(threads, tile_count(grid)));

  const bool shared = result.rows.outputs > 1 || result.columns.outputs > 1;
  const Index lines =
      divide_up(kernels.scratch_bytes(grid.tile_rows, grid.tile_columns, shared), sizeof(CacheLine));
  const std::unique_ptr<CacheLine[]> scratch(new CacheLine[lines * threads]);

  std::atomic<Index> done{0};
  const auto run = [&](Index job, int worker, const Interrupt& interrupt) {
    const Tile tile = tile_at(grid, job);
    if (tile.rows == 0) return;
    kernels.assemble_tile(product, tile, scratch.get() + worker * lines, interrupt);
    done += tile.rows * tile.columns;
  };
  parallel_for(tile_count(grid), threads, run, [&] {
    const double share = static_cast<double>(done) / entries;  // Diagonal tiles count whole.
    progress(share < 1 ? share : 1);
  });
}

void wave(const Isa& isa, const Wave& layer, int threads, const Progress& progress) {
  if (layer.rows == 0 || layer.width == 0) return;
  const Index rows = divide_up(kSinesPerJob, layer.width), jobs = divide_up(layer.rows, rows);
  std::atomic<Index> done{0};
  const auto run = [&](Index job, int, const Interrupt&) {
    kernels_for(isa, layer.scalar).wave_rows(layer, job * rows, lesser((job + 1) * rows, layer.rows));
    ++done;
  };
  parallel_for(jobs, threads, run,
               [&] { progress(static_cast<double>(done) / static_cast<double>(jobs)); });
}

}  // namespace ntkit::cpu
