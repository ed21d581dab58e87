// Strided copies: tiles through shared memory where the axes change order, and otherwise the map engine.

#include "cuda/map.cuh"
#include "cuda/plan/transpose.h"
#include "problem/move.h"

namespace eaves::cuda {
namespace {

template <class T>
struct Identity : PlainOp {
  using In = T;
  using Out = T;
  static constexpr int kInputs = 1;
  EAVES_DEVICE Pack<T> operator()(const Pack<T> (&in)[1]) const { return in[0]; }
};

struct TransposeArgs {
  struct Steps {
    Divisor count;
    int64_t step;
    int64_t last_start;
    int64_t in_stride;
    int64_t out_stride;
  };
  const std::byte* in;
  std::byte* out;
  Extent in_extent;
  bool out_aligned;
  int overlapping;

  int rank;
  TileShape tile;
  Steps steps[kMaxAxes];
};

struct alignas(16) Run {
  int64_t global;
  int shared;
  int elements;
};

EAVES_DEVICE Run locate(const TileAxes& axes, int index) {
  Run run{};
#pragma unroll 1
  for (int i = 0; i < axes.rank; ++i) {
    const int outer = i + 1 < axes.rank ? small_quotient(index, axes.axis[i].size) : 0;
    const int position = index - outer * axes.axis[i].size;
    run.global += position * axes.axis[i].global_stride;
    run.shared += position * axes.axis[i].shared_stride;
    index = outer;
  }
  return run;
}

/// A block's shared memory: the tile, then where its runs and a run's elements lie.
struct Tile {
  std::byte* data;
  Run* in_runs;
  Run* out_runs;
  int* element_offsets;

  static int bytes(const TileShape& shape) {
    return shape.shared_bytes + (shape.in_runs.count + shape.out_runs.count) * kWidth<Run> +
           round_up(shape.in_elements.count, kPackBytes) * kWidth<int>;
  }

