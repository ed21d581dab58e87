// The emulator must catch the faults that it is there for.

#include <gtest/gtest.h>

#include <array>

#include "cuda/device/intrinsics.cuh"
#include "eaves/error.h"

namespace eaves::cuda {
namespace {

constexpr int kThreads = 64;
constexpr unsigned kAll = ~0U;

/// In how many of the two orders every thread's result is true.
template <class Kernel>
int orders_that_pass(int cluster, Kernel kernel) {
  int passes = 0;
  for (const bool reversed : {false, true}) {
    bool passed = true;
    const auto thread = [&] {
      begin_kernel();
      if (!kernel(reinterpret_cast<unsigned*>(dynamic_shared()))) passed = false;
    };
    emulator::run_grid({cluster, kThreads, kThreads * sizeof(unsigned), cluster}, thread, reversed);
    passes += passed ? 1 : 0;
  }
  return passes;
}

TEST(Emulator, ShowsAMissingBarrier) {
  for (const bool barrier : {true, false}) {
    const auto broadcast = [&](unsigned* shared) {
      if (threadIdx.x == 0) shared[0] = 7;
      if (barrier) __syncthreads();
      return shared[0] == 7;
    };
    EXPECT_EQ(orders_that_pass(1, broadcast), barrier ? 2 : 1);
  }
}

TEST(Emulator, ShowsAMissingWaitForCopies) {
  alignas(16) static constexpr std::array<unsigned, 4> kSource{7, 7, 7, 7};
  for (const bool wait : {true, false}) {
    const auto fetch = [&](unsigned* shared) {
      if (threadIdx.x > 0) return true;
      copy_async(shared, kSource.data());
      commit_copies();
      if (wait) wait_copies();
      return shared[3] == 7;
    };
    EXPECT_EQ(orders_that_pass(1, fetch), wait ? 2 : 0);
  }
}

TEST(Emulator, JoinsTheBlocksOfACluster) {
  const auto pass_on = [](unsigned* shared) {
    cluster_sync();
    in_cluster_block(shared, static_cast<int>(blockIdx.x + 1) % 4)[threadIdx.x] = blockIdx.x;
    cluster_sync();
    return __shfl_xor_sync(kAll, shared[threadIdx.x] + threadIdx.x, 1) ==
           (blockIdx.x + 3) % 4 + (threadIdx.x ^ 1);
  };
  EXPECT_EQ(orders_that_pass(4, pass_on), 2);
}

TEST(Emulator, ReportsADeadlockAndGoesOn) {
  const auto diverge = [](unsigned*) {
    if (threadIdx.x % 2 == 0) __syncthreads();
    return __any_sync(kAll, 1);
  };
  EXPECT_THROW(orders_that_pass(1, diverge), DeviceError);
  const auto leave_early = [](unsigned*) {
    if (threadIdx.x % 2 != 0) __syncthreads();
    return true;
  };
  EXPECT_EQ(orders_that_pass(1, leave_early), 2);
}

}  // namespace
}  // namespace eaves::cuda
