#pragma once

// RoPE on rows of whole aligned packs. They pass through shared memory, so the pairs may lie anywhere in them.

#include "cuda/rope/rope.cuh"

namespace eaves::cuda {

/// A tile's rows in global memory, in packs from the first.
struct TileStrides {
  int batch;
  int token;
  int head;
  bool heads_inner;
};

/// An array cut into tiles. Shared memory holds the offsets of a tile's tokens in the output, and then the
/// tile as (batch, head, token, pack).
struct TiledArray {
  HeadArray array;
  /// Along heads and tokens, in the order of the input's memory.
  Divisor inner_tiles;
  Divisor outer_tiles;
  int batches;
  SmallDivisor tokens;
  SmallDivisor heads;
  SmallDivisor packs;
  int couples;
  SmallDivisor by_couples;
  TileStrides in_strides;
  TileStrides out_strides;
};

inline constexpr int kTilePlacesBytes = kRopeThreads * sizeof(int64_t);

/// Calls visit(offset, token, pack, staged) for each pack of the `filled` part of a tile, in the order of the
/// array's memory.
template <class Visit>
EAVES_DEVICE void for_each_pack(const TiledArray& tile, const RopeTile& filled, const TileStrides& strides,
                                Visit visit) {
  const auto walk = [&](auto heads_inner) {
    const SmallDivisor packs = tile.packs;
    const SmallDivisor inner_rows = heads_inner ? tile.heads : tile.tokens;
    const SmallDivisor outer_rows = heads_inner ? tile.tokens : tile.heads;
    const int count = filled.batches * outer_rows.value() * inner_rows.value() * packs.value();
#pragma unroll 1
    for (int item = thread_index(); item < count; item += kRopeThreads) {
      const auto [row, pack] = packs.divide(item);
      const auto [run, inner] = inner_rows.divide(row);
      const auto [batch, outer] = outer_rows.divide(run);
      const int head = heads_inner ? inner : outer;
      const int token = heads_inner ? outer : inner;
      if (head >= filled.heads || token >= filled.tokens) continue;
      visit(batch * strides.batch + token * strides.token + head * strides.head + pack, token, pack,
            heads_inner
                ? ((batch * inner_rows.value() + head) * outer_rows.value() + token) * packs.value() + pack
                : item);
    }
  };
  if (strides.heads_inner) return walk(std::true_type{});
  walk(std::false_type{});
}

/// Turns one couple in each of `rows` staged rows, `step` apart, `Unroll` at a time where it can.
template <int Unroll, class T, class Round>
EAVES_DEVICE void turn_couples(T* low, T* high, int rows, int step,
                               const std::array<Angle<Compute<T>>, 2>& angles, bool interleaved, Round round) {
  const auto turn = [&]<int Rows>(std::integral_constant<int, Rows>) {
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
      angles[0].turn(x[0], y[0]);
      angles[1].turn(x[1], y[1]);
      if (interleaved) std::swap(x[1], y[0]);
      store(low, round(x));
      store(high, round(y));
    }
    rows -= Rows;
  };
#pragma unroll 1
  while (Unroll > 1 && rows >= Unroll) turn(std::integral_constant<int, Unroll>{});
#pragma unroll 1
  while (rows > 0) turn(std::integral_constant<int, 1>{});
}

