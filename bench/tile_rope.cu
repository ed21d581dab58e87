// RoPE in CUDA Tile C++, as a peer: split halves, whole heads, in place. tile.py builds and calls it.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <cuda_tile.h>

namespace ct = cuda::tiles;

/// A (batch, head, token, feature) array whose features are adjacent, and whose rows are aligned.
struct Heads {
  void* data;
  int count;
  int batch_stride;
  int head_stride;
  int token_stride;
};

namespace {

// The best of those tried on an H100.
constexpr int kTileHeads = 8;
constexpr int kTileTokens = 4;

template <class T, int Pairs>
__tile__ auto table_rows(const T* table, int tokens, int tile) {
  const ct::tensor_span rows{ct::assume_aligned<16>(table),
                             ct::extents{tokens, ct::integral_constant<Pairs>{}}};
  const auto angles = ct::partition_view{rows, ct::shape<kTileTokens, Pairs>{}}.load_masked(tile, 0);
  return ct::reshape(ct::element_cast<float>(angles), ct::shape<1, kTileTokens, Pairs>{});
}

template <class T, int Pairs>
__tile__ void rotate(T* data, int heads, int head_stride, int token_stride, const T* cos_table,
                     const T* sin_table, int tokens, int head_tile, int token_tile) {
  const ct::extents sizes{heads, tokens, ct::integral_constant<2 * Pairs>{}};
  const ct::extents strides{ct::assume_divisible<8>(head_stride), ct::assume_divisible<8>(token_stride),
                            ct::integral_constant<1>{}};
  const ct::partition_view halves{
      ct::tensor_span{ct::assume_aligned<16>(data), ct::layout_strided_mapping{sizes, strides}},
      ct::shape<kTileHeads, kTileTokens, Pairs>{}};
  const auto a = ct::element_cast<float>(halves.load_masked(head_tile, token_tile, 0));
  const auto b = ct::element_cast<float>(halves.load_masked(head_tile, token_tile, 1));
  const auto cos = table_rows<T, Pairs>(cos_table, tokens, token_tile);
  const auto sin = table_rows<T, Pairs>(sin_table, tokens, token_tile);
  halves.store_masked(ct::element_cast<T>(a * cos - b * sin), head_tile, token_tile, 0);
  halves.store_masked(ct::element_cast<T>(b * cos + a * sin), head_tile, token_tile, 1);
}

/// The grid is (q's head tiles and then k's, token tiles, batches).
template <class T, int Pairs>
__tile_global__ void tile_rope(T* q, int q_heads, int q_batch, int q_head, int q_token, T* k, int k_heads,
                               int k_batch, int k_head, int k_token, const T* cos, const T* sin, int tokens) {
  const int q_tiles = (q_heads + kTileHeads - 1) / kTileHeads;
  const int head_tile = ct::bid().x;
  const long long batch = ct::bid().z;
  const bool is_q = head_tile < q_tiles;
  rotate<T, Pairs>(is_q ? q + batch * q_batch : k + batch * k_batch, is_q ? q_heads : k_heads,
                   is_q ? q_head : k_head, is_q ? q_token : k_token, cos, sin, tokens,
                   is_q ? head_tile : head_tile - q_tiles, ct::bid().y);
}

template <class T, int Pairs>
cudaError_t launch(const Heads& q, const Heads& k, const void* cos, const void* sin, int batches, int tokens,
                   cudaStream_t stream) {
  const auto tiles = [](int size, int tile) { return (size + tile - 1) / tile; };
  const dim3 grid(tiles(q.count, kTileHeads) + tiles(k.count, kTileHeads), tiles(tokens, kTileTokens), batches);
  tile_rope<T, Pairs><<<grid, 1, 0, stream>>>(static_cast<T*>(q.data), q.count, q.batch_stride, q.head_stride,
                                              q.token_stride, static_cast<T*>(k.data), k.count, k.batch_stride,
                                              k.head_stride, k.token_stride, static_cast<const T*>(cos),
                                              static_cast<const T*>(sin), tokens);
  return cudaGetLastError();
}

}  // namespace

/// For f16 or bf16 heads of 64 or 128 features. Returns null, or what went wrong.
extern "C" const char* rope_in_place(Heads q, Heads k, const void* cos, const void* sin, int batches,
                                     int tokens, int features, bool is_bf16, cudaStream_t stream) {
  if (features != 64 && features != 128) return "heads must have 64 or 128 features";
  const auto chosen = is_bf16 ? (features == 64 ? launch<__nv_bfloat16, 32> : launch<__nv_bfloat16, 64>)
                              : (features == 64 ? launch<__half, 32> : launch<__half, 64>);
  const cudaError_t status = chosen(q, k, cos, sin, batches, tokens, stream);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
