#pragma once

// What the softmax kernels share. Each holds a slice of a row in registers, and they differ in how they
// read and write it.

#include "cuda/device/lookahead.cuh"
#include "cuda/device/mask.cuh"
#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/engine/rows/plan.h"
#include "problem/softmax.h"

namespace eaves::cuda {

/// The scores that a thread holds: 128 bytes of registers.
template <class C>
inline constexpr int kHeld = 128 / kWidth<C>;

enum class Stage : std::uint8_t {
  whole,     // reads x and writes the result
  partials,  // reads x and writes each slice's peak and total
  apply,     // reads x and each row's peak and inverse, and writes the result
};

struct SoftmaxTask {
  enum Array : std::uint8_t { kOut, kX, kMask, kLengths, kCausalRow, kPeak, kTotal, kArrays };
  Stage stage;
  SoftmaxForm form;
  Input x;
  Output out;
  Scoring scoring;
  int64_t columns;
  int64_t x_stride;
  int64_t out_stride;
  /// For `partials`, the slice's columns and the strides between slices.
  int64_t tile;
  int64_t peak_stride;
  int64_t total_stride;
  Output peak;
  Output total;

  /// f64 if any array is.
  DType compute;

  [[nodiscard]] constexpr bool writes_rows() const {
    return stage != Stage::partials && form != SoftmaxForm::logsumexp;
  }
};

/// What a kernel is built for. The first two leave out masks and hiding, which cost registers and time.
enum class Mode : std::uint8_t { plain, statistics, general };

struct SoftmaxJob : SoftmaxTask {
  Axes<kArrays> rows;

  [[nodiscard]] Mode mode() const {
    if (stage == Stage::apply || scoring.mask.data != nullptr || scoring.causal ||
        scoring.lengths.data != nullptr)
      return Mode::general;
    return writes_rows() ? Mode::plain : Mode::statistics;
  }
};

template <int MaxAxes>
struct BasicSoftmaxArgs : SoftmaxTask {
  int64_t row_count;
  int slice;
  Divisor slices;
  Extent x_extent;
  RowPlan group;
  Teams teams;
  int rows_per_block = 0;
  int run = 0;
  int64_t rows_ahead;
  int64_t slices_ahead;
  Indexer<kArrays, MaxAxes> rows;

  BasicSoftmaxArgs(const SoftmaxJob& job, int64_t slice_columns)
      : SoftmaxTask(job),
        row_count(job.rows.count()),
        slice(static_cast<int>(slice_columns)),
        slices(std::max<int64_t>(1, ceil_div(job.columns, std::max<int64_t>(1, slice_columns)))),
        x_extent(extent_of(job.x.data, size_of(job.x.type), job.rows, kX, job.columns)),
        group{},
        teams{},

        rows_ahead(lookahead(job.columns * size_of(job.x.type))),
        slices_ahead(rows_ahead > 1 ? 0 : lookahead(slice_columns * size_of(job.x.type))),
        rows(job.rows) {}
};

using SoftmaxArgs = BasicSoftmaxArgs<kMaxAxes>;

/// The plain kernels for contiguous rows take one row axis, which makes them shorter and quicker to launch.
template <Mode M>
using RowArgsFor = BasicSoftmaxArgs<M == Mode::plain ? 1 : kMaxAxes>;

/// A thread's slice. Threads past the last row get an empty one, so that they can join reductions.
struct Slice {
  int64_t row;
  int index;
  bool exists;
  int count;

  Slice() = default;
  EAVES_DEVICE Slice(const auto& args, int64_t row_number, int64_t slice_index)
      : row(row_number < args.row_count ? row_number : 0),
        index(static_cast<int>(slice_index)),
        exists(row_number < args.row_count),
        count(exists ? at_most(args.columns - first_column(args), args.slice) : 0) {}

  [[nodiscard]] EAVES_DEVICE int64_t first_column(const auto& args) const {
    return int64_t{index} * args.slice;
  }

  /// The offset of the first column.
  [[nodiscard]] EAVES_DEVICE int64_t offset(const auto& args, int array, int64_t stride = 1) const {
    return args.rows.offset(row, array) + first_column(args) * stride;
  }

  /// For contiguous rows.
  template <class T>
  EAVES_DEVICE void prefetch_later(const auto& args) const {
    const Slice later(args, row + (args.slices_ahead == 0 ? args.rows_ahead : 0), index + args.slices_ahead);
    prefetch_span(static_cast<const T*>(args.x.data) + later.offset(args, SoftmaxTask::kX), later.count);
  }

