// Checks every usable instruction set against plain loops, with no Python, so that it can run
// under an emulator or a sanitizer. Prints "<name> ok" for each, and exits with 1 on a mismatch.
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "cpu/assemble.h"
#include "cpu/dispatch.h"
#include "cpu/gradients.h"
#include "cpu/parallel.h"
#include "cpu/products.h"
#include "cpu/sweep.h"

namespace ntkit::cpu {

extern const Isa avx512_shape;

namespace {

template <class T>
constexpr Scalar kScalar = sizeof(T) == 4 ? Scalar::float32 : Scalar::float64;
template <class T>
constexpr double kEps = std::numeric_limits<T>::epsilon();

void expect(bool holds, const Isa& isa, const char* what) {
  if (holds) return;
  std::printf("%s FAILED: %s\n", isa.name, what);
  std::exit(1);
}

template <class T>
struct Matrix {
  Index samples, outputs, width;
  std::vector<T> values;

  Matrix(Index n, Index o, Index w) : samples(n), outputs(o), width(w), values(n * o * w) {
    static thread_local std::mt19937 generator(0);
    for (T& value : values) value = std::uniform_real_distribution<T>(-1, 1)(generator);
  }
  Factor view() const {
    return {values.data(), kScalar<T>, {samples, outputs, outputs * width, width}, width, 1};
  }
  double at(Index row, Index column) const { return values[row * width + column]; }
};

template <class T>
double dot(const Matrix<T>& a, Index i, const Matrix<T>& b, Index j) {
  double sum = 0;
  for (Index k = 0; k < a.width; ++k) sum += a.at(i, k) * b.at(j, k);
  return sum;
}

struct Shape {
  Index n, m, outputs, features, backprops;  // m = 0 means symmetric.
};

template <class Stored, class T>
void check_product(const Isa& isa, Shape shape) {
  const bool symmetric = shape.m == 0;
  const Index n = shape.n, m = symmetric ? n : shape.m, o = shape.outputs;
  const Matrix<Stored> f(n, 1, shape.features), g(n, o, shape.backprops);
  const auto f2 = symmetric ? f : Matrix<Stored>(m, 1, shape.features);
  const auto g2 = symmetric ? g : Matrix<Stored>(m, o, shape.backprops);
  const Term terms[] = {{{f.view(), f2.view()}, 1, {g.view(), g2.view()}},
                        {{g.view(), g2.view()}, 0, {g.view(), g2.view()}}};
  const auto run = [&](int threads) {
    std::vector<T> out(n * o * m * o, NAN);
    const Result result{out.data(), kScalar<T>, {n, o, o * m * o, m * o}, {m, o, o, 1}};
    assemble(isa, {terms, 2, result, symmetric}, threads, [](double) {});
    return out;
  };
  const std::vector<T> out = run(1);
  expect(out == run(3), isa, "the bits depend on the thread count");

  const double size = static_cast<double>((shape.features + 1 + shape.backprops) * shape.backprops);
  for (Index i = 0; i < n * o; ++i) {
    for (Index j = 0; j < m * o; ++j) {
      const double backprops = dot(g, i, g2, j);
      const double expected = (dot(f, i / o, f2, j / o) + 1 + backprops) * backprops;
      expect(std::abs(out[i * m * o + j] - expected) <= 4 * kEps<T> * size, isa, "an entry");
      expect(!symmetric || out[i * m * o + j] == out[j * m * o + i], isa, "symmetry");
    }
  }
}

// A small, deep result, which is summed in slices.
template <class T>
void check_slices(const Isa& isa) {
  const Index n = 9, o = 2, width = 17001;
  const Matrix<T> none(n, 1, 0), g(n, o, width);
  const Term term{{none.view(), none.view()}, 1, {g.view(), g.view()}};
  std::vector<T> out(n * o * n * o, NAN);
  const Result result{out.data(), kScalar<T>, {n, o, o * n * o, n * o}, {n, o, o, 1}};
  assemble(isa, {&term, 1, result, true}, 3, [](double) {});
  for (Index at = 0; at < n * o * n * o; ++at) {
    const double expected = dot(g, at / (n * o), g, at % (n * o));
    expect(std::abs(out[at] - expected) <= 32 * kEps<T> * width, isa, "a sum of slices");
  }
}

// sin and cos over many sizes, through a chain whose first weight is the angles and x is 1.
template <class T>
void check_sincos(const Isa& isa, bool cosine) {
  Matrix<T> angles(2001, 1, 1), ones(1, 1, 2001);
  for (Index j = 0; j < 2001; ++j) {
    angles.values[j] *= static_cast<T>(std::pow(10.0, static_cast<double>(j % 12 - 2)));
    ones.values[j] = 1;
  }
  std::vector<T> values(2001), slopes(2001);
  T x = 1, y;
  const ChainLayer hidden{angles.view(), nullptr, 1, cosine, values.data(), slopes.data()};
  sweep(isa, {&x, kScalar<T>, 1, {hidden, {ones.view(), nullptr, 1, false, &y, nullptr}}}, 1,
        [] {});
  for (Index j = 0; j < 2001; ++j) {
    const double sine = std::sin(angles.at(j, 0)), cos = std::cos(angles.at(j, 0));
    expect(std::abs(values[j] - (cosine ? cos : sine)) <= kEps<T>, isa, "an activation");
    expect(std::abs(slopes[j] - (cosine ? -sine : cos)) <= kEps<T>, isa, "a slope");
  }
}

// The first layer's backprops in sin(2 z) 3-a-b-2, which every step of the sweep goes into.
template <class T>
void check_sweep(const Isa& isa) {
  const Index n = 101, a = 197, b = 53, o = 2;
  Matrix<T> x(n, 1, 3), w0(a, 1, 3), b0(1, 1, a), w1(b, 1, a), w2(o, 1, b);
  Matrix<T> f1(n, 1, a), f2(n, 1, b), y(n, 1, o), g0(n, o, a), g1(n, o, b);
  const std::vector<ChainLayer> layers{
      {w0.view(), b0.values.data(), 2, false, f1.values.data(), g0.values.data()},
      {w1.view(), nullptr, 2, false, f2.values.data(), g1.values.data()},
      {w2.view(), nullptr, 1, false, y.values.data(), nullptr}};
  sweep(isa, {x.values.data(), kScalar<T>, n, layers}, 3, [] {});
  for (Index row = 0; row < n * o; ++row) {
    const Index i = row / o;
    std::vector<double> g(b);
    for (Index k = 0; k < b; ++k) g[k] = w2.at(row % o, k) * 2 * std::cos(2 * dot(f1, i, w1, k));
    for (Index j = 0; j < a; ++j) {
      const double angle = 2 * (dot(x, i, w0, j) + b0.at(0, j));
      double pulled = 0;
      for (Index k = 0; k < b; ++k) pulled += g[k] * w1.at(k, j);
      expect(std::abs(f1.at(i, j) - std::sin(angle)) <= 16 * kEps<T>, isa, "a feature");
      expect(std::abs(g0.at(row, j) - pulled * 2 * std::cos(angle)) <= 2e3 * kEps<T>, isa,
             "a backprop");
    }
  }
}

// J (J^T V), for one outer product.
template <class Stored, class T>
void check_halves(const Isa& isa, Index n, Index a, Index b, Index k) {
  const Matrix<Stored> left(n, 1, a), right(n, 1, b);
  const Matrix<T> vectors(n, 1, k);
  std::vector<T> matrices(k * a * b), out(n * k);
  const std::vector<Outer> outers{{left.view(), right.view(), matrices.data()}};
  pull(isa, outers, vectors.view(), 3, [] {});
  push(isa, outers, {out.data(), kScalar<T>, {n, 1, k, 0}, {k, 1, 1, 0}}, 3, [] {});
  for (const Index i : {Index{0}, n / 2, n - 1}) {
    for (Index v = 0; v < k; ++v) {
      double expected = 0;
      for (Index j = 0; j < n; ++j) {
        expected += dot(left, i, left, j) * dot(right, i, right, j) * vectors.at(j, v);
      }
      const double size = static_cast<double>(a * b) * std::sqrt(static_cast<double>(n));
      expect(std::abs(out[i * k + v] - expected) <= 4 * kEps<T> * size, isa, "a product");
    }
  }
}

// Gradients over s positions. If `gathered`, `along` is a signal, read through a sliding window.
template <class T>
void check_gradients(const Isa& isa, Index n, Index a, Index b, Index s, bool gathered) {
  const Index length = gathered ? b + s - 1 : b * s;
  const Matrix<T> down(n * s, 1, a), along(n, 1, length);
  std::vector<Index> steps(greater(b, s));
  std::iota(steps.begin(), steps.end(), 0);
  const Index* table = gathered ? steps.data() : nullptr;
  const Factor left{down.values.data(), kScalar<T>, {a, 1, 1, 0}, s, a};
  const Factor right{along.values.data(), kScalar<T>, {b, 1, s, 0}, s, 1};
  const auto run = [&](int threads) {
    std::vector<T> out(n * a * b, NAN);
    write_gradients(isa, {left, right, out.data(), s * a, length, a * b, table, table}, n, threads,
                    [] {});
    return out;
  };
  const std::vector<T> out = run(1);
  expect(out == run(3), isa, "a gradient's bits depend on the thread count");
  for (Index at = 0; at < n * a * b; ++at) {
    const Index sample = at / (a * b), i = at / b % a, j = at % b;
    double expected = 0;
    for (Index k = 0; k < s; ++k) {
      expected += down.at(sample * s + k, i) * along.at(sample, gathered ? j + k : j * s + k);
    }
    expect(std::abs(out[at] - expected) <= 2 * kEps<T> * static_cast<double>(s), isa, "a gradient");
  }
}

void check(const Isa& isa) {
  const Shape shapes[] = {{1, 0, 1, 1, 1},    {7, 17, 1, 0, 3},     {47, 0, 1, 257, 5},
                          {9, 49, 2, 3, 513}, {113, 203, 1, 59, 2}, {65, 0, 3, 4, 19},
                          {769, 0, 1, 2, 3}};
  for (const Shape& shape : shapes) {
    check_product<float, float>(isa, shape);
    check_product<float, double>(isa, shape);
    check_product<double, double>(isa, shape);
  }
  for (const bool cosine : {false, true}) {
    check_sincos<float>(isa, cosine);
    check_sincos<double>(isa, cosine);
  }
  check_slices<float>(isa);
  check_slices<double>(isa);
  check_sweep<float>(isa);
  check_sweep<double>(isa);
  const Index halves[][4] = {{1, 1, 1, 1}, {7, 259, 5, 2}, {401, 13, 197, 3}, {200, 1, 48, 1}};
  for (const auto& [n, a, b, k] : halves) {
    check_halves<float, float>(isa, n, a, b, k);
    check_halves<float, double>(isa, n, a, b, k);
    check_halves<double, double>(isa, n, a, b, k);
  }
  const Index gradients[][4] = {{1, 1, 1, 1}, {2, 9, 49, 264}, {1, 50, 401, 265}, {3, 770, 5, 7}};
  for (const auto& [n, a, b, s] : gradients) {
    for (const bool gathered : {false, true}) {
      check_gradients<float>(isa, n, a, b, s, gathered);
      check_gradients<double>(isa, n, a, b, s, gathered);
    }
  }
  std::printf("%s ok\n", isa.name);
}

// Callers at once, each with a team of its own, one of which is interrupted.
void check_teams(const Isa& isa) {
  const auto interrupted = [&] {
    const Job endless = [](Index, int, const Interrupt& interrupt) {
      while (!interrupt.requested(interrupt.context)) std::this_thread::yield();
    };
    try {
      parallel_for(9, 3, endless, [] { throw std::runtime_error("stop"); });
    } catch (const std::runtime_error&) {
      return;
    }
    expect(false, isa, "an interruption was lost");
  };
  std::thread callers[] = {
      std::thread([&] { check_product<float, float>(isa, {769, 0, 1, 2, 3}); }),
      std::thread([&] { check_product<float, double>(isa, {400, 500, 2, 59, 9}); }),
      std::thread([&] { check_sweep<double>(isa); }),
      std::thread([&] { check_halves<float, float>(isa, 900, 40, 50, 2); }),
      std::thread([&] { check_gradients<float>(isa, 3, 70, 99, 300, true); }),
      std::thread([&] { check_slices<float>(isa); }),
      std::thread(interrupted)};
  for (std::thread& caller : callers) caller.join();
  std::printf("teams ok\n");
}

// What ThreadSanitizer must catch: two jobs that write one number.
void plant_race() {
  std::atomic<int> started{0};
  Index shared = 0;
  const Job racing = [&](Index job, int, const Interrupt&) {
    for (++started; started < 2;) std::this_thread::yield();
    shared += job;
  };
  parallel_for(2, 2, racing, [] {});
}

}  // namespace
}  // namespace ntkit::cpu

// `all` checks the AVX-512 kernel's shape too. `teams` and `race` run those alone.
int main(int count, char** arguments) {
  const std::string part = count > 1 ? arguments[1] : "";
  if (part == "race") ntkit::cpu::plant_race();
  if (part == "teams") ntkit::cpu::check_teams(*ntkit::cpu::built_isas().back().isa);
  if (part == "race" || part == "teams") return 0;
  for (const auto& built : ntkit::cpu::built_isas()) {
    if (built.usable) ntkit::cpu::check(*built.isa);
  }
  if (part == "all") ntkit::cpu::check(ntkit::cpu::avx512_shape);
}
