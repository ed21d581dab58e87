// The log-determinant of a dense positive definite matrix by stochastic Lanczos quadrature, beside the exact
// value. lanczos_batch.h and lanczos.h hold the calls to eaves, and quadrature.cpp the estimate.

#include <charconv>
#include <chrono>
#include <cstdio>
#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "known_matrix.h"
#include "quadrature.h"

namespace {

constexpr const char* kUsage =
    "usage: logdet [cpu|cuda] [TYPE] [N] [PROBES] [STEPS]\n"
    "  TYPE is float8_e4m3fn, float8_e5m2, float16, bfloat16, float32 or float64\n"
    "  by default: the best device, float32, N = 4096, 16 probes, 20 steps\n";

eaves::Device parse_device(std::string_view word) {
  if (word == "cpu") return eaves::Device::cpu();
  if (word != "cuda") throw std::invalid_argument("unknown device " + std::string(word));
  if (!example::is_gpu(example::best_device())) throw std::invalid_argument("this build finds no GPU");
  return eaves::Device::cuda();
}

eaves::DType parse_type(std::string_view word) {
  using enum eaves::DType;
  for (const eaves::DType type : {e4m3, e5m2, f16, bf16, f32, f64}) {
    if (eaves::name_of(type) == word) return type;
  }
  throw std::invalid_argument("unknown type " + std::string(word));
}

int parse_count(std::string_view word) {
  constexpr int kLargest = 1 << 20;
  int count = 0;
  const char* const end = std::from_chars(word.data(), word.data() + word.size(), count).ptr;
  if (end != word.data() + word.size() || count < 2 || count > kLargest) {
    throw std::invalid_argument("expected a count from 2 to 2^20, got " + std::string(word));
  }
  return count;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  if (words.size() > 5) throw std::invalid_argument("too many arguments");
  const auto word = [&](std::size_t place, std::string_view otherwise) {
    return place < words.size() ? words[place] : otherwise;
  };
  const eaves::Device device = words.empty() ? example::best_device() : parse_device(words[0]);
  const eaves::DType type = parse_type(word(1, "float32"));
  const int n = parse_count(word(2, "4096"));
  const int probes = parse_count(word(3, "16"));
  const int steps = parse_count(word(4, "20"));

  constexpr double kRho = 0.5;
  const example::Array matrix = example::kms_matrix(n, kRho, type, device);
  const auto start = std::chrono::steady_clock::now();
  const example::Estimate estimate = example::log_determinant(matrix.view(), probes, steps, /*seed=*/1);
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;

  std::printf("%d x %d %s on the %s, %d probes of %d steps: %.1f ms\n", n, n,
              std::string(eaves::name_of(type)).c_str(), example::is_gpu(device) ? "GPU" : "CPU", probes, steps,
              time.count());
  std::printf("estimate %.2f +- %.2f\nexact    %.2f\n", estimate.value, estimate.standard_error,
              example::kms_log_determinant(n, kRho));
  return 0;
} catch (const std::invalid_argument& error) {
  std::fprintf(stderr, "logdet: %s\n%s", error.what(), kUsage);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "logdet: %s\n", error.what());
  return 1;
}
