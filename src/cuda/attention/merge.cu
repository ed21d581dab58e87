// merge_attention: a thread takes a pack of a row's features, and some of the parts. The weights are
// normalised before they meet a value, so no sum overflows. Every rounding is written out and their order
// depends on the number of parts alone, so a row's bits depend neither on its batch nor on its layout.

#include <vector>

#include "core/axes.h"
#include "cuda/attention/plan.h"
#include "cuda/engine/reduce/reduce.cuh"
#include "problem/softmax.h"

namespace eaves::cuda {
namespace {

/// The part table that travels as a kernel parameter. A longer one is first copied to scratch memory.
template <bool General>
constexpr int kTableWords = General ? 320 : 64;

/// A stack's record in the table; the strides of its value and lse along each row axis follow, innermost first.
/// All the strides of values and lse count bytes, but those in MergeArgs::rows.
enum Field : std::uint8_t { kValue, kLse, kType, kFeatureStride, kRowStrides };

/// Without `General`, each thread has one batch of parts, and a feature's number and stride fit 32 bits.
template <bool General>
struct MergeArgs {
  Output out;
  void* out_lse;
  int64_t out_feature_stride;
  int64_t features;
  int64_t row_count;
  int64_t parts;
  bool listed;
  bool base_two;
  bool out_aligned;
  MergeLayout layout;
  int part_threads_log2;
  SmallDivisor pack_threads;
  int rows_per_block;
  int64_t depth_stride[2];
  const int64_t* long_table;
  int64_t table[kTableWords<General>];
  Indexer<2> rows;
};

/// One row of one part.
struct PartRow {
  const std::byte* value;
  const std::byte* lse;
  DType type;
  int64_t feature_stride;

  static EAVES_DEVICE PartRow find(const int64_t* record, const Indexer<2>& rows, int64_t row) {
    PartRow part{std::bit_cast<const std::byte*>(record[kValue]), std::bit_cast<const std::byte*>(record[kLse]),
                 static_cast<DType>(record[kType]), record[kFeatureStride]};
#pragma unroll 1
    for (int i = 0; i < rows.rank; ++i) {
      const auto [outer, position] =
          i + 1 < rows.rank ? rows.axis[i].size.divide(row) : Divisor::Result{0, row};
      part = part.moved(position, record + kRowStrides + 2 * i);
      row = outer;
    }
    return part;
  }

  [[nodiscard]] EAVES_DEVICE PartRow moved(int64_t steps, const int64_t* strides) const {
    return {value + steps * strides[0], lse + steps * strides[1], type, feature_stride};
  }
};

/// One instruction, where the feature and its stride in bytes have 32 bits.
template <class Index, class V>
EAVES_DEVICE V* at_feature(V* row, Index feature, int64_t stride) {
  using Byte = std::conditional_t<std::is_const_v<V>, const std::byte, std::byte>;
  return reinterpret_cast<V*>(reinterpret_cast<Byte*>(row) +
                              static_cast<int64_t>(uint64_t{feature} * static_cast<Index>(stride)));
}

/// Calls body(std::type_identity<V>{}) for an array's type, where T is the widest in the problem.
template <class T, class Body>
EAVES_DEVICE void switch_value(DType type, Body&& body) {
  if constexpr (std::is_same_v<T, float>) {
    switch_float<float, false>(type, body);
  } else {
    body(std::type_identity<T>{});
  }
}

/// One pack of each of a few parts. A narrower type than T fills the low words.
template <class T, int N = kLanes<T>>
struct PartBatch {
  PartRow parts[kMergeBatch];
  Pack<T> packs[kMergeBatch]{};

  /// Takes load_pack(row, feature stride) from the first `count` parts.
  template <class Load>
  EAVES_DEVICE void load_packs(int count, Load load_pack) {
#pragma unroll
    for (int u = 0; u < kMergeBatch; ++u) {
      switch_value<T>(parts[u].type, [&]<class V>(std::type_identity<V>) {
        if (u >= count) return;
        const Pack<V, N> pack = load_pack(reinterpret_cast<const V*>(parts[u].value), parts[u].feature_stride);
        std::memcpy(&packs[u], &pack, sizeof(pack));
      });
    }
  }

