// Strided copies: tiles through shared memory where the axes change order, and otherwise the map engine.

#include "cuda/engine/map/map.cuh"
#include "cuda/engine/map/transpose.cuh"

namespace eaves::cuda {
namespace {

template <class T>
struct Identity : PlainOp {
  using In = T;
  using Out = T;
  static constexpr int kInputs = 1;
  EAVES_DEVICE Pack<T> operator()(const Pack<T> (&in)[1]) const { return in[0]; }
};

template <class T>
struct ElementMove {
  const T* in;
  T* out;
  int64_t count;
  Indexer<2> offsets;
};

/// An element for each thread: the shortest path, where the GPU has threads enough.
template <class T>
__global__ void __launch_bounds__(kMapThreads) move_elements(const __grid_constant__ ElementMove<T> args) {
  const int64_t index = block_index() * kMapThreads + thread_index();
  const Offsets<2> at = args.offsets(index);
  const T* in = settled(args.in + at[MoveProblem::kIn]);
  T* out = settled(args.out + at[MoveProblem::kOut]);
  begin_kernel();
  admit_next_kernel();
  if (index < args.count) *out = *in;
}

}  // namespace

void run(const MoveProblem& problem, const Queue& queue) {
  const int64_t count = problem.axes.count();
  const bool few =
      problem.axes.rank > 1 && count <= int64_t{queue.info().max_threads} * queue.info().multiprocessors;
  const std::optional<TransposePlan> plan = few ? std::nullopt : plan_transpose(problem, queue.info());
  with_width(problem.width, [&]<class T>(std::type_identity<T>) {
    if (few) {
      return launch(
          move_elements<T>, {ceil_div(count, kMapThreads), kMapThreads}, queue,
          {static_cast<const T*>(problem.in), static_cast<T*>(problem.out), count, Indexer(problem.axes)});
    }
    if (plan) return launch_transpose<T>(problem, *plan, queue);
    map(Identity<T>{}, {problem.in}, problem.out, problem.axes, queue);
  });
}

}  // namespace eaves::cuda
