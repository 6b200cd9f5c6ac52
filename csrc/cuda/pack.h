// Fills a panel (panel.h) from the factors.
//
// A block takes one strip of one factor through one stretch, so a wide factor of few rows still
// spreads over the card. Four threads share a row, and each reads a quarter of a step, which in a
// contiguous factor is a whole 32-byte sector.
#pragma once

#include "cuda/factor_row.h"
#include "cuda/table.h"

namespace ntkit::cuda {

constexpr unsigned kPackSharedBytes = kThreads * sizeof(float);

// The largest magnitude in these steps of the row that this thread shares with three others.
NTKIT_DEVICE float largest_in_row(const FactorRow<float>& source, int begin, int end) {
  // As integers, magnitudes keep their order.
  std::uint32_t largest = 0;
  for (int step = begin; step < end; ++step) {
    float values[8];
    source.read((Index{step} * 4 + thread_index() % 4) * 8, values);
#pragma unroll
    for (unsigned i = 0; i < 8; ++i) {
      const std::uint32_t size = to_bits(values[i]) & 0x7fffffffu;
      if (size > largest) largest = size;
    }
  }
  store_shared(thread_index() * 4, largest);
  barrier();
  const Piece four = load_shared<Piece>(thread_index() / 4 * 16);
#pragma unroll
  for (unsigned i = 0; i < 4; ++i) {
    if (four.at[i] > largest) largest = four.at[i];
  }
  return from_bits(largest);
}

template <class Policy>
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const __grid_constant__ PackArguments arguments) {
  using Number = typename Policy::Number;
  constexpr unsigned kQuarter = kStepBytes / sizeof(Number) / 4;
  constexpr int kStretchSteps = kStretchColumns / (4 * kQuarter);
  static_assert(kThreads == 4 * kStripRows, "four threads share a row");

  const unsigned most_strips = arguments.panels[kByRow].strips[arguments.side];
  const unsigned strip = block_index() % most_strips;
  const auto stretch = static_cast<int>(block_index() / most_strips);
  const GramJob* gram = gram_of_stretch(arguments.table, stretch);
  const Level level = load_global(&gram->level);
  const Panels& panels = arguments.panels[level];
  if (load_global(&gram->pass) != arguments.pass || strip >= panels.strips[arguments.side]) return;

  Factor factor = load_global(gram->sides + arguments.side);
  if (level == kBySample) factor.rows.outputs = 1;
  const unsigned row = thread_index() / 4, quarter = thread_index() % 4;
  const FactorRow<Number> source(factor, strip * kStripRows + row);
  const int steps = load_global(&gram->steps);
  const int begin = (stretch - load_global(&gram->first_stretch)) * kStretchSteps;
  const auto end = static_cast<int>(lesser(begin + kStretchSteps, steps));
  const Note last =
      end == steps ? Note{load_global(&gram->offset), Ends::gram, 0} : Note{0, Ends::stretch, 0};

  unsigned scale = 127;  // 2^0
  if constexpr (Policy::kScaled) scale = Policy::scale_for(largest_in_row(source, begin, end));

  std::byte* cell = panels.sides[arguments.side] +
                    cell_offset(strip, load_global(&gram->first_step) + begin, panels.steps);
  for (int step = begin; step < end; ++step, cell += kPairBytes) {
    Number values[kQuarter];
    source.read((Index{step} * 4 + quarter) * kQuarter, values);
    if constexpr (Policy::kScaled) {
#pragma unroll
      for (unsigned i = 0; i < kQuarter; ++i) values[i] *= from_bits((254 - scale) << 23);
    }
    Policy::pack(values, row, quarter, cell);

    if (quarter == 0) {
      store_global(reinterpret_cast<std::uint8_t*>(cell + kScalesAt) + row,
                   static_cast<std::uint8_t>(scale));
    }
    // Copies of the note fill the gap before the scales, so that no byte is left undefined.
    if (thread_index() < (kScalesAt - kNoteAt) / sizeof(Note)) {
      store_global(reinterpret_cast<Note*>(cell + kNoteAt) + thread_index(),
                   step + 1 == end ? last : Note{0, Ends::nothing, 0});
    }
  }
}

}  // namespace ntkit::cuda
