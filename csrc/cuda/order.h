// Which tile a block computes.
//
// Blocks start roughly in the order of their indices. They go down a band of 1024 rows, one column
// of tiles after another, so those that run together cover a near-square patch and find each
// other's factors in L2. In a symmetric product, each band ends at the diagonal.
#pragma once

#include "cuda/arguments.h"

namespace ntkit::cuda {

constexpr Index kBandRows = 1024;

// The blocks of all the bands above this one.
static constexpr Index blocks_above(const TileGrid& grid, Index band) {
  const Index down = kBandRows / grid.tile_rows;
  if (!grid.symmetric) return band * down * divide_up(grid.columns, grid.tile_columns);
  return band * (band + 1) / 2 * down * (kBandRows / grid.tile_columns);
}

static constexpr Index tiles_down(const TileGrid& grid, Index band) {
  return divide_up(lesser(kBandRows, grid.rows - band * kBandRows), grid.tile_rows);
}

// The result is not empty.
static constexpr Index block_count(const TileGrid& grid) {
  const Index last = (grid.rows - 1) / kBandRows;
  return blocks_above(grid, last) +
         tiles_down(grid, last) * divide_up(grid.columns, grid.tile_columns);
}

// A tile wholly above the diagonal has no rows. There are a few at the end of each band.
static constexpr Tile tile_of_block(const TileGrid& grid, Index block) {
  Index band = 0;
  for (Index beyond = divide_up(grid.rows, kBandRows); beyond - band > 1;) {
    const Index middle = (band + beyond) >> 1;
    if (blocks_above(grid, middle) <= block) {
      band = middle;
    } else {
      beyond = middle;
    }
  }
  const auto within = static_cast<unsigned>(block - blocks_above(grid, band));
  const auto down = static_cast<unsigned>(tiles_down(grid, band));
  const Index row = band * kBandRows + within % down * grid.tile_rows;
  const Index column = within / down * grid.tile_columns;
  const Index rows = lesser(grid.tile_rows, grid.rows - row);
  return {row, column, grid.symmetric && column >= row + rows ? 0 : rows,
          lesser(grid.tile_columns, grid.columns - column)};
}

// The tile's shape is a constant, because dividing by a variable is slow on the device.
template <class Shape>
static constexpr TileGrid grid_of(const Patch& patch) {
  return {patch.rows, patch.columns, Shape::kRows, Shape::kColumns, patch.on_diagonal};
}

// A block's tile of a patch, counted from the corner of the whole result.
template <class Shape>
static constexpr Tile tile_in_patch(const Patch& patch, Index block) {
  const Tile tile = tile_of_block(grid_of<Shape>(patch), block);
  return {patch.row + tile.row, patch.column + tile.column, tile.rows, tile.columns};
}

}  // namespace ntkit::cuda
