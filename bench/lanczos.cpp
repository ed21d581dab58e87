// Times a Lanczos step on eaves and on cuBLAS in device-pointer mode. Both make the same five BLAS calls and
// the same two one-thread launches, eagerly and as a CUDA graph, in alternating batches.

#include "lanczos.h"

#include <cublas_v2.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <functional>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "known_matrix.h"

namespace {

using example::Array;
using example::check;
using example::Coefficient;

constexpr int kSize = 4096;
constexpr int kSteps = 100;
constexpr eaves::Device kGpu = eaves::Device::cuda();

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasGetStatusString(status));
}

template <class T>
constexpr auto for_type(auto for_float, auto for_double) {
  if constexpr (std::is_same_v<T, float>) {
    return for_float;
  } else {
    return for_double;
  }
}

/// example::Lanczos, call for call.
template <class T>
class CublasLanczos {
 public:
  CublasLanczos(const Array& matrix, const std::vector<T>& start, cudaStream_t stream)
      : matrix_(matrix.data<T>()), start_(start, {kSize}, kGpu), stream_(stream) {
    check(cublasCreate(&handle_));
    check(cublasSetStream(handle_, stream));
    check(cublasSetPointerMode(handle_, CUBLAS_POINTER_MODE_DEVICE));
    // With its own workspace, cuBLAS adds no allocation to a captured graph.
    check(cublasSetWorkspace(handle_, workspace_.data<void>(), workspace_.view().size()));
  }
  CublasLanczos(const CublasLanczos&) = delete;
  CublasLanczos& operator=(const CublasLanczos&) = delete;
  ~CublasLanczos() { cublasDestroy(handle_); }

  /// The matrix is symmetric, so either orientation serves.
  void run(cublasOperation_t orientation) const {
    auto* const alpha = alphas_.data<Coefficient<T>>();
    auto* const beta = betas_.data<Coefficient<T>>();
    const T* const zero = constants_.data<T>();
    const T* const one = zero + 1;
    T* v = vectors_.data<T>();
    T* w = v + kSize;
    check(for_type<T>(cublasScopy, cublasDcopy)(handle_, kSize, start_.data<T>(), 1, v, 1));
    normalise(v, beta[0]);
    for (int j = 0; j < kSteps; ++j) {
      check(for_type<T>(cublasSgemv, cublasDgemv)(handle_, orientation, kSize, kSize, one, matrix_, kSize, v, 1,
                                                  j == 0 ? zero : &beta[j].negated, w, 1));
      check(for_type<T>(cublasSdot, cublasDdot)(handle_, kSize, v, 1, w, 1, &alpha[j].value));
      example::fill_in_on_gpu(&alpha[j], stream_);
      check(for_type<T>(cublasSaxpy, cublasDaxpy)(handle_, kSize, &alpha[j].negated, v, 1, w, 1));
      normalise(w, beta[j + 1]);
      std::swap(v, w);
    }
  }

  [[nodiscard]] std::vector<Coefficient<T>> alphas() const {
    std::vector<Coefficient<T>> values(kSteps);
    check(cudaMemcpy(values.data(), alphas_.data<void>(), kSteps * sizeof(Coefficient<T>), cudaMemcpyDefault));
    return values;
  }

 private:
  void normalise(T* vector, Coefficient<T>& norm) const {
    check(for_type<T>(cublasSnrm2, cublasDnrm2)(handle_, kSize, vector, 1, &norm.value));
    example::fill_in_on_gpu(&norm, stream_);
    check(for_type<T>(cublasSscal, cublasDscal)(handle_, kSize, &norm.inverse, vector, 1));
  }

  const T* matrix_;
  Array start_;
  Array vectors_{std::vector<T>(std::size_t{2} * kSize), {2, kSize}, kGpu};
  Array alphas_{eaves::dtype_of<T>, {kSteps, 3}, kGpu};
  Array betas_{eaves::dtype_of<T>, {kSteps + 1, 3}, kGpu};
  Array constants_{std::vector<T>{0, 1}, {2}, kGpu};
  Array workspace_{eaves::DType::bytes1, {32 << 20}, kGpu};
  cudaStream_t stream_;
  cublasHandle_t handle_ = nullptr;
};

using Run = std::function<void()>;

Run as_graph(const Run& run, cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  run();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph));
  check(cudaGraphDestroy(graph));
  return [owner = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy), stream] {
    check(cudaGraphLaunch(owner.get(), stream));
  };
}

/// Prints the median time of a step for eaves and for cuBLAS in each orientation.
void race(eaves::DType type, const char* mode, const std::array<Run, 3>& runs) {
  constexpr int kBatches = 31;
  std::array<std::array<double, kBatches>, 3> times{};
  for (int batch = 0; batch < kBatches; ++batch) {
    for (std::size_t entrant = 0; entrant < runs.size(); ++entrant) {
      const auto start = std::chrono::steady_clock::now();
      runs[entrant]();
      example::wait(kGpu);
      times[entrant][batch] =
          std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
    }
  }
  const auto median = [&](int entrant) {
    std::ranges::sort(times[entrant]);
    return times[entrant][kBatches / 2] / kSteps;
  };
  std::printf("%-8s %-6s %8.2f %10.2f %10.2f %8.2fx\n", std::string(eaves::name_of(type)).c_str(), mode,
              median(0), median(1), median(2), std::min(median(1), median(2)) / median(0));
}

template <class T>
void compare(cudaStream_t stream) {
  constexpr eaves::DType kType = eaves::dtype_of<T>;
  const Array matrix = example::kms_matrix(kSize, 0.99, kType, kGpu);
  std::mt19937 engine(1);  // NOLINT(bugprone-random-generator-seed): every run times the same work
  std::normal_distribution<T> normal;
  std::vector<T> start(kSize);
  std::ranges::generate(start, [&] { return normal(engine); });
  const example::Lanczos<T> ours(matrix.view(), kSteps);
  ours.set_start(start);
  const CublasLanczos<T> theirs(matrix, start, stream);
  const std::array<Run, 3> runs{[&] { ours.run({.stream = stream}); }, [&] { theirs.run(CUBLAS_OP_N); },
                                [&] { theirs.run(CUBLAS_OP_T); }};

  // Rounding drives two Lanczos runs apart once an eigenvalue converges, so only the early steps must agree.
  for (const Run& run : runs) run();
  example::wait(kGpu);
  const std::vector<double> diagonal = ours.result().diagonal;
  const std::vector<Coefficient<T>> expected = theirs.alphas();
  for (int j = 0; j < 10; ++j) {
    const bool agree = std::abs(diagonal[j] - expected[j].value) <= 1e-3 * std::abs(expected[j].value);
    if (!agree) throw std::runtime_error("eaves and cuBLAS disagree");
  }

  race(kType, "eager", runs);
  race(kType, "graph", {as_graph(runs[0], stream), as_graph(runs[1], stream), as_graph(runs[2], stream)});
}

}  // namespace

int main() try {
  const std::vector<std::string> gpus = eaves::system_info().gpus;
  if (gpus.empty()) throw std::runtime_error("this benchmark needs a GPU");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  std::printf("Microseconds for a Lanczos step at n = %d on %s\n%-8s %-6s %8s %10s %10s %9s\n", kSize,
              gpus[0].c_str(), "type", "mode", "eaves", "cuBLAS N", "cuBLAS T", "speed-up");
  compare<float>(stream);
  compare<double>(stream);
  check(cudaStreamDestroy(stream));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_lanczos: %s\n", error.what());
  return 1;
}
