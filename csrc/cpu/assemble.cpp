#include "cpu/assemble.h"

#include <atomic>
#include <vector>

#include "core/validate.h"
#include "cpu/blocking.h"
#include "cpu/parallel.h"

namespace ntkit::cpu {
namespace {

constexpr Index kSmallestTile = 48;
// A result with sides no longer than kSmall has too few tiles for the threads. If it is deep, it is
// summed in slices of about kSlice columns instead, whose sums take at most kSliceEntries in all.
constexpr Index kSmall = 192, kSlice = 4096, kSliceEntries = Index{1} << 19, kFewestSlices = 4;

// Multiply-adds for each entry; writing it costs about eight.
double depth(const Product& product) {
  Index total = 8;
  for (Index t = 0; t < product.term_count; ++t) {
    total += product.terms[t].features.left.width + product.terms[t].backprops.left.width;
  }
  return static_cast<double>(total);
}

// The largest tiles, of even sizes, that still give every thread a few. Columns are cut first,
// because each cut between rows means packing the panels again.
TileGrid plan(const Product& product, Index panel_columns, int threads) {
  const Result& result = product.result;
  const Index rows = count(result.rows), columns = count(result.columns);
  const Index wanted = threads == 1 ? 1 : threads * (product.symmetric ? 4 : 2);
  Index down = divide_up(rows, kTileRows), across = divide_up(columns, widest_tile(result.scalar));
  across = greater(across, lesser(divide_up(wanted, down), columns / kSmallestTile));
  down = greater(down, lesser(divide_up(wanted, across), rows / kSmallestTile));
  return {rows, columns, round_up(divide_up(rows, down), kRowMultiple),
          round_up(divide_up(columns, across), panel_columns), product.symmetric};
}

Factor columns_of(Factor factor, Index first, Index count) {
  factor.width = count;
  return shifted(factor, first * factor.column_stride);
}

// Deals the terms out in order, about `length` columns to a slice. A term with features stays
// whole, since each piece would need their Gram again.
std::vector<std::vector<Term>> slices_of(const Product& product, Index length) {
  std::vector<std::vector<Term>> slices;
  Index room = 0;
  for (Index t = 0; t < product.term_count; ++t) {
    Term piece = product.terms[t];
    const auto [left, right] = piece.backprops;
    const Index features = piece.features.left.width;
    for (Index first = 0, count; first < left.width; first += count) {
      if (room <= 0) slices.emplace_back(), room = length;
      count = features > 0 ? left.width : lesser(left.width - first, round_up(room, kDepth));
      piece.backprops = {columns_of(left, first, count), columns_of(right, first, count)};
      slices.back().push_back(piece);
      room -= features + count;
    }
  }
  return slices;
}

// Each slice is one job, and their sums are added in order.
template <class T>
void assemble_slices(const Kernels& kernels, const Product& product,
                     const std::vector<std::vector<Term>>& slices, int threads,
                     const Progress& progress) {
  const Result& result = product.result;
  const Rows &down = result.rows, &across = result.columns;
  const Index rows = count(down), columns = count(across), jobs = static_cast<Index>(slices.size());
  threads = static_cast<int>(lesser(threads, jobs));
  const Workspace sums(rows * columns * sizeof(T), static_cast<int>(jobs));
  const Workspace scratch(kernels.scratch_bytes(rows, columns, true), threads);
  std::atomic<int> done{0};
  const auto run = [&](Index job, int worker, const Interrupt& interrupt) {
    const Result own{sums.of(static_cast<int>(job)),
                     result.scalar,
                     {down.samples, down.outputs, down.outputs * columns, columns},
                     {across.samples, across.outputs, across.outputs, 1}};
    const std::vector<Term>& terms = slices[job];
    kernels.assemble_tile({terms.data(), static_cast<Index>(terms.size()), own, product.symmetric},
                          {0, 0, rows, columns}, scratch.of(worker), interrupt);
    ++done;
  };
  parallel_for(jobs, threads, run, [&] { progress(done / static_cast<double>(jobs)); });

  for (Index i = 0; i < rows; ++i) {
    double totals[kSmall] = {};
    for (int job = 0; job < jobs; ++job) {
      const T* from = static_cast<const T*>(sums.of(job)) + i * columns;
      for (Index j = 0; j < columns; ++j) totals[j] += from[j];
    }
    T* to = static_cast<T*>(result.data) + row_offset(down, i);
    for (Index j = 0; j < columns; ++j) to[row_offset(across, j)] = static_cast<T>(totals[j]);
  }
}

}  // namespace

void assemble(const Isa& isa, const Product& product, int threads, const Progress& progress) {
  validate(product);
  const Result& result = product.result;
  if (count(result.rows) == 0 || count(result.columns) == 0) return;

  const double entries = static_cast<double>(count(result.rows)) *
                         static_cast<double>(count(result.columns)) / (product.symmetric ? 2 : 1);
  const Kernels& kernels = kernels_for(isa, result.scalar);
  threads = worthwhile_threads(entries * depth(product), threads);
  if (const Index rows = count(result.rows), columns = count(result.columns);
      greater(rows, columns) <= kSmall && depth(product) >= kFewestSlices * kSlice) {
    const Index most = kSliceEntries / (rows * columns);
    const auto slices =
        slices_of(product, greater(kSlice, divide_up(static_cast<Index>(depth(product)), most)));
    if (slices.size() >= kFewestSlices) {
      const auto run =
          result.scalar == Scalar::float32 ? assemble_slices<float> : assemble_slices<double>;
      return run(kernels, product, slices, threads, progress);
    }
  }
  const TileGrid grid = plan(product, kernels.panel_columns, threads);
  threads = static_cast<int>(lesser(threads, tile_count(grid)));

  const bool shared = result.rows.outputs > 1 || result.columns.outputs > 1;
  const Workspace scratch(kernels.scratch_bytes(grid.tile_rows, grid.tile_columns, shared),
                          threads);

  std::atomic<Index> done{0};
  const auto run = [&](Index job, int worker, const Interrupt& interrupt) {
    const Tile tile = tile_at(grid, job);
    if (tile.rows == 0) return;
    kernels.assemble_tile(product, tile, scratch.of(worker), interrupt);
    done += tile.rows * tile.columns;
  };
  parallel_for(tile_count(grid), threads, run, [&] {
    const double share = static_cast<double>(done) / entries;  // Diagonal tiles count whole.
    progress(share < 1 ? share : 1);
  });
}

}  // namespace ntkit::cpu
