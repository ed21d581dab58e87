// merge_attention, a few rows at a time. A row's outputs are written only after all of its parts were
// read, so they may be one of them.

#include <cmath>

#include "cpu/engine/grid.h"
#include "cpu/engine/pairwise.h"
#include "cpu/parallel.h"
#include "cpu/simd/exp.h"
#include "problem/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

constexpr int kValue = MergeProblem::kValue;
constexpr int kLse = MergeProblem::kLse;

constexpr int64_t kMergedRows = 64;
constexpr int64_t kTileElements = 2048;
/// Parts that are added in turn. Such chains are then added pairwise.
constexpr int64_t kChainedParts = 64;

/// The rows that are merged together: so many neighbours along one axis.
struct Batching {
  int axis;
  int64_t rows;

  /// Where the first part is transposed, they are its neighbours, so that its lines are fetched once.
  static Batching of(const MergeProblem& problem, int64_t pitch) {
    if (const auto axis = problem.transposed_axis()) return {*axis, kMergedRows};
    return {problem.rows.rank - 1,
            std::clamp<int64_t>(kTileElements / std::max<int64_t>(pitch, 1), 1, kMergedRows)};
  }
};

/// One thread's work.
template <class C>
class Merger {
 public:
  Merger(const MergeProblem& problem, Batching batching)
      : problem_(problem),
        batching_(batching),
        parts_(std::ssize(problem.stacks) * problem.depth),
        to_natural_(problem.base_two ? std::numbers::ln2_v<C> : 1),
        slots_((pairwise_slots(std::max<int64_t>(1, divide_up(parts_, kChainedParts))) - 1) * kTileElements) {}

  /// Merges the batch of rows at the cursor.
  void merge(const Cursor<2>& at) {
    const int64_t rows =
        std::min(batching_.rows, problem_.rows.size[batching_.axis] - first_along(at, batching_.axis));
    fill(peaks_, rows, -kInfinity<C>);
    for_each_part(at, 0, parts_, [&](const MergeProblem::Stack& stack, Input /*value*/, Input lse) {
      read_lse(stack, lse, rows);
      for (int64_t i = 0; i < rows; i += kLanes<C>)
        store(max_or_nan(load<C>(peaks_ + i), load<C>(lse_ + i)), peaks_ + i);
    });
    find_shifts(peaks_, peaks_, rows);
    sum_parts(at, totals_, rows, [&](C* totals, const MergeProblem::Stack& stack, Input /*value*/, Input lse) {
      weigh(stack, lse, rows);
      add_to(totals, weights_, rows);
    });
    const int64_t step = divide(kTileElements, batching_.rows) / kLanes<C> * kLanes<C>;
    for (int64_t feature = 0; feature < problem_.features; feature += step) {
      merge_values(at, feature, {rows, std::min(step, problem_.features - feature)});
    }
    C* out_lse = static_cast<C*>(problem_.out_lse) + at.offsets()[kLse];
    for (int64_t row = 0; row < rows; ++row) {
      const C logarithm = problem_.base_two ? std::log2(totals_[row]) : std::log(totals_[row]);
      out_lse[row * row_stride(problem_.rows, kLse)] = peaks_[row] + logarithm;
    }
  }

 private:
  [[nodiscard]] int64_t first_along(const Cursor<2>& at, int axis) const {
    return at.index(axis) * (axis == batching_.axis ? batching_.rows : 1);
  }
  [[nodiscard]] int64_t row_stride(const Axes<2>& rows, int array) const {
    return rows.stride[array][batching_.axis];
  }

  template <class Body>
  void for_each_part(const Cursor<2>& at, int64_t first, int64_t end, const Body& body) const {
    while (first < end) {
      const int64_t index = divide(first, problem_.depth);
      const MergeProblem::Stack& stack = problem_.stacks[index];
      PerArray<2> offsets{};
      for (int axis = 0; axis < stack.rows.rank; ++axis) {
        for (const int array : {kValue, kLse})
          offsets[array] += first_along(at, axis) * stack.rows.stride[array][axis];
      }
      for (int64_t part = first - index * problem_.depth; part < problem_.depth && first < end;
           ++part, ++first) {
        body(stack, advance(stack.value, offsets[kValue] + part * stack.depth_stride[kValue]),
             advance(Input{stack.lse, dtype_of<C>}, offsets[kLse] + part * stack.depth_stride[kLse]));
      }
    }
  }

