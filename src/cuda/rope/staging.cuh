#pragma once

// Moves a tile of heads between global memory, in any layout, and shared memory, where it lies as
// (batch, head, token, pack) with every row aligned. A table in shared memory gives each row's addresses, which
// takes a third of the instructions of working them out for each pack.

#include "cuda/rope/rope.cuh"

namespace eaves::cuda {

struct alignas(16) TileRow {
  /// Null for a row outside the array, or of a skipped token.
  std::byte* global;
  int64_t staged_offset;
};

inline bool starts_aligned(const void* data, int width, const HeadStrides& strides, int lanes) {
  return misalignment(data, lanes * width) == 0 && (strides.batch | strides.token | strides.head) % lanes == 0;
}

/// Numbers a tile's rows and packs in the order of one array's memory, so that a warp's accesses coalesce.
struct TileWalk {
  struct Spot {
    TileRow row;
    int pack;
  };

  HeadOrder order;
  /// Whether the rows are whole aligned packs.
  bool aligned;
  /// Whether the tile lies in the array just as it is staged. Only its first row then needs an entry, which
  /// spares short rows a fifth of their instructions.
  bool dense;
  int rows;
  int packs;
  /// The packs of a row, or for a transposed array the rows.
  SmallDivisor innermost;
  /// Heads and tokens, in that `order`.
  SmallDivisor inner_rows;
  SmallDivisor outer_rows;

  /// The packs of an output are cut where it is aligned, so its rows may have one more. A cache's tokens are
  /// not `in_order`.
  template <class T>
  static TileWalk of(const void* data, int width, const HeadStrides& strides, int64_t features,
                     const RopeTile& tile, bool is_output, bool in_order = true) {
    constexpr int N = kLanes<T>;
    const bool on_packs = starts_aligned(data, width, strides, N);
    const int row_packs =
        ceil_div(static_cast<int>(features) + (is_output && strides.feature == 1 && !on_packs ? N - 1 : 0), N);
    const HeadOrder order = order_of(strides);
    const bool heads_inner = order == HeadOrder::feature_head_token;
    const bool aligned = strides.feature == 1 && on_packs && features % N == 0;
    return {.order = order,
            .aligned = aligned,
            .dense = aligned && in_order && tile.rows() == tile.tokens && strides.token == features &&
                     tile.pitch == row_packs,
            .rows = tile.rows(),
            .packs = tile.rows() * row_packs,
            .innermost = SmallDivisor(order == HeadOrder::token_feature_head ? tile.rows() : row_packs),
            .inner_rows = SmallDivisor(heads_inner ? tile.heads : tile.tokens),
            .outer_rows = SmallDivisor(heads_inner ? tile.tokens : tile.heads)};
  }

  /// Enters locate(batch, token, head) for each row in the `filled` part of the tile.
  template <class Locate>
  EAVES_DEVICE void fill(TileRow* table, const RopeTile& tile, const RopeTile& filled, Locate locate) const {
#pragma unroll 1
    for (int row = thread_index(); row < (dense ? 1 : rows); row += kRopeThreads) {
      const auto [run, inner] = inner_rows.divide(row);
      const auto [batch, outer] = outer_rows.divide(run);
      const int head = order == HeadOrder::feature_head_token ? inner : outer;
      const int token = inner + outer - head;
      const bool exists = batch < filled.batches && token < filled.tokens && head < filled.heads;
      table[row] = {exists ? locate(batch, token, head) : nullptr,
                    ((batch * tile.heads + head) * tile.tokens + token) * tile.pitch * kPackBytes};
    }
  }

  template <bool Aligned>
  [[nodiscard]] EAVES_DEVICE Spot at(const TileRow* table, int index) const {
    const auto [outer, inner] = innermost.divide(index);
    const bool transposed = !Aligned && order == HeadOrder::token_feature_head;
    return {std::bit_cast<TileRow>(load(table + (transposed ? inner : outer))), transposed ? outer : inner};
  }

