#include "problem/take.h"

#include <cstring>

#include "cpu/parallel.h"
#include "cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Calls copy(to, from) for the runs from `begin` to `end`.
template <class Copy>
void take_runs(const TakeProblem& problem, int64_t begin, int64_t end, Copy copy) {
  using enum TakeProblem::Array;
  const PerArray<3> step = strides_of(problem.runs, problem.runs.rank - 1);
  const Input indices = problem.indices;
  const int64_t index_bytes = problem.index_bytes;
  for (Cursor<3> cursor(problem.runs, begin); begin < end;) {
    const PerArray<3> at = cursor.offsets();
    const int64_t count = std::min(cursor.run(), end - begin);
    auto* out = static_cast<std::byte*>(problem.out) + at[kOut];
    const auto* x = static_cast<const std::byte*>(problem.x) + at[kX];
    for (int64_t i = 0; i < count; ++i) {
      copy(out + i * step[kOut],
           x + i * step[kX] + index_at(indices, at[kIndices] + i * step[kIndices]) * index_bytes);
    }
    cursor.step(count);
    begin += count;
  }
}

template <int Bytes>
void copy_element(std::byte* to, const std::byte* from) {
  std::memcpy(to, from, Bytes);
}

}  // namespace

void run(const TakeProblem& problem) {
  const int64_t bytes = problem.run_bytes;
  parallel_for(problem.runs.count(), 2 * std::max<int64_t>(bytes, 16), [&](int64_t begin, int64_t end) {
    if (bytes == 1) return take_runs(problem, begin, end, [](auto... ends) { copy_element<1>(ends...); });
    if (bytes == 2) return take_runs(problem, begin, end, [](auto... ends) { copy_element<2>(ends...); });
    if (bytes == 4) return take_runs(problem, begin, end, [](auto... ends) { copy_element<4>(ends...); });
    if (bytes == 8) return take_runs(problem, begin, end, [](auto... ends) { copy_element<8>(ends...); });
    take_runs(problem, begin, end, [bytes](std::byte* to, const std::byte* from) {
      // One long run is shared among the threads too.
      parallel_for(bytes, 2,
                   [=](int64_t first, int64_t last) { std::memcpy(to + first, from + first, last - first); });
    });
  });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
