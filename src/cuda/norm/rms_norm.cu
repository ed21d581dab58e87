#include "cuda/engine/rows/row_group.cuh"
#include "cuda/engine/rows/two_pass.cuh"
#include "problem/decoder.h"

namespace eaves::cuda {
namespace {

using Problem = RmsNormProblem;

/// R is the type of what is normalised: the residual's, or without one x's.
template <class T, class R>
struct Normalizer {
  using C = Compute<T>;
  const T* x;
  R* residual;
  T* out;
  Input weight;
  int64_t weight_stride;
  C eps;
  C columns;

  [[nodiscard]] EAVES_DEVICE C stored(const Offsets<3>& at) const {
    return residual != nullptr ? load_value(residual + at[Problem::kResidual])
                               : load_value(x + at[Problem::kX]);
  }
  [[nodiscard]] EAVES_DEVICE C term(const Offsets<3>& at) const {
    if (residual != nullptr)
      store_value(residual + at[Problem::kResidual], stored(at) + load_value(x + at[Problem::kX]));
    return stored(at) * stored(at);
  }
  [[nodiscard]] EAVES_DEVICE C finish(C squares) const { return rsqrt(squares / columns + eps); }
  EAVES_DEVICE void write(const Offsets<3>& at, int64_t column, C factor) const {
    store_value(out + at[Problem::kOut], stored(at) * factor * load_as<C>(weight, column * weight_stride));
  }
};

template <class T, class R>
struct RmsArgs {
  Normalizer<T, R> op;
  int64_t columns;
  int64_t row_count;
  RowPlan plan;
  Indexer<3> rows;
};

template <class T, class R, class W>
constexpr int kPacks = sizeof(R) + sizeof(W) == 2 * sizeof(T) ? 4 : 2;

template <class T, class V, int N, int P>
EAVES_DEVICE void read(const SlicePacks<T>& places, int count, const V* slice, Pack<V, N> (&packs)[P]) {
#pragma unroll
  for (int p = 0; p < P; ++p)
    packs[p] = places.position(p) < count ? load<V, N>(slice + places.position(p)) : Pack<V, N>{};
}

/// Rows of whole, aligned packs.
template <class T, class R, class W>
__global__ void __launch_bounds__(1024) rms_norm_packs(const __grid_constant__ RmsArgs<T, R> args) {
  constexpr int N = kLanes<T>;
  constexpr int P = kPacks<T, R, W>;
  const RowGroup group(args.plan);
  const auto [row, begin, count] = group.place(args.row_count, args.columns);
  const SlicePacks<T> places(nullptr, group.member(), args.plan.threads);
  begin_kernel();
  admit_next_kernel();

  Pack<T, N> x[P];
  Pack<R, N> held[P];
  Pack<W, N> weights[P];
  read(places, count, args.op.x + args.rows.offset(row, Problem::kX) + begin, x);
  const W* weight = static_cast<const W*>(args.op.weight.data) + begin;
  if (args.op.residual != nullptr) {
    R* residual = args.op.residual + args.rows.offset(row, Problem::kResidual) + begin;
    read(places, count, residual, held);
#pragma unroll
    for (int p = 0; p < P; ++p) {
      if (places.position(p) >= count) break;
      prefetch_to_l2(weight + places.position(p));
    }
#pragma unroll
    for (int p = 0; p < P; ++p) {
      auto sums = widen(held[p]);
      const auto terms = widen(x[p]);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += terms[i];
      held[p] = narrow<R>(sums);
      if (places.position(p) < count) store(residual + places.position(p), held[p]);
    }
  } else if constexpr (std::is_same_v<T, R>) {
#pragma unroll
    for (int p = 0; p < P; ++p) held[p] = x[p];
  }
  read(places, count, weight, weights);

  Compute<T> squares = 0;
#pragma unroll
  for (int p = 0; p < P; ++p) {
#pragma unroll
    for (const auto value : widen(held[p])) squares += value * value;
    keep_packed(held[p]);
  }
  const auto factor = args.op.finish(group.sum(squares));
  T* out = args.op.out + args.rows.offset(row, Problem::kOut) + begin;
#pragma unroll
  for (int p = 0; p < P; ++p) {
    auto values = widen(held[p]);
    const auto scales = widen(weights[p]);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = values[i] * factor * scales[i];
    if (places.position(p) < count) store(out + places.position(p), narrow<T>(values));
  }
}

template <class T, class R, class W>
void run_as(const Problem& problem, const Queue& queue) {
  using C = Compute<T>;
  constexpr int N = kLanes<T>;
  const Normalizer<T, R> op{static_cast<const T*>(problem.x.data),
                            static_cast<R*>(problem.residual.data),
                            static_cast<T*>(problem.out),
                            problem.weight,
                            problem.weight_stride,
                            static_cast<C>(problem.eps),
                            static_cast<C>(problem.columns)};
  const auto in_packs = [&](const void* data, int array) {
    return data == nullptr ||
           (problem.column_stride[array] == 1 && starts_aligned(data, kWidth<T>, problem.rows, array, N));
  };
  const bool packs = problem.columns % N == 0 && problem.weight_stride == 1 &&
                     misalignment(problem.weight.data) == 0 && in_packs(op.x, Problem::kX) &&
                     in_packs(op.out, Problem::kOut) && in_packs(op.residual, Problem::kResidual);
  const int64_t rows = problem.rows.count();
  const std::optional<RowPlan> plan =
      plan_rows({rows, problem.columns, N, kPacks<T, R, W>, true}, queue.info());
  if (!packs || !plan) return run_two_pass(op, problem.columns, problem.column_stride, problem.rows, queue);
  launch(rms_norm_packs<T, R, W>, plan->grid(rows), queue,
         {op, problem.columns, rows, *plan, Indexer(problem.rows)});
}

}  // namespace

void run(const RmsNormProblem& problem, const Queue& queue) {
  const DType held = problem.residual.data != nullptr ? problem.residual.type : problem.x.type;
  with_float(problem.x.type, [&]<class T>(std::type_identity<T>) {
    with_type<T, Compute<T>>(held, [&]<class R>(std::type_identity<R>) {
      with_type<T, Compute<T>>(problem.weight.type,
                               [&]<class W>(std::type_identity<W>) { run_as<T, R, W>(problem, queue); });
    });
  });
}

}  // namespace eaves::cuda
