#include "cuda/plan/device_limits.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "eaves/error.h"
#include "plan/devices.h"

namespace eaves::cuda {
namespace {

// NOLINTBEGIN(concurrency-mt-unsafe): there is one thread
class DeviceLimits : public testing::Test {
 protected:
  static DeviceInfo h100_under(const char* multiprocessors, const char* shared_kb) {
    setenv("EAVES_GPU_MULTIPROCESSORS", multiprocessors, 1);
    setenv("EAVES_GPU_SHARED_KB", shared_kb, 1);
    return limited_by_environment(kH100);
  }

  void TearDown() override { h100_under("", ""); }
};
// NOLINTEND(concurrency-mt-unsafe)

TEST_F(DeviceLimits, GiveAnotherCardsSize) {
  const DeviceInfo device = h100_under("108", "163");
  EXPECT_EQ(device.multiprocessors, kA100.multiprocessors);
  EXPECT_EQ(device.max_shared_bytes, kA100.max_shared_bytes);
}

TEST_F(DeviceLimits, NeverEnlargeTheDevice) {
  for (const char* setting : {"", "1000000000"}) {
    EXPECT_EQ(h100_under(setting, setting).multiprocessors, kH100.multiprocessors);
    EXPECT_EQ(h100_under(setting, setting).max_shared_bytes, kH100.max_shared_bytes);
  }
}

TEST_F(DeviceLimits, RefuseWhatNoCardHas) {
  for (const char* setting : {"0", "-4", "many", "108 ", "1.5", "99999999999"})
    EXPECT_THROW(h100_under(setting, ""), ValueError) << setting;
  EXPECT_THROW(h100_under("", "48"), ValueError);
}

}  // namespace
}  // namespace eaves::cuda
