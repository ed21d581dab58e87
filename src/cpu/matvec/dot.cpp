// dot and nrm2: blocks summed in the compute type, and the blocks in f64, within segments that depend on
// the length alone.

#include <cmath>

#include "cpu/engine/grid.h"
#include "cpu/parallel.h"
#include "problem/reduce.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

constexpr int64_t kBlock = 4096;
constexpr int64_t kMostSegments = 256;

/// The sum of x * y, or of x * x if `Squares`.
template <bool Squares, class T>
HWY_NOINLINE HWY_FLATTEN double sum_products(const void* x_data, const void* y_data, int64_t count,
                                             bool prefetches) {
  using C = Compute<T>;
  constexpr int kWays = 4;
  const auto* x = static_cast<const T*>(x_data);
  const auto* y = static_cast<const T*>(y_data);
  const auto add_product = [&](Vec<C>& sum, int64_t i, auto lanes) {
    const Vec<C> value = load<C>(x + i, lanes);
    sum = hn::MulAdd(value, Squares ? value : load<C>(y + i, lanes), sum);
  };
  Vec<C> sums[kWays] = {splat<C>(0), splat<C>(0), splat<C>(0), splat<C>(0)};
  // Loads across two cache lines cost double.
  int64_t i = std::min(count, lanes_to_boundary<C>(x));
  if (i > 0) add_product(sums[kWays - 1], 0, Part{static_cast<std::size_t>(i)});
  for (; i + kWays * kLanes<C> <= count; i += kWays * kLanes<C>) {
    if (prefetches) {
      HWY_UNROLL(4)
      for (int64_t line = 0; line < kWays * kLanes<C> * kBytes<T>; line += kLineBytes) {
        prefetch(x + i, kPrefetchBytes + line);
        if (!Squares) prefetch(y + i, kPrefetchBytes + line);
      }
    }
    HWY_UNROLL(4)
    for (int k = 0; k < kWays; k += 2) {
      const auto values = load_unordered<C>(x + i + k * kLanes<C>);
      const auto others = Squares ? values : load_unordered<C>(y + i + k * kLanes<C>);
      sums[k] = hn::MulAdd(values[0], others[0], sums[k]);
      sums[k + 1] = hn::MulAdd(values[1], others[1], sums[k + 1]);
    }
  }
  for_each_vector<C>(count - i, [&](int64_t j, auto lanes) { add_product(sums[0], i + j, lanes); });
  return hn::ReduceSum(Tag<C>(), hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])));
}

template <bool Squares>
auto kernel_for(DType type) {
  return with_any_float(type, []<class T>(std::type_identity<T>) { return &sum_products<Squares, T>; });
}

/// A strided vector, handed out in dense blocks.
class Blocks {
 public:
  Blocks(Input array, int64_t stride)
      : array_(array), stride_(stride), spare_(stride == 1 ? 0 : kBlock * size_of(array.type)) {}

  [[nodiscard]] const void* at(int64_t first, int64_t count) const {
    const auto* source = static_cast<const std::byte*>(advance(array_, first * stride_).data);
    if (stride_ == 1) return source;
    const int64_t width = size_of(array_.type);
    copy_runs(spare_.data(), width, source, stride_ * width, count, width);
    return spare_.data();
  }

 private:
  Input array_;
  int64_t stride_;
  Buffer<std::byte> spare_;
};

/// Adds up sum_segment(first, end) over all segments, in order.
template <class Sum, class SumSegment>
Sum sum_segments(int64_t count, int64_t element_bytes, const SumSegment& sum_segment) {
  if (count <= kBlock) return sum_segment(0, count);
  const int64_t length = round_up(divide_up(count, kMostSegments), kBlock);
  const int64_t segments = divide_up(count, length);
  Sum sums[kMostSegments];
  parallel_for(segments, length * element_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) sums[i] = sum_segment(i * length, std::min(count, (i + 1) * length));
  });
  Sum total{};
  for (int64_t i = 0; i < segments; ++i) total += sums[i];
  return total;
}

