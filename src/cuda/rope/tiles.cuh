#pragma once

// RoPE for large calls: a block stages a tile of rows in shared memory, rotates it there and writes it. So
// the pairs may lie anywhere in a row, and the input and output may differ in layout and alignment.

#include "cuda/rope/staging.cuh"

namespace eaves::cuda {

struct TiledArray {
  HeadArray array;
  Extent in_extent;
  /// Whether neighbouring blocks differ in their heads, rather than their tokens.
  bool heads_inner;
  SmallDivisor inner_tiles;
  SmallDivisor outer_tiles;
  RopeTile tile;
  /// Of one token. Each rotates two neighbouring pairs in all of that token's rows.
  SmallDivisor threads_per_token;
  int tokens_at_once;
  TileWalk in;
  TileWalk out;
};

/// Rotates two pairs in each of `rows` staged rows, `step` apart, `Unroll` at a time where it can. With an
/// `Unroll` of 0 there is one row.
template <int Unroll, class T, class Round>
EAVES_DEVICE void rotate_rows(T* low, T* high, int rows, int step,
                              const std::array<Angle<Compute<T>>, 2>& angles, bool interleaved, Round round) {
  const auto rotate = [&]<int Rows>(std::integral_constant<int, Rows>) {
    Pack<T, 2> packs[Rows][2];
#pragma unroll
    for (int i = 0; i < Rows; ++i) {
      packs[i][0] = load<T, 2>(low + i * step);
      packs[i][1] = load<T, 2>(high + i * step);
    }
#pragma unroll
    for (int i = 0; i < Rows; ++i, low += step, high += step) {
      auto x = widen(packs[i][0]);
      auto y = widen(packs[i][1]);
      if (interleaved) std::swap(x[1], y[0]);
      angles[0].rotate(x[0], y[0]);
      angles[1].rotate(x[1], y[1]);
      if (interleaved) std::swap(x[1], y[0]);
      store(low, round(x));
      store(high, round(y));
    }
    rows -= Rows;
  };
  if constexpr (Unroll == 0) {
    rotate(std::integral_constant<int, 1>{});
  } else {
#pragma unroll 1
    while (Unroll > 1 && rows >= Unroll) rotate(std::integral_constant<int, Unroll>{});
#pragma unroll 1
    while (rows > 0) rotate(std::integral_constant<int, 1>{});
  }
}

template <class T, class Angles>
__global__ void __launch_bounds__(kRopeThreads, kWidth<T> == 8 ? kRopeResidentBlocks / 2 : kRopeResidentBlocks)
    rope_tiles(const __grid_constant__ RopeArgs<TiledArray, Angles> args) {
  using C = Compute<T>;
  const TiledArray& work = args.shares.work();
  const HeadArray& array = work.array;
  const RopeTile tile = work.tile;
  const auto [rest, inner_tile] = work.inner_tiles.divide(static_cast<int>(args.shares.block()));
  const auto [batch_tile, outer_tile] = work.outer_tiles.divide(rest);
  const int64_t first_batch = int64_t{batch_tile} * tile.batches;
  const int64_t first_token = int64_t{work.heads_inner ? outer_tile : inner_tile} * tile.tokens;
  const int64_t first_head = int64_t{work.heads_inner ? inner_tile : outer_tile} * tile.heads;
  const RopeTile filled{at_most(args.tokens.batches - first_batch, tile.batches),
                        at_most(args.tokens.count - first_token, tile.tokens),
                        at_most(array.heads - first_head, tile.heads)};
  auto* in_rows = reinterpret_cast<TileRow*>(dynamic_shared());
  TileRow* out_rows = in_rows + work.in.rows;
  auto* positions = reinterpret_cast<int64_t*>(out_rows + work.in.rows);
  std::byte* staged = dynamic_shared() + tile.offset;
  const auto pairs = static_cast<int>(array.pairs);
  const bool quantised = array.out.type != dtype_of<T>;
  work.in.fill(in_rows, tile, filled, [&](int batch, int token, int head) {
    const HeadStrides& strides = array.in_strides;
    const int64_t offset = (first_batch + batch) * strides.batch + (first_token + token) * strides.token +
                           (first_head + head) * strides.head;
    return static_cast<std::byte*>(const_cast<void*>(array.in)) + offset * kWidth<T>;
  });
  __syncthreads();
  begin_kernel();

  stage_tile<T>(staged, in_rows, work.in, filled.tokens, array, work.in_extent);
  admit_next_kernel();
#pragma unroll 1
  for (int i = thread_index(); pairs > 0 && i < filled.tokens; i += kRopeThreads) {
    int64_t offset = args.tokens.position_offset(first_batch, first_token + i, 0);
#pragma unroll 1
    for (int section = 0; section < args.angles.sections();
         ++section, offset += args.tokens.positions.section_stride)
      positions[section * tile.tokens + i] = args.tokens.position_at(offset, first_token + i);
  }
  work.out.fill(out_rows, tile, filled, [&](int batch, int token, int head) -> std::byte* {
    const int64_t place = args.tokens.out_offset(array, args.tokens.slot_of(array, first_token + token));
    if (place == Tokens::kSkipped) return nullptr;
    const int64_t offset =
        place + (first_batch + batch) * array.out_strides.batch + (first_head + head) * array.out_strides.head;
    return static_cast<std::byte*>(array.out.data) + (quantised ? offset : offset * kWidth<T>);
  });
  const C scale = quantised ? value_of<C>(array.scale) : 1;

  if (pairs > 0) {
    // A thread keeps its pairs, and fetches a token's angles while it waits for the tile or rotates another.
    const auto [own_token, own_pairs] = work.threads_per_token.divide(thread_index());
    const int token_step = work.tokens_at_once;
    const int end = own_token < token_step ? filled.tokens : 0;
    const auto place = args.angles.template locate<2>(first_batch, 2 * own_pairs);
    typename Angles::template Fetched<C, 2> fetched{};
    const int64_t* sections[] = {positions + place.section(0) * tile.tokens,
                                 positions + place.section(1) * tile.tokens};
    const auto fetch = [&](int token) {
      token = std::min(token, filled.tokens - 1);
      fetched = args.angles.template fetch<T, 2>(place, {sections[0][token], sections[1][token]});
    };
    __syncthreads();
    fetch(own_token);
    wait_copies();
    __syncthreads();

    const bool interleaved = args.tokens.interleaved;
    const int pitch = tile.pitch * kLanes<T>;
    const int rows = filled.batches * tile.heads;
    const auto for_each_token = [&]<int Unroll>(std::integral_constant<int, Unroll>, bool adjacent,
                                                auto round) {
      T* low = reinterpret_cast<T*>(staged) + own_token * pitch + own_pairs * (adjacent ? 4 : 2);
#pragma unroll 1
      for (int token = own_token; token < end; token += token_step, low += token_step * pitch) {
        const auto angles = args.angles.template resolve<T, 2>(fetched);
        fetch(token + token_step);
        rotate_rows<Unroll>(low, low + (adjacent ? 2 : pairs), rows, tile.tokens * pitch, angles, adjacent,
                            round);
      }
    };
    const auto round = [](const Values<C, 2>& values) { return narrow<T>(values); };
    if (quantised) {
      // Rounded straight to fp8, which T then holds exactly.
      for_each_token(std::integral_constant<int, 1>{}, interleaved, [&](const Values<C, 2>& values) {
        const Values<C, 2> scaled{values[0] / scale, values[1] / scale};
        Pack<T, 2> pack;
        switch_fp8(array.out.type,
                   [&]<class Fp8>(std::type_identity<Fp8>) { pack = narrow<T>(widen(narrow<Fp8>(scaled))); });
        return pack;
      });
    } else if (interleaved) {
      for_each_token(std::integral_constant<int, 4>{}, true, round);
    } else if (rows == 1) {
      // No head shares an angle, so instructions are the limit.
      for_each_token(std::integral_constant<int, 0>{}, false, round);
    } else {
      for_each_token(std::integral_constant<int, 4>{}, false, round);
    }
  }
  wait_copies();
  __syncthreads();
  write_tile<T>(staged, out_rows, work.out, filled.tokens, array, scale);
}

/// Launches nothing, and returns false, unless every array can be tiled.
template <class T, class Angles>
bool try_rope_tiles(std::span<const HeadArray> arrays, const Tokens& tokens, const Angles& angles,
                    const Queue& queue) {
  RopeArgs<TiledArray, Angles> args{tokens, {}, angles};
  int shared_bytes = 0;
  for (const HeadArray& array : arrays) {
    if (array.empty()) continue;
    const RopeShape shape{.batches = tokens.batches,
                          .tokens = tokens.count,
                          .heads = array.heads,
                          .features = array.features,
                          .width = kWidth<T>,
                          .pairs = array.pairs,
                          .shared_angles = tokens.positions.batch_stride == 0 && angles.shared_by_batches(),
                          .in = order_of(array.in_strides),
                          .out = order_of(array.out_strides),
                          .aligned = starts_aligned(array.in, kWidth<T>, array.in_strides, kLanes<T>)};
    const auto tile = plan_rope_tile(shape, queue.info());
    if (!tile) return false;
    const auto [batch, token, head, feature] = array.in_strides;
    const Axes<1> rows{3, {tokens.batches, tokens.count, array.heads}, {{batch, token, head}}};
    const bool heads_inner = shape.in != HeadOrder::feature_token_head;
    const int64_t head_tiles = ceil_div(array.heads, tile->heads);
    const int64_t token_tiles = ceil_div(tokens.count, tile->tokens);
    const int threads_per_token = std::max(1, static_cast<int>(array.pairs / 2));
    args.shares.add({.array = array,
                     .in_extent = extent_of(array.in, kWidth<T>, rows, 0, array.features),
                     .heads_inner = heads_inner,
                     .inner_tiles = SmallDivisor(heads_inner ? head_tiles : token_tiles),
                     .outer_tiles = SmallDivisor(heads_inner ? token_tiles : head_tiles),
                     .tile = *tile,
                     .threads_per_token = SmallDivisor(threads_per_token),
                     .tokens_at_once = kRopeThreads / threads_per_token,
                     .in = TileWalk::of<T>(array.in, kWidth<T>, array.in_strides, array.features, *tile, false),
                     .out = TileWalk::of<T>(array.out.data, size_of(array.out.type), array.out_strides,
                                            array.features, *tile, true, !array.cached)},
                    head_tiles * token_tiles * ceil_div(tokens.batches, tile->batches));
    shared_bytes = std::max(shared_bytes, tile->shared_bytes);
  }
  launch(rope_tiles<T, Angles>, {args.shares.blocks(), kRopeThreads, shared_bytes}, queue, args);
  return true;
}

}  // namespace eaves::cuda
