// What eaves shares with the program on the CPU: its floating-point mode, and its OpenMP threads across a fork.

#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <thread>
#include <vector>

#include "support/case.h"

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

namespace eaves::test {
namespace {

/// Long enough for three threads, even in a forked child.
constexpr int kLong = 1 << 20;

class Guest : public testing::Test {
 protected:
  void SetUp() override {
    if (!on_cpu()) GTEST_SKIP() << "needs the CPU";
    omp_set_num_threads(3);
  }

  void TearDown() override {
#pragma omp parallel num_threads(3)
    std::fesetenv(FE_DFL_ENV);
  }
};

/// With each number of threads, a + b must give `sum` in every element.
void expect_sums(float a, float b, float sum) {
  const std::vector<float> as(kLong, a);
  const std::vector<float> bs(kLong, b);
  for (const int threads : {1, 3}) {
    omp_set_num_threads(threads);
    std::vector<std::uint32_t> bits(kLong);
    add(as, bs, MutableView(static_cast<void*>(bits.data()), DType::f32, {kLong}));
    EXPECT_EQ(std::ranges::count(bits, std::bit_cast<std::uint32_t>(sum)), kLong) << threads << " threads";
  }
}

/// By arithmetic, since on x86 fegetround asks only the x87 unit.
bool rounds_upward() {
  static volatile float tiny = 0x1p-30F;
  return 1 + tiny > 1;
}

TEST_F(Guest, RoundsToNearestAndRestoresEachThreadsMode) {
#pragma omp parallel
  std::fesetround(FE_UPWARD);
  expect_sums(1, 0x1p-30F, 1);
#pragma omp parallel
  EXPECT_TRUE(rounds_upward());
}

#ifdef __x86_64__
TEST_F(Guest, KeepsSubnormalsWhateverThreadFlushesThem) {
  for (const int flushing : {0, 1}) {
#pragma omp parallel
    if (omp_get_thread_num() == flushing) _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    expect_sums(0x1p-140F, 0x1p-140F, 0x1p-139F);
    EXPECT_EQ(_MM_GET_FLUSH_ZERO_MODE(), _MM_FLUSH_ZERO_ON);
  }
}

TEST_F(Guest, SpringsNoTrap) {
  const std::vector<float> x{2e19F};
  std::vector<float> out(1);
  _MM_SET_EXCEPTION_MASK(_MM_MASK_INEXACT | _MM_MASK_DENORM);
  rms_norm(x, std::vector<float>{1}, out);
  EXPECT_EQ(_MM_GET_EXCEPTION_MASK(), _MM_MASK_INEXACT | _MM_MASK_DENORM);
  EXPECT_FLOAT_EQ(out[0], 1);
}
#endif

bool can_call() {
  const std::vector<float> ones(kLong, 1);
  float sum = 0;
  dot(ones, ones, MutableView(&sum, {}));
  return sum == kLong;
}

bool holds_in_child(bool (*check)()) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST_F(Guest, AForkLeavesTheParentsThreadsAlone) {
  static thread_local int mark = 0;
#pragma omp parallel
  mark = 1 + omp_get_thread_num();
  ASSERT_TRUE(can_call());
  EXPECT_TRUE(holds_in_child(can_call));
#pragma omp parallel
  EXPECT_EQ(mark, 1 + omp_get_thread_num());
}

TEST_F(Guest, AChildCanCallAgainFromAnyThreadAndFork) {
  ASSERT_TRUE(can_call());
  EXPECT_TRUE(holds_in_child([] {
    bool called = false;
    std::thread([&] { called = can_call(); }).join();
    return called && can_call() && holds_in_child(can_call) && can_call();
  }));
}

}  // namespace
}  // namespace eaves::test
