#pragma once

// The one kernel of linear and expert_linear. plan.h says how the work is shared out.

#include "cuda/device/stage.cuh"
#include "cuda/linear/math.cuh"
#include "cuda/linear/stages.cuh"

namespace eaves::cuda {

template <class Format, int XTiles>
EAVES_DEVICE auto sum_slice(const LinearArgs& args, const BlockTile& tile, const WarpPlace& warp, int x_rows) {
  constexpr int kTiles = weight_tiles_for(XTiles);
  const LinearPlan& plan = args.plan;
  ChunkCopier<Format, kTiles> copier(args, tile, warp, x_rows);
  ScaleTable<Format, XTiles> scales(args, tile, warp);
  using Sums = Format::template Sums<XTiles>;
  Sums sums;
  const int weights = opaque(copier.weights() + Sums::weight_offset());
  const int x = opaque(copier.x() + Sums::x_offset(x_rows));
  const int last_stage = plan.stages_offset + (plan.stages - 1) * plan.stage_bytes;
  int stage = plan.stages_offset;
  // A warp that has a slice to itself copies all that it reads.
  const bool shares_x = plan.weight_warps.value() > 1;
#pragma unroll 1
  for (int step = 1 - plan.stages; step < plan.steps; ++step) {
    if (step >= 0) {
      wait_copies_but<kMaxLinearStages - 2>(plan.stages - 2);
      shares_x ? __syncthreads() : __syncwarp();
    } else {
      // Ahead of the loop, ptxas would move it ahead of the setting up too.
      begin_kernel();
    }
    if (step == plan.admit_step) admit_next_kernel();
    const int ahead = step + plan.stages - 1;
    const auto refill = [&, freed = stage] {
      if (ahead < plan.steps) copier.start(freed, ahead);
      commit_copies();
    };
    // Of a scheduler's two warps, one copies while the other multiplies: 3 to 5% at 32 rows and up (H100).
    const bool copies_last = kTiles > 1 && step >= 0 && plan.stages > 2 && warp_index() >= kSchedulers;
    if (!copies_last) refill();
    stage = stage == last_stage ? plan.stages_offset : stage + plan.stage_bytes;
    if (step >= 0) {
      sums.add({stage + weights, stage + x, x_rows, scales.advance(step)});
    } else if (ahead == 0 && plan.steps > 0) {
      scales.fetch();
    }
    if (copies_last) refill();
  }
  return sums.finish();
}

/// Shared memory then holds [slice][row of x][row of the weight].
template <class C, std::size_t Tiles, std::size_t XTiles>
EAVES_DEVICE void share_sums(const LinearPlan& plan, const WarpPlace& warp, int x_rows,
                             const std::array<std::array<std::array<C, 4>, XTiles>, Tiles>& sums) {
  const int lane = thread_index() % kWarp;
  C* own = reinterpret_cast<C*>(dynamic_shared() + plan.stages_offset) + warp.slice * x_rows * plan.sums_pitch +
           warp.first_row + lane / 4;
#pragma unroll
  for (int n = 0; n < 2 * static_cast<int>(XTiles); ++n) {
    const int row = n / 2 * kXTileRows + lane % 4 * 2 + n % 2;
    if (row >= x_rows) continue;
#pragma unroll
    for (int m = 0; m < 2 * static_cast<int>(Tiles); ++m)
      own[row * plan.sums_pitch + 8 * m] = sums[m / 2][n / 2][m % 2 * 2 + n % 2];
  }
}

inline constexpr int kResultRun = 4;

template <class C>
EAVES_DEVICE Values<C, kResultRun> join_slices(const LinearPlan& plan, const C* first, int slice_pitch) {
  Values<C, kResultRun> total{};
  const auto add_all = [&](const auto& place_of) {
#pragma unroll 4
    for (int slice = 0; slice < plan.slices; ++slice) {
      const auto part = widen(load<C, kResultRun>(place_of(slice)));
#pragma unroll
      for (int i = 0; i < kResultRun; ++i) total[i] += part[i];
    }
  };
  if (plan.cluster_log2 == 0) {
    add_all([&](int slice) { return first + slice * slice_pitch; });
  } else {
    add_all([&](int slice) {
      const int rank = slice >> plan.slice_warps_log2;
      return in_cluster_block(const_cast<C*>(first) + (slice - (rank << plan.slice_warps_log2)) * slice_pitch,
                              rank);
    });
  }
  return total;
}

template <class X, class C>
EAVES_DEVICE void store_results(const LinearArgs& args, int64_t offset, Values<C, kResultRun> values,
                                int count) {
  if (args.out_aligned && count == kResultRun) {
    if (args.out.type == dtype_of<X>) return store(static_cast<X*>(args.out.data) + offset, narrow<X>(values));
    if (args.out.type == dtype_of<C>) return store(static_cast<C*>(args.out.data) + offset, narrow<C>(values));
  }
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    store_as(args.out, offset + i * args.out_stride, values[0]);
    values = {values[1], values[2], values[3], 0};
  }
}

