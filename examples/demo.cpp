// Calls each family of eaves on the best device at hand, checks every element against float64 arithmetic,
// and prints its bandwidth beside that of a plain copy.

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <functional>
#include <limits>
#include <random>
#include <thread>
#include <vector>

#include "array.h"
#include "eaves/eaves.h"

namespace {

using example::Array;
using std::int64_t;

// 128 MiB of floats, which is more than a cache holds.
constexpr int64_t kRows = 8192;
constexpr int64_t kHeads = 32;
constexpr int64_t kHeadSize = 128;
constexpr int64_t kColumns = kHeads * kHeadSize;
constexpr int64_t kCount = kRows * kColumns;
constexpr double kMatrixBytes = kCount * sizeof(float);

std::vector<float> random_values(int64_t count, unsigned seed) {
  std::mt19937 engine(seed);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return uniform(engine); });
  return values;
}

/// For each of `count` results, the sum of term(result, i) over `terms` values of i.
template <class Term>
std::vector<double> sums(int64_t count, int64_t terms, Term term) {
  std::vector<double> result(count);
  for (int64_t index = 0; index < count; ++index) {
    for (int64_t i = 0; i < terms; ++i) result[index] += term(index, i);
  }
  return result;
}

class Demo {
 public:
  /// Returns whether every result was right.
  bool run() {
    std::printf("float32, %lld x %lld\n\n%-12s %9s %9s  %s\n", static_cast<long long>(kRows),
                static_cast<long long>(kColumns), "operation", "GB/s", "of copy", "result");
    copy_bandwidth_ = 2 * kMatrixBytes / seconds([&] { plain_copy(); });
    std::printf("%-12s %9.1f\n", "plain copy", copy_bandwidth_ / 1e9);
    rope();
    softmax();
    sum();
    move();
    blas();
    rms_norm();
    return all_right_;
  }

 private:
  void rope() {
    constexpr int64_t kPairs = kHeadSize / 2;
    const std::vector<float> cos = random_values(kRows * kPairs, 4);
    std::vector<float> sin(cos.size());
    std::ranges::transform(cos, sin.begin(), [](float value) { return std::sqrt(1 - (value * value)); });
    const Array cos_table(cos, {kRows, kPairs}, device_);
    const Array sin_table(sin, {kRows, kPairs}, device_);
    const eaves::Dims shape{kRows, kHeads, kHeadSize};
    const auto rotate = [&] {
      eaves::rope(a_.as(shape), std::nullopt, cos_table.view(), sin_table.view(), eaves::RopeLayout::thd,
                  out_.as(shape), std::nullopt);
    };
    report("rope", 2, rotate, out_, 1e-6, [&](int64_t i) {
      const int64_t angle = (i / kColumns * kPairs) + (i % kPairs);
      const double partner = i % kHeadSize < kPairs ? -a(i + kPairs) : a(i - kPairs);
      return (a(i) * cos[angle]) + (partner * sin[angle]);
    });
  }

  void softmax() {
    const auto totals = sums(kRows, kColumns, [&](int64_t row, int64_t j) { return std::exp(a(row, j)); });
    report(
        "softmax", 2, [&] { eaves::softmax(a_.view(), out_.view()); }, out_, 1e-5 / kColumns,
        [&](int64_t i) { return std::exp(a(i)) / totals[i / kColumns]; });
  }

  void sum() {
    report(
        "add", 3, [&] { eaves::add(a_.view(), b_.view(), out_.view()); }, out_, 1e-6,
        [&](int64_t i) { return a(i) + host_b_[i]; });
    const Array out(eaves::DType::f32, {kColumns}, device_);
    const auto totals = sums(kColumns, kRows, [&](int64_t column, int64_t row) { return a(row, column); });
    report(
        "column_sum", 1, [&] { eaves::column_sum(a_.view(), out.view()); }, out, 1e-3,
        [&](int64_t column) { return totals[column]; });
  }

  void move() {
    constexpr int64_t kHalf = kColumns / 2;
    const std::array<eaves::View, 2> pieces{a_.as({kRows, kHalf}), b_.as({kRows, kHalf})};
    report(
        "concat", 2, [&] { eaves::concat(pieces, out_.view(), {.axis = 1}); }, out_, 0,
        [&](int64_t i) {
          return (i % kColumns < kHalf ? host_a_ : host_b_)[(i / kColumns * kHalf) + (i % kHalf)];
        });
    report(
        "permute", 2, [&] { eaves::permute(a_.view(), {1, 0}, out_.as({kColumns, kRows})); }, out_, 0,
        [&](int64_t i) { return a(i % kRows, i / kRows); });
  }

