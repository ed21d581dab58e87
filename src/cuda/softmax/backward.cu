#include "cuda/engine/rows/row_group.cuh"
#include "cuda/engine/rows/two_pass.cuh"
#include "problem/softmax.h"

namespace eaves::cuda {
namespace {

using Problem = SoftmaxBackwardProblem;
constexpr int kPacks = 4;

template <class T>
struct Gradient {
  using C = Compute<T>;
  const T* y;
  const T* dy;
  T* out;
  C scale;

  [[nodiscard]] EAVES_DEVICE C value(C weight, C slope, C mean) const {
    return scale * weight * (slope - mean);
  }
  [[nodiscard]] EAVES_DEVICE C term(const Offsets<3>& at) const {
    return load_value(y + at[Problem::kY]) * load_value(dy + at[Problem::kDy]);
  }
  static EAVES_DEVICE C finish(C sum) { return sum; }
  EAVES_DEVICE void write(const Offsets<3>& at, int64_t /*column*/, C mean) const {
    store_value(out + at[Problem::kOut],
                value(load_value(y + at[Problem::kY]), load_value(dy + at[Problem::kDy]), mean));
  }
};

template <class T>
struct BackwardArgs {
  Gradient<T> op;
  Extent y_extent;
  Extent dy_extent;
  int64_t columns;
  int64_t row_count;
  RowPlan plan;
  Indexer<3> rows;
};

template <class T>
__global__ void __launch_bounds__(1024) softmax_backward_packs(const __grid_constant__ BackwardArgs<T> args) {
  const RowGroup group(args.plan);
  const auto [row, begin, count] = group.place(args.row_count, args.columns);
  const T* y = args.op.y + args.rows.offset(row, Problem::kY) + begin;
  const SlicePacks<T> places(y, group.member(), args.plan.threads);
  begin_kernel();

  Pack<T> weights[kPacks];
  Pack<T> slopes[kPacks];
  places.read(y, count, args.y_extent, weights);
  places.read(args.op.dy + args.rows.offset(row, Problem::kDy) + begin, count, args.dy_extent, slopes);
  admit_next_kernel();
  Compute<T> mean = 0;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const auto weight = widen(weights[p]);
    const auto slope = widen(slopes[p]);
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) {
      if (places.holds(p, i, count)) mean += weight[i] * slope[i];
    }
    keep_packed(weights[p]);
    keep_packed(slopes[p]);
  }
  mean = group.sum(mean);
  T* out = args.op.out + args.rows.offset(row, Problem::kOut) + begin;
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const auto weight = widen(weights[p]);
    auto values = widen(slopes[p]);
#pragma unroll
    for (int i = 0; i < kLanes<T>; ++i) values[i] = args.op.value(weight[i], values[i], mean);
    places.write(out, count, p, narrow<T>(values));
  }
}

template <class T>
void run_as(const Problem& problem, const Queue& queue) {
  const Gradient<T> op{static_cast<const T*>(problem.y), static_cast<const T*>(problem.dy),
                       static_cast<T*>(problem.out), static_cast<Compute<T>>(problem.scale)};
  const Axes<3>& rows = problem.rows;
  const bool packs = std::ranges::all_of(problem.column_stride, [](int64_t stride) { return stride == 1; }) &&
                     equally_aligned(op.y, op.dy, kWidth<T>, rows, Problem::kY, Problem::kDy) &&
                     equally_aligned(op.y, op.out, kWidth<T>, rows, Problem::kY, Problem::kOut);
  const std::optional<RowPlan> plan = plan_rows({rows.count(), problem.columns, kLanes<T>, kPacks,
                                                 starts_aligned(op.y, kWidth<T>, rows, Problem::kY, kLanes<T>)},
                                                queue.info());
  if (!packs || !plan) return run_two_pass(op, problem.columns, problem.column_stride, rows, queue);
  launch(softmax_backward_packs<T>, plan->grid(rows.count()), queue,
         {op, extent_of(op.y, kWidth<T>, rows, Problem::kY, problem.columns),
          extent_of(op.dy, kWidth<T>, rows, Problem::kDy, problem.columns), problem.columns, rows.count(),
          *plan, Indexer(rows)});
}

}  // namespace

void run(const SoftmaxBackwardProblem& problem, const Queue& queue) {
  with_float(problem.type, [&]<class T>(std::type_identity<T>) { run_as<T>(problem, queue); });
}

}  // namespace eaves::cuda