  /// The leading columns that `causal` and `lengths` leave visible.
  [[nodiscard]] EAVES_DEVICE int visible(const auto& args) const {
    const Scoring& scoring = args.scoring;
    int seen = count;
    if (scoring.causal) {
      seen = at_most(
          args.rows.offset(row, SoftmaxTask::kCausalRow) + scoring.causal_offset - first_column(args), seen);
    }
    if (scoring.lengths.data != nullptr) {
      const int64_t length = load_index(scoring.lengths, args.rows.offset(row, SoftmaxTask::kLengths));
      seen = at_most(std::max<int64_t>(0, length) - first_column(args), seen);
    }
    return seen;
  }
};

/// Visits the first `used` of K registers, skipping the rest a chunk at a time.
template <int K, int Chunk = 4, class Visit>
EAVES_DEVICE void for_used(int used, Visit visit) {
  constexpr int kChunk = K < Chunk ? K : Chunk;
  static_assert(K % kChunk == 0);
#pragma unroll
  for (int chunk = 0; chunk < K; chunk += kChunk) {
    if (chunk >= used) break;
#pragma unroll
    for (int k = chunk; k < chunk + kChunk; ++k) visit(k);
  }
}

template <int N, class C, std::size_t K>
EAVES_DEVICE Values<C, N> part_of(const std::array<C, K>& scores, int part) {
  Values<C, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = scores[part * N + i];
  return values;
}

template <class C>
EAVES_DEVICE C load_statistic(const Output& array, int64_t offset) {
  return load_as<C>({array.data, array.type}, offset);
}

template <class C>
EAVES_DEVICE void write_statistics(const auto& args, const Slice& slice, const Partial<C>& partial) {
  if (args.stage == Stage::partials) {
    static_cast<C*>(
        args.peak.data)[args.rows.offset(slice.row, SoftmaxTask::kPeak) + slice.index * args.peak_stride] =
        partial.peak;
    static_cast<C*>(
        args.total.data)[args.rows.offset(slice.row, SoftmaxTask::kTotal) + slice.index * args.total_stride] =
        partial.total;
  } else if (slice.index == 0) {
    const C result = std::isinf(partial.peak) ? partial.peak : partial.peak + std::log(partial.total);
    store_as(args.out, args.rows.offset(slice.row, SoftmaxTask::kOut), result);
  }
}

/// Turns scores into results, and tells whether there are any to write. reduce(value, op) joins the
/// threads that share one peak, and combine(partial) joins such sets into the row.
template <Mode M = Mode::general, class C, std::size_t K, class Reduce, class Combine>
EAVES_DEVICE bool normalize(const auto& args, const Slice& slice, bool leader, std::array<C, K>& scores,
                            int used, Reduce reduce, Combine combine) {
  const bool logarithm = M == Mode::statistics || args.form == SoftmaxForm::log_softmax;
  const bool given = M == Mode::general && args.stage == Stage::apply;
  Partial<C> own{-kInfinity<C>, 0};
  C inverse = 0;
  if (given) {
    own.peak = load_statistic<C>(args.peak, args.rows.offset(slice.row, SoftmaxTask::kPeak));
    inverse = load_statistic<C>(args.total, args.rows.offset(slice.row, SoftmaxTask::kTotal));
  } else {
    for_used<K>(used, [&](int k) { own.peak = max_or_nan(own.peak, scores[k]); });
    own.peak = reduce(own.peak, Max{});
  }
  const C shift = shift_for(own.peak);
  if (logarithm) {
    for_used<K>(used, [&](int k) { own.total += fast_exp(scores[k] - shift); });
  } else {
    for_used<K>(used, [&](int k) { own.total += scores[k] = fast_exp(scores[k] - shift); });
  }

  Partial<C> row{own.peak, 0};
  if (given) {
    if (args.form != SoftmaxForm::softmax) row.total = fast_inverse(inverse);
  } else {
    own.total = reduce(own.total, Plus{});
    row = combine(own);
    inverse = row.peak == -kInfinity<C> ? 0 : fast_exp(own.peak - row.peak) * fast_inverse(row.total);
  }
  if (M == Mode::statistics || (M == Mode::general && !args.writes_rows())) {
    if (leader && slice.exists) write_statistics(args, slice, row);
    return false;
  }
  if (logarithm) {
    const C row_shift = shift_for(row.peak);
    const C log_total = row.log_total();
    for_used<K>(used, [&](int k) { scores[k] = scores[k] - row_shift - log_total; });
  } else {
    for_used<K>(used, [&](int k) { scores[k] *= inverse; });
  }
  return true;
}

/// Each of these queues its kernel and returns true if the job's layout and length suit it.
bool try_packs(const SoftmaxJob& job, bool only_if_snug, const Queue& queue);
/// For rows that try_packs() could take if they were shorter.
bool try_long(const SoftmaxJob& job, const Queue& queue);
bool try_staged(const SoftmaxJob& job, const Queue& queue);
bool try_abreast(const SoftmaxJob& job, const Queue& queue);
bool try_elements(const SoftmaxJob& job, const Queue& queue);

/// The columns in a slice of a row that is too long to hold, which try_elements() always accepts.
int64_t split_columns(const SoftmaxJob& job, const DeviceInfo& device);

}  // namespace eaves::cuda