template <class T, class Angles>
__global__ void __launch_bounds__(kRopeThreads)
    rope_tiles(const __grid_constant__ RopeArgs<TiledArray, Angles> args) {
  using C = Compute<T>;
  constexpr int N = kLanes<T>;
  const TiledArray& tile = args.shares.work();
  const HeadArray& array = tile.array;
  const auto [rest, inner_tile] = tile.inner_tiles.divide(args.shares.block());
  const auto [batch_tile, outer_tile] = tile.outer_tiles.divide(rest);
  const int64_t first_batch = batch_tile * tile.batches;
  const int64_t first_token = (tile.in_strides.heads_inner ? outer_tile : inner_tile) * tile.tokens.value();
  const int64_t first_head = (tile.in_strides.heads_inner ? inner_tile : outer_tile) * tile.heads.value();
  const RopeTile filled{at_most(args.tokens.batches - first_batch, tile.batches),
                        at_most(args.tokens.count - first_token, tile.tokens.value()),
                        at_most(array.heads - first_head, tile.heads.value())};
  const auto* in = reinterpret_cast<const Raw<kPackBytes>*>(
      static_cast<const T*>(array.in) + first_batch * array.in_strides.batch +
      first_token * array.in_strides.token + first_head * array.in_strides.head);
  auto* places = reinterpret_cast<int64_t*>(dynamic_shared());
  auto* staged = reinterpret_cast<T*>(dynamic_shared() + kTilePlacesBytes);
  const int couples = filled.tokens * tile.couples;
  const bool quantised = array.out.type != dtype_of<T>;
  begin_kernel();

  for_each_pack(tile, filled, tile.in_strides, [&](int offset, int /*token*/, int /*pack*/, int at) {
    copy_async(staged + at * N, in + offset);
  });
  commit_copies();
  admit_next_kernel();
  typename Angles::template Fetched<C, 2> fetched[kCouplesPerThread];
#pragma unroll
  for (int i = 0; i < kCouplesPerThread; ++i) {
    if (i * kRopeThreads + thread_index() >= couples) break;
    const auto [token, couple] = tile.by_couples.divide(i * kRopeThreads + thread_index());
    fetched[i] = args.angles.template fetch<T, 2>(
        args.angles.template locate<2>(first_batch, first_token + token, 2 * couple));
  }
  if (array.cached && thread_index() < filled.tokens) {
    places[thread_index()] =
        args.tokens.out_offset(array, args.tokens.slot_of(array, first_token + thread_index()));
  }
  const C scale = quantised ? value_of<C>(array.scale) : 1;
  wait_copies();
  __syncthreads();

#pragma unroll 1
  for (int item = thread_index(); item < couples; item += kRopeThreads, fetched[0] = fetched[1]) {
    const auto angles = args.angles.template resolve<T, 2>(fetched[0]);
    const auto [token, couple] = tile.by_couples.divide(item);
    const bool interleaved = args.tokens.interleaved;
    T* low = staged + token * tile.packs.value() * N + couple * (interleaved ? 4 : 2);
    T* high = low + (interleaved ? 2 : 2 * tile.couples);
    const int rows = filled.batches * tile.heads.value();
    const int step = tile.tokens.value() * tile.packs.value() * N;
    const auto round = [](const Values<C, 2>& values) { return narrow<T>(values); };
    if (quantised) {
      // Rounded straight to fp8, which T then holds exactly.
      switch_fp8(array.out.type, [&]<class Fp8>(std::type_identity<Fp8>) {
        turn_couples<1>(low, high, rows, step, angles, interleaved, [&](const Values<C, 2>& values) {
          return narrow<T>(widen(narrow<Fp8>(Values<C, 2>{values[0] / scale, values[1] / scale})));
        });
      });
    } else if (interleaved) {
      turn_couples<4>(low, high, rows, step, angles, true, round);
    } else {
      turn_couples<4>(low, high, rows, step, angles, false, round);
    }
  }
  __syncthreads();

  const int64_t origin = first_batch * array.out_strides.batch + first_head * array.out_strides.head;
  if (!array.cached) {
    T* out = static_cast<T*>(array.out.data) + origin + first_token * array.out_strides.token;
    return for_each_pack(tile, filled, tile.out_strides, [&](int offset, int /*token*/, int /*pack*/, int at) {
      store(out + int64_t{offset} * N, load(staged + at * N));
    });
  }
  const auto write_as = [&]<class U>(std::type_identity<U>, auto convert) {
    U* out = static_cast<U*>(array.out.data) + origin;
    for_each_pack(tile, filled, tile.out_strides, [&](int offset, int token, int pack, int at) {
      const int64_t place = places[token];
      if (place != Tokens::kSkipped)
        store(out + place + int64_t{offset} * N, convert(load(staged + at * N), pack));
    });
  };
  if (!quantised)
    return write_as(std::type_identity<T>{}, [](const Pack<T>& pack, int /*index*/) { return pack; });
  const int rotated = 4 * tile.couples;
  switch_fp8(array.out.type, [&]<class Fp8>(std::type_identity<Fp8> type) {
    write_as(type, [&](const Pack<T>& pack, int index) {
      auto values = widen(pack);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (index * N + i >= rotated) values[i] /= scale;
      }
      return narrow<Fp8>(values);
    });
  });
}

