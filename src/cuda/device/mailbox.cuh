#pragma once

// Messages between the blocks of a cluster. As with intrinsics.cuh, the tests have a host version.

#include <bit>

#include "cuda/device/mbarrier.cuh"
#include "cuda/plan/integers.h"

namespace eaves::cuda {

/// Counts the bytes that the blocks of a cluster send to this one, in turns that are numbered from 0. Unlike
/// cluster_sync(), it does not wait for the thread's accesses to global memory. It lies in dynamic shared
/// memory.
class alignas(8) Mailbox {
 public:
  /// By one thread, before the cluster's barrier.
  EAVES_DEVICE void open() {
#if __CUDA_ARCH__ >= 900
    // No loop, because compute-sanitizer sizes its table of barriers by counting these instructions.
    asm volatile(
        "mbarrier.init.shared.b64 [%0], %1;\nmbarrier.init.shared.b64 [%0 + 8], %1;\n"
        "fence.mbarrier_init.release.cluster;" ::"r"(counter(0)),
        "r"(blockDim.x / kWarp)
        : "memory");
#endif
  }

  /// Stores whole words at the same place in block `rank`. A place of an even number is aligned to 8 bytes.
  template <class T>
  EAVES_DEVICE void send([[maybe_unused]] int turn, [[maybe_unused]] void* shared, [[maybe_unused]] int rank,
                         [[maybe_unused]] const T& message) {
#if __CUDA_ARCH__ >= 900
    constexpr int kWords = sizeof(T) / 4;
    const auto words = std::bit_cast<std::array<std::uint32_t, kWords>>(message);
    const std::uint32_t to = in_block(address_of(shared), rank);
    const std::uint32_t box = in_block(counter(turn), rank);
#pragma unroll
    for (int w = 0; w < kWords; w += 2 - kWords % 2) {
      if constexpr (kWords % 2 == 0) {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::"r"(
                to + 4 * w),
            "r"(box), "r"(words[w]), "r"(words[w + 1])
            : "memory");
      } else {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(to + 4 * w),
            "r"(box), "r"(words[w])
            : "memory");
      }
    }
#endif
  }

  /// By every thread of the cluster: waits until this turn's bytes have come, and every warp of the block.
  EAVES_DEVICE void receive([[maybe_unused]] int turn, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    __syncwarp();
    if (threadIdx.x % kWarp == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(counter(turn)),
                   "r"(threadIdx.x == 0 ? bytes : 0)
                   : "memory");
    }
    wait_mbarrier<Writers::cluster>(counter(turn), turn >> 1 & 1);
#endif
  }

 private:
  [[nodiscard]] EAVES_DEVICE std::uint32_t counter(int turn) const { return address_of(&counters_[turn & 1]); }

  static EAVES_DEVICE std::uint32_t in_block(std::uint32_t address, [[maybe_unused]] int rank) {
#if __CUDA_ARCH__ >= 900
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
#endif
    return address;
  }

  /// Two, since a quick block may send the next turn's bytes before a slow one has all of this turn's.
  std::uint64_t counters_[2];
};

}  // namespace eaves::cuda
