// What one instruction set provides. isa.cpp is compiled once for each.
#pragma once

#include "core/terms.h"
#include "core/tiles.h"

namespace ntkit::cpu {

// Grams are summed in runs of this many columns, each from zero. It is the same for every tile
// shape and thread count, and so are the bits of the result.
constexpr Index kDepth = 256;

// Asked between runs, about once a millisecond, whether the work should be abandoned.
struct Interrupt {
  bool (*requested)(void* context);
  void* context;
};

// Some rows of a periodic layer, on contiguous matrices of `width` columns.
struct Wave {
  void* values;      // In: z without its bias. Out: cos or sin of s (z + bias).
  void* slopes;      // Out: the derivative of that with respect to z.
  const void* bias;  // `width` numbers, or null.
  Index rows, width;
  double s;
  bool cosine;
};

struct Kernels {
  Index panel_columns;  // Tiles are best a multiple of this wide.
  // Scratch for any tile of at most this size; it must be aligned to 64 bytes.
  Index (*scratch_bytes)(Index rows, Index columns, bool shared_features);
  void (*assemble_tile)(const Product&, const Tile&, void* scratch, const Interrupt&);
  void (*activate)(const Wave&);
};

struct Isa {
  const char* name;
  Kernels float32, float64;
};

static constexpr const Kernels& kernels_for(const Isa& isa, Scalar scalar) {
  return scalar == Scalar::float32 ? isa.float32 : isa.float64;
}

}  // namespace ntkit::cpu