  /// `in` and `out` are the addresses of the tile's first element; runs get theirs as offsets from the arrays.
  EAVES_DEVICE Tile(const TileShape& shape, int64_t in, int64_t out, int out_misalignment)
      : data(dynamic_shared()),
        in_runs(reinterpret_cast<Run*>(data + shape.shared_bytes)),
        out_runs(in_runs + shape.in_runs.count),
        element_offsets(reinterpret_cast<int*>(out_runs + shape.out_runs.count)) {
#pragma unroll 1
    for (int i = thread_index(); i < shape.in_runs.count; i += kTransposeThreads) {
      const Run run = locate(shape.in_runs, i);
      const bool last_cut = i >= shape.last_cut_first_run;
      in_runs[i] = {in + run.global, run.shared + out_misalignment,
                    last_cut ? shape.last_cut_elements : shape.in_elements.count};
    }
    // From the last thread down, to keep all warps busy.
#pragma unroll 1
    for (int i = kTransposeThreads - 1 - thread_index(); i < shape.out_runs.count; i += kTransposeThreads) {
      const Run run = locate(shape.out_runs, i);
      out_runs[i] = {out + run.global, run.shared + out_misalignment, 0};
    }
#pragma unroll 1
    for (int i = thread_index(); i < round_up(shape.in_elements.count, kPackBytes); i += kTransposeThreads) {
      element_offsets[i] = locate(shape.in_elements, i).shared;
    }
    __syncthreads();
  }
};

/// A thread keeps its place within the input runs, so where its elements go stays in registers.
template <class T, bool Aligned>
EAVES_DEVICE void scatter_input(const TransposeArgs& args, const Tile& tile) {
  constexpr int N = kLanes<T>;
  constexpr int kUnroll = Aligned ? 8 : 4;
  const TileShape& shape = args.tile;
  const int packs = ceil_div(shape.in_elements.count, N);
  const int step = small_quotient(kTransposeThreads, packs);
  const int first_run = small_quotient(thread_index(), packs);
  const int first = (thread_index() - first_run * packs) * N;
  if (first_run >= step) return;
  const auto offsets = load<int, N>(tile.element_offsets + first);

#pragma unroll 1
  for (int batch = first_run; batch < shape.in_runs.count; batch += kUnroll * step) {
    Window<T> windows[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (batch + u * step >= shape.in_runs.count) break;
      const Run run = tile.in_runs[batch + u * step];
      const T* source = reinterpret_cast<const T*>(args.in + run.global) + first;
      if (first >= run.elements) continue;
      if constexpr (Aligned) {
        windows[u].assign(load(source));
      } else if (Window<T>::fits(source, args.in_extent)) {
        windows[u].read(source);
      } else {
        windows[u].assign(load_some(source, 0, run.elements - first));
      }
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (batch + u * step >= shape.in_runs.count) break;
      const Run run = tile.in_runs[batch + u * step];
      const Pack<T> pack = windows[u].pack();
      const int valid = run.elements - first;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const int address = swizzled(run.shared + static_cast<int>(offsets.word[i]), shape.swizzle_shift);
        if ((Aligned ? 0 : i) < valid) store_bits(reinterpret_cast<T*>(tile.data + address), pack.bits(i));
      }
    }
  }
}

/// Whether another tile overlaps the start, and the end, of this one's output runs.
struct Overlaps {
  bool before;
  bool after;
};

template <class T>
EAVES_DEVICE void write_output(const TransposeArgs& args, const Tile& tile, const Overlaps& overlaps) {
  const TileShape& shape = args.tile;
  const auto put = [&]<class Unit>(std::type_identity<Unit>, const Run& run, int at) {
    store_bits(
        reinterpret_cast<Unit*>(args.out + run.global + at),
        load_bits(reinterpret_cast<const Unit*>(tile.data + swizzled(run.shared + at, shape.swizzle_shift))));
  };
  const auto head_of = [](const Run& run) { return -run.shared & (kPackBytes - 1); };

  const int packs = shape.out_run_bytes / kPackBytes;
#pragma unroll 4
  for (int i = thread_index(); i < shape.out_runs.count * packs; i += kTransposeThreads) {
    const int index = small_quotient(i, packs);
    const Run run = tile.out_runs[index];
    const int at = head_of(run) + (i - index * packs) * kPackBytes;
    const int sector = at - misalignment(args.out + run.global + at, kSectorBytes);
    const int end = overlaps.after ? sector + kSectorBytes : at + kPackBytes;
    if (end <= shape.out_run_bytes && (sector >= 0 || !overlaps.before))
      put(std::type_identity<Raw<kPackBytes>>{}, run, at);
  }
  if (args.out_aligned || (overlaps.before && overlaps.after)) return;

  // The elements before a run's first whole pack and after its last.
  constexpr int kEdgeLanes = 2 * kLanes<T>;
  const int edge_byte = thread_index() % kLanes<T> * kWidth<T>;
  const bool is_head = thread_index() % kEdgeLanes < kLanes<T>;
#pragma unroll 2
  for (int i = thread_index() / kEdgeLanes; i < shape.out_runs.count; i += kTransposeThreads / kEdgeLanes) {
    const Run run = tile.out_runs[i];
    const int head = head_of(run);
    const int at = edge_byte + (is_head ? 0 : head + ((shape.out_run_bytes - head) & -kPackBytes));
    if (at < (is_head ? head : shape.out_run_bytes)) put(std::type_identity<T>{}, run, at);
  }
}

template <class T, bool Aligned>
__global__ void __launch_bounds__(kTransposeThreads, 4) transpose(const __grid_constant__ TransposeArgs args) {
  int64_t in = 0;
  int64_t out = 0;
  int64_t index = block_index();
  Overlaps overlaps{};
#pragma unroll 1
  for (int i = 0; i < args.rank; ++i) {
    const TransposeArgs::Steps& steps = args.steps[i];
    const auto [outer, position] = steps.count.divide(index);
    const int64_t start = std::min(position * steps.step, steps.last_start);
    if (i == args.overlapping) overlaps = {start > 0, start < steps.last_start};
    in += start * steps.in_stride;
    out += start * steps.out_stride;
    index = outer;
  }
  const Tile tile(args.tile, in, out, misalignment(args.out + out));
  begin_kernel();
  scatter_input<T, Aligned>(args, tile);
  admit_next_kernel();
  __syncthreads();
  write_output<T>(args, tile, overlaps);
}

}  // namespace

void run(const MoveProblem& problem, const Queue& queue) {
  const std::optional<TransposePlan> plan = plan_transpose(problem, queue.info());
  with_width(problem.width, [&]<class T>(std::type_identity<T>) {
    if (!plan) return map(Identity<T>{}, {problem.in}, problem.out, problem.axes, queue);
    TransposeArgs args{static_cast<const std::byte*>(problem.in),
                       static_cast<std::byte*>(problem.out),
                       extent_of(problem.in, problem.width, problem.axes, MoveProblem::kIn),
                       plan->out_aligned,
                       plan->overlapping,

                       plan->rank,
                       plan->tile,
                       {}};
    for (int i = 0; i < plan->rank; ++i) {
      const TransposePlan::Steps& steps = plan->steps[i];
      args.steps[i] = {Divisor(steps.count), steps.step, steps.last_start, steps.in_stride, steps.out_stride};
    }
    launch(plan->in_aligned ? transpose<T, true> : transpose<T, false>,
           {plan->tiles, kTransposeThreads, Tile::bytes(plan->tile)}, queue, args);
  });
}

}  // namespace eaves::cuda
