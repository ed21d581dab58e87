// merge_attention: a thread takes one pack of a row, and neighbouring lanes share the parts when rows are few.

#include <vector>

#include "cuda/engine/reduce/reduce.cuh"
#include "problem/softmax.h"

namespace eaves::cuda {
namespace {

constexpr int kThreads = 256;
/// The parts that a thread has in flight: a listed one takes more registers to find.
template <bool Stacked>
constexpr int kUnroll = Stacked ? 8 : 4;
/// The part table that travels as a kernel parameter. A longer one is first copied to scratch memory.
constexpr int kTableWords = 320;

/// A stack's record in the table; the strides of its value and lse along each row axis follow, innermost first.
enum Field : std::uint8_t { kValue, kLse, kType, kFeatureStride, kRowStrides };

struct MergeArgs {
  Output out;
  void* out_lse;
  int64_t out_feature_stride;
  int64_t packs;
  int64_t row_count;
  int64_t parts;
  bool listed;
  int64_t depth_stride[2];
  /// The natural logarithm of the base.
  double unit;
  int part_lanes_log2;
  SmallDivisor pack_lanes;
  int rows_per_block;
  const int64_t* long_table;
  int64_t table[kTableWords];
  Indexer<2> rows;
};

/// One row of one part.
struct PartRow {
  Input value;
  const void* lse;
  int64_t feature_stride;
  Offsets<2> offsets;

  EAVES_DEVICE PartRow(const MergeArgs& args, int64_t stack, int64_t row) : offsets{} {
    const int64_t* record = (args.long_table != nullptr ? args.long_table : args.table) +
                            stack * (kRowStrides + 2 * args.rows.rank);
    value = {std::bit_cast<const void*>(record[kValue]), static_cast<DType>(record[kType])};
    lse = std::bit_cast<const void*>(record[kLse]);
    feature_stride = record[kFeatureStride];
#pragma unroll 1
    for (int i = 0; i < args.rows.rank; ++i) {
      const auto [outer, position] =
          i + 1 < args.rows.rank ? args.rows.axis[i].size.divide(row) : Divisor::Result{0, row};
      offsets[0] += position * record[kRowStrides + 2 * i];
      offsets[1] += position * record[kRowStrides + 2 * i + 1];
      row = outer;
    }
  }
};

/// Calls body(std::type_identity<V>{}) for an array's type, where T is the widest in the problem.
template <class T, class Body>
EAVES_DEVICE void switch_value(DType type, Body&& body) {
  if constexpr (std::is_same_v<T, float>) {
    switch_float<float, false>(type, body);
  } else {
    body(std::type_identity<T>{});
  }
}

template <class T, int N>
struct Merged {
  using C = Compute<T>;
  Partial<C> weights{-kInfinity<C>, 0};
  Values<C, N> sums{};

  EAVES_DEVICE void raise_peak(C peak, C unit) {
    const C factor = fast_exp((weights.peak - shift_for(peak)) * unit);
    weights = {peak, weights.total * factor};
#pragma unroll
    for (C& sum : sums) sum *= factor;
  }

