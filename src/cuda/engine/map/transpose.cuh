#pragma once

// Copies in which the axes change order: a block moves one tile through shared memory.

#include "cuda/device/index.cuh"
#include "cuda/engine/map/transpose_plan.h"

namespace eaves::cuda {

struct TransposeArgs {
  const std::byte* in;
  std::byte* out;
  Extent in_extent;
  TransposePlan plan;
};

/// Where a block's tile lies.
struct TileOrigin {
  const std::byte* in;
  std::byte* out;
  /// The ends of this tile's output runs that another tile overlaps.
  enum End : std::uint8_t { kHead = 1, kTail = 2 };
  int overlaps = 0;

  EAVES_DEVICE explicit TileOrigin(const TransposeArgs& args) : in(args.in), out(args.out) {
    int index = static_cast<int>(block_index());
#pragma unroll 1
    for (int i = 0; i < args.plan.rank; ++i) {
      const TransposePlan::Steps& steps = args.plan.steps[i];
      const auto [outer, position] = steps.count.divide(index);
      const bool is_last = position + 1 == steps.count.value();
      const int64_t start = is_last ? steps.last_start : int64_t{position} * steps.step;
      if (i == args.plan.overlapping) overlaps = (position > 0 ? kHead : 0) | (is_last ? 0 : kTail);
      in += start * steps.in_stride;
      out += start * steps.out_stride;
      index = outer;
    }
  }

  [[nodiscard]] EAVES_DEVICE bool overlapped(End end) const { return (overlaps & end) != 0; }
  /// What the whole packs at that end are aligned to.
  [[nodiscard]] EAVES_DEVICE int boundary(End end) const { return overlapped(end) ? kSectorBytes : kPackBytes; }
};

struct alignas(16) InRun {
  int64_t global;
  int shared;
};

/// The whole packs that a tile writes of a run, which start `head` bytes into it.
struct alignas(16) OutRun {
  int64_t global;
  int shared;
  std::uint16_t packs;
  std::uint16_t head;
};

/// A block's shared memory: the tile, then where its runs and a run's elements lie.
struct TransposeTile {
  std::byte* data;
  InRun* in_runs;
  OutRun* out_runs;
  int* element_offsets;

  EAVES_DEVICE TransposeTile(const TransposePlan& plan, const TileOrigin& origin, int width)
      : data(dynamic_shared()),
        in_runs(reinterpret_cast<InRun*>(data + plan.tile.shared_bytes)),
        out_runs(reinterpret_cast<OutRun*>(in_runs + plan.tile.in_runs.count)),
        element_offsets(reinterpret_cast<int*>(out_runs + plan.tile.out_runs.count)) {
    const TileShape& shape = plan.tile;
    const int lanes = kPackBytes / width;
#pragma unroll 1
    for (int i = thread_index(); i < shape.in_runs.count; i += block_threads()) {
      auto [global, shared] = shape.in_runs.locate(i);
      if (i >= shape.last_cut_first_run) {
        global += shape.last_cut_shift.global;
        shared += shape.last_cut_shift.shared;
      }
      in_runs[i] = {global, shared + misalignment(origin.out)};
      // The whole tile is on its way from here on, though registers can take only part of it at a time.
      const std::byte* run = origin.in + global;
#pragma unroll 1
      for (int at = -misalignment(run, kLineBytes); at < shape.in_elements.count * width; at += kLineBytes)
        prefetch_to_l2(run + std::max(at, 0));
    }
    // From the last thread down, to keep all warps busy.
#pragma unroll 1
    for (int i = block_threads() - 1 - thread_index(); i < plan.scatter.packs.value() * lanes;
         i += block_threads()) {
      element_offsets[i] = shape.in_elements.locate(plan.scatter.element(shape, i / lanes, i % lanes)).shared;
    }
#pragma unroll 1
    for (int i = block_threads() - 1 - thread_index(); i < shape.out_runs.count; i += block_threads()) {
      const auto [global, shared] = shape.out_runs.locate(i);
      const int lead = misalignment(origin.out + global, kSectorBytes);
      const int head = -lead & (origin.boundary(TileOrigin::kHead) - 1);
      const int end = (lead + shape.out_run_bytes) & -origin.boundary(TileOrigin::kTail);
      out_runs[i] = {global + head, shared + misalignment(origin.out) + head,
                     static_cast<std::uint16_t>((end - lead - head) / kPackBytes),
                     static_cast<std::uint16_t>(head)};
    }
    __syncthreads();
  }

