#pragma once

// Hopper's warpgroup products (wgmma), which exist only in code for sm_90a. Like intrinsics.cuh, this has a
// host version in the tests.
//
// The four warps of a warpgroup start a product together, and it runs while they go on. Each warp holds 16 rows
// of a and of c as in mma.cuh, and all share b, which the tensor cores read from shared memory.

#include "cuda/device/mma.cuh"

namespace eaves::cuda {

/// A warp's 16x64 of c, as eight of multiply_add()'s.
using WideAccumulator = std::array<std::array<float, 4>, 8>;

/// Products read shared memory through another proxy. A thread that wrote b calls this before the barrier.
EAVES_DEVICE void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Before a run of products, whose registers other instructions have touched.
EAVES_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes a group of products.
EAVES_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but the latest `Pending` groups. c, whose group is among them, may then be read.
template <int Pending>
EAVES_DEVICE void wait_for_products(WideAccumulator& c) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
#pragma unroll
  for (int i = 0; i < 32; ++i) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

// asm takes only a literal.
#define EAVES_FOUR(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define EAVES_PRODUCT(types)                                                                              \
  asm volatile(                                                                                           \
      "{\n.reg .pred adds;\nsetp.ne.b32 adds, %37, 0;\nwgmma.mma_async.sync.aligned.m64n64k16.f32." types \
      " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,"      \
      "%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, adds, 1, 1, 0;\n}"                           \
      : EAVES_FOUR(0), EAVES_FOUR(1), EAVES_FOUR(2), EAVES_FOUR(3), EAVES_FOUR(4), EAVES_FOUR(5),         \
        EAVES_FOUR(6), EAVES_FOUR(7)                                                                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(static_cast<int>(adds))                   \
      : "memory")

/// Starts c = a (16x16) times the transpose of b (64x16), or if `adds`, c += that. b is a matrix descriptor.
template <class T>
EAVES_DEVICE void start_product(WideAccumulator& c, const std::array<std::uint32_t, 4>& a, std::uint64_t b,
                                bool adds) {
  if constexpr (std::is_same_v<T, f16>) {
    EAVES_PRODUCT("f16.f16");
  } else {
    EAVES_PRODUCT("bf16.bf16");
  }
}

#undef EAVES_PRODUCT
#undef EAVES_FOUR

}  // namespace eaves::cuda
