// Decides, on the device, which terms the split (policies/split32.h) is accurate enough for. It
// leaves the others to later passes.
//
// The split errs by a rounding or two on any sum. A plain float32 sum errs by a rounding of each of
// its partial sums, so it is worse where many of those are large, and far better on narrow, sparse
// or integer factors, or where one late column dominates. The survey follows one entry of the term
// for each row and column: the diagonal, continued cyclically if the result is not square. From
// those entries' own products it estimates the variance of both errors. A term stays with the split
// if the plain one is large enough, and if no few entries outweigh the rest, as under heavy tails:
// which error is the larger would then be a matter of luck, for any float32 sum. Such terms go to
// the last pass, which sums in float64, and the other failures to the second.
//
// Three kernels take the soundings, judge each term, and put each pass's terms together.
#pragma once

#include "cuda/factor_row.h"
#include "cuda/table.h"

namespace ntkit::cuda {

// The weights in `read_entry` and these two bounds are fitted, on the emulator, to the accuracy
// rule. tests/cuda/test_survey.py has factors on both sides of them.
constexpr double kLeastMargin = 8.5;  // The plain sum's estimate, over the split's.
constexpr double kLeastEntries = 10;  // The weight of all entries, over that of the heaviest.

constexpr unsigned kJudgeSharedBytes = kThreads * sizeof(double);

static constexpr unsigned pair_count(const SurveyArguments& arguments) {
  return static_cast<unsigned>(greater(arguments.rows, arguments.columns));
}

NTKIT_DEVICE float magnitude(float value) { return from_bits(to_bits(value) & 0x7fffffffu); }
NTKIT_DEVICE double square(double value) { return value * value; }

// A thread takes one stretch of one pair of rows.
static __global__ void __launch_bounds__(kThreads)
    sound_kernel(const __grid_constant__ SurveyArguments arguments) {
  const unsigned pairs = pair_count(arguments);
  const auto blocks = static_cast<unsigned>(divide_up(pairs, kThreads));
  const unsigned pair = block_index() % blocks * kThreads + thread_index();
  const auto stretch = static_cast<int>(block_index() / blocks);
  const GramJob* gram = gram_of_stretch(arguments.table, stretch);
  const Index begin = Index{stretch - load_global(&gram->first_stretch)} * kStretchColumns;
  const Index end = lesser(begin + kStretchColumns, load_global(&gram->sides[0].width));
  if (pair >= pairs) return;

  const FactorRow<float> left(load_global(gram->sides), pair % arguments.rows);
  const FactorRow<float> right(load_global(gram->sides + 1), pair % arguments.columns);
  const auto each_column = [&](const auto& visit) {
    for (Index column = begin; column < end; column += 16) {
      float a[16], b[16];
      left.read(column, a);
      right.read(column, b);
#pragma unroll
      for (unsigned i = 0; i < 16; ++i) visit(a[i], b[i]);
    }
  };
  Sounding found = {};
  each_column([&](float a, float b) {
    found.left_squares += a * a;
    found.right_squares += b * b;
    found.unit += magnitude(a * b);
  });
  const float scale = found.unit < 0x1p-126f ? 0 : 1 / found.unit;
  each_column([&](float a, float b) {
    const float product = a * b * scale;
    // A product that ends in eight zero bits, as of two small integers, is mostly added exactly.
    const bool rounds = (to_bits(a * b) & 0xff) != 0;
    found.sum += product;
    found.squares += product * product;
    found.rounded_squares += rounds ? product * product : 0;
    found.partial_squares += rounds ? found.sum * found.sum : 0;
  });
  store_global(arguments.soundings + Index{stretch} * pairs + pair, found);
}

// What the soundings say of one entry of a Gram, its offset included. All are squares.
struct Reading {
  double bound;         // The most that its rows' norms allow.
  double size;          // Its value, or the size of its products where those cancel.
  double plain, split;  // The two errors.
};

NTKIT_DEVICE Reading read_entry(const SurveyArguments& arguments, const GramJob* gram,
                                unsigned pair) {
  const Index first = load_global(&gram->first_stretch);
  const Index stretches = divide_up(load_global(&gram->sides[0].width), kStretchColumns);
  float left = 0, right = 0;
  double magnitudes = 0, sum = 0, squares = 0, rounded = 0, plain = 0;
#pragma unroll 4
  for (Index stretch = 0; stretch < stretches; ++stretch) {
    const Sounding found =
        load_global(arguments.soundings + (first + stretch) * pair_count(arguments) + pair);
    const double unit = found.unit;
    left += found.left_squares;
    right += found.right_squares;
    magnitudes += unit;
    sum += found.sum * unit;
    squares += found.squares * square(unit);
    rounded += found.rounded_squares * square(unit);
    plain += found.partial_squares * square(unit);
    if (stretch > 0 && found.rounded_squares > 0) plain += square(sum);
  }
  const double offset = load_global(&gram->offset), value = sum + offset;
  const double norms = square_root(left) * square_root(right);
  // The split drops the last bits of each number, which counts most where a few products carry the
  // sum, and truncates the sum. It also keeps nothing far below a row's largest number, which
  // matters where the two rows' large numbers do not meet.
  double split = square(0x1p-14 * norms);
  if (rounded > 0) {
    const float concentration = square_root(static_cast<float>(squares / square(magnitudes)));
    split += rounded * (1 + 8 * concentration) + square(sum);
  }
  return {square(norms + (offset < 0 ? -offset : offset)), square(value) + squares, plain, split};
}

// Joins every thread's value, in a fixed order.
template <class Join>
NTKIT_DEVICE double across_block(double value, const Join& join) {
  const unsigned thread = thread_index();
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    if (thread >= half && thread < 2 * half) store_shared(thread * 8, value);
    barrier();
    if (thread < half) value = join(value, load_shared<double>((thread + half) * 8));
  }
  barrier();
  return value;  // It is whole in the first thread alone.
}

