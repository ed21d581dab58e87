#include "cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "cpu/backend.h"
#include "cpu/float_mode.h"

namespace eaves::cpu {
namespace {

using std::int64_t;

/// Large work is cut into ranges of about this much traffic, so that a slow thread holds up no other.
constexpr double kRangeBytes = 4 << 20;
constexpr int64_t kMaxRangesPerThread = 16;
/// Starting a thread takes about as long as this much traffic.
constexpr double kThreadStartBytes = 1 << 20;

/// Whether this is the thread that forked, in a child. libgomp would have it wait forever for the parent's
/// pool. Stopping that pool before the fork would cost the parent its threadprivate data.
thread_local bool pool_is_lost = false;
// Set up at load time, because another library may start the shared pool before our first call.
[[maybe_unused]] const int kForkHook = pthread_atfork(nullptr, nullptr, [] { pool_is_lost = true; });

/// Calls work() on every thread of a team.
template <class Work>
void run_team(const Work& work) {
  // Always the whole team: libgomp ends the threads that a smaller one leaves out.
  const int threads = thread_count();
  if (pool_is_lost) {
    // A nested team does without the pool, and starts threads of its own.
#pragma omp parallel num_threads(1)
#pragma omp parallel num_threads(threads)
    work();
  } else {
#pragma omp parallel num_threads(threads)
    work();
  }
}

}  // namespace

int thread_count() { return omp_get_max_threads(); }

void run_on_threads(int64_t count, double bytes, RangeFunction function, const void* body) {
  if (omp_in_parallel() != 0 || thread_count() == 1 ||
      (pool_is_lost && bytes < kThreadStartBytes * thread_count())) {
    function(body, 0, count);
    return;
  }
  std::atomic<int64_t> taken = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
  run_team([&] {
    const DefaultFloatMode mode;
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
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace eaves::cpu
