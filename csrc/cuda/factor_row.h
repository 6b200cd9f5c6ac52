// Reads a factor as the caller laid it out: with any strides, and in either precision.
#pragma once

#include "cuda/panel.h"
#include "cuda/ptx.h"

namespace ntkit::cuda {

// One row of a factor, with zeros beyond its edges.
template <class Sum>
class FactorRow {
 public:
  NTKIT_DEVICE FactorRow(const Factor& factor, unsigned row) : factor_(factor) {
    if (row < factor.rows.samples * factor.rows.outputs) {
      first_ = row_offset(factor.rows, row);
      width_ = factor.width;
    }
  }

  template <unsigned kCount>
  NTKIT_DEVICE void read(Index column, Sum (&values)[kCount]) const {
    if (factor_.scalar == Scalar::float32) {
      read_from(static_cast<const float*>(factor_.data), column, values);
    } else {
      read_from(static_cast<const double*>(factor_.data), column, values);
    }
  }

 private:
  template <class Stored, unsigned kCount>
  NTKIT_DEVICE void read_from(const Stored* data, Index column, Sum (&values)[kCount]) const {
    // Neighbouring threads read different rows, so a load costs the same however wide it is.
    constexpr unsigned kLength = Vector<Stored>::kLength;
    static_assert(kCount % kLength == 0, "a thread reads whole vectors");
    if (factor_.column_stride == 1 && column + kCount <= width_ &&
        reinterpret_cast<std::uintptr_t>(data + first_ + column) % sizeof(Piece) == 0) {
#pragma unroll
      for (unsigned i = 0; i < kCount; i += kLength) {
        const auto vector =
            load_global(reinterpret_cast<const Vector<Stored>*>(data + first_ + column + i));
#pragma unroll
        for (unsigned v = 0; v < kLength; ++v) values[i + v] = static_cast<Sum>(vector.at[v]);
      }
      return;
    }
#pragma unroll
    for (unsigned i = 0; i < kCount; ++i) {
      const Index at = first_ + (column + i) * factor_.column_stride;
      values[i] = column + i < width_ ? static_cast<Sum>(load_global(data + at)) : Sum{0};
    }
  }

  const Factor factor_;
  Index first_ = 0, width_ = 0;
};

}  // namespace ntkit::cuda
