// gemv and column_sum: the choice of kernel, and the one that takes any layout and joins partial sums.

#include "cuda/matvec/matvec.cuh"

namespace eaves::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kUnroll = 8;

template <class C>
struct ElementArgs {
  Input a;
  Input x;
  int64_t outputs;
  int64_t a_output_stride;
  int64_t terms;
  int64_t terms_per_split;
  Divisor splits;
  Teams teams;
  SumTarget<C> target;
  Indexer<2> term_offsets;
};

template <class C>
__global__ void __launch_bounds__(kMaxThreads) element_sums(const __grid_constant__ ElementArgs<C> args) {
  __shared__ C shared[kMaxThreads];
  const auto [tile, split] = args.splits.divide(block_index());
  const int64_t output = tile * args.teams.count() + args.teams.team();
  const int64_t end = std::min(args.terms, (split + 1) * args.terms_per_split);
  const int step = args.teams.size();
  int64_t term = split * args.terms_per_split + args.teams.member();
  begin_kernel();
  admit_next_kernel();

  C sum = 0;
  if (output < args.outputs && args.target.wants_product()) {
    if (args.a.type == dtype_of<C> && args.x.data == nullptr && args.term_offsets.rank == 1) {
      const int64_t stride = args.term_offsets.axis[0].stride[MatvecProblem::kA];
      const C* a = static_cast<const C*>(args.a.data) + output * args.a_output_stride + term * stride;
#pragma unroll 1
      for (int left = static_cast<int>(end - term); left > 0; left -= kUnroll * step) {
        C values[kUnroll]{};
#pragma unroll
        for (int u = 0; u < kUnroll; ++u, a += step * stride) {
          if (u * step < left) values[u] = *a;
        }
#pragma unroll
        for (const C value : values) sum += value;
      }
      term = end;
    }
#pragma unroll 1
    for (; term < end; term += step) {
      const Offsets<2> at = args.term_offsets(term);
      const C a = load_as<C>(args.a, output * args.a_output_stride + at[MatvecProblem::kA]);
      sum += args.x.data != nullptr ? a * load_as<C>(args.x, at[MatvecProblem::kX]) : a;
    }
  }
  sum = args.teams.reduce(sum, Plus{}, shared);
  if (output < args.outputs && args.teams.member() == 0) args.target.put(split, output, sum);
}

template <class C>
void sum_elements_as(const MatvecProblem& problem, const Queue& queue) {
  const DeviceInfo& device = queue.info();
  const int64_t terms = problem.terms.count();
  const bool along_terms =
      std::abs(problem.terms.inner_stride(MatvecProblem::kA)) < std::abs(problem.a_output_stride);
  const bool few_outputs = problem.outputs < int64_t{kWarp} * device.multiprocessors;
  const int threads = std::min(device.max_threads, few_outputs && terms > 256 ? kMaxThreads : 256);
  const int side_by_side = along_terms ? 1 : power_of_two(problem.outputs, 1, few_outputs ? 8 : kWarp);
  const int size = power_of_two(ceil_div<int64_t>(terms, kUnroll), 1, threads / side_by_side);
  const int64_t tiles = ceil_div<int64_t>(problem.outputs, threads / size);
  // A second launch pays only if it saves each thread several rounds of loads.
  const int64_t chain = ceil_div<int64_t>(terms, size);
  const int64_t to_fill = std::min(chain / (4 * kUnroll), 2 * device.multiprocessors / tiles);
  const int64_t splits = std::max({int64_t{1}, to_fill, ceil_div<int64_t>(chain, kMaxChain)});

  const Scratch partials(queue, splits > 1 ? splits * problem.outputs * sizeof(C) : 0);
  launch(element_sums<C>, {tiles * splits, threads}, queue,
         {problem.a, problem.x, problem.outputs, problem.a_output_stride, terms, ceil_div(terms, splits),
          Divisor(splits), Teams::of(threads, size, along_terms),
          SumTarget<C>::of(problem, partials.as<C>(), problem.outputs), Indexer(problem.terms)});
  if (splits > 1) sum_partials(problem, partials.as<C>(), splits, queue);
}

DType compute_type_of(const MatvecProblem& problem) { return compute_type(problem.a.type, problem.out.type); }

}  // namespace

void sum_elements(const MatvecProblem& problem, const Queue& queue) {
  with_type<float, double>(compute_type_of(problem),
                           [&]<class C>(std::type_identity<C>) { sum_elements_as<C>(problem, queue); });
}

void sum_partials(const MatvecProblem& problem, const void* partials, int64_t rows, const Queue& queue) {
  MatvecProblem rest = problem;
  rest.a = {partials, compute_type_of(problem)};
  rest.x = {};
  rest.a_output_stride = 1;
  rest.terms = {1, {rows}, {{problem.outputs}, {0}}};
  sum_elements(rest, queue);
}

void run(const MatvecProblem& problem, const Queue& queue) {
  const bool packs = problem.terms.count() > 0 && compute_type(problem.a.type) == compute_type_of(problem);
  const bool long_rows = problem.terms.inner_size() > 1 || problem.outputs == 1;
  if (packs && problem.terms.rank == 1 && problem.terms.inner_stride(MatvecProblem::kA) == 1 && long_rows) {
    sum_rows(problem, queue);
  } else if (packs && problem.terms.rank == 1 && problem.a_output_stride == 1) {
    sum_columns(problem, queue);
  } else {
    sum_elements(problem, queue);
  }
}

}  // namespace eaves::cuda
