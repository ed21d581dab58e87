// Large transpositions. A core has too few misses in flight to fetch scattered lines at the speed of
// memory. So a few input runs are read side by side, which the hardware prefetches, and the scattered
// output lines are written whole with streaming stores, which fetch nothing.

#include "cpu/move/stream.h"

#include <hwy/cache_control.h>

#include "cpu/engine/grid.h"
#include "cpu/parallel.h"
#include "cpu/simd/transpose.h"
#include "problem/move.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Output rows written in turn. Their pages should stay in the TLB, of 1536 entries on Skylake-SP, but input
/// runs under 2 KiB cost more than its misses.
constexpr int64_t streamed_rows(int64_t element) { return std::max<int64_t>(1024, 2048 / element); }
/// The stretch of those rows that one task writes.
constexpr int64_t kStreamedBytes = 4096;

HWY_INLINE HWY_FLATTEN void stream_line(std::byte* to, const std::byte* from) {
  const Tag<std::uint32_t> d;
  HWY_UNROLL(4)
  for (int64_t i = 0; i < kLineBytes; i += kLanes<std::uint8_t>) {
    hn::Stream(detail::load_lanes(d, from + i, Whole{}), d, reinterpret_cast<std::uint32_t*>(to + i));
  }
}

/// Fetches `Count` runs to L2, four side by side: as many as the hardware's prefetcher follows well.
template <int64_t Count>
class RunFetcher {
 public:
  static constexpr int kAbreast = 4;

  RunFetcher(const std::byte* const* runs, int64_t bytes)
      : runs_(runs), end_(runs + Count), bytes_(bytes + kLineBytes - 1) {}

  HWY_INLINE void step() {
    if (runs_ == end_) return;
    HWY_UNROLL(4)
    for (int k = 0; k < kAbreast; ++k) prefetch_to_l2(runs_[k] + at_);
    at_ += kLineBytes;
    if (at_ < bytes_) return;
    at_ = 0;
    runs_ += kAbreast;
  }

  HWY_INLINE void finish() {
    while (runs_ != end_) step();
  }

 private:
  const std::byte* const* runs_;
  const std::byte* const* end_;
  int64_t bytes_;
  int64_t at_ = 0;
};

/// Writes a task strip by strip, where a strip is a line or two of every row.
template <class U>
class StripWriter {
 public:
  StripWriter(const Transposition& whole, bool aligned)
      : whole_(whole), aligned_(aligned), carried_(aligned ? 0 : kMostRows * kLineBytes) {}

  void write(const PerArray<2>& plane, int64_t first_row, int64_t first_column, Extent extent) {
    Cursor<2> row(whole_.rows, first_row);
    for (int64_t i = 0; i < extent.rows; ++i, row.step()) {
      targets_[i] =
          whole_.out + plane[MoveProblem::kOut] + row.offsets()[MoveProblem::kOut] + first_column * kBytes<U>;
    }
    const std::byte* in = whole_.in + plane[MoveProblem::kIn] + first_row * kBytes<U>;
    const int64_t last = extent.columns / kWidth * kWidth - kWidth;
    find_sources(in, first_column, upcoming_);
    for (int64_t column = 0; column <= last; column += kWidth) {
      std::copy_n(upcoming_, kWidth, sources_);
      find_sources(in, first_column + std::min(column + kWidth, extent.columns - kWidth), upcoming_);
      write_strip({extent.rows, column * kBytes<U>, aligned_ || column > 0,
                   !aligned_ && (column == 0 || column == last)});
    }
    if (last + kWidth == extent.columns) return;
    std::copy_n(upcoming_, kWidth, sources_);
    write_strip({extent.rows, (extent.columns - kWidth) * kBytes<U>, false, true});
  }

 private:
  static constexpr int64_t kMostRows = streamed_rows(kBytes<U>);
  /// Memory takes two lines together faster, but with narrow elements those need too many sources.
  static constexpr int64_t kSpan = (sizeof(U) >= 4 ? 2 : 1) * kLineBytes;
  static constexpr int64_t kWidth = kSpan / kBytes<U>;
  /// The rows that one line of each source makes, and those that are transposed at once.
  static constexpr int64_t kHeight = kLineBytes / kBytes<U>;
  static constexpr int64_t kBatch = std::max(kSquare<U>, RunFetcher<kWidth>::kAbreast);

  /// Where rows do not start on a line, the first line that `streams` began in the strip before. The ragged
  /// ends are covered by the strips that also do ordinary `stores`.
  struct Strip {
    int64_t rows;
    int64_t offset;
    bool streams;
    bool stores;
  };

  /// Transposed rows from `row + first` on, each after the line before it.
  struct Batch {
    alignas(kLineBytes) std::byte lines[kBatch][kLineBytes + kSpan];
    int64_t row = 0;
    int64_t first = kBatch;
  };

  void find_sources(const std::byte* in, int64_t first_column, const std::byte** sources) const {
    Cursor<2> column(whole_.columns, first_column);
    for (int64_t i = 0; i < kWidth; ++i, column.step()) sources[i] = in + column.offsets()[MoveProblem::kIn];
  }

