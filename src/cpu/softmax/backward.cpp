// The gradient of softmax. It has so little arithmetic that dense rows are read where they lie.

#include "cpu/engine/rows.h"
#include "problem/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

template <class V>
HWY_INLINE V gradient(V y, V dy, V total, V scale) {
  return hn::Mul(hn::Mul(scale, y), hn::Sub(dy, total));
}

template <class T>
HWY_NOINLINE HWY_FLATTEN Compute<T> total_of_row(const T* y, const T* dy, int64_t count) {
  using C = Compute<T>;
  constexpr int64_t kSpan = kRowChain * kLanes<C>;
  Vec<C> total = splat<C>(0);
  for (; count > 0; count -= kSpan, y += kSpan, dy += kSpan) {
    // Two sums take turns, to hide an addition's latency.
    Vec<C> sum = splat<C>(0);
    Vec<C> other = sum;
    for_each_vector<C>(std::min(count, kSpan), [&](int64_t i, auto lanes) {
      prefetch(y + i);
      prefetch(dy + i);
      const Vec<C> added = hn::MulAdd(load<C>(y + i, lanes), load<C>(dy + i, lanes), other);
      other = sum;
      sum = added;
    });
    total = hn::Add(total, hn::Add(sum, other));
  }
  return Sum::of_lanes(total);
}

/// Meanwhile fetches the inputs that lie `ahead` elements on.
template <class T, class C>
HWY_NOINLINE HWY_FLATTEN void write_row(const T* y, const T* dy, T* out, int64_t count, C total, C scale,
                                        int64_t ahead) {
  const auto at = [&](int64_t i, auto lanes) {
    return gradient(load<C>(y + i, lanes), load<C>(dy + i, lanes), splat(total), splat(scale));
  };
  int64_t done = 0;
  for (; done + 2 * kLanes<C> <= count; done += 2 * kLanes<C>) {
    for (int64_t i = done; i < done + 2 * kLanes<C>; i += kLineBytes / kBytes<T>) {
      prefetch_to_l2(y + ahead + i);
      prefetch_to_l2(dy + ahead + i);
      prefetch(out + i);
    }
    store_pair(at(done, Whole{}), at(done + kLanes<C>, Whole{}), out + done);
  }
  for_each_vector<C>(count - done,
                     [&](int64_t i, auto lanes) { store(at(done + i, lanes), out + done + i, lanes); });
}

template <class C>
class Backward : public MergesSums<C> {
  using enum SoftmaxBackwardProblem::Array;
  using Work = TileWork<C, 3>;

 public:
  explicit Backward(const SoftmaxBackwardProblem& problem) : problem_(problem) {}

  void run() const {
    RowEngine(RowTiling<C, 3>(problem_.rows, problem_.columns, {strides(kY), strides(kDy), strides(kOut)}),
              *this, true)
        .run();
  }

  void measure(Work& work, Statistics<C> statistics) const {
    if (is_dense(work)) {
      for_each_row(work, [&](int64_t row, const auto* y, const auto* dy, auto* /*out*/) {
        statistics.total[row] = total_of_row(y, dy, work.tile.extent.columns);
      });
      return;
    }
    read(work);
    work.tile.template reduce<Sum, 4>(statistics.total,
                                      [y = work.values.data(), dy = work.others.data()](auto spot) {
                                        return hn::Mul(spot.get(y), spot.get(dy));
                                      });
  }

  void conclude(const Work& /*work*/, Statistics<C> /*statistics*/) const {}

  void write(Work& work, Statistics<C> statistics, bool measured) const {
    const auto scale = static_cast<C>(problem_.scale);
    if (is_dense(work)) {
      const int64_t ahead = work.step.rows * strides(kY).row + work.step.columns;
      for_each_row(work, [&](int64_t row, const auto* y, const auto* dy, auto* out) {
        write_row(y, dy, out, work.tile.extent.columns, statistics.total[row], scale, ahead);
      });
      return;
    }
    if (!measured) read(work);
    C* y = work.values.data();
    work.tile.for_each([y, dy = work.others.data(), total = statistics.total, scale](auto spot) {
      spot.set(y, gradient(spot.get(y), spot.get(dy), spot.of_row(total), splat(scale)));
    });
    work.tile.write(y, advance(Output{problem_.out, problem_.type}, work.offsets[kOut]), strides(kOut));
  }

 private:
  [[nodiscard]] Strides strides(int array) const {
    return {problem_.rows.inner_stride(array), problem_.column_stride[array]};
  }

  [[nodiscard]] bool is_dense(const Work& work) const {
    return !work.tile.across && strides(kY).column == 1 && strides(kDy).column == 1 &&
           strides(kOut).column == 1;
  }

  /// Calls body(row, y, dy, out) with a dense tile's rows, in their own type.
  template <class Body>
  void for_each_row(const Work& work, const Body& body) const {
    const auto visit = [&]<class T>(std::type_identity<T>) {
      for (int64_t row = 0; row < work.tile.extent.rows; ++row) {
        const auto start = [&](int array) {
          return work.offsets[array] + row * strides(array).row + work.tile.first_column;
        };
        body(row, static_cast<const T*>(problem_.y) + start(kY),
             static_cast<const T*>(problem_.dy) + start(kDy), static_cast<T*>(problem_.out) + start(kOut));
      }
    };
    if constexpr (std::is_same_v<C, double>) {
      visit(std::type_identity<double>{});
    } else {
      with_type<f16, bf16, float>(problem_.type, visit);
    }
  }

  void read(Work& work) const {
    work.tile.read(advance(Input{problem_.y, problem_.type}, work.offsets[kY]), strides(kY),
                   work.values.data());
    work.tile.read(advance(Input{problem_.dy, problem_.type}, work.offsets[kDy]), strides(kDy),
                   work.others.data());
  }

  const SoftmaxBackwardProblem& problem_;
};

}  // namespace

void run(const SoftmaxBackwardProblem& problem) {
  with_compute_type(problem.type, [&]<class C>(std::type_identity<C>) { Backward<C>(problem).run(); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