  template <class C>
  [[nodiscard]] EAVES_DEVICE Values<C, N> weighted_sum(const Values<C, kMergeBatch>& weights, C inverse) const {
    Values<C, N> sums{};
#pragma unroll
    for (int u = 0; u < kMergeBatch; ++u) {
      if (weights[u] < 0) continue;
      switch_value<T>(parts[u].type, [&]<class V>(std::type_identity<V>) {
        Pack<V, N> pack;
        std::memcpy(&pack, &packs[u], sizeof(pack));
        const auto values = widen(pack);
#pragma unroll
        for (int i = 0; i < N; ++i) sums[i] = std::fma(weights[u] * inverse, values[i], sums[i]);
      });
    }
    return sums;
  }
};

/// The bounds leave 128 registers to the wider kernels and 80 to the others, which on Blackwell would spill.
template <class T, bool General>
__global__ void __launch_bounds__(General || kWidth<T> == 8 || kArchitecture > kHopper ? kMergeThreads : 768, 1)
    merge_parts(const __grid_constant__ MergeArgs<General> args) {
  using C = Compute<T>;
  using Index = std::conditional_t<General, uint64_t, uint32_t>;
  // Only whole batches are added in f64, which keeps a million parts accurate and changes nothing for one.
  using Sum = std::conditional_t<General, double, C>;
  constexpr int N = kLanes<T>;
  // Neighbouring lanes take neighbouring packs, and the lane's high bits choose the parts.
  const int part_threads = 1 << args.part_threads_log2;
  const int spacing = kWarp >> args.part_threads_log2;
  const Index first_part = threadIdx.x % kWarp * part_threads / kWarp;
  const auto [local_row, first_pack] =
      args.pack_threads.divide(static_cast<int>(threadIdx.x / kWarp * spacing + (threadIdx.x & (spacing - 1))));
  const int64_t row = block_index() * args.rows_per_block + local_row;
  const bool exists = local_row < args.rows_per_block && row < args.row_count;
  const auto parts = static_cast<Index>(exists ? args.parts : 0);
  const PartRow stack = PartRow::find(args.table, args.rows, row);
  const auto find_part = [&](Index part) {
    if (!args.listed) return stack.moved(part, args.depth_stride);
    const int64_t* table = General && args.long_table != nullptr ? args.long_table : args.table;
    return PartRow::find(table + part * (kRowStrides + 2 * args.rows.rank), args.rows, row);
  };
  PartBatch<T> batch;
  int batch_size = 0;
  const auto find_batch = [&](Index start) {
    batch_size =
        std::min<Index>((parts - start + part_threads - 1) >> args.part_threads_log2, Index{kMergeBatch});
    // A missing part repeats the one before, so that loads by element need no condition.
#pragma unroll
    for (int u = 0; u < kMergeBatch; ++u) {
      batch.parts[u] = u < batch_size ? find_part(start + u * part_threads)
                       : u > 0        ? batch.parts[u - 1]
                                      : stack;
    }
  };
  const auto for_each_later_lse = [&](auto visit) {
#pragma unroll 1
    for (Index part = first_part + kMergeBatch * part_threads; General && part < parts; part += part_threads)
      visit(*reinterpret_cast<const C*>(find_part(part).lse));
  };
  if (!General) find_batch(first_part);
  const Offsets<2> offsets = args.rows(exists ? row : 0);
  const int64_t out_offset = opaque(offsets[MergeProblem::kValue]);
  C* out_lse = opaque(static_cast<C*>(args.out_lse) + offsets[MergeProblem::kLse]);
  const auto features = static_cast<Index>(args.features);
  const bool spread = args.layout == MergeLayout::ragged;
  const int gap = spread ? args.pack_threads.value() : 1;
  const auto across_parts = [&]<std::size_t M>(Values<C, M> values, auto op) {
#pragma unroll 1
    for (int bit = spacing; bit < kWarp; bit *= 2) {
      for (C& value : values) value = op(value, __shfl_xor_sync(kWholeWarp, value, bit));
    }
    return values;
  };
  Partial<C> all{-kInfinity<C>, 0};
  // Negative for an empty part, whose values may be anything. Not fast_exp: a subnormal weight still counts
  // against a large value.
  const auto weight_of = [&](C lse) {
    const C weight = std::exp2(rounded_product(lse - all.peak, args.base_two ? 1 : std::numbers::log2e_v<C>));
    return std::isinf(lse) ? -1 : weight;
  };
  C inverse = 0;
  Values<C, kMergeBatch> weights;
  begin_kernel();
  admit_next_kernel();

  // Every thread runs the first batch of each pass, for the sake of its warp's shuffles.
  Index done = 0;
#pragma unroll 1
  do {
    const Index first = done + first_pack * (spread ? 1 : N);
    const Index next = first + N * args.pack_threads.value();
    Values<Sum, N> sums{};
    Index start = first_part;
#pragma unroll 1
    do {
      if (General) find_batch(start);
#pragma unroll
      for (int u = 0; (General || done == 0) && u < kMergeBatch; ++u)
        weights[u] = u < batch_size ? *reinterpret_cast<const C*>(batch.parts[u].lse) : -kInfinity<C>;
      if (args.layout == MergeLayout::aligned) {
        batch.load_packs(first < features ? batch_size : 0, [&]<class V>(const V* values, int64_t /*stride*/) {
          if (next < features) prefetch_to_l2(values + next);
          return load<V, N>(values + first);
        });
      } else if (first < features && batch_size > 0) {
        batch.load_packs(kMergeBatch, [&]<class V>(const V* values, int64_t stride) {
          Pack<V, N> pack{};
#pragma unroll
          for (int i = 0; i < N; ++i)
            pack.insert(i, load_bits(at_feature(values, std::min(first + i * gap, features - 1), stride)));
          return pack;
        });
      }
      // The peak and the total each take a pass over the lse: an online softmax's roundings add up.
      const bool measures = done == 0 && start == first_part;
      if (measures) {
        const auto raise_peak = [&](C lse) {
          all.peak = std::isinf(lse) ? all.peak : max_or_nan(all.peak, lse);
        };
        for (const C lse : weights) raise_peak(lse);
        for_each_later_lse(raise_peak);
        all.peak = across_parts(std::array{all.peak}, Max{})[0];
      }
      for (int u = 0; (General || done == 0) && u < kMergeBatch; ++u) weights[u] = weight_of(weights[u]);
      if (measures) {
        for (const C weight : weights) all.total += weight < 0 ? 0 : weight;
        Sum total = all.total;
        for_each_later_lse([&](C lse) { total += std::isinf(lse) ? 0 : weight_of(lse); });
        all.total = across_parts(std::array{static_cast<C>(total)}, Plus{})[0];
        inverse = all.inverse();
      }
      const auto terms = batch.weighted_sum(weights, inverse);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += terms[i];
    } while (General && (start += kMergeBatch * part_threads) < parts);
    Values<C, N> merged;
#pragma unroll
    for (int i = 0; i < N; ++i) merged[i] = static_cast<C>(sums[i]);
    merged = across_parts(merged, Plus{});
    if (!exists || first_part != 0 || first >= features) continue;
    switch_value<T>(args.out.type, [&]<class V>(std::type_identity<V>) {
      V* out = static_cast<V*>(args.out.data) + out_offset;
      const Pack<V, N> pack = narrow<V>(merged);
      if (args.out_aligned && !spread) return store(out + first, pack);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        V* address = at_feature(out, first + i * gap, args.out_feature_stride);
        if (first + i * gap < features) store_bits(address, pack.bits(i));
      }
    });
  } while ((done += N * args.pack_threads.value()) < features);
  __syncthreads();  // the lse may replace a part's, which the row's other threads read
  if (exists && first_part == 0 && first_pack == 0) {
    const C from_base_e = args.base_two ? std::numbers::log2e_v<C> : 1;
    *out_lse = std::fma(std::log(all.total), from_base_e, all.peak);
  }
}

struct UploadArgs {
  int64_t* target;
  int count;
  int64_t words[kTableWords<true>];
};

/// A kernel rather than a memcpy, so that a captured graph keeps its own copy of the words.
__global__ void upload(const __grid_constant__ UploadArgs args) {
  begin_kernel();
  if (thread_index() < args.count) args.target[thread_index()] = args.words[thread_index()];
}

/// Makes one axis the innermost, so that neighbouring threads take neighbouring rows along it.
Axes<2> with_innermost(Axes<2> rows, int axis) {
  swap_axes(rows, axis, rows.rank - 1);
  return rows;
}

std::array<int64_t, 2> in_bytes(const MergeProblem::Stack& stack, int64_t value_stride, int64_t lse_stride) {
  return {value_stride * size_of(stack.value.type), lse_stride * size_of(compute_type(stack.value.type))};
}

std::vector<int64_t> table_of(const MergeProblem& problem, int innermost) {
  std::vector<int64_t> table;
  for (const MergeProblem::Stack& stack : problem.stacks) {
    table.insert(table.end(),
                 {std::bit_cast<int64_t>(stack.value.data), std::bit_cast<int64_t>(stack.lse),
                  static_cast<int64_t>(stack.value.type), stack.feature_stride * size_of(stack.value.type)});
    const Axes<2> rows = with_innermost(stack.rows, innermost);
    for (int i = rows.rank - 1; i >= 0; --i)
      std::ranges::copy(in_bytes(stack, rows.stride[0][i], rows.stride[1][i]), std::back_inserter(table));
  }
  return table;
}

}  // namespace

