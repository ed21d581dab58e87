#pragma once

// From sm_90 on, one instruction copies a span of aligned 16-byte packs between global and shared memory. As
// with intrinsics.cuh, the tests have a host version.

#include "cuda/device/mbarrier.cuh"

namespace eaves::cuda {

/// A block's loads, which it waits for once. It lies in shared memory.
class alignas(8) BulkLoads {
 public:
  /// By one thread, before a barrier.
  EAVES_DEVICE void open() {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1;\nfence.mbarrier_init.release.cluster;" ::"r"(address_of(this))
        : "memory");
#endif
  }

  EAVES_DEVICE void start([[maybe_unused]] void* shared, [[maybe_unused]] const void* global,
                          [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "mbarrier.expect_tx.shared.b64 [%0], %3;\n"
#if __CUDA_ARCH__ >= 1000
        // CUDA 12.4 lacks this form, and on sm_120 the other calls a routine of the driver.
        "cp.async.bulk.shared::cta"
#else
        "cp.async.bulk.shared::cluster"
#endif
        ".global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(address_of(this)),
        "r"(address_of(shared)), "l"(global), "r"(bytes)
        : "memory");
#endif
  }

  /// By every thread, after a barrier that follows the last start().
  EAVES_DEVICE void wait() {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
    wait_mbarrier<Writers::block>(address_of(this), 0);
#endif
  }

 private:
  [[maybe_unused]] std::uint64_t counter_;
};

/// Lets store_bulk() see this thread's writes to shared memory, once a barrier has followed.
EAVES_DEVICE void offer_to_bulk_stores() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

EAVES_DEVICE void store_bulk([[maybe_unused]] void* global, [[maybe_unused]] const void* shared,
                             [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(address_of(shared)), "r"(bytes)
               : "memory");
#endif
}

/// Waits until this thread's stores have read their shared memory, as it must before it ends.
EAVES_DEVICE void finish_bulk_stores() {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
#endif
}

}  // namespace eaves::cuda
