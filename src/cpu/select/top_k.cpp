#include "cpu/select/shortlist.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

template <class T>
void top_k_rows(const TopKProblem& problem, int64_t begin, int64_t end) {
  using enum TopKProblem::Array;
  const auto& stride = problem.column_stride;
  Shortlist<Compute<T>> shortlist;
  for (Cursor<3> cursor(problem.rows, begin); begin < end; ++begin, cursor.step()) {
    const PerArray<3>& at = cursor.offsets();
    const Input row = advance(problem.x, at[kX]);
    const std::span<Rank> ranks = shortlist.first(problem.k, row, stride[kX], problem.columns);
    std::ranges::sort(ranks, std::greater());
    for (int i = 0; i < problem.k; ++i) {
      const int64_t column = column_of(ranks[i]);
      static_cast<T*>(problem.values)[at[kValues] + i * stride[kValues]] =
          static_cast<const T*>(row.data)[column * stride[kX]];
      problem.indices[at[kIndices] + i * stride[kIndices]] = column;
    }
  }
}

}  // namespace

void run(const TopKProblem& problem) {
  // Listing and sorting one of the k takes about as long as reading so many bytes.
  constexpr int64_t kListedBytes = 512;
  with_float(problem.x.type, [&]<class T>(std::type_identity<T>) {
    parallel_for(problem.rows.count(), problem.columns * kBytes<T> + problem.k * kListedBytes,
                 [&](int64_t begin, int64_t end) { top_k_rows<T>(problem, begin, end); });
  });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