/// The blocks of a cluster share out its results. An expert that does not exist has no sums.
template <class Format>
EAVES_DEVICE void write_results(const LinearArgs& args, const BlockTile& tile, int rank, int x_rows) {
  using C = Format::C;
  const int expert = tile.expert;
  const LinearPlan& plan = args.plan;
  const bool exists = expert >= 0 && expert < args.experts;
  const C factor = exists ? tile.weight(args).factor_as<C>() : 0;
  const C* sums = reinterpret_cast<const C*>(dynamic_shared() + plan.stages_offset);
#pragma unroll 1
  for (int i = (thread_index() + rank * block_threads()) * kResultRun; i < x_rows * plan.tile_rows.value();
       i += (block_threads() << plan.cluster_log2) * kResultRun) {
    const auto [row, output] = plan.tile_rows.divide(i);
    const int count = std::min(tile.rows - output, int{kResultRun});
    if (count <= 0) continue;
    Values<C, kResultRun> values{};
    if (exists) {
      if (args.bias.data != nullptr) {
        switch_float<C, false>(args.bias.type, [&]<class T>(std::type_identity<T>) {
          values = widen<C>(load_run<T, kResultRun>(args.bias, false, expert, tile.first_row + output, count));
        });
      }
      const auto total = join_slices(plan, sums + row * plan.sums_pitch + output, x_rows * plan.sums_pitch);
#pragma unroll
      for (int e = 0; e < kResultRun; ++e) values[e] = fma(total[e] * Format::kUnit, factor, values[e]);
    } else if (expert >= 0) {
      values.fill(std::numeric_limits<C>::quiet_NaN());
    }
    store_results<typename Format::X>(
        args, Batches::places()[row].out + (tile.first_row + output) * args.out_stride, values, count);
  }
}

template <class Format, int XTiles>
__global__ void __launch_bounds__(max_warps_for(XTiles) * kWarp, 1)
    linear_tiles(const __grid_constant__ LinearArgs args) {
  const LinearPlan& plan = args.plan;
  const int rank = static_cast<int>(blockIdx.x) & ((1 << plan.cluster_log2) - 1);
  const auto [tile_index, slot] = plan.slots.divide(static_cast<int>(blockIdx.x >> plan.cluster_log2));
  const int64_t first_row = int64_t{tile_index} * plan.tile_rows.value();
  BlockTile tile{0, first_row, at_most(args.weight.rows - first_row, plan.tile_rows.value()),
                 rank << plan.slice_warps_log2};
  const auto meet = [&] { plan.cluster_log2 > 0 ? cluster_sync() : __syncthreads(); };
  if (args.routed) begin_kernel();
  Batches batches(args, slot);
  tile.expert = batches.expert();
  const bool exists = tile.expert >= 0 && tile.expert < args.experts;
  if (exists) prefetch_weights(args, tile, rank);
  batches.find(slot);
  if (batches.count() <= 0) return;
  if (exists) prefetch_small_arrays(args, tile, Format::kGroups > 0);
  // Only an expert with more than its share of the rows goes round again, so nothing is worth hoisting.
#pragma unroll 1
  for (int begin = 0; begin < batches.count(); begin += plan.batch_rows) {
    const int x_rows = std::min(plan.batch_rows, batches.count() - begin);
    if (begin > 0) meet();
    batches.place(begin, x_rows);
    __syncthreads();
    if (exists) {
      const auto [slice, member] = plan.weight_warps.divide(opaque(thread_index() / kWarp));
      const WarpPlace warp{member, member * weight_tiles_for(XTiles) * kWeightTileRows, slice};
      const auto sums = sum_slice<Format, XTiles>(args, tile, warp, x_rows);
      __syncthreads();
      share_sums(plan, warp, x_rows, sums);
      meet();
    }
    tile.expert = opaque(tile.expert);
    write_results<Format>(args, tile, opaque(rank), x_rows);
  }
  // No block may end while another reads its sums.
  if (plan.cluster_log2 > 0) {
    cluster_arrive();
    cluster_wait();
  }
}

template <class Format>
LinearKernels kernels_of() {
  LinearKernels found{.chunk = Format::kChunk, .x_type = dtype_of<typename Format::X>, .kernels = {}};
  if constexpr ((Format::kChunk.x_tile_counts & 1) != 0) found.kernels[0] = linear_tiles<Format, 1>;
  if constexpr ((Format::kChunk.x_tile_counts & 2) != 0) found.kernels[1] = linear_tiles<Format, 2>;
  if constexpr ((Format::kChunk.x_tile_counts & 4) != 0) found.kernels[2] = linear_tiles<Format, 4>;
  if constexpr ((Format::kChunk.x_tile_counts & 8) != 0) found.kernels[3] = linear_tiles<Format, 8>;
  return found;
}

template <class X>
LinearKernels tensor_kernels(const Weight& weight, int group) {
  if (!weight.quantized) return kernels_of<TensorFormat<X, 16>>();
  switch (weight.code) {
    case Code::e4m3:
      return group == 128 ? kernels_of<TensorFormat<X, 8, Code::e4m3>>()
                          : kernels_of<TensorFormat<X, 8, Code::e4m3, 16>>();
    case Code::int8:
      return group == 128 ? kernels_of<TensorFormat<X, 8, Code::int8>>()
                          : kernels_of<TensorFormat<X, 8, Code::int8, 16>>();
    case Code::uint4:
      if (group == 128) return kernels_of<TensorFormat<X, 4, Code::uint4>>();
      return group == 32 ? kernels_of<TensorFormat<X, 4, Code::uint4, 32>>()
                         : kernels_of<TensorFormat<X, 4, Code::uint4, 16>>();
    case Code::e2m1:
      return group >= 32 ? kernels_of<TensorFormat<X, 4, Code::e2m1, 32>>()
                         : kernels_of<TensorFormat<X, 4, Code::e2m1, 16>>();
  }
  refuse_unlisted_type();
}

}  // namespace eaves::cuda
