// A call leaves a thread's CUDA context as it found it, and makes none on a GPU that it does not use.

#include <cuda.h>
#include <dlfcn.h>

#include <thread>

#include "native/gpu.h"
#include "support/case.h"

namespace eaves::test {
namespace {

template <class Function, class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  ASSERT_EQ(reinterpret_cast<Function*>(dlsym(library, name))(arguments...), CUDA_SUCCESS) << name;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  call_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent", &context);
  return context;
}

/// A dot product on one GPU, long enough to need scratch, called by a new thread after prepare().
void expect_context_kept(int gpu, const std::function<void()>& prepare) {
  constexpr int64_t kCount = 1 << 20;
  check(cudaSetDevice(gpu));
  const std::shared_ptr<std::byte> memory = target().allocate((kCount + 1) * sizeof(float));
  auto* data = reinterpret_cast<float*>(memory.get());
  const std::vector<float> ones(kCount + 1, 1);
  check(cudaMemcpy(data, ones.data(), (kCount + 1) * sizeof(float), cudaMemcpyDefault));
  std::jthread([&] {
    prepare();
    CUcontext before = current_context();
    const View x(data, {kCount}, Device::cuda(gpu));
    dot(x, x, MutableView(data + kCount, {}, Device::cuda(gpu)));
    EXPECT_EQ(current_context(), before);
  }).join();
  float sum = 0;
  check(cudaMemcpy(&sum, data + kCount, sizeof(float), cudaMemcpyDefault));
  EXPECT_EQ(sum, kCount);
  check(cudaSetDevice(0));
}

TEST(CurrentDevice, AThreadWithNoContextIsLeftWithNone) {
  if (on_cpu()) GTEST_SKIP() << "needs a GPU";
  expect_context_kept(0, [] { EXPECT_EQ(current_context(), nullptr); });
}

TEST(CurrentDevice, AThreadKeepsItsDevice) {
  if (on_cpu()) GTEST_SKIP() << "needs a GPU";
  expect_context_kept(0, [] { check(cudaSetDevice(0)); });
}

TEST(CurrentDevice, AThreadKeepsItsDeviceOverACallOnAnother) {
  if (on_cpu() || system_info().gpus.size() < 2) GTEST_SKIP() << "needs two GPUs";
  expect_context_kept(1, [] { EXPECT_EQ(current_context(), nullptr); });
  expect_context_kept(1, [] { check(cudaSetDevice(0)); });
  expect_context_kept(0, [] { check(cudaSetDevice(1)); });
}

}  // namespace
}  // namespace eaves::test