  HWY_NOINLINE HWY_FLATTEN void write_strip(const Strip strip) {
    RunFetcher<kWidth> fetcher(upcoming_, strip.rows * kBytes<U>);
    alignas(kLineBytes) std::byte square[kWidth][kLineBytes];
    // One batch leaves after the next is made, as a load that spans two recent stores would stall.
    Batch batches[2];
    Batch* made = &batches[0];
    Batch* leaving = &batches[1];
    for (int64_t next = 0; next < strip.rows; next += kHeight) {
      const int64_t row = std::min(next, strip.rows - kHeight);
      for (int64_t i = 0; i < kWidth; ++i) move_bytes<kLineBytes>(square[i], sources_[i] + row * kBytes<U>);
      for (int64_t part = 0; part < kHeight; part += kBatch) {
        for (int64_t low = 0; low < kBatch; low += kSquare<U>) {
          for (int64_t lane = 0; lane < kWidth; lane += kLanes<U>) {
            transpose_tall<U>([&](int i) { return square[lane + i] + (part + low) * kBytes<U>; },
                              [&](int i) { return made->lines[low + i] + kLineBytes + lane * kBytes<U>; });
          }
        }
        made->row = row + part;
        // The last square may overlap the one before, whose rows must not be carried twice.
        made->first = std::clamp<int64_t>(next - made->row, 0, kBatch);
        if (!aligned_) carry(*made);
        send(*leaving, strip, fetcher);
        std::swap(made, leaving);
      }
    }
    send(*leaving, strip, fetcher);
    fetcher.finish();
  }

  HWY_INLINE void carry(Batch& batch) const {
    std::byte* carried = carried_.data() + batch.row * kLineBytes;
    for (int64_t i = batch.first; i < kBatch; ++i) {
      move_bytes<kLineBytes>(batch.lines[i], carried + i * kLineBytes);
      move_bytes<kLineBytes>(carried + i * kLineBytes, batch.lines[i] + kSpan);
    }
  }

  HWY_INLINE void send(const Batch& batch, Strip strip, RunFetcher<kWidth>& fetcher) const {
    constexpr int64_t kRowsAhead = 8;
    const int64_t row = batch.row;
    for (int64_t i = batch.first; i < kBatch; ++i) {
      if (i * (kSpan / kLineBytes) % fetcher.kAbreast == 0) fetcher.step();
      const std::byte* from = batch.lines[i] + kLineBytes;
      std::byte* to = targets_[row + i] + strip.offset;
      if (strip.stores) {
        const std::byte* later = targets_[std::min(row + i + kRowsAhead, strip.rows - 1)] + strip.offset;
        for (int64_t at = 0; at < kSpan; at += kLineBytes) {
          prefetch(later, at);
          move_bytes<kLineBytes>(to + at, from + at);
        }
        prefetch(later, kSpan - 1);
      }
      if (!strip.streams) continue;
      const auto skew = static_cast<int64_t>(std::bit_cast<std::uintptr_t>(to) % kLineBytes);
      HWY_UNROLL(2)
      for (int64_t at = 0; at < kSpan; at += kLineBytes) stream_line(to + at - skew, from + at - skew);
    }
  }

  const Transposition& whole_;
  bool aligned_;
  Buffer<std::byte> carried_;
  std::byte* targets_[kMostRows];
  const std::byte* sources_[kWidth];
  const std::byte* upcoming_[kWidth];
};

bool starts_rows_on_lines(const Transposition& whole) {
  auto bits = std::bit_cast<std::uintptr_t>(whole.out);
  for (const Axes<2>* axes : {&whole.planes, &whole.rows}) {
    for (int axis = 0; axis < axes->rank; ++axis)
      bits |= static_cast<std::uintptr_t>(axes->stride[MoveProblem::kOut][axis]);
  }
  return bits % kLineBytes == 0;
}

}  // namespace

bool stream(const Transposition& transposition) {
  const int64_t element = transposition.element;
  const Extent whole{transposition.rows.count(), transposition.columns.count()};
  const bool aligned = starts_rows_on_lines(transposition);
  if (whole.rows * element < 2 * kLineBytes || whole.columns * element < (aligned ? 2 : 8) * kLineBytes)
    return false;

  // Even shares, and of the columns whole lines; the last share of those takes the remainder.
  const int64_t column_blocks = std::max<int64_t>(1, whole.columns * element / kStreamedBytes);
  int64_t row_blocks = divide_up(whole.rows, streamed_rows(element));
  // A few tasks must come out even among the threads.
  if (transposition.planes.count() * column_blocks < 4 * int64_t{thread_count()})
    row_blocks =
        std::clamp(whole.rows * element / (8 * kLineBytes), row_blocks, round_up(row_blocks, thread_count()));
  const int64_t width = kStreamedBytes / element;
  const int64_t tasks = transposition.planes.count() * row_blocks * column_blocks;
  with_width(element, [&]<class U>(std::type_identity<U>) {
    parallel_for(tasks, 2 * whole.rows / row_blocks * whole.columns / column_blocks * element,
                 [&](int64_t begin, int64_t end) {
                   StripWriter<U> writer(transposition, aligned);
                   for (int64_t task = begin; task < end; ++task) {
                     const int64_t row_block = task / column_blocks % row_blocks;
                     const int64_t row = row_block * whole.rows / row_blocks;
                     const int64_t column = task % column_blocks * width;
                     const Extent extent{
                         (row_block + 1) * whole.rows / row_blocks - row,
                         task % column_blocks == column_blocks - 1 ? whole.columns - column : width};
                     writer.write(Cursor<2>(transposition.planes, task / column_blocks / row_blocks).offsets(),
                                  row, column, extent);
                   }
                   hwy::FlushStream();
                 });
  });
  return true;
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
