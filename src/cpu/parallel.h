#pragma once

#include <cstdint>

namespace eaves::cpu {

/// Waking the other threads takes about 4 microseconds (Skylake-SP, libgomp): as long as they save on
/// this much traffic from L2.
inline constexpr std::int64_t kParallelBytes = std::int64_t{384} << 10;

int thread_count();

using RangeFunction = void (*)(const void* body, std::int64_t begin, std::int64_t end);

void run_on_threads(std::int64_t count, double bytes, RangeFunction function, const void* body);

/// Calls body(begin, end) on ranges that cover [0, count), where an item takes as long as moving
/// `item_bytes`. The ranges vary with the threads, so no result may depend on where they end.
/// A nested call is serial. The first exception is rethrown once every thread has stopped.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t item_bytes, const Body& body) {
  const RangeFunction function = [](const void* erased, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Body*>(erased))(begin, end);
  };
  const double bytes = static_cast<double>(count) * static_cast<double>(item_bytes);
  if (count > 1 && bytes >= kParallelBytes) {
    run_on_threads(count, bytes, function, &body);
  } else if (count > 0) {
    function(&body, 0, count);
  }
}

}  // namespace eaves::cpu
