// How a result is cut into tiles, and the order in which they are handed out.
#pragma once

#include "core/terms.h"

namespace ntkit {

struct Tile {
  Index row, column;
  Index rows, columns;
};

struct TileGrid {
  Index rows, columns;
  Index tile_rows, tile_columns;
  bool symmetric;
};

// `static`, like everything that the instruction-set objects can see: each gets its own copy.
static constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
static constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
static constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

static constexpr Index tile_count(const TileGrid& grid) {
  return divide_up(grid.rows, grid.tile_rows) * divide_up(grid.columns, grid.tile_columns);
}

// Consecutive tiles share their rows, so the left factors stay in the last-level cache. A
// symmetric grid keeps only the rows that reach the lower triangle, which may be none; it starts
// at the bottom, so that the smallest tiles come last and the threads finish together.
static constexpr Tile tile_at(const TileGrid& grid, Index index) {
  const Index across = divide_up(grid.columns, grid.tile_columns);
  const Index down = divide_up(grid.rows, grid.tile_rows);
  const Index top = (down - 1 - index / across) * grid.tile_rows;
  const Index bottom = lesser(top + grid.tile_rows, grid.rows);
  const Index column = index % across * grid.tile_columns;
  const Index row = grid.symmetric ? greater(top, column) : top;
  return {row, column, greater(bottom - row, 0), lesser(grid.tile_columns, grid.columns - column)};
}

}  // namespace ntkit