  void blas() {
    const Array out(eaves::DType::f32, {kRows}, device_);
    const auto products = sums(kRows, kColumns, [&](int64_t row, int64_t j) { return a(row, j) * host_x_[j]; });
    report(
        "gemv", 1, [&] { eaves::gemv(a_.view(), x_.view(), out.view()); }, out, 1e-3,
        [&](int64_t row) { return products[row]; });
    const Array scalar(eaves::DType::f32, {}, device_);
    const auto product = sums(1, kCount, [&](int64_t, int64_t i) { return a(i) * host_b_[i]; });
    report(
        "dot", 2, [&] { eaves::dot(a_.as({kCount}), b_.as({kCount}), scalar.view()); }, scalar, 0.05,
        [&](int64_t) { return product[0]; });
  }

  void rms_norm() {
    constexpr double kEps = 1e-6;
    const auto squares = sums(kRows, kColumns, [&](int64_t row, int64_t j) { return a(row, j) * a(row, j); });
    report(
        "rms_norm", 2, [&] { eaves::rms_norm(a_.view(), x_.view(), out_.view(), {.eps = kEps}); }, out_, 1e-5,
        [&](int64_t i) {
          return a(i) * host_x_[i % kColumns] / std::sqrt((squares[i / kColumns] / kColumns) + kEps);
        });
  }

  /// The system's own copy, on as many threads as eaves uses.
  void plain_copy() const {
#ifdef EXAMPLES_HAVE_CUDA
    if (example::is_gpu(device_)) {
      example::check(
          cudaMemcpyAsync(out_.data<float>(), a_.data<float>(), kCount * sizeof(float), cudaMemcpyDefault));
      return;
    }
#endif
    std::vector<std::jthread> threads;
    threads.reserve(threads_);
    for (int64_t part = 0; part < threads_; ++part) {
      threads.emplace_back([this, begin = kCount * part / threads_, end = kCount * (part + 1) / threads_] {
        std::copy(a_.data<float>() + begin, a_.data<float>() + end, out_.data<float>() + begin);
      });
    }
  }

  /// The time of one call, in the fastest of a few batches.
  [[nodiscard]] double seconds(const std::function<void()>& call) const {
    const int calls = example::is_gpu(device_) ? 50 : 1;
    double best = std::numeric_limits<double>::infinity();
    for (int batch = 0; batch < 7; ++batch) {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < calls; ++i) call();
      example::wait(device_);
      best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return best / calls;
  }

  /// Times a call that reads and writes so many matrices, and holds element i of `out` against expected(i).
  template <class Expected>
  void report(const char* name, int matrices, const std::function<void()>& call, const Array& out,
              double tolerance, Expected expected) {
    const double bandwidth = matrices * kMatrixBytes / seconds(call);
    const std::vector<float> result = out.read<float>();
    bool right = true;
    for (int64_t i = 0; i < std::ssize(result) && right; ++i)
      right = std::abs(result[i] - expected(i)) <= tolerance;
    all_right_ = all_right_ && right;
    std::printf("%-12s %9.1f %8.0f%%  %s\n", name, bandwidth / 1e9, 100 * bandwidth / copy_bandwidth_,
                right ? "right" : "WRONG");
  }

  [[nodiscard]] double a(int64_t index) const { return host_a_[index]; }
  [[nodiscard]] double a(int64_t row, int64_t column) const { return a((row * kColumns) + column); }

  eaves::Device device_ = example::best_device();
  int threads_ = eaves::system_info().threads;
  std::vector<float> host_a_ = random_values(kCount, 1);
  std::vector<float> host_b_ = random_values(kCount, 2);
  std::vector<float> host_x_ = random_values(kColumns, 3);
  Array a_{host_a_, {kRows, kColumns}, device_};
  Array b_{host_b_, {kRows, kColumns}, device_};
  Array x_{host_x_, {kColumns}, device_};
  Array out_{eaves::DType::f32, {kRows, kColumns}, device_};
  double copy_bandwidth_ = 0;
  bool all_right_ = true;
};

}  // namespace

int main() try {
  const eaves::SystemInfo system = eaves::system_info();
  if (system.gpus.empty()) {
    std::printf("eaves %s on the CPU (%s, %d threads): ", system.version.c_str(),
                system.instruction_set.c_str(), system.threads);
  } else {
    std::printf("eaves %s on %s: ", system.version.c_str(), system.gpus[0].c_str());
  }
  return Demo().run() ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "demo: %s\n", error.what());
  return 1;
}