  /// Adds the parts first, first + step, and so on, as far as one batch of them exists.
  template <bool Stacked>
  EAVES_DEVICE void add(const MergeArgs& args, int64_t row, int64_t pack, int64_t first, int step) {
    constexpr int U = kUnroll<Stacked>;
    const int count = at_most(args.parts - first, U * step);
    Values<C, U> lse;
    Pack<T, N> raw[U]{};
    DType types[U]{};
    PartRow part(args, 0, row);
    part.offsets[0] += first * args.depth_stride[0];
    part.offsets[1] += first * args.depth_stride[1];
#pragma unroll
    for (int u = 0; u < U; ++u) {
      const bool exists = u * step < count;
      if (!Stacked && exists && args.listed) part = PartRow(args, first + u * step, row);
      lse[u] = exists ? static_cast<const C*>(part.lse)[part.offsets[1]] : -kInfinity<C>;
      types[u] = part.value.type;
      switch_value<T>(part.value.type, [&]<class V>(std::type_identity<V>) {
        if (!exists || pack >= args.packs) return;
        const auto loaded = load<V, N>(static_cast<const V*>(part.value.data) + part.offsets[0] +
                                       pack * (N > 1 ? N : part.feature_stride));
#pragma unroll
        for (int w = 0; w < Pack<V, N>::kWords; ++w) raw[u].word[w] = loaded.word[w];
      });
      part.offsets[0] += step * args.depth_stride[0];
      part.offsets[1] += step * args.depth_stride[1];
    }
    const auto unit = static_cast<C>(args.unit);
    C peak = weights.peak;
#pragma unroll
    for (const C value : lse) peak = std::isinf(value) ? peak : max_or_nan(peak, value);
    raise_peak(peak, unit);
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (std::isinf(lse[u])) continue;
      const C weight = fast_exp((lse[u] - peak) * unit);
      weights.total += weight;
      switch_value<T>(types[u], [&]<class V>(std::type_identity<V>) {
        Pack<V, N> loaded;
#pragma unroll
        for (int w = 0; w < Pack<V, N>::kWords; ++w) loaded.word[w] = raw[u].word[w];
        const auto values = widen(loaded);
#pragma unroll
        for (int i = 0; i < N; ++i) sums[i] += weight * values[i];
      });
    }
  }
};

template <class T, int N, bool Stacked>
__global__ void __launch_bounds__(kThreads, kWidth<T> == 8 ? 2 : 3)
    merge_parts(const __grid_constant__ MergeArgs args) {
  using C = Compute<T>;
  const int part_lanes = 1 << args.part_lanes_log2;
  const int part_lane = thread_index() & (part_lanes - 1);
  const auto [local_row, pack_lane] = args.pack_lanes.divide(thread_index() >> args.part_lanes_log2);
  const int64_t row = block_index() * args.rows_per_block + local_row;
  const bool exists = local_row < args.rows_per_block && row < args.row_count;
  const auto unit = static_cast<C>(args.unit);
  begin_kernel();
  admit_next_kernel();

  Merged<T, N> merged;
#pragma unroll 1
  for (int64_t base = 0; base == 0 || base < args.packs; base += args.pack_lanes.value()) {
    const int64_t pack = base + pack_lane;
    merged = {};
#pragma unroll 1
    for (int64_t part = part_lane; exists && part < args.parts; part += kUnroll<Stacked> * part_lanes) {
      merged.template add<Stacked>(args, row, pack, part, part_lanes);
    }
    if (part_lanes > 1) {
      merged.raise_peak(reduce_lanes(merged.weights.peak, Max{}, part_lanes), unit);
      merged.weights.total = reduce_lanes(merged.weights.total, Plus{}, part_lanes);
#pragma unroll
      for (C& sum : merged.sums) sum = reduce_lanes(sum, Plus{}, part_lanes);
    }
    if (!exists || part_lane != 0 || pack >= args.packs) continue;
    const C inverse = merged.weights.inverse();
#pragma unroll
    for (C& sum : merged.sums) sum *= inverse;
    switch_value<T>(args.out.type, [&]<class V>(std::type_identity<V>) {
      store(static_cast<V*>(args.out.data) + args.rows.offset(row, MergeProblem::kValue) +
                pack * N * args.out_feature_stride,
            narrow<V>(merged.sums));
    });
  }
  __syncthreads();  // the lse may replace a part's, which the row's other threads read
  if (exists && part_lane == 0 && pack_lane == 0) {
    static_cast<C*>(args.out_lse)[args.rows.offset(row, MergeProblem::kLse)] =
        merged.weights.peak + std::log(merged.weights.total) / unit;
  }
}

struct UploadArgs {
  int64_t* target;
  int count;
  int64_t words[kTableWords];
};

/// A kernel rather than a memcpy, so that a captured graph keeps its own copy of the words.
__global__ void upload(const __grid_constant__ UploadArgs args) {
  begin_kernel();
  if (thread_index() < args.count) args.target[thread_index()] = args.words[thread_index()];
}

std::vector<int64_t> table_of(const MergeProblem& problem) {
  std::vector<int64_t> table;
  for (const MergeProblem::Stack& stack : problem.stacks) {
    table.insert(table.end(), {std::bit_cast<int64_t>(stack.value.data), std::bit_cast<int64_t>(stack.lse),
                               static_cast<int64_t>(stack.value.type), stack.feature_stride});
    for (int i = stack.rows.rank - 1; i >= 0; --i)
      table.insert(table.end(), {stack.rows.stride[0][i], stack.rows.stride[1][i]});
  }
  return table;
}

bool moves_in_packs(const MergeProblem& problem, int lanes) {
  const auto suits = [&](const void* data, DType type, const Axes<2>& rows, int64_t feature_stride) {
    return feature_stride == 1 && starts_aligned(data, size_of(type), rows, MergeProblem::kValue, lanes);
  };
  return problem.features % lanes == 0 &&
         suits(problem.out.data, problem.out.type, problem.rows, problem.out_feature_stride) &&
         std::ranges::all_of(problem.stacks, [&](const MergeProblem::Stack& stack) {
           return suits(stack.value.data, stack.value.type, stack.rows, stack.feature_stride) &&
                  (problem.depth == 1 || stack.depth_stride[MergeProblem::kValue] % lanes == 0);
         });
}

}  // namespace

