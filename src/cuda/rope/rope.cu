// rope, rope_at, append_kv, rope_append and the frequencies' table.

#include "cuda/rope/elements.cuh"
#include "cuda/rope/tiles.cuh"

namespace eaves::cuda {
namespace {

/// Larger parameters make a launch slower, so the usual kernels carry only as many frequencies as models use.
constexpr int kUsualRotaryPairs = 256;

template <class Angles>
void rotate(DType type, std::span<const HeadArray> arrays, const Tokens& tokens, const Angles& angles,
            const Queue& queue) {
  int64_t elements = 0;
  for (const HeadArray& array : arrays)
    elements += tokens.batches * tokens.count * array.heads * array.features;
  with_float(type, [&]<class T>(std::type_identity<T>) {
    if constexpr (!std::is_same_v<Angles, PhaseAngles<kMaxRotaryPairs>>) {
      if (worth_rope_tiles(elements, queue.info()) && try_rope_tiles<T>(arrays, tokens, angles, queue)) return;
    }
    launch_rope_elements<T>(arrays, tokens, angles, queue);
  });
}

template <class Problem>
void rotate_by_phases(const Problem& problem, bool backward, std::span<const HeadArray> arrays,
                      const Tokens& tokens, const Queue& queue) {
  const auto with_capacity = [&]<int Capacity>(std::integral_constant<int, Capacity>) {
    rotate(problem.type, arrays, tokens, PhaseAngles<Capacity>(problem.phases, problem.pairs, backward), queue);
  };
  if (problem.pairs <= kUsualRotaryPairs)
    return with_capacity(std::integral_constant<int, kUsualRotaryPairs>{});
  with_capacity(std::integral_constant<int, kMaxRotaryPairs>{});
}

HeadArray rotated(const RotatedHeads& heads, DType type, int64_t features, int64_t pairs) {
  // In place, the packs that only pass through need not move.
  if (heads.in == heads.out) features = std::min(features, round_up(2 * pairs, kPackBytes / size_of(type)));
  return {heads.in, {heads.out, type}, heads.in_strides, heads.out_strides, heads.heads, features, pairs};
}

HeadArray cached(const CachedHeads& heads, int64_t count, int64_t pairs) {
  return {heads.in, heads.cache, heads.in_strides, heads.cache_strides, count, heads.features,
          pairs,    true,        heads.scale};
}

struct TableFill {
  Output cos;
  Output sin;
  int64_t cos_pair_stride;
  int64_t sin_pair_stride;
  Input positions;
  int64_t section_stride;
  int64_t count;
  Divisor pairs;
  Indexer<3> rows;
  PhaseAngles<kMaxRotaryPairs> angles;
};

/// In f64 whatever the table's type, so that each entry is rounded once.
__global__ void __launch_bounds__(kRopeThreads) fill_table(const __grid_constant__ TableFill args) {
  const int64_t index = block_index() * kRopeThreads + thread_index();
  begin_kernel();
  if (index >= args.count) return;
  const auto [row, pair] = args.pairs.divide(index);
  const Offsets<3> offsets = args.rows(row);
  const auto place = args.angles.locate<1>(0, pair);
  const int64_t position = load_index(
      args.positions, offsets[RopeTableProblem::kPositions] + place.section(0) * args.section_stride);
  const auto angle = args.angles.resolve<double, 1>(args.angles.fetch<double, 1>(place, {position}))[0];
  store_as(args.cos, offsets[RopeTableProblem::kCos] + pair * args.cos_pair_stride, angle.cos);
  store_as(args.sin, offsets[RopeTableProblem::kSin] + pair * args.sin_pair_stride, angle.sin);
}

}  // namespace

void run(const RopeProblem& problem, const Queue& queue) {
  const Tokens tokens{problem.batches, problem.tokens, problem.interleaved, problem.positions};
  const HeadArray arrays[] = {rotated(problem.q, problem.type, problem.features, problem.pairs),
                              rotated(problem.k, problem.type, problem.features, problem.pairs)};
  if (problem.phases.turns != nullptr)
    return rotate_by_phases(problem, problem.backward, arrays, tokens, queue);
  rotate(problem.type, arrays, tokens, TableAngles(problem), queue);
}

void run(const AppendProblem& problem, const Queue& queue) {
  const Tokens tokens{.batches = 1,
                      .count = problem.tokens,
                      .interleaved = problem.interleaved,
                      .positions = problem.positions,
                      .slots = problem.slots,
                      .slots_stride = problem.slots_stride,
                      .capacity = problem.pages * problem.page_size,
                      .page_size = Divisor(std::max<int64_t>(1, problem.page_size))};
  const HeadArray arrays[] = {rotated(problem.q, problem.type, problem.k.features, problem.pairs),
                              cached(problem.k, problem.heads, problem.pairs),
                              cached(problem.v, problem.heads, 0)};
  rotate_by_phases(problem, false, arrays, tokens, queue);
}

void run(const RopeTableProblem& problem, const Queue& queue) {
  const int64_t count = problem.rows.count() * problem.pairs;
  launch(fill_table, {ceil_div(count, kRopeThreads), kRopeThreads}, queue,
         {{problem.cos, problem.type},
          {problem.sin, problem.type},
          problem.cos_pair_stride,
          problem.sin_pair_stride,
          problem.positions,
          problem.section_stride,
          count,
          Divisor(problem.pairs),
          Indexer<3>(problem.rows),
          {problem.phases, problem.pairs, false}});
}

}  // namespace eaves::cuda