inline bool has_heads_inner(const HeadStrides& strides) { return strides.head < strides.token; }

/// Nothing unless the rows are whole aligned packs, and a tile's offsets fit an int.
template <class T>
std::optional<TileStrides> tile_strides(const void* data, int width, const HeadStrides& strides,
                                        const RopeTile& tile) {
  constexpr int N = kLanes<T>;
  const int64_t reach = (tile.batches - 1) * std::abs(strides.batch) +
                        (tile.tokens - 1) * std::abs(strides.token) + (tile.heads - 1) * std::abs(strides.head);
  if (strides.feature != 1 || misalignment(data, N * width) != 0 ||
      (strides.batch | strides.token | strides.head) % N != 0 ||
      reach / N > std::numeric_limits<int>::max() / 2) {
    return std::nullopt;
  }
  return TileStrides{static_cast<int>(strides.batch / N), static_cast<int>(strides.token / N),
                     static_cast<int>(strides.head / N), has_heads_inner(strides)};
}

/// Launches nothing, and returns false, unless every array can be tiled.
template <class T, class Angles>
bool try_rope_tiles(std::span<const HeadArray> arrays, const Tokens& tokens, const Angles& angles,
                    const Queue& queue) {
  RopeArgs<TiledArray, Angles> args{tokens, {}, angles};
  int64_t tile_bytes = 0;
  for (const HeadArray& array : arrays) {
    if (array.empty()) continue;
    const int64_t row_bytes = array.features * kWidth<T>;
    const auto tile = plan_rope_tile({tokens.batches, tokens.count, array.heads, row_bytes, array.pairs,
                                      angles.shared_by_batches(), has_heads_inner(array.in_strides)},
                                     queue.info());
    if (!tile || row_bytes % kPackBytes != 0) return false;
    const auto in_strides = tile_strides<T>(array.in, kWidth<T>, array.in_strides, *tile);
    auto out_strides = tile_strides<T>(array.out.data, size_of(array.out.type), array.out_strides, *tile);
    if (!in_strides || !out_strides) return false;
    if (array.cached) out_strides->token = 0;
    const int64_t head_tiles = ceil_div(array.heads, tile->heads);
    const int64_t token_tiles = ceil_div(tokens.count, tile->tokens);
    args.shares.add({.array = array,
                     .inner_tiles = Divisor(in_strides->heads_inner ? head_tiles : token_tiles),
                     .outer_tiles = Divisor(in_strides->heads_inner ? token_tiles : head_tiles),
                     .batches = tile->batches,
                     .tokens = SmallDivisor(tile->tokens),
                     .heads = SmallDivisor(tile->heads),
                     .packs = SmallDivisor(row_bytes / kPackBytes),
                     .couples = static_cast<int>(array.pairs / 2),
                     .by_couples = SmallDivisor(std::max<int64_t>(1, array.pairs / 2)),
                     .in_strides = *in_strides,
                     .out_strides = *out_strides},
                    head_tiles * token_tiles * ceil_div(tokens.batches, tile->batches));
    tile_bytes = std::max(tile_bytes, row_bytes * tile->batches * tile->tokens * tile->heads);
  }
  launch(rope_tiles<T, Angles>,
         {args.shares.blocks(), kRopeThreads, rope_shared_bytes(kTilePlacesBytes + tile_bytes, queue.info())},
         queue, args);
  return true;
}

}  // namespace eaves::cuda