  /// Sets `count` sums to what add(sums, stack, value, lse) adds to them over all parts.
  template <class Add>
  void sum_parts(const Cursor<2>& at, C* sums, int64_t count, const Add& add) const {
    const auto slot = [&](int i) { return i == 0 ? sums : slots_.data() + (i - 1) * kTileElements; };
    int64_t first = 0;
    sum_pairwise(
        [&](int i) {
          fill<C>(slot(i), count, 0);
          for_each_part(at, first, std::min(parts_, first + kChainedParts),
                        [&, into = slot(i)](const auto&... part) { add(into, part...); });
          first += kChainedParts;
          return first < parts_;
        },
        [&](int into, int from) { add_to(slot(into), slot(from), count); });
  }

  /// Both kinds of empty part come out as -inf.
  void read_lse(const MergeProblem::Stack& stack, Input lse, int64_t rows) {
    widen(lse, row_stride(stack.rows, kLse), rows, lse_);
    for (int64_t i = 0; i < rows; i += kLanes<C>) {
      const Vec<C> value = load<C>(lse_ + i);
      store(hn::IfThenElse(hn::Eq(value, splat(kInfinity<C>)), splat(-kInfinity<C>), value), lse_ + i);
    }
  }

  HWY_NOINLINE void weigh(const MergeProblem::Stack& stack, Input lse, int64_t rows) {
    read_lse(stack, lse, rows);
    for (int64_t i = 0; i < rows; i += kLanes<C>) {
      store(exp(hn::Mul(hn::Sub(load<C>(lse_ + i), load<C>(peaks_ + i)), splat(to_natural_))), weights_ + i);
    }
  }

  void merge_values(const Cursor<2>& at, int64_t feature, Extent extent) {
    const int64_t pitch = round_up(extent.columns, kLanes<C>);
    sum_parts(at, sums_, extent.rows * pitch,
              [&](C* sums, const MergeProblem::Stack& stack, Input value, Input lse) {
                weigh(stack, lse, extent.rows);
                widen(advance(value, feature * stack.feature_stride),
                      {row_stride(stack.rows, kValue), stack.feature_stride}, extent, values_, pitch);
                for (int64_t row = 0; row < extent.rows; ++row) {
                  if (lse_[row] == -kInfinity<C>) continue;
                  add_scaled(sums + row * pitch, weights_[row] / totals_[row], values_ + row * pitch, pitch);
                }
              });
    narrow(sums_, pitch, advance(problem_.out, at.offsets()[kValue] + feature * problem_.out_feature_stride),
           {row_stride(problem_.rows, kValue), problem_.out_feature_stride}, extent);
  }

  alignas(kLineBytes) C values_[kTileElements];
  C sums_[kTileElements];
  C lse_[kMergedRows];
  C peaks_[kMergedRows];
  C weights_[kMergedRows];
  C totals_[kMergedRows];
  const MergeProblem& problem_;
  Batching batching_;
  int64_t parts_;
  C to_natural_;
  Buffer<C> slots_;
};

template <class C>
void merge(const MergeProblem& problem) {
  const int64_t pitch = round_up(problem.features, kLanes<C>);
  const Batching batching = Batching::of(problem, pitch);
  Axes<2> batches = problem.rows;
  cut_into_blocks(batches, batching.axis, batching.rows);
  const int64_t parts = std::ssize(problem.stacks) * problem.depth;
  const int64_t row_bytes = (parts + 1) * (pitch * size_of(problem.out.type) + kBytes<C>);
  const int64_t rows = std::min(batching.rows, problem.rows.size[batching.axis]);
  parallel_for(batches.count(), rows * row_bytes, [&](int64_t begin, int64_t end) {
    Merger<C> merger(problem, batching);
    for (Cursor<2> at(batches, begin); begin < end; ++begin, at.step()) merger.merge(at);
  });
}

}  // namespace

void run(const MergeProblem& problem) {
  with_compute_type(problem.out.type, [&]<class C>(std::type_identity<C>) { merge<C>(problem); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