  template <class Unit, bool Swizzled>
  [[nodiscard]] EAVES_DEVICE Unit* at(int address, const Scatter& scatter) const {
    return reinterpret_cast<Unit*>(data + (Swizzled ? packs_traded(address, scatter.swizzle_shift) : address));
  }
};

enum class Reading : std::uint8_t { packs, windows, elements };

/// A thread keeps its place within the input runs, so where its elements go stays in registers.
template <class T, Reading How, int Unroll, bool Swizzled>
EAVES_DEVICE void scatter_input(const TransposePlan& plan, const std::byte* in, const TransposeTile& tile) {
  constexpr int N = kLanes<T>;
  const Scatter& scatter = plan.scatter;
  // Each quarter of a warp is a load of its own, so it gets neighbouring packs of one run.
  const int lane = thread_index() & (kWarp - 1);
  const int thread =
      scatter.interleave_log2 == 0 ? thread_index() : thread_index() - lane + lane % 8 * 4 + lane / 8;
  const auto [first_run, place] = scatter.coordinates(thread);
  if (first_run >= scatter.run_step) return;
  const auto offsets = load<int, N>(tile.element_offsets + place * N);
  const unsigned skewed_bytes = 0x3210 ^ (place & scatter.skew) * 0x1111;
  in += std::min(place * N, plan.tile.in_elements.count - N) * kWidth<T>;
  const int runs = plan.tile.in_runs.count;
  const int step = scatter.run_step;

#pragma unroll 1
  for (int batch = first_run; batch < runs; batch += Unroll * step) {
    Window<T> windows[Unroll];
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      if (batch + u * step >= runs) break;
      const T* source = reinterpret_cast<const T*>(in + tile.in_runs[batch + u * step].global);
      if constexpr (How == Reading::windows) {
        windows[u].read(source);
      } else {
        windows[u].assign(How == Reading::packs ? load(source) : load_some(source, 0, N));
      }
    }
#pragma unroll
    for (int u = 0; u < Unroll; ++u) {
      if (batch + u * step >= runs) break;
      const int start = tile.in_runs[batch + u * step].shared;
      Pack<T> pack = windows[u].pack();
      if constexpr (!Swizzled) {
        const Pack<T> read = pack;
#pragma unroll
        for (int w = 0; w < Pack<T>::kWords; ++w)
          pack.word[w] = __byte_perm(read.word[w], read.word[w ^ 1], skewed_bytes);
      }
#pragma unroll
      for (int i = 0; i < N; ++i)
        store_bits(tile.at<T, Swizzled>(start + static_cast<int>(offsets.word[i]), scatter), pack.bits(i));
    }
  }
}

template <class T, bool Swizzled>
EAVES_DEVICE void write_output(const TransposePlan& plan, const TileOrigin& origin, const TransposeTile& tile) {
  const TileShape& shape = plan.tile;
  const auto put = [&]<class Unit>(std::type_identity<Unit>, const OutRun& run, int at) {
    store_bits(reinterpret_cast<Unit*>(origin.out + run.global + at),
               *tile.at<Unit, Swizzled>(run.shared + at, plan.scatter));
  };
  // In one access, where the optimiser would read each field as it needs it.
  const auto run_at = [&](int index) { return std::bit_cast<OutRun>(load(tile.out_runs + index)); };
  constexpr int kUnroll = 2;
  const int count = shape.out_runs.count * plan.out_packs.value();
#pragma unroll 1
  for (int first = thread_index(); first < count; first += kUnroll * block_threads()) {
    OutRun runs[kUnroll];
    int packs[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const auto [index, pack] = plan.out_packs.divide(std::min(first + u * block_threads(), count - 1));
      runs[u] = run_at(index);
      packs[u] = pack;
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (packs[u] < runs[u].packs && first + u * block_threads() < count)
        put(std::type_identity<Raw<kPackBytes>>{}, runs[u], packs[u] * kPackBytes);
    }
  }

  // The elements before a run's first whole pack and after its last.
  constexpr int kEdgeLanes = 2 * kLanes<T>;
  const bool is_head = (thread_index() & kLanes<T>) == 0;
  if (plan.out_aligned || origin.overlapped(is_head ? TileOrigin::kHead : TileOrigin::kTail)) return;
  const int edge_byte = thread_index() % kLanes<T> * kWidth<T>;
#pragma unroll 2
  for (int i = thread_index() / kEdgeLanes; i < shape.out_runs.count; i += block_threads() / kEdgeLanes) {
    const OutRun run = run_at(i);
    const int at = edge_byte + (is_head ? -run.head : run.packs * kPackBytes);
    if (at < (is_head ? 0 : shape.out_run_bytes - run.head)) put(std::type_identity<T>{}, run, at);
  }
}

template <class T, bool Aligned, bool Swizzled>
__global__ void __launch_bounds__(kMaxTransposeThreads, 2)
    transpose(const __grid_constant__ TransposeArgs args) {
  constexpr int kUnroll = 6;
  const TransposePlan& plan = args.plan;
  const TileOrigin origin(args);
  const TransposeTile tile(plan, origin, kWidth<T>);
  begin_kernel();
  if constexpr (Aligned || kWidth<T> >= 4) {
    scatter_input<T, Aligned ? Reading::packs : Reading::elements, kUnroll, Swizzled>(plan, origin.in, tile);
  } else if (args.in_extent.holds_packs_around(origin.in + plan.in_begin, origin.in + plan.in_end)) {
    scatter_input<T, Reading::windows, kUnroll / 2, Swizzled>(plan, origin.in, tile);
  } else {
    scatter_input<T, Reading::elements, 1, Swizzled>(plan, origin.in, tile);
  }
  admit_next_kernel();
  __syncthreads();
  write_output<T, Swizzled>(plan, origin, tile);
}

template <class T>
void launch_transpose(const MoveProblem& problem, const TransposePlan& plan, const Queue& queue) {
  auto kernel = plan.in_aligned ? transpose<T, true, true> : transpose<T, kLanes<T> == 1, true>;
  if constexpr (kWidth<T> == 1) {
    if (plan.scatter.swizzle_shift == Scatter::kNoSwizzle)
      kernel = plan.in_aligned ? transpose<T, true, false> : transpose<T, false, false>;
  }
  launch(kernel, plan.grid, queue,
         {static_cast<const std::byte*>(problem.in), static_cast<std::byte*>(problem.out),
          extent_of(problem.in, problem.width, problem.axes, MoveProblem::kIn), plan});
}

}  // namespace eaves::cuda
