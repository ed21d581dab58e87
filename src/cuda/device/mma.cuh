#pragma once

// The tensor cores' instructions, and the copies that feed them. Like intrinsics.cuh, this has a host version
// in the tests.
//
// A warp holds an 8x8 matrix in pairs: lane l has row l / 4, columns 2 * (l % 4) and the next.

#include "cuda/device/intrinsics.cuh"

namespace eaves::cuda {

/// c (16x8) += a (16x16) times the transpose of b (8x16), for f16 or bf16. a is four matrices: top left,
/// bottom left, top right, bottom right. b is left, right; c is top, bottom.
template <class T>
EAVES_DEVICE void multiply_add(std::array<float, 4>& c, const std::array<std::uint32_t, 4>& a,
                               const std::array<std::uint32_t, 2>& b) {
  if constexpr (std::is_same_v<T, f16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

/// Four matrices of 16-bit elements. Lane l points to row l % 8 of matrix l / 8, in shared memory.
template <bool Transpose>
EAVES_DEVICE std::array<std::uint32_t, 4> load_matrices(const void* row) {
  const std::uint32_t address = address_of(row);
  std::array<std::uint32_t, 4> m;
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  }
  return m;
}

/// copy_async() that reads only the first `bytes`, and writes zeros for the rest. L2 fetches the 256
/// bytes around them, which spares the memory a second visit for a neighbour's.
EAVES_DEVICE void copy_async_padded(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address_of(shared)), "l"(global),
               "r"(bytes)
               : "memory");
}

/// copy_async_padded() of what is read once. L2 gives it up first, which made a plain stream 2 to 6% quicker
/// on an H100.
EAVES_DEVICE void stream_async(void* shared, const void* global, int bytes) {
  std::uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  // Before CUDA 13.4, ptxas emits an illegal instruction if it folds a uniform term of the target into a copy
  // that has a policy. It can fold nothing across a minimum.
  const std::uint32_t target = std::min(address_of(shared), 1U << 31);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(target),
               "l"(global), "r"(bytes), "l"(policy)
               : "memory");
}

}  // namespace eaves::cuda
