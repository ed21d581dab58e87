#include "cpu/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "cpu/float_mode.h"
#include "cpu/fork.h"

namespace eaves::cpu {
namespace {

using std::int64_t;

/// Large work is cut into ranges of about this much traffic, so that a slow thread holds up no other.
constexpr double kRangeBytes = 4 << 20;
constexpr int64_t kMaxRangesPerThread = 16;
/// Starting a thread takes about as long as this much traffic.
constexpr double kThreadStartBytes = 1 << 20;

/// A thread's OpenMP pool, as far as we know. It is lost in the child of a fork, where libgomp would wait
/// forever for the parent's threads.
enum class Pool : std::uint8_t { unknown, used, stopped, lost };
thread_local Pool pool = Pool::unknown;
std::atomic<bool> stops_pool = false;

void before_fork() {
  if (stops_pool && pool == Pool::used && omp_pause_resource_all(omp_pause_soft) == 0) pool = Pool::stopped;
}

// Set up at load time, because another library may start the shared pool before our first call.
[[maybe_unused]] const int kForkHook = pthread_atfork(
    before_fork, [] { pool = pool == Pool::stopped ? Pool::used : pool; },
    [] { pool = pool == Pool::stopped ? Pool::used : Pool::lost; });

/// Calls work() on every thread of a team.
template <class Work>
void run_team(double bytes, const Work& work) {
  if (pool == Pool::lost) {
    // A nested team does without the pool, and starts threads of its own.
    const auto threads = static_cast<int>(std::clamp<double>(bytes / kThreadStartBytes, 1, thread_count()));
#pragma omp parallel num_threads(1)
#pragma omp parallel num_threads(threads)
    work();
  } else {
    pool = Pool::used;
    // Always the whole team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel
    work();
  }
}

}  // namespace

void stop_pool_before_forks() { stops_pool = true; }

int thread_count() { return omp_get_max_threads(); }

void run_on_threads(int64_t count, double bytes, RangeFunction function, const void* body) {
  if (omp_in_parallel() != 0 || thread_count() == 1) {
    function(body, 0, count);
    return;
  }
  std::atomic<int64_t> taken = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
  run_team(bytes, [&] {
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
