// What one instruction set provides. isa.cpp is compiled once for each.
#pragma once

#include "core/terms.h"
#include "core/tiles.h"

namespace ntkit::cpu {

// Grams are summed in runs of this many columns, each from zero. It is the same for every tile
// shape and thread count, and so are the bits of the result.
constexpr Index kDepth = 256;

// Of one row of a usual tile. A run of panels is then 192 KiB, which leaves room in a 512 KiB L2
// cache. Half of it is a multiple of every instruction set's panel, and so is kPullRun.
constexpr Index kPanelBytes = 768;
constexpr Index kPullRun = 192;  // Samples.
// Of a gradient's positions. A transformer's 256 tokens and its class token are one run.
constexpr Index kLongestRun = kDepth + 8;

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

// A parameter whose gradient at each sample is the outer product of its rows of two factors.
struct Outer {
  Factor left, right;
  void* matrices;  // (vectors, left.width, right.width), contiguous.
};

// Each sample's gradient is the matrix down along^T, of factors with a column for each position.
// These describe the first sample, and the steps lead to the next.
struct Gradients {
  Factor down, along;
  void* matrices;  // Each is contiguous.
  Index down_step, along_step, matrix_step;
  // Unless they are null, entry (j, k) of `along` lies at entries[j] + positions[k], whatever its
  // strides. That reads a convolution's patches from its image.
  const Index *entries, *positions;
};

struct Kernels {
  Index panel_columns;  // Tiles are best a multiple of this wide.
  // Scratch for any tile of at most this size; it must be aligned to 64 bytes.
  Index (*scratch_bytes)(Index rows, Index columns, bool shared_features);
  void (*assemble_tile)(const Product&, const Tile&, void* scratch, const Interrupt&);
  void (*activate)(const Wave&);
  // At most kPullRun samples of products.h's `pull`. `sums` is the matrices, padded to whole strips
  // and panels. The scratch holds a run of panels, and kPullRun rows of `left` and `vectors`.
  void (*pull_run)(const Outer&, const Factor& vectors, Index first, Index count, void* sums,
                   void* scratch);
  // Some samples of `push`, for one vector. The scratch holds a run of panels.
  void (*push_run)(const Outer&, Index vector, Index first, Index count, const Result& out,
                   void* scratch);
  // The scratch holds kLongestRun rows of the tile's columns, padded to whole panels.
  void (*gradient_tile)(const Gradients&, Index sample, const Tile&, void* scratch,
                        const Interrupt&);
};

struct Isa {
  const char* name;
  Kernels float32, float64;
};

static constexpr Index bytes_of(Scalar scalar) { return scalar == Scalar::float32 ? 4 : 8; }

static constexpr Index row_offset(const Rows& rows, Index row) {
  if (rows.outputs == 1) return row * rows.sample_stride;
  return row / rows.outputs * rows.sample_stride + row % rows.outputs * rows.output_stride;
}

// The same layout, starting so many elements further on.
static inline Factor shifted(Factor factor, Index elements) {
  factor.data = static_cast<const char*>(factor.data) + elements * bytes_of(factor.scalar);
  return factor;
}

// Of a factor with one output.
static constexpr Factor transposed(const Factor& matrix) {
  return {matrix.data,
          matrix.scalar,
          {matrix.width, 1, matrix.column_stride, 0},
          matrix.rows.samples,
          matrix.rows.sample_stride};
}

static constexpr const Kernels& kernels_for(const Isa& isa, Scalar scalar) {
  return scalar == Scalar::float32 ? isa.float32 : isa.float64;
}

}  // namespace ntkit::cpu
