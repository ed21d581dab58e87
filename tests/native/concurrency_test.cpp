// Threads, forks, streams and graph replays, which the emulator does not have.

#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <vector>

#include "support/case.h"

#ifdef EAVES_CUDA
#include "native/gpu.h"
#endif

namespace eaves::test {
namespace {

/// Long enough that a CPU call is threaded and a GPU call needs scratch.
constexpr int kLong = 1 << 21;

float sum_of_squares(const std::vector<float>& x) {
  float sum = 0;
  dot(x, x, MutableView(&sum, {}));
  return sum;
}

TEST(Concurrency, EightThreadsCallAtOnce) {
  if (!on_cpu()) GTEST_SKIP() << "needs the CPU";
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([count = kLong + thread] {
      const std::vector<float> ones(count, 1);
      std::vector<float> out(count);
      for (int round = 0; round < 3; ++round) {
        softmax(ones, out);
        EXPECT_NEAR(out.back() * static_cast<double>(count), 1, 1e-6);
        EXPECT_EQ(sum_of_squares(ones), count);
      }
    });
  }
}

TEST(Concurrency, AForkedChildCanCall) {
  if (!on_cpu()) GTEST_SKIP() << "needs the CPU";
  omp_set_num_threads(2);
  const std::vector<float> ones(kLong, 1);
  ASSERT_EQ(sum_of_squares(ones), kLong);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(60);
    _exit(sum_of_squares(ones) == kLong ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(sum_of_squares(ones), kLong);
}

#ifdef EAVES_CUDA

class Streams : public testing::Test {
 protected:
  void SetUp() override {
    if (on_cpu()) GTEST_SKIP() << "needs a GPU";
  }
};

class DeviceVector {
 public:
  explicit DeviceVector(const std::vector<float>& values)
      : count_(std::ssize(values)), memory_(target().allocate(values.size() * sizeof(float))) {
    write(values);
  }

  [[nodiscard]] MutableView view() const { return {data(), {count_}, Device::cuda()}; }
  [[nodiscard]] MutableView element(int index) const { return {data() + index, {}, Device::cuda()}; }
  void write(const std::vector<float>& values) const {
    target().transfer(data(), values.data(), count_ * sizeof(float));
  }
  [[nodiscard]] std::vector<float> read() const {
    std::vector<float> values(count_);
    target().transfer(values.data(), data(), count_ * sizeof(float));
    return values;
  }

 private:
  [[nodiscard]] float* data() const { return reinterpret_cast<float*>(memory_.get()); }

  int64_t count_;
  std::shared_ptr<std::byte> memory_;
};

TEST_F(Streams, WorkWaitsForItsOwnStream) {
  const DeviceVector x({0, 50});
  const DeviceVector out({0, 0});
  const Stream side = make_stream();
  const auto delay = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(50)); };
  softmax(x.view(), out.view(), {}, {.stream = side.get()});  // loading a kernel may synchronise
  check(cudaLaunchHostFunc(side.get(), delay, nullptr));
  check(cudaMemsetAsync(x.view().data(), 0, 2 * sizeof(float), side.get()));
  softmax(x.view(), out.view(), {}, {.stream = side.get()});
  check(cudaStreamSynchronize(side.get()));
  for (const float probability : out.read()) EXPECT_NEAR(probability, 0.5, 1e-6);
}

TEST_F(Streams, ShareNoScratch) {
  constexpr int kRounds = 20;
  struct Lane {
    DeviceVector x;
    DeviceVector probabilities{std::vector<float>(kLong)};
    DeviceVector norms{std::vector<float>(kRounds)};
    Stream stream = make_stream();
  };
  const std::array lanes{Lane{DeviceVector(std::vector<float>(kLong, 1))},
                         Lane{DeviceVector(std::vector<float>(kLong, 30))}};
  for (int round = 0; round < kRounds; ++round) {
    for (const Lane& lane : lanes) {
      softmax(lane.x.view(), lane.probabilities.view(), {}, {.stream = lane.stream.get()});
      nrm2(lane.probabilities.view(), lane.norms.element(round), {.stream = lane.stream.get()});
    }
  }
  check(cudaDeviceSynchronize());
  for (const Lane& lane : lanes) {
    for (const float norm : lane.norms.read()) EXPECT_NEAR(norm * std::sqrt(kLong), 1, 1e-5);
  }
}

TEST_F(Streams, AReplayReadsTheNewData) {
  const DeviceVector x({3, 4});
  const DeviceVector norm({0});
  const Stream stream = make_stream();
  const Graph graph = capture(
      [&](const Context& context) {
        nrm2(x.view(), norm.element(0), context);
        scal(norm.element(0), x.view(), context);
      },
      stream.get());
  x.write({5, 12});
  check(cudaGraphLaunch(graph.get(), stream.get()));
  check(cudaStreamSynchronize(stream.get()));
  EXPECT_FLOAT_EQ(norm.read()[0], 13);
  EXPECT_FLOAT_EQ(x.read()[1], 156);
}

#endif

}  // namespace
}  // namespace eaves::test