// A block takes one term.
static __global__ void __launch_bounds__(kThreads, 1)
    judge_kernel(const __grid_constant__ SurveyArguments arguments) {
  const auto plus = [](double a, double b) { return a + b; };
  const auto larger = [](double a, double b) { return a > b ? a : b; };
  GramJob* grams = arguments.table.grams + 2 * block_index();
  double weights = 0, heaviest = 0, plain = 0, split = 0;
  for (unsigned pair = thread_index(); pair < pair_count(arguments); pair += kThreads) {
    const Reading f = read_entry(arguments, grams, pair);
    const Reading g = read_entry(arguments, grams + 1, pair);
    weights += f.bound * g.bound;
    heaviest = larger(heaviest, f.bound * g.bound);
    plain += f.plain * g.size + g.plain * f.size;
    split += f.split * g.size + g.split * f.size;
  }
  weights = across_block(weights, plus);
  heaviest = across_block(heaviest, larger);
  plain = across_block(plain, plus);
  split = across_block(split, plus);
  if (thread_index() != 0) return;
  int pass =
      plain > kLeastMargin * split ? 0 : 1;  // Sums that are all zero show nothing, and fail.
  if (weights < kLeastEntries * heaviest) pass = arguments.passes - 1;
  store_global(&grams[0].pass, pass);
  store_global(&grams[1].pass, pass);
}

// The steps, in the panels by row, of earlier passes and of this pass's Grams before `index`.
NTKIT_DEVICE int steps_before(const Table& table, int pass, int index) {
  int steps = 0;
  for (int other = 0; other < table.count; ++other) {
    const GramJob* gram = table.grams + other;
    const int its_pass = load_global(&gram->pass), its_steps = load_global(&gram->steps);
    const bool earlier = its_pass < pass || (its_pass == pass && other < index);
    if (load_global(&gram->level) == kByRow && earlier) steps += its_steps;
  }
  return steps;
}

// A thread takes one Gram, and the first few also the end of one pass.
static __global__ void __launch_bounds__(kThreads)
    arrange_kernel(const __grid_constant__ Table table) {
  const auto index = static_cast<int>(block_index() * kThreads + thread_index());
  if (index < kPasses) store_global(table.ends + index, steps_before(table, index + 1, 0));
  if (index >= table.count) return;
  GramJob* gram = table.grams + index;
  if (load_global(&gram->level) == kByRow) {
    store_global(&gram->first_step, steps_before(table, load_global(&gram->pass), index));
  }
}

}  // namespace ntkit::cuda
