// A kernel may start while the one ahead of it still writes, so the emulator must catch any access to global
// memory that comes before the thread's wait in begin_kernel().

#include <gtest/gtest.h>

#include "cuda/device/intrinsics.cuh"
#include "cuda/plan/integers.h"
#include "eaves/error.h"
#include "support/target.h"

namespace eaves::cuda {
namespace {

constexpr Grid kGrid{3, 64, kPackBytes};

/// One thread of one block calls access(memory), either before its wait or after it.
template <class Access>
void run_with_access(void* memory, unsigned block, bool early, Access access) {
  const auto thread = [&] {
    const bool chosen = blockIdx.x == block && threadIdx.x == 37;
    if (chosen && early) access(static_cast<uint32_t*>(memory));
    begin_kernel();
    if (chosen && !early) access(static_cast<uint32_t*>(memory));
  };
  emulator::run_grid(kGrid, thread, false);
}

TEST(EarlyAccess, AnAsynchronousCopyIsAnErrorAndTheNextLaunchWorks) {
  const auto memory = test::target().allocate(kPackBytes);
  const auto copy = [](const uint32_t* global) { copy_async(dynamic_shared(), global); };
  for (const unsigned block : {0, 2}) {
    EXPECT_THROW(run_with_access(memory.get(), block, true, copy), DeviceError);
    EXPECT_NO_THROW(run_with_access(memory.get(), block, false, copy));
  }
}

TEST(EarlyAccessDeathTest, ALoadOrAStoreEndsTheProgram) {
#ifndef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "needs EAVES_SANITIZE";
#endif
  const auto array = test::target().allocate(sizeof(uint32_t));
  const Queue queue(Device::cuda(), {});
  const Scratch scratch(queue, sizeof(uint32_t));
  uint32_t loaded = 0;
  const auto write = [](uint32_t* global) { *global = 7; };
  const auto read = [&](const uint32_t* global) { loaded = *global; };
  run_with_access(array.get(), 0, false, write);
  run_with_access(array.get(), 2, false, read);
  EXPECT_EQ(loaded, 7);
  EXPECT_DEATH(run_with_access(array.get(), 0, true, read), "an access before begin_kernel.*READ of size 4");
  EXPECT_DEATH(run_with_access(scratch.as<void>(), 2, true, write), "before begin_kernel.*WRITE of size 4");
}

}  // namespace
}  // namespace eaves::cuda