void run(const MergeProblem& problem, const Queue& queue) {
  DType widest = problem.out.type;
  for (const MergeProblem::Stack& stack : problem.stacks) {
    if (stack.value.type != problem.out.type) widest = DType::f32;
  }
  const int pack = kPackBytes / size_of(widest);
  const int lanes = moves_in_packs(problem, pack) ? pack : 1;

  MergeArgs args{};
  args.out = problem.out;
  args.out_lse = problem.out_lse;
  args.out_feature_stride = problem.out_feature_stride;
  args.packs = problem.features / lanes;
  args.row_count = problem.rows.count();
  args.parts = std::ssize(problem.stacks) * problem.depth;
  args.listed = problem.stacks.size() != 1;
  if (!args.listed) std::ranges::copy(problem.stacks[0].depth_stride, args.depth_stride);
  args.unit = problem.base_two ? std::numbers::ln2 : 1.0;
  args.rows = Indexer(problem.rows);

  const int pack_lanes = static_cast<int>(std::clamp<int64_t>(args.packs, 1, kThreads));
  const int64_t to_fill = int64_t{2} * kThreads * queue.info().multiprocessors / (args.row_count * pack_lanes);
  const int most_lanes =
      std::min(int{kWarp}, static_cast<int>(std::bit_floor(static_cast<unsigned>(kThreads / pack_lanes))));
  const int part_lanes =
      power_of_two(std::min(to_fill, ceil_div<int64_t>(args.parts, kUnroll<false>)), 1, most_lanes);
  args.part_lanes_log2 = log2_of(part_lanes);
  args.pack_lanes = SmallDivisor(pack_lanes);
  args.rows_per_block = kThreads / part_lanes / pack_lanes;

  const std::vector<int64_t> table = table_of(problem);
  const Scratch long_table(queue, table.size() > kTableWords ? table.size() * sizeof(int64_t) : 0);
  args.long_table = long_table.as<int64_t>();
  if (args.long_table == nullptr) std::ranges::copy(table, args.table);
  for (int64_t first = 0; args.long_table != nullptr && first < std::ssize(table); first += kTableWords) {
    UploadArgs words{long_table.as<int64_t>() + first,
                     static_cast<int>(std::min<int64_t>(kTableWords, std::ssize(table) - first)),
                     {}};
    std::copy_n(table.begin() + first, words.count, words.words);
    launch(upload, {1, kTableWords}, queue, words);
  }

  const auto in_packs = with_float(widest, [&]<class T>(std::type_identity<T>) {
    return args.listed ? merge_parts<T, kLanes<T>, false> : merge_parts<T, kLanes<T>, true>;
  });
  const auto in_elements = widest == DType::f64 ? merge_parts<double, 1, false> : merge_parts<float, 1, false>;
  launch(lanes > 1 ? in_packs : in_elements, {ceil_div<int64_t>(args.row_count, args.rows_per_block), kThreads},
         queue, args);
}

}  // namespace eaves::cuda
