#pragma once

// The kernels that rotate heads and move them, to an output or into a cache.

#include "cuda/device/angles.cuh"
#include "cuda/plan/rope.h"

namespace eaves::cuda {

/// One of q, k and v. One that is `cached` goes to its tokens' slots.
struct HeadArray {
  const void* in;
  Output out;
  HeadStrides in_strides;
  HeadStrides out_strides;
  int64_t heads;
  int64_t features;
  int64_t pairs;
  bool cached = false;
  Factor scale = {};
};

/// What the arrays of one launch have in common.
struct Tokens {
  static constexpr int64_t kSkipped = std::numeric_limits<int64_t>::min();

  int64_t batches;
  int64_t count;
  bool interleaved;
  bool backward;
  Input slots = {};
  int64_t slots_stride = 0;
  int64_t capacity = 0;
  Divisor page_size = {};

  [[nodiscard]] EAVES_DEVICE int64_t out_offset(const HeadArray& array, int64_t token) const {
    if (!array.cached) return token * array.out_strides.token;
    const int64_t slot = load_index(slots, token * slots_stride);
    if (slot < 0 || slot >= capacity) return kSkipped;
    const auto [page, offset] = page_size.divide(slot);
    return page * array.out_strides.batch + offset * array.out_strides.token;
  }

  template <class Index>
  [[nodiscard]] EAVES_DEVICE std::array<Index, 2> features_of(Index pair, Index pairs) const {
    return {interleaved ? 2 * pair : pair, interleaved ? 2 * pair + 1 : pair + pairs};
  }

  template <class C>
  [[nodiscard]] EAVES_DEVICE Angle<C> directed(const Angle<C>& angle) const {
    return {angle.cos, backward ? -angle.sin : angle.sin};
  }
};

/// Divides within a tile, where the number times the divisor stays under 2^31.
class SmallDivisor {
 public:
  SmallDivisor() = default;
  explicit SmallDivisor(int64_t value)
      : value_(static_cast<int>(value)),
        multiplier_(static_cast<uint32_t>(ceil_div(int64_t{1} << 31, std::max<int64_t>(1, value)))) {}

  [[nodiscard]] constexpr int value() const { return value_; }
  [[nodiscard]] EAVES_DEVICE std::array<int, 2> divide(int number) const {
    const auto quotient = static_cast<int>(uint64_t{multiplier_} * static_cast<uint32_t>(2 * number) >> 32);
    return {quotient, number - quotient * value_};
  }

