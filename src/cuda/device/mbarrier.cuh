#pragma once

// The wait on an mbarrier, for the headers that hold PTX for sm_90 and later.

#include "cuda/device/intrinsics.cuh"

namespace eaves::cuda {

/// Whose writes a wait makes visible. For the cluster's, it must empty L1.
enum class Writers : std::uint8_t { block, cluster };

/// Waits until the mbarrier at this place in shared memory has ended the phase of this parity.
template <Writers From>
EAVES_DEVICE void wait_mbarrier(std::uint32_t mbarrier, int parity) {
  for (std::uint32_t done = 0; done == 0;) {
    asm volatile(
        "{\n.reg .pred p, far;\nsetp.ne.b32 far, %3, 0;\n"
        "@far mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;\n"
        "@!far mbarrier.try_wait.parity.acquire.cta.shared::cta.b64 p, [%1], %2;\nselp.u32 %0, 1, 0, p;\n}"
        : "=r"(done)
        : "r"(mbarrier), "r"(parity), "n"(From == Writers::cluster ? 1 : 0)
        : "memory");
  }
}

}  // namespace eaves::cuda