void run(const MergeProblem& problem, const Queue& queue) {
  DType widest = problem.out.type;
  for (const MergeProblem::Stack& stack : problem.stacks) {
    if (stack.value.type != problem.out.type) widest = DType::f32;
  }
  const int lanes = kPackBytes / size_of(widest);
  const auto in_packs = [&](const void* data, DType type, const Axes<2>& rows, int64_t feature_stride) {
    return problem.features % lanes == 0 && feature_stride == 1 &&
           starts_aligned(data, size_of(type), rows, MergeProblem::kValue, lanes);
  };
  const bool out_aligned =
      in_packs(problem.out.data, problem.out.type, problem.rows, problem.out_feature_stride);
  bool aligned = out_aligned;
  // A negative stride counts as huge.
  auto largest_index = std::max<uint64_t>(problem.features, problem.out_feature_stride);
  for (const MergeProblem::Stack& stack : problem.stacks) {
    aligned &= in_packs(stack.value.data, stack.value.type, stack.rows, stack.feature_stride) &&
               (problem.depth == 1 || stack.depth_stride[MergeProblem::kValue] % lanes == 0);
    largest_index = std::max<uint64_t>(largest_index, stack.feature_stride);
  }
  const auto transposed = problem.transposed_axis();
  const int innermost = transposed.value_or(problem.rows.rank - 1);
  const MergeShape shape{.rows = problem.rows.count(),
                         .parts = std::ssize(problem.stacks) * problem.depth,
                         .packs = ceil_div(problem.features, lanes),
                         .layout = aligned      ? MergeLayout::aligned
                                   : transposed ? MergeLayout::transposed
                                                : MergeLayout::ragged};
  const MergePlan plan = plan_merge(shape, queue.info());

  constexpr int kWords = kTableWords<true>;
  const std::vector<int64_t> table = table_of(problem, innermost);
  const Scratch long_table(queue, table.size() > kWords ? table.size() * sizeof(int64_t) : 0);
  for (int64_t first = 0; table.size() > kWords && first < std::ssize(table); first += kWords) {
    UploadArgs words{long_table.as<int64_t>() + first,
                     static_cast<int>(std::min<int64_t>(kWords, std::ssize(table) - first)),
                     {}};
    std::copy_n(table.begin() + first, words.count, words.words);
    launch(upload, {1, kWords}, queue, words);
  }

  const auto launch_as = [&]<bool General>(std::bool_constant<General>) {
    MergeArgs<General> args{.out = problem.out,
                            .out_lse = problem.out_lse,
                            .out_feature_stride = problem.out_feature_stride * size_of(problem.out.type),
                            .features = problem.features,
                            .row_count = shape.rows,
                            .parts = shape.parts,
                            .listed = problem.stacks.size() != 1,
                            .base_two = problem.base_two,
                            .out_aligned = out_aligned,
                            .layout = shape.layout,
                            .part_threads_log2 = log2_of(plan.part_threads),
                            .pack_threads = SmallDivisor(plan.pack_threads),
                            .rows_per_block = plan.rows_per_block,
                            .depth_stride = {},
                            .long_table = long_table.as<int64_t>(),
                            .table = {},
                            .rows = Indexer(with_innermost(problem.rows, innermost))};
    if (args.long_table == nullptr) std::ranges::copy(table, args.table);
    if (!args.listed) {
      const MergeProblem::Stack& stack = problem.stacks[0];
      std::ranges::copy(in_bytes(stack, stack.depth_stride[0], stack.depth_stride[1]), args.depth_stride);
    }
    with_float(widest, [&]<class T>(std::type_identity<T>) {
      launch(merge_parts<T, General>, plan.grid, queue, args);
    });
  };
  const bool small_indices = largest_index < std::numeric_limits<uint32_t>::max() / sizeof(double);
  if (plan.one_batch && table.size() <= kTableWords<false> && small_indices)
    return launch_as(std::false_type{});
  launch_as(std::true_type{});
}

}  // namespace eaves::cuda
