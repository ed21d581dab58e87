// An OpenMP program that forks with the library loaded. Its threads exist before its first BLAS call.

#include <gtest/gtest.h>
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <vector>

extern "C" float cblas_sdot(int n, const float* x, int incx, const float* y, int incy);

namespace {

int mark = 0;
#pragma omp threadprivate(mark)

TEST(Blas, AForkKeepsThreadprivateDataAndTheChildCanCall) {
  omp_set_num_threads(2);
#pragma omp parallel
  mark = 1 + omp_get_thread_num();
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(60);
    constexpr int kLong = 1 << 21;
    const std::vector<float> ones(kLong, 1);
    _exit(cblas_sdot(kLong, ones.data(), 1, ones.data(), 1) == kLong ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
#pragma omp parallel
  EXPECT_EQ(mark, 1 + omp_get_thread_num());
}

}  // namespace
