// What each kernel is told. Arguments are passed by value, and whatever grows with the number of
// terms is in the table (table.h), so a launch needs no copy from the host's memory.
#pragma once

#include <cstddef>

#include "core/tiles.h"
#include "cuda/words.h"

namespace ntkit::cuda {

// A product takes one pass, or several with a policy each. Then the survey (survey.h) deals the
// terms out among them, and each later pass adds its terms to what the earlier ones wrote.
constexpr int kPasses = 3;

// What one row of a Gram stands for: a row of the result, or a sample, whose outputs share it.
enum Level : int { kByRow, kBySample };
constexpr int kLevels = 2;

// How a Gram is cut into slices (slices.h). The slices of each level are numbered from zero.
struct Cut {
  int before[kLevels];  // The slices of all earlier Grams.
  int slices;           // None if the Gram is not stored, or is part of an earlier one's slice.
  int grams;            // One, or else a single slice sums this many Grams, which are whole terms.
};

struct alignas(16) GramJob {
  Factor sides[2];  // With a row for each row of the result: a shared one's output stride is 0.
  double offset;
  Level level;
  int steps, first_stretch;
  int pass, first_step;  // The survey may change these two. The step counts in its level's panels.
  Cut cuts[kPasses];
};

struct Table {
  GramJob* grams;  // F1, G1, F2, G2, ...
  int count;
  int* ends;  // For each pass, the step after its last in the panels by row.
};

struct UploadArguments {
  static constexpr unsigned kCapacity = 250;
  Piece pieces[kCapacity];
  Piece* to;
  unsigned count;
};
static_assert(sizeof(UploadArguments) <= 4096, "a kernel's parameters are limited to 4 KiB");

// Sums over one stretch of a left row a and a right row b.
struct alignas(16) Sounding {
  float left_squares, right_squares;
  float unit;  // The sum of |a b|. The rest count in this unit, so that no square overflows.
  float sum, squares;     // Of the products a b.
  float rounded_squares;  // Of those products that are long enough to round in a sum.
  float partial_squares;  // Of the partial sums that those leave.
};

struct SurveyArguments {
  Table table;
  Sounding* soundings;  // [stretch][pair of rows]
  unsigned rows, columns;
  int passes;
};

// One level's packed factors (panel.h).
struct Panels {
  std::byte* sides[2];  // They may be the same.
  unsigned strips[2];
  int steps;
};

struct PackArguments {
  Table table;
  Panels panels[kLevels];
  int side, pass;
};

// The part of one level's entries that a launch covers.
struct Patch {
  Index row, column, rows, columns;
  bool on_diagonal;  // Of a symmetric result, so only its lower triangle is computed.
};

// One level's slices of a patch. Each is a matrix of the policy's sums, padded to whole tiles.
struct Store {
  void* data;
  unsigned pitch;
  Index entries;  // Of one slice.
};

// For the kernels that multiply: the fused one, and the two of slices.h.
struct ProductArguments {
  Table table;
  Panels panels[kLevels];
  Store stores[kLevels];
  int pass;
  Level level;  // Of the patch.
  Patch patch;
  unsigned tiles;  // The patch's `block_count`.
  bool symmetric;
  Result result;
};

// The arrays are contiguous.
struct CosineArguments {
  void* values;      // (samples, units). In: z, without its bias. Out: the activation.
  void* slopes;      // (samples, units). Out: the activation's derivative by z.
  const void* bias;  // (units), or null.
  Index samples, units;
  double s;
  bool cosine;  // Else sine.
};

}  // namespace ntkit::cuda
