#include "cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "cpu/backend.h"

namespace eaves::cpu {
namespace {

using std::int64_t;

/// Large work is cut into ranges of about this much traffic, so that a slow thread holds up no other.
constexpr double kRangeBytes = 4 << 20;
constexpr int64_t kMaxRangesPerThread = 16;

// libgomp's child would wait forever for the parent's threads, so they are stopped before a fork. This
// happens at load time because another library may start the shared pool before our first call.
[[maybe_unused]] const int kForkHook =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void run_on_threads(int64_t count, double bytes, RangeFunction function, const void* body) {
  if (omp_in_parallel() != 0 || thread_count() == 1) {
    function(body, 0, count);
    return;
  }
  std::atomic<int64_t> taken = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel
  {
    const int64_t threads = omp_get_num_threads();
    const auto rounds = static_cast<int64_t>(bytes / kRangeBytes) / threads;
    const int64_t ranges = std::min(count, threads * std::clamp<int64_t>(rounds, 1, kMaxRangesPerThread));
    const auto start = [&](int64_t range) { return count / ranges * range + std::min(range, count % ranges); };
    try {
      // A thread's first range is fixed, so a repeated small call finds its data in that core's cache.
      for (int64_t range = omp_get_thread_num(); range < ranges; range = threads + taken++) {
        function(body, start(range), start(range + 1));
        if (ranges <= threads) break;
      }
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace eaves::cpu