 private:
  int value_;
  uint32_t multiplier_;
};

/// An array cut into tiles. Shared memory holds a tile as (batch, head, token, feature), then its tokens'
/// angles, then their offsets in the output.
struct TiledArray {
  HeadArray array;
  int64_t first_block;
  Divisor head_tiles;
  Divisor batch_tiles;
  int batches;
  SmallDivisor tokens;
  SmallDivisor heads;
  SmallDivisor rows_per_batch;
  SmallDivisor packs_per_row;
  SmallDivisor pairs;
  int angles_offset;
  int places_offset;
};

inline constexpr int kMaxHeadArrays = 3;

template <class Angles>
struct RopeTiles {
  Tokens tokens;
  TiledArray arrays[kMaxHeadArrays];
  Angles angles;
};

/// Calls visit(offset, token, feature, staged) for each pack of the `filled` part of a tile, in the order of
/// the array's memory. The offset leaves out the token's share.
template <int N, class Visit>
EAVES_DEVICE void for_each_pack(const TiledArray& tile, const RopeTile& filled, const HeadStrides& strides,
                                Visit visit) {
  const bool heads_inner = strides.head < strides.token;
  const SmallDivisor inner_rows = heads_inner ? tile.heads : tile.tokens;
  const int packs = filled.batches * tile.rows_per_batch.value() * tile.packs_per_row.value();
#pragma unroll 1
  for (int item = thread_index(); item < packs; item += kRopeThreads) {
    const auto [row, pack] = tile.packs_per_row.divide(item);
    const auto [batch, within] = tile.rows_per_batch.divide(row);
    const auto [outer, inner] = inner_rows.divide(within);
    const int head = heads_inner ? inner : outer;
    const int token = heads_inner ? outer : inner;
    if (head >= filled.heads || token >= filled.tokens) continue;
    const int staged_row = row - within + head * tile.tokens.value() + token;
    visit(batch * strides.batch + head * strides.head + pack * N, token, pack * N,
          (staged_row * tile.packs_per_row.value() + pack) * N);
  }
}

template <class Body>
EAVES_DEVICE void switch_fp8(DType type, Body&& body) {
  if (type == DType::e4m3) return body(std::type_identity<e4m3>{});
  body(std::type_identity<e5m2>{});
}

/// Turns one pair in each of `rows` staged rows, `step` apart. store(address, value) rounds a result.
template <class T, class Store>
EAVES_DEVICE void turn_rows(T* first, T* second, int rows, int step, Angle<Compute<T>> angle, Store store) {
  const auto turn = [&]<int Rows>(std::integral_constant<int, Rows>) {
    Values<Compute<T>, 2> turned[Rows];
#pragma unroll
    for (int i = 0; i < Rows; ++i)
      turned[i] = angle.turn(load_value(first + i * step), load_value(second + i * step));
#pragma unroll
    for (int i = 0; i < Rows; ++i, first += step, second += step) {
      store(first, turned[i][0]);
      store(second, turned[i][1]);
    }
    rows -= Rows;
  };
#pragma unroll 1
  while (rows >= 4) turn(std::integral_constant<int, 4>{});
#pragma unroll 1
  while (rows > 0) turn(std::integral_constant<int, 1>{});
}

/// Rows of whole aligned packs. They pass through shared memory, so the pairs may lie anywhere in them.
template <class T, class Angles>
__global__ void __launch_bounds__(kRopeThreads, kWidth<T> == 8 ? 4 : 5)
    rope_tiles(const __grid_constant__ RopeTiles<Angles> args) {
  using C = Compute<T>;
  constexpr int N = kLanes<T>;
  const int which =
      (block_index() >= args.arrays[1].first_block) + (block_index() >= args.arrays[2].first_block);
  const TiledArray& tile = args.arrays[which];
  const HeadArray& array = tile.array;
  const auto [outer_tile, head_tile] = tile.head_tiles.divide(block_index() - tile.first_block);
  const auto [token_tile, batch_tile] = tile.batch_tiles.divide(outer_tile);
  const int64_t first_batch = batch_tile * tile.batches;
  const int64_t first_token = token_tile * tile.tokens.value();
  const int64_t first_head = head_tile * tile.heads.value();
  const RopeTile filled{at_most(args.tokens.batches - first_batch, tile.batches),
                        at_most(args.tokens.count - first_token, tile.tokens.value()),
                        at_most(array.heads - first_head, tile.heads.value())};
  const T* in = static_cast<const T*>(array.in) + first_batch * array.in_strides.batch +
                first_token * array.in_strides.token + first_head * array.in_strides.head;
  auto* staged = reinterpret_cast<T*>(dynamic_shared());
  auto* angles = reinterpret_cast<Angle<C>*>(dynamic_shared() + tile.angles_offset);
  auto* places = reinterpret_cast<int64_t*>(dynamic_shared() + tile.places_offset);
  const int angle_count = filled.tokens * tile.pairs.value();
  const bool quantised = array.out.type != dtype_of<T>;
  begin_kernel();

  for_each_pack<N>(tile, filled, array.in_strides, [&](int64_t offset, int token, int /*feature*/, int at) {
    copy_async(staged + at, in + offset + token * array.in_strides.token);
  });
  commit_copies();
  admit_next_kernel();
  const C scale = value_of<C>(array.scale);
  // From the last thread down, as those have the fewest angles to fetch.
  if (const int token = kRopeThreads - 1 - thread_index(); token < filled.tokens) {
    places[token] = args.tokens.out_offset(array, first_token + token);
  }
#pragma unroll 1
  for (int item = thread_index(); item < angle_count; item += kRopeThreads) {
    const auto [token, pair] = tile.pairs.divide(item);
    angles[item] = args.tokens.directed(args.angles.template at<C>(first_batch, first_token + token, pair));
  }
  wait_copies();
  __syncthreads();

  const int features = tile.packs_per_row.value() * N;
#pragma unroll 1
  for (int item = thread_index(); item < angle_count; item += kRopeThreads) {
    const auto [token, pair] = tile.pairs.divide(item);
    const auto [first, second] = args.tokens.features_of(pair, tile.pairs.value());
    const auto turn = [&](auto store) {
      T* row = staged + token * features;
      turn_rows(row + first, row + second, filled.batches * tile.heads.value(), tile.tokens.value() * features,
                angles[item], store);
    };
    if (!quantised) {
      turn([](T* to, C value) { store_value(to, value); });
      continue;
    }
    // Rounded straight to fp8, which T then holds exactly.
    switch_fp8(array.out.type, [&]<class Fp8>(std::type_identity<Fp8>) {
      turn([&](T* to, C value) { store(to, narrow<T>(widen(narrow<Fp8>(Values<C, 1>{value / scale})))); });
    });
  }
  __syncthreads();

  const int64_t origin = first_batch * array.out_strides.batch + first_head * array.out_strides.head;
  for_each_pack<N>(tile, filled, array.out_strides, [&](int64_t offset, int token, int feature, int at) {
    const int64_t place = places[token];
    const Pack<T> pack = load(staged + at);
    if (place == Tokens::kSkipped) return;
    offset += origin + place;
    if (!quantised) return store(static_cast<T*>(array.out.data) + offset, pack);
    auto values = widen(pack);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (feature + i >= 2 * tile.pairs.value()) values[i] /= scale;
    }
    switch_fp8(array.out.type, [&]<class Fp8>(std::type_identity<Fp8>) {
      store(static_cast<Fp8*>(array.out.data) + offset, narrow<Fp8>(values));
    });
  });
}

