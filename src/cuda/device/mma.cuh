#pragma once

// The tensor cores' instructions, and the copies that feed them. Like intrinsics.cuh, this has a host version
// in the tests.
//
// A warp holds an 8x8 matrix in pairs: lane l has row l / 4, columns 2 * (l % 4) and the next.

#include "cuda/device/intrinsics.cuh"

namespace eaves::cuda {

EAVES_DEVICE std::uint32_t address_of(const void* shared) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared));
}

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

/// Counts the bytes that the blocks of a cluster send to this one, a round at a time. Unlike cluster_sync(),
/// it does not wait for the thread's accesses to global memory. It lies in dynamic shared memory.
class alignas(8) Mailbox {
 public:
  /// By one thread, before a cluster_sync().
  EAVES_DEVICE void open() {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1;\nfence.mbarrier_init.release.cluster;" ::"r"(address_of(this))
        : "memory");
#endif
  }

  /// Stores at the same place in block `rank`, whose mailbox counts the bytes.
  EAVES_DEVICE void send([[maybe_unused]] float* shared, [[maybe_unused]] int rank,
                         [[maybe_unused]] float first, [[maybe_unused]] float second) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{\n.reg .b32 to, box;\nmapa.shared::cluster.u32 to, %0, %2;\nmapa.shared::cluster.u32 box, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%3, %4}, [box];\n}" ::"r"(
            address_of(shared)),
        "r"(address_of(this)), "r"(rank), "f"(first), "f"(second)
        : "memory");
#endif
  }

  /// By every thread of the cluster: waits until this round's bytes have come. Other blocks released them, so
  /// the wait must acquire at the cluster's scope; by default it has only the block's.
  EAVES_DEVICE void receive([[maybe_unused]] int bytes, [[maybe_unused]] int round) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes)
                   : "memory");
    }
    for (std::uint32_t done = 0; done == 0;) {
      asm volatile(
          "{\n.reg .pred p;\nmbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;\n"
          "selp.u32 %0, 1, 0, p;\n}"
          : "=r"(done)
          : "r"(address_of(this)), "r"(round & 1)
          : "memory");
    }
#endif
  }

 private:
  [[maybe_unused]] std::uint64_t state_;
};

}  // namespace eaves::cuda
