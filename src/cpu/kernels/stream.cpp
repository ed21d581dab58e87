// Large transpositions. A core has too few misses in flight to fetch scattered lines at the speed of
// memory. So a few input runs are read side by side, which the hardware prefetches, and the scattered
// output lines are written whole with streaming stores, which fetch nothing.

#include "cpu/kernels/stream.h"

#include <hwy/cache_control.h>

#include "cpu/kernels/grid.h"
#include "cpu/kernels/transpose.h"
#include "cpu/parallel.h"
#include "problem/move.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Output rows written in turn: their pages must stay in the TLB, of 1536 entries on Skylake-SP.
constexpr int64_t kStreamedRows = 1024;
/// The stretch of those rows that one task writes.
constexpr int64_t kStreamedBytes = 4096;

HWY_INLINE HWY_FLATTEN void stream_line(std::byte* to, const std::byte* from) {
  const Tag<std::uint32_t> d;
  HWY_UNROLL(4)
  for (int64_t i = 0; i < kLineBytes; i += kLanes<std::uint8_t>) {
    hn::Stream(detail::load_lanes(d, from + i, Whole{}), d, reinterpret_cast<std::uint32_t*>(to + i));
  }
}

/// Writes a strip of every row of a task, one line's worth at a time.
template <class U>
class StripWriter {
 public:
  static constexpr int64_t kSide = kLineBytes / kBytes<U>;

  StripWriter(const Transposition& whole, bool aligned)
      : whole_(whole), aligned_(aligned), carried_(aligned ? 0 : kStreamedRows * kLineBytes) {}

  void write(const PerArray<2>& plane, int64_t first_row, int64_t first_column, Extent extent) {
    Cursor<2> row(whole_.rows, first_row);
    for (int64_t i = 0; i < extent.rows; ++i, row.step()) {
      targets_[i] =
          whole_.out + plane[MoveProblem::kOut] + row.offsets()[MoveProblem::kOut] + first_column * kBytes<U>;
    }
    const std::byte* in = whole_.in + plane[MoveProblem::kIn] + first_row * kBytes<U>;
    const int64_t last = extent.columns / kSide * kSide - kSide;
    find_sources(in, first_column, upcoming_);
    for (int64_t column = 0; column <= last; column += kSide) {
      std::copy_n(upcoming_, kSide, sources_);
      find_sources(in, first_column + std::min(column + kSide, extent.columns - kSide), upcoming_);
      write_strip(extent.rows, column, aligned_ || column > 0, !aligned_ && (column == 0 || column == last));
    }
    if (last + kSide == extent.columns) return;
    std::copy_n(upcoming_, kSide, sources_);
    write_strip(extent.rows, extent.columns - kSide, false, true);
  }

 private:
  void find_sources(const std::byte* in, int64_t first_column, const std::byte** sources) const {
    Cursor<2> column(whole_.columns, first_column);
    for (int64_t i = 0; i < kSide; ++i, column.step()) sources[i] = in + column.offsets()[MoveProblem::kIn];
  }

  /// Where rows do not start on a line, the line that `streams` ends in this strip and began in the one
  /// before. The ragged ends are covered by the strips that also do ordinary `stores`.
  HWY_NOINLINE void write_strip(int64_t rows, int64_t column, bool streams, bool stores) {
    constexpr int64_t kAhead = 2 * kSide;
    alignas(kLineBytes) std::byte square[kSide][kLineBytes];
    alignas(kLineBytes) std::byte lines[kSquare<U>][2 * kLineBytes];
    for (int64_t next = 0; next < rows; next += kSide) {
      const int64_t row = std::min(next, rows - kSide);
      const bool turns = row + kAhead >= rows;
      const std::byte* const* fetched = turns ? upcoming_ : sources_;
      const int64_t fetched_at = (row + kAhead - (turns ? rows : 0)) * kBytes<U>;
      for (int64_t i = 0; i < kSide; ++i) move_bytes<kLineBytes>(square[i], sources_[i] + row * kBytes<U>);
      for (int64_t part = 0; part < kSide; part += kSquare<U>) {
        for (int64_t lane = 0; lane < kSide; lane += kLanes<U>) {
          transpose_tall<U>([&](int i) { return square[lane + i] + part * kBytes<U>; },
                            [&](int i) { return lines[i] + kLineBytes + lane * kBytes<U>; });
        }
        // The last square may overlap the one before, whose rows must not be carried twice.
        for (int64_t i = std::max<int64_t>(0, next - row - part); i < kSquare<U>; ++i) {
          __builtin_prefetch(fetched[part + i] + fetched_at, 0, 2);
          if (stores) fetch_edge(std::min(row + part + i + 8, rows - 1), column);
          write_line(row + part + i, column, lines[i], streams, stores);
        }
      }
    }
  }

  HWY_INLINE void fetch_edge(int64_t row, int64_t column) const {
    prefetch(targets_[row], column * kBytes<U>);
    prefetch(targets_[row], column * kBytes<U> + kLineBytes - 1);
  }

  HWY_INLINE void write_line(int64_t row, int64_t column, std::byte* pair, bool streams, bool stores) {
    std::byte* to = targets_[row] + column * kBytes<U>;
    const auto skew = static_cast<int64_t>(std::bit_cast<std::uintptr_t>(to) % kLineBytes);
    if (!aligned_) {
      std::byte* carried = carried_.data() + row * kLineBytes;
      if (streams) move_bytes<kLineBytes>(pair, carried);
      move_bytes<kLineBytes>(carried, pair + kLineBytes);
    }
    if (stores) move_bytes<kLineBytes>(to, pair + kLineBytes);
    if (streams) stream_line(to - skew, pair + kLineBytes - skew);
  }

  const Transposition& whole_;
  bool aligned_;
  Buffer<std::byte> carried_;
  std::byte* targets_[kStreamedRows];
  const std::byte* sources_[kSide];
  const std::byte* upcoming_[kSide];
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
  if (whole.rows * element < 8 * kLineBytes || whole.columns * element < (aligned ? 2 : 16) * kLineBytes)
    return false;

  // Even shares, and of the columns whole lines; the last share of those takes the remainder.
  const int64_t row_blocks = divide_up(whole.rows, kStreamedRows);
  const int64_t column_blocks = std::max<int64_t>(1, whole.columns * element / kStreamedBytes);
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