/// A thread of rope_elements takes one pair, or one feature that passes through, of so many heads.
inline constexpr int kHeadsPerThread = 4;

template <class Angles>
struct RopeElements {
  Tokens tokens;
  HeadArray array;
  Divisor units;
  Divisor head_groups;
  Divisor tokens_per_batch;
  Angles angles;
};

/// Any strides, alignment and row length.
template <class T, class Angles>
__global__ void __launch_bounds__(kRopeThreads)
    rope_elements(const __grid_constant__ RopeElements<Angles> args) {
  using C = Compute<T>;
  const HeadArray& array = args.array;
  const auto [row, unit] = args.units.divide(block_index() * kRopeThreads + thread_index());
  const auto [flat_token, head_group] = args.head_groups.divide(row);
  const auto [batch, token] = args.tokens_per_batch.divide(flat_token);
  const int64_t head = head_group * kHeadsPerThread;
  const int heads = at_most(array.heads - head, kHeadsPerThread);
  const bool turns = unit < array.pairs;
  const auto features = turns ? args.tokens.features_of(unit, array.pairs) : Offsets<2>{array.pairs + unit};
  begin_kernel();
  if (batch >= args.tokens.batches) return;

  const T* in = static_cast<const T*>(array.in) + batch * array.in_strides.batch +
                token * array.in_strides.token + head * array.in_strides.head;
  const auto load_heads = [&](int64_t feature, int count) {
    return load_some<T, kHeadsPerThread>(in + feature * array.in_strides.feature, 0, count,
                                         array.in_strides.head);
  };
  const auto first = load_heads(features[0], heads);
  const auto second = load_heads(features[1], turns ? heads : 0);
  const int64_t place = args.tokens.out_offset(array, token);
  if (place == Tokens::kSkipped) return;

  const auto offset_of = [&](int64_t feature) {
    return place + batch * array.out_strides.batch + head * array.out_strides.head +
           feature * array.out_strides.feature;
  };
  const auto store_heads = [&]<class U>(int64_t feature, const Pack<U, kHeadsPerThread>& pack) {
    store_some(static_cast<U*>(array.out.data) + offset_of(feature), pack, 0, heads, array.out_strides.head);
  };
  const bool quantised = array.out.type != dtype_of<T>;
  if (!turns && !quantised) return store_heads(features[0], first);

  const auto round_heads = [&](int64_t feature, Values<C, kHeadsPerThread> values) {
    if (!quantised) return store_heads(feature, narrow<T>(values));
    for (C& value : values) value /= value_of<C>(array.scale);
    switch_fp8(array.out.type,
               [&]<class Fp8>(std::type_identity<Fp8>) { store_heads(feature, narrow<Fp8>(values)); });
  };
  auto a = widen(first);
  auto b = widen(second);
  if (turns) {
    const Angle<C> angle = args.tokens.directed(args.angles.template at<C>(batch, token, unit));
#pragma unroll
    for (int i = 0; i < kHeadsPerThread; ++i) {
      const auto turned = angle.turn(a[i], b[i]);
      a[i] = turned[0];
      b[i] = turned[1];
    }
    round_heads(features[1], b);
  }
  round_heads(features[0], a);
}

}  // namespace eaves::cuda
