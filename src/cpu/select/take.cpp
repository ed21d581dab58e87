#include "problem/take.h"

#include <cstring>

#include "cpu/engine/grid.h"
#include "cpu/parallel.h"
#include "cpu/simd/transpose.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

using enum TakeProblem::Array;

/// Calls copy(to, from) for the runs from `begin` to `end`.
template <class Copy>
void take_runs(const TakeProblem& problem, int64_t begin, int64_t end, Copy copy) {
  // No prefetcher can follow the indices.
  constexpr int64_t kRunsAhead = 16;
  const PerArray<3> step = strides_of(problem.runs, problem.runs.rank - 1);
  const Input indices = problem.indices;
  const int64_t index_bytes = problem.index_bytes;
  const int64_t last_byte = std::min(problem.run_bytes - 1, kLineBytes);
  for (Cursor<3> cursor(problem.runs, begin); begin < end;) {
    const PerArray<3> at = cursor.offsets();
    const int64_t count = std::min(cursor.run(), end - begin);
    auto* out = static_cast<std::byte*>(problem.out) + at[kOut];
    const auto source = [&, x = static_cast<const std::byte*>(problem.x) + at[kX]](int64_t i) {
      return x + i * step[kX] + index_at(indices, at[kIndices] + i * step[kIndices]) * index_bytes;
    };
    for (int64_t i = 0; i < count; ++i) {
      if (last_byte >= 8 && i + kRunsAhead < count) {
        prefetch(source(i + kRunsAhead), 0);
        prefetch(source(i + kRunsAhead), last_byte);
      }
      copy(out + i * step[kOut], source(i));
    }
    cursor.step(count);
    begin += count;
  }
}

/// Whether the last two axes are the indices and the columns, of an x whose rows are neighbours.
bool is_transposed(const TakeProblem& problem) {
  const Axes<3>& runs = problem.runs;
  return runs.rank >= 2 && runs.inner_stride(kIndices) == 0 && runs.stride[kX][runs.rank - 2] == 0 &&
         runs.inner_stride(kOut) == problem.run_bytes &&
         runs.stride[kOut][runs.rank - 2] % problem.run_bytes == 0 &&
         Strides{problem.index_bytes, runs.inner_stride(kX)}.transposed();
}

/// Gathers down a few columns, which stay in cache for all the indices, and transposes what it gathered.
template <class U>
void take_transposed(const TakeProblem& problem) {
  constexpr Extent kTile{256, kLineBytes / kBytes<U>};
  const int last = problem.runs.rank - 1;
  const Extent whole{problem.runs.size[last - 1], problem.runs.size[last]};
  const PerArray<3> row_step = strides_of(problem.runs, last - 1);
  const int64_t column_step = problem.runs.inner_stride(kX);
  Axes<3> tiles = problem.runs;
  cut_into_blocks(tiles, last - 1, kTile.rows);
  cut_into_blocks(tiles, last, kTile.columns);
  swap_axes(tiles, last - 1, last);
  parallel_for(
      tiles.count(), 8 * std::min(kTile.rows, whole.rows) * kLineBytes, [&](int64_t begin, int64_t end) {
        alignas(kLineBytes) U gathered[kTile.columns][kTile.rows];
        int64_t offsets[kTile.rows];
        for (Cursor<3> tile(tiles, begin); begin < end; ++begin, tile.step()) {
          const PerArray<3> at = tile.offsets();
          const Extent extent{std::min(kTile.rows, whole.rows - tile.index(last) * kTile.rows),
                              std::min(kTile.columns, whole.columns - tile.index(last - 1) * kTile.columns)};
          for (int64_t row = 0; row < extent.rows; ++row)
            offsets[row] =
                index_at(problem.indices, at[kIndices] + row * row_step[kIndices]) * problem.index_bytes;
          for (int64_t column = 0; column < extent.columns; ++column) {
            const auto* x = static_cast<const std::byte*>(problem.x) + at[kX] + column * column_step;
            HWY_UNROLL(4)
            for (int64_t row = 0; row < extent.rows; ++row)
              std::memcpy(&gathered[column][row], x + offsets[row], sizeof(U));
          }
          copy_grid(advanced(problem.out, at[kOut]), {row_step[kOut] / kBytes<U>, 1}, gathered, {1, kTile.rows},
                    extent, kBytes<U>);
        }
      });
}

template <class U>
void take_elements(const TakeProblem& problem) {
  if (is_transposed(problem)) return take_transposed<U>(problem);
  parallel_for(problem.runs.count(), 32, [&](int64_t begin, int64_t end) {
    take_runs(problem, begin, end,
              [](std::byte* to, const std::byte* from) { std::memcpy(to, from, sizeof(U)); });
  });
}

}  // namespace

void run(const TakeProblem& problem) {
  const int64_t bytes = problem.run_bytes;
  if (bytes == 1 || bytes == 2 || bytes == 4 || bytes == 8)
    return with_width(bytes, [&]<class U>(std::type_identity<U>) { take_elements<U>(problem); });
  parallel_for(problem.runs.count(), 2 * std::max<int64_t>(bytes, 16), [&](int64_t begin, int64_t end) {
    take_runs(problem, begin, end, [bytes](std::byte* to, const std::byte* from) {
      // One long run is shared among the threads too.
      parallel_for(bytes, 2,
                   [=](int64_t first, int64_t last) { std::memcpy(to + first, from + first, last - first); });
    });
  });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