  /// Calls visit(global row, staged pack, pack's number) for each of this thread's packs, in a tile of
  /// `tokens`.
  template <bool Aligned, class Visit>
  EAVES_DEVICE void for_each(const TileRow* table, int tokens, Visit visit) const {
    if (Aligned && dense) {
      std::byte* first = table->global;
#pragma unroll 1
      for (int pack = thread_index(); pack < tokens * innermost.value(); pack += kRopeThreads)
        visit(first, pack * kPackBytes, pack);
      return;
    }
#pragma unroll 1
    for (int index = thread_index(); index < packs; index += kRopeThreads) {
      const auto [row, pack] = at<Aligned>(table, index);
      if (row.global != nullptr)
        visit(row.global, static_cast<int>(row.staged_offset) + pack * kPackBytes, pack);
    }
  }
};

/// Starts to stage a tile. wait_copies() and a barrier complete it.
template <class T>
EAVES_DEVICE void stage_tile(std::byte* staged, const TileRow* table, const TileWalk walk, int tokens,
                             const HeadArray& array, const Extent& extent) {
  constexpr int N = kLanes<T>;
  if (walk.aligned) {
    walk.for_each<true>(table, tokens, [&](const std::byte* row, int at, int pack) {
      copy_async(staged + at, row + pack * kPackBytes);
    });
    return commit_copies();
  }
  // cp.async cannot shift or gather, so these pass through registers, with several loads in flight.
  constexpr int kUnroll = 4;
  const int64_t stride = array.in_strides.feature;
#pragma unroll 1
  for (int first = thread_index(); first < walk.packs; first += kUnroll * kRopeThreads) {
    const T* sources[kUnroll];
    int targets[kUnroll];
    int counts[kUnroll];
    bool windows_fit = stride == 1;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int index = first + u * kRopeThreads;
      const auto [row, pack] = walk.at<false>(table, std::min(index, walk.packs - 1));
      // A missing row reads the tile's first, so that no load has a condition.
      sources[u] =
          reinterpret_cast<const T*>(row.global != nullptr ? row.global : table->global) + pack * N * stride;
      targets[u] = index < walk.packs ? static_cast<int>(row.staged_offset) + pack * kPackBytes : -1;
      counts[u] = static_cast<int>(array.features) - pack * N;
      windows_fit &= Window<T>::fits(sources[u], extent);
    }
    Pack<T> packs[kUnroll]{};
    if (windows_fit) {
      Window<T> windows[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) windows[u].read(sources[u]);
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) packs[u] = windows[u].pack();
    } else {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        // The row's last element repeats: with load_some()'s predicates, one pack would wait for another.
#pragma unroll
        for (int i = 0; i < N; ++i) {
          packs[u].insert(i, load_bits(sources[u]));
          if (i + 1 < counts[u]) sources[u] += stride;
        }
      }
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (targets[u] >= 0) store(reinterpret_cast<T*>(staged + targets[u]), packs[u]);
    }
  }
}

/// Writes a staged tile, before and after which a pack must be readable. For an fp8 output, the features that
/// did not rotate are still to be divided by `scale`.
template <class T>
EAVES_DEVICE void write_tile(const std::byte* staged, const TileRow* table, const TileWalk walk, int tokens,
                             const HeadArray& array, Compute<T> scale) {
  constexpr int N = kLanes<T>;
  const DType type = array.out.type;
  if (walk.aligned && type == dtype_of<T>) {
    return walk.for_each<true>(table, tokens, [&](std::byte* row, int at, int pack) {
      store_global(row + pack * kPackBytes, load(reinterpret_cast<const T*>(staged + at)).word);
    });
  }
  const int64_t stride = array.out_strides.feature;
  const auto features = static_cast<int>(array.features);
  const auto rotated = static_cast<int>(2 * array.pairs);
  const auto write_as = [&]<class U>(std::type_identity<U>, auto convert) {
    walk.for_each<false>(table, tokens, [&](std::byte* row, int at, int pack) {
      const int lead = stride == 1 ? misalignment(row, N * kWidth<U>) / kWidth<U> : 0;
      const int feature = pack * N - lead;
      Window<T> window;
      window.read(reinterpret_cast<const T*>(staged + at) - lead);
      U* address = reinterpret_cast<U*>(row) + feature * stride;
      const Pack<U, N> result = convert(window.pack(), feature);
      if (stride != 1 || feature < 0 || feature + N > features)
        return store_some(address, result, -feature, features - feature, stride);
      if constexpr (std::is_same_v<U, T>) {
        store_global(address, result.word);
      } else {
        store(address, result);
      }
    });
  };
  if (type == dtype_of<T>)
    return write_as(std::type_identity<T>{}, [](const Pack<T>& pack, int /*feature*/) { return pack; });
  write_as(std::type_identity<std::uint8_t>{}, [&](const Pack<T>& pack, int feature) {
    auto values = widen(pack);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (feature + i >= rotated) values[i] /= scale;
    }
    Pack<std::uint8_t, N> codes;
    switch_fp8(type, [&]<class Fp8>(std::type_identity<Fp8>) {
      codes = std::bit_cast<Pack<std::uint8_t, N>>(narrow<Fp8>(values));
    });
    return codes;
  });
}

}  // namespace eaves::cuda