void store_result(double value, DType type, void* out) {
  if (type == DType::f64) {
    *static_cast<double*>(out) = value;
  } else {
    *static_cast<float*>(out) = static_cast<float>(value);
  }
}

/// Blue's three sums of squares, chosen per block: of elements scaled up, as they are, and scaled down.
struct Squares {
  double small;
  double medium;
  double large;

  Squares& operator+=(const Squares& other) {
    small += other.small;
    medium += other.medium;
    large += other.large;
    return *this;
  }
};

/// A block's plain sum stands between `least` and `most`. Outside, multiplying its elements by `scale`
/// or its inverse brings every square that matters into range.
struct SafeRange {
  double least;
  double most;
  double scale;
};
constexpr SafeRange kFloatRange{0x1p-80, 0x1p100, 0x1p86};
constexpr SafeRange kDoubleRange{0x1p-900, 0x1p900, 0x1p600};

template <class C>
double sum_scaled_squares(Input x, int64_t count, double scale) {
  constexpr int64_t kChunk = 512;
  alignas(kLineBytes) C values[kChunk];
  double sum = 0;
  for (int64_t done = 0; done < count; done += kChunk) {
    const int64_t length = std::min(kChunk, count - done);
    widen(advance(x, done), 1, length, values);
    scale_by(values, static_cast<C>(scale), length);
    sum += sum_products<true, C>(values, nullptr, length, false);
  }
  return sum;
}

}  // namespace

void run(const DotProblem& problem) {
  const auto kernel = kernel_for<false>(problem.type);
  const int64_t width = size_of(problem.type);
  const bool prefetches = problem.count * width > kCachedBytes;
  if (problem.count <= kBlock && problem.x_stride == 1 && problem.y_stride == 1) {
    store_result(kernel(problem.x, problem.y, problem.count, prefetches), problem.type, problem.out);
    return;
  }
  const auto sum = sum_segments<double>(problem.count, 2 * width, [&](int64_t first, int64_t end) {
    const Blocks x({problem.x, problem.type}, problem.x_stride);
    const Blocks y({problem.y, problem.type}, problem.y_stride);
    double total = 0;
    for (; first < end; first += kBlock) {
      const int64_t count = std::min(kBlock, end - first);
      total += kernel(x.at(first, count), y.at(first, count), count, prefetches);
    }
    return total;
  });
  store_result(sum, problem.type, problem.out);
}

void run(const Nrm2Problem& problem) {
  const auto kernel = kernel_for<true>(problem.type);
  const bool wide = problem.type == DType::f64;
  const SafeRange range = wide ? kDoubleRange : kFloatRange;
  const auto rescaled = wide ? sum_scaled_squares<double> : sum_scaled_squares<float>;
  const int64_t width = size_of(problem.type);
  const bool prefetches = problem.count * width > kCachedBytes;
  const auto sums = sum_segments<Squares>(problem.count, 2 * width, [&](int64_t first, int64_t end) {
    const Blocks x({problem.x, problem.type}, problem.stride);
    Squares total{};
    for (; first < end; first += kBlock) {
      const int64_t count = std::min(kBlock, end - first);
      const Input block{x.at(first, count), problem.type};
      const double sum = kernel(block.data, nullptr, count, prefetches);
      if (sum < range.least) {
        total.small += rescaled(block, count, range.scale);
      } else if (sum > range.most) {
        total.large += rescaled(block, count, 1 / range.scale);
      } else {
        total.medium += sum;
      }
    }
    return total;
  });
  double norm = std::sqrt(sums.medium);
  // NaN lands in the medium sum, and must win over an infinity, which in hypot it does not.
  if ((sums.small != 0 || sums.large != 0) && !std::isnan(norm)) {
    norm =
        std::hypot(std::hypot(std::sqrt(sums.small) / range.scale, norm), std::sqrt(sums.large) * range.scale);
  }
  store_result(norm, problem.type, problem.out);
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
