// rope, rope_at, append_kv, rope_append and the frequencies' table.

#include <span>

#include "cuda/rope.cuh"

namespace eaves::cuda {
namespace {

/// Larger parameters make a launch slower, so the tiled kernel carries only as many as models use.
constexpr int kUsualRotaryPairs = 256;

RopeShape shape_of(const HeadArray& array, const Tokens& tokens, int width, bool shared_angles) {
  return {tokens.batches, tokens.count, array.heads, array.features * width, array.pairs, shared_angles};
}

template <class T>
bool can_tile(const HeadArray& array, const Tokens& tokens) {
  const auto whole_packs = [](const void* data, int width, const HeadStrides& strides) {
    return strides.feature == 1 && misalignment(data, kLanes<T> * width) == 0 &&
           (strides.batch | strides.token | strides.head) % kLanes<T> == 0;
  };
  return array.features % kLanes<T> == 0 && fits_rope_tile(shape_of(array, tokens, kWidth<T>, false)) &&
         whole_packs(array.in, kWidth<T>, array.in_strides) &&
         whole_packs(array.out.data, size_of(array.out.type), array.out_strides);
}

bool has_work(const HeadArray& array) { return array.heads > 0 && array.features > 0; }

template <class T, class Angles>
void launch_tiles(std::span<const HeadArray> arrays, const Tokens& tokens, const Angles& angles,
                  const Queue& queue) {
  RopeTiles<Angles> args{tokens, {}, angles};
  for (TiledArray& unused : args.arrays) unused.first_block = std::numeric_limits<int64_t>::max();
  Grid grid{0, kRopeThreads};
  TiledArray* next = args.arrays;
  for (const HeadArray& array : arrays) {
    if (!has_work(array)) continue;
    const RopeShape shape = shape_of(array, tokens, kWidth<T>, angles.shared_by_batches());
    const RopeTile tile = plan_rope_tile(shape, queue.info());
    const int64_t head_tiles = ceil_div(array.heads, tile.heads);
    const int64_t batch_tiles = ceil_div(tokens.batches, tile.batches);
    const auto angles_offset = static_cast<int>(shape.row_bytes * tile.batches * tile.tokens * tile.heads);
    const auto places_offset =
        static_cast<int>(angles_offset + array.pairs * tile.tokens * kWidth<Angle<Compute<T>>>);
    *next++ = {.array = array,
               .first_block = grid.blocks,
               .head_tiles = Divisor(head_tiles),
               .batch_tiles = Divisor(batch_tiles),
               .batches = tile.batches,
               .tokens = SmallDivisor(tile.tokens),
               .heads = SmallDivisor(tile.heads),
               .rows_per_batch = SmallDivisor(int64_t{tile.tokens} * tile.heads),
               .packs_per_row = SmallDivisor(array.features / kLanes<T>),
               .pairs = SmallDivisor(array.pairs),
               .angles_offset = angles_offset,
               .places_offset = places_offset};
    grid.blocks += head_tiles * batch_tiles * ceil_div(tokens.count, tile.tokens);
    grid.shared_bytes = std::max(grid.shared_bytes, places_offset + tile.tokens * kWidth<int64_t>);
  }
  if (grid.blocks > 0) launch(rope_tiles<T, Angles>, grid, queue, args);
}

template <class T, class Angles>
void launch_elements(std::span<const HeadArray> arrays, const Tokens& tokens, const Angles& angles,
                     const Queue& queue) {
  for (const HeadArray& array : arrays) {
    if (!has_work(array)) continue;
    const int64_t units = array.features - array.pairs;
    const int64_t head_groups = ceil_div(array.heads, kHeadsPerThread);
    const int64_t threads = tokens.batches * tokens.count * head_groups * units;
    launch(rope_elements<T, Angles>, {ceil_div(threads, kRopeThreads), kRopeThreads}, queue,
           {tokens, array, Divisor(units), Divisor(head_groups), Divisor(tokens.count), angles});
  }
}

template <class T>
bool can_tile_all(std::span<const HeadArray> arrays, const Tokens& tokens) {
  return std::ranges::all_of(
      arrays, [&](const HeadArray& array) { return !has_work(array) || can_tile<T>(array, tokens); });
}

template <class Problem>
void rotate_by_phases(const Problem& problem, std::span<const HeadArray> arrays, const Tokens& tokens,
                      const Queue& queue) {
  const int64_t pairs = problem.pairs;
  with_float(problem.type, [&]<class T>(std::type_identity<T>) {
    if (pairs <= kUsualRotaryPairs && can_tile_all<T>(arrays, tokens)) {
      return launch_tiles<T>(arrays, tokens,
                             PhaseAngles<kUsualRotaryPairs>(problem.phases, pairs, problem.positions), queue);
    }
    launch_elements<T>(arrays, tokens, PhaseAngles<kMaxRotaryPairs>(problem.phases, pairs, problem.positions),
                       queue);
  });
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
  const auto angle = args.angles.at_offset<double>(offsets[RopeTableProblem::kPositions], pair);
  store_as(args.cos, offsets[RopeTableProblem::kCos] + pair * args.cos_pair_stride, angle.cos);
  store_as(args.sin, offsets[RopeTableProblem::kSin] + pair * args.sin_pair_stride, angle.sin);
}

}  // namespace

void run(const RopeProblem& problem, const Queue& queue) {
  const Tokens tokens{problem.batches, problem.tokens, problem.interleaved, problem.backward};
  const HeadArray arrays[] = {rotated(problem.q, problem.type, problem.features, problem.pairs),
                              rotated(problem.k, problem.type, problem.features, problem.pairs)};
  if (problem.phases.turns != nullptr) return rotate_by_phases(problem, arrays, tokens, queue);
  with_float(problem.type, [&]<class T>(std::type_identity<T>) {
    if (can_tile_all<T>(arrays, tokens)) return launch_tiles<T>(arrays, tokens, TableAngles(problem), queue);
    launch_elements<T>(arrays, tokens, TableAngles(problem), queue);
  });
}

void run(const AppendProblem& problem, const Queue& queue) {
  const Tokens tokens{.batches = 1,
                      .count = problem.tokens,
                      .interleaved = problem.interleaved,
                      .backward = false,
                      .slots = problem.slots,
                      .slots_stride = problem.slots_stride,
                      .capacity = problem.pages * problem.page_size,
                      .page_size = Divisor(std::max<int64_t>(1, problem.page_size))};
  const HeadArray arrays[] = {rotated(problem.q, problem.type, problem.k.features, problem.pairs),
                              cached(problem.k, problem.heads, problem.pairs),
                              cached(problem.v, problem.heads, 0)};
  rotate_by_phases(problem, arrays, tokens, queue);
}

void run(const RopeTableProblem& problem, const Queue& queue) {
  const int64_t count = problem.rows.count() * problem.pairs;
  const Positions positions{problem.positions, problem.section_stride, 0, 0};
  launch(fill_table, {ceil_div(count, kRopeThreads), kRopeThreads}, queue,
         {{problem.cos, problem.type},
          {problem.sin, problem.type},
          problem.cos_pair_stride,
          problem.sin_pair_stride,
          count,
          Divisor(problem.pairs),
          Indexer<3>(problem.rows),
          {problem.phases, problem.pairs, positions}});
}

}  // namespace eaves::cuda
