// The whole of what a kernel is told: a list of terms and where to put their sum,
//
//     K = sum over terms of (F F'^T + offset) o (G G'^T).
//
// These are plain views with no member functions, so that code compiled for one instruction set
// shares no inline function with code compiled for another. Strides count elements.
#pragma once

#include <cstdint>

namespace ntkit {

using Index = std::int64_t;

enum class Scalar { float32, float64 };

// Row r belongs to sample r / outputs and to output r % outputs.
struct Rows {
  Index samples, outputs;
  Index sample_stride, output_stride;
};

struct Factor {
  const void* data;
  Scalar scalar;
  Rows rows;
  Index width, column_stride;
};

// left right^T. Both have the same width, which may be zero.
struct Gram {
  Factor left, right;
};

// Backprops have a row for each row (left) or column (right) of the result. Features have either
// that or one row for each sample, which its outputs then share.
struct Term {
  Gram features;
  double offset;
  Gram backprops;
};

// `scalar` is also the precision of the sums; factors are converted to it as they are read.
struct Result {
  void* data;
  Scalar scalar;
  Rows rows, columns;
};

struct Product {
  const Term* terms;
  Index term_count;
  Result result;
  bool symmetric;  // Compute the lower triangle and mirror it.
};

}  // namespace ntkit
