// Times libeaves_blas beside another CBLAS, by default OpenBLAS, from 1,000 elements to 100 million:
//   bench_cpu_blas [LIBRARY [ROUTINE]]
// OMP_NUM_THREADS sets the threads of both. Each result is first checked against the peer's.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <exception>
#include <functional>
#include <limits>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr std::array kSizes = {1'000, 10'000, 100'000, 1'000'000, 10'000'000, 100'000'000};
constexpr std::array kRoutines = {"dot", "nrm2", "axpy", "scal", "copy", "gemv_n", "gemv_t"};
constexpr int kColumnMajor = 102;
constexpr int kNoTranspose = 111;
constexpr int kTranspose = 112;

void* open_library(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error("cannot load " + name);
  return library;
}

template <class Function>
Function* find(void* library, const std::string& name) {
  void* symbol = dlsym(library, name.c_str());
  if (symbol == nullptr) throw std::runtime_error("no " + name + " in a library");
  return reinterpret_cast<Function*>(symbol);
}

template <class T>
constexpr const char* kPrefix = sizeof(T) == sizeof(float) ? "s" : "d";

/// One call on n elements, whose result is in y. A matrix is square.
template <class T>
std::function<void()> call_of(void* library, const std::string& routine, int n, const T* x, T* y) {
  const std::string name = std::string("cblas_") + kPrefix<T> + routine.substr(0, 4);
  if (routine == "dot") {
    return [=, dot = find<T(int, const T*, int, const T*, int)>(library, name)] { y[n] = dot(n, x, 1, y, 1); };
  }
  if (routine == "nrm2")
    return [=, nrm2 = find<T(int, const T*, int)>(library, name)] { y[n] = nrm2(n, x, 1); };
  if (routine == "axpy") {
    return [=, axpy = find<void(int, T, const T*, int, T*, int)>(library, name)] { axpy(n, 0.5, x, 1, y, 1); };
  }
  if (routine == "scal") return [=, scal = find<void(int, T, T*, int)>(library, name)] { scal(n, -1, y, 1); };
  if (routine == "copy") {
    return [=, copy = find<void(int, const T*, int, T*, int)>(library, name)] { copy(n, x, 1, y, 1); };
  }
  auto* gemv = find<void(int, int, int, int, T, const T*, int, const T*, int, T, T*, int)>(library, name);
  const int side = static_cast<int>(std::lround(std::sqrt(n)));
  const int form = routine == "gemv_t" ? kTranspose : kNoTranspose;
  return [=] { gemv(kColumnMajor, form, side, side, 1, x, side, x, 1, 0, y, 1); };
}

/// The best of several batches, which each touch a few million elements.
double seconds_per_call(const std::function<void()>& call, int n) {
  const int calls = std::max(1, 2'000'000 / n);
  double best = std::numeric_limits<double>::infinity();
  for (int batch = 0; batch < (n < 10'000'000 ? 12 : 2); ++batch) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) call();
    best =
        std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls);
  }
  return best;
}

template <class T>
void fill(T* values, int n) {
  for (int i = 0; i < n; ++i) values[i] = static_cast<T>(i % 13 - 4) / 8;
}

template <class T>
void check(const std::array<void*, 2>& libraries, const std::string& routine, const T* x) {
  constexpr int kCount = 100'000;
  std::array<std::vector<T>, 2> results;
  for (std::size_t i = 0; i < results.size(); ++i) {
    results[i].resize(kCount + 1);
    fill(results[i].data(), kCount);
    call_of(libraries[i], routine, kCount, x, results[i].data())();
  }
  if (!std::ranges::equal(results[0], results[1],
                          [](T a, T b) { return std::abs(a - b) <= 1e-5 * std::abs(b); })) {
    throw std::runtime_error(routine + ": the libraries disagree");
  }
}

template <class T>
void compare(const std::array<void*, 2>& libraries, const std::string& only) {
  std::vector<T> x(kSizes.back());
  std::vector<T> y(kSizes.back() + 1);
  fill(x.data(), kSizes.back());
  fill(y.data(), kSizes.back());
  for (const std::string routine : kRoutines) {
    if (!routine.starts_with(only)) continue;
    check(libraries, routine, x.data());
    std::array<std::array<double, kSizes.size()>, 2> best{};
    for (std::size_t turn = 0; turn < 12; ++turn) {
      // The other library's threads spin for a while after its last call.
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      for (std::size_t size = 0; size < kSizes.size(); ++size) {
        if (turn >= 4 && kSizes[size] > 1'000'000) continue;
        const double seconds = seconds_per_call(
            call_of(libraries[turn % 2], routine, kSizes[size], x.data(), y.data()), kSizes[size]);
        best[turn % 2][size] = turn < 2 ? seconds : std::min(seconds, best[turn % 2][size]);
      }
    }
    std::printf("%s%-7s", kPrefix<T>, routine.c_str());
    for (std::size_t size = 0; size < kSizes.size(); ++size)
      std::printf(" %10.3f %5.2fx", best[0][size] * 1e6, best[1][size] / best[0][size]);
    std::printf("\n");
    std::fflush(stdout);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string peer = argc > 1 ? argv[1] : "libopenblas.so.0";
  const std::string only = argc > 2 ? argv[2] : "";
  const std::array libraries = {open_library(EAVES_BLAS_LIBRARY), open_library(peer)};
  std::printf("Microseconds per call of eaves, and its speed over %s\nelements", peer.c_str());
  for (const int n : kSizes) std::printf(" %17d", n);
  std::printf("\n");
  compare<float>(libraries, only);
  compare<double>(libraries, only);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
