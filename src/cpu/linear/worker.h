#pragma once

// A worker multiplies a batch of rows of x by a job's rows of the weight.

#include <vector>

#include "cpu/engine/products.h"
#include "cpu/linear/job_rows.h"
#include "cpu/linear/restore.h"
#include "cpu/linear/tiles.h"
#include "cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

inline constexpr int64_t kJobRows = 64;
inline constexpr int64_t kJobTiles = kJobRows / kGroup;
/// A chunk of so many rows of the weight stays in L1 while x passes by.
inline constexpr int kPanelTiles = 2;
inline constexpr int64_t kPanelRows = kPanelTiles * kGroup;

/// How one call reads its weight.
template <class C>
struct Method {
  /// `pairs` allows the product of pairs, for a bf16 x.
  Method(const Weight& weight, bool pairs)
      : direct(choose(weight, pairs)),
        kernels(direct.value_or(dense)),
        columns(weight.columns),
        // The spare vector keeps the rows out of each other's cache sets.
        x_pitch(round_up(columns, kernels.step) + kLanes<C>) {
    if (!direct || !weight.quantized) return;
    const int64_t granule = kernels.step / kernels.granules;
    blocks_per_row = divide_up(weight.columns, weight.block.columns);
    blocks.resize(round_up(weight.columns, kernels.step) / granule);
    for (int64_t i = 0; i < std::ssize(blocks); ++i)
      blocks[i] =
          static_cast<std::int32_t>(std::min(divide(i * granule, weight.block.columns), blocks_per_row - 1));
    for (int lane = 0; lane < kLanes<float>; ++lane)
      lane_blocks[lane] = static_cast<std::int32_t>(divide(8 * lane, weight.block.columns));
    if (!kernels.scales_sums) return;
    if (blocks_per_row > 1)
      span_log2 = std::min(span_log2, std::countr_zero<std::uint64_t>(weight.block.columns));
    for (int64_t column = 0; column < weight.columns; column += int64_t{1} << span_log2)
      span_blocks.push_back(blocks[divide(column, granule)]);
  }

  static std::optional<TileKernels<C>> choose(const Weight& weight, [[maybe_unused]] bool pairs) {
    auto found = kernels_for<C>(weight);
#ifdef EAVES_FOR_AVX512
    if constexpr (std::is_same_v<C, float>) {
      if (const auto paired = found && pairs && multiplies_pairs() ? pair_kernels(weight) : std::nullopt)
        return paired;
    }
#endif
    return found;
  }

  /// Widens a row of x into the decoder's order.
  void arrange(Input row, int64_t stride, C* to) const {
    widen(row, stride, columns, to);
    std::fill(to + columns, to + x_pitch, C{0});
    const int64_t half = kernels.step / kLanes<C> / 2;
    for (int64_t first = 0; kernels.interleaved && first < columns; first += kernels.step) {
      // Each round takes one bit from the bottom of a column's number to the top.
      for (int bit = 1; bit < kernels.vectors; bit *= 2) {
        Vec<C> vectors[8];
        for (int64_t v = 0; v < 2 * half; ++v) vectors[v] = load<C>(to + first + v * kLanes<C>);
        for (int64_t v = 0; v < half; ++v) {
          store(hn::ConcatEven(Tag<C>(), vectors[2 * v + 1], vectors[2 * v]), to + first + v * kLanes<C>);
          store(hn::ConcatOdd(Tag<C>(), vectors[2 * v + 1], vectors[2 * v]),
                to + first + (half + v) * kLanes<C>);
        }
      }
    }
  }

  /// Lifts an arranged row and packs it into pairs. Returns its largest magnitude.
  C pack(C* row) const {
    Vec<C> peak = splat<C>(0);
    for (int64_t i = 0; i < x_pitch - kLanes<C>; i += 2 * kLanes<C>) {
      const Vec<C> first = hn::Mul(load<C>(row + i), splat<C>(kPairLift));
      const Vec<C> second = hn::Mul(load<C>(row + i + kLanes<C>), splat<C>(kPairLift));
      peak = hn::Max(peak, hn::Max(hn::Abs(first), hn::Abs(second)));
      store_pair(first, second, reinterpret_cast<bf16*>(row) + i);
    }
    return hn::ReduceMax(Tag<C>(), peak);
  }

  TileKernels<C> dense = TileKernels<C>::template of<Floats<C>>();
  std::optional<TileKernels<C>> direct;
  TileKernels<C> kernels;
  int64_t columns;
  int64_t x_pitch;
  int64_t blocks_per_row = 0;
  std::vector<std::int32_t> blocks;
  std::int32_t lane_blocks[kLanes<float>] = {};
  int span_log2 = std::countr_zero<std::uint64_t>(kernels.chunk);
  std::vector<std::int32_t> span_blocks;
};

/// One thread's memory for its jobs.
template <class C>
class Worker {
 public:
  Worker(const Method<C>& method, int64_t most_rows)
      : method_(method),
        // Lanes past the end of a row must not find the next row's scale, which may be NaN.
        scale_pitch_(method.blocks_per_row +
                     (method.kernels.interleaved && overhangs(method) ? kLanes<float> : 0)),
        scales_(2 * (kJobRows * scale_pitch_ + kLanes<float>)),
        totals_(most_rows * kPanelRows * kLanes<C>),
        results_(most_rows * kJobRows) {
    for (WeightTile& tile : tiles_) {
      tile.blocks = method.blocks.data();
      tile.lane_blocks = method.lane_blocks;
      tile.span_log2 = method.span_log2;
      tile.span_blocks = method.kernels.scales_sums ? method.span_blocks.data() : nullptr;
    }
  }

  /// Returns kJobRows results for each row of x, with no factor yet.
  C* multiply(const Weight& weight, const JobRows& rows, const C* const* x, int64_t count) {
    weight_ = &weight;
    rows_ = rows;
    if (method_.blocks_per_row > 0) read_scales();
    for (int64_t index = 0; index < kJobTiles && offset_of(index, 0) < rows.count; index += kPanelTiles) {
      fill(totals_.data(), count * kPanelRows * kLanes<C>, C{0});
      for (int t = 0; t < kPanelTiles; ++t) aim(tiles_[t], index + t);
      if (count == 1 && method_.direct) {
        stream_panel(x);
      } else {
        share_panel(index, x, count);
      }
      const C unit = method_.kernels.unit;
      const C* total = totals_.data();
      for (int64_t tile = index; tile < index + kPanelTiles; ++tile) {
        for (int64_t n = 0; n < count; ++n, total += kGroup * kLanes<C>) {
          C sums[kGroup];
          store_sums({load<C>(total), load<C>(total + kLanes<C>), load<C>(total + 2 * kLanes<C>),
                      load<C>(total + 3 * kLanes<C>)},
                     sums);
          for (int k = 0; k < kGroup; ++k) results_.data()[n * kJobRows + offset_of(tile, k)] = sums[k] * unit;
        }
      }
    }
    return results_.data();
  }

 private:
  /// How far ahead to prefetch in each of a tile's streams. On a Zen 5, rows of 960 bf16 were read 3 to 10%
  /// slower with 1024 or 2048.
  static constexpr int64_t kLeadBytes = 1536;
  static constexpr int64_t kPitch = kChunk<C> + kLanes<C>;

  /// Whether the last step has lanes past the row's last block.
  static bool overhangs(const Method<C>& method) {
    return !method.blocks.empty() &&
           method.blocks.back() + method.lane_blocks[kLanes<float> - 1] >= method.blocks_per_row;
  }

  [[nodiscard]] float* zeros() const { return scales_.data() + kJobRows * scale_pitch_ + kLanes<float>; }
  [[nodiscard]] int64_t band_of(int64_t row) const {
    return weight_->block.rows == 1 ? row : divide(row, weight_->block.rows);
  }

  void read_scales() {
    if (scale_pitch_ > method_.blocks_per_row)
      fill(scales_.data(), 2 * (kJobRows * scale_pitch_ + kLanes<float>), 0.0F);
    rows_.for_each_run([&](int64_t offset, int64_t row, int64_t length) {
      const Patch patch{
          band_of(row), 0, {band_of(row + length - 1) + 1 - band_of(row), method_.blocks_per_row}};
      widen_scales(weight_->scales, patch, scales_.data() + offset * scale_pitch_, scale_pitch_);
      if (weight_->zeros.data != nullptr)
        widen(weight_->zeros, patch, zeros() + offset * scale_pitch_, scale_pitch_);
    });
  }

  /// Which of the job's rows is row k of a tile. A weight that is read where it lies has banded jobs, and a
  /// tile takes a row from each run.
  [[nodiscard]] int64_t offset_of(int64_t tile, int k) const {
    return method_.direct ? tile + k * kJobTiles : tile * kGroup + k;
  }

  /// Points a tile at row `index` of each run.
  HWY_INLINE void aim(WeightTile& tile, int64_t index) const {
    const int64_t last = rows_.count - 1;
    const int64_t pitch = row_pitch();
    const std::byte* first = weight_->values.at(rows_.first, 0);
    HWY_UNROLL(4)
    for (int k = 0; k < kGroup; ++k) {
      const auto own = static_cast<std::uint64_t>(std::min(index + k * kJobTiles, last));
      const auto run = static_cast<int64_t>(own / kJobTiles);
      const auto along = static_cast<int64_t>(own % kJobTiles);
      tile.values[k] = first + (run * rows_.spacing + along) * pitch;
      if (method_.blocks_per_row == 0) continue;
      const int64_t start = rows_.first + run * rows_.spacing;
      const int64_t offset = (run * kJobTiles + band_of(start + along) - band_of(start)) * scale_pitch_;
      tile.scales[k] = scales_.data() + offset;
      tile.zeros[k] = zeros() + offset;
    }
  }

  [[nodiscard]] int64_t row_pitch() const { return weight_->values.row_stride * weight_->values.width; }
  [[nodiscard]] int64_t bytes_of(int64_t columns) const {
    return weight_->quantized ? columns >> (codes_per_byte(weight_->code) - 1)
                              : columns * weight_->values.width;
  }

  /// One row of x takes each weight straight from memory.
  void stream_panel(const C* const* x) const {
    const int64_t bytes = weight_->row_bytes();
    const bool along = row_pitch() == bytes || bytes >= 4 * kLeadBytes;
    const int64_t lead = along ? kLeadBytes : (bytes >= kLeadBytes ? 1 : 4) * row_pitch();
    for (int t = 0; t < kPanelTiles; ++t) {
      const Streams ahead{tiles_[t].values[0] + lead, rows_.spacing * row_pitch(),
                          bytes_of(method_.kernels.step)};
      method_.kernels.multiply[0](tiles_[t], 0, weight_->columns, x, 0, ahead,
                                  totals_.data() + t * kGroup * kLanes<C>);
    }
  }

  /// The sets of x take turns at a chunk of the panel, and each prefetches its share of the next panel's.
  void share_panel(int64_t index, const C* const* x, int64_t count) {
    const bool one_set = count <= kWidestSet && method_.kernels.multiply[count - 1] != nullptr;
    const bool expands = !method_.direct || (method_.kernels.expand != nullptr && !one_set);
    const TileKernels<C>& kernels = expands ? method_.dense : method_.kernels;
    const int64_t turns = divide_up(count, kWidestSet);
    // Even sets, since one row alone waits on its own sums.
    const int64_t least_set = divide(count, turns);
    const int64_t pace = divide(bytes_of(kernels.step), turns);
    WeightTile expanded[kPanelTiles] = {tiles_[0], tiles_[1]};
    for (int k = 0; k < kPanelRows; ++k)
      expanded[k / kGroup].values[k % kGroup] = reinterpret_cast<const std::byte*>(panel_ + k * kPitch);
    for (int64_t begin = 0; begin < weight_->columns; begin += kernels.chunk) {
      const int64_t end = std::min(weight_->columns, begin + kernels.chunk);
      if (expands) expand(offset_of(index, 0), begin, end);
      const int64_t share = divide(bytes_of(end - begin), turns);
      int64_t ahead = (method_.direct ? kPanelTiles : kJobRows) * row_pitch() + bytes_of(begin);
      for (int64_t n = 0, turn = 0; turn < turns; ++turn, ahead += share) {
        const int64_t set = least_set + (turn < count - least_set * turns ? 1 : 0);
        for (int t = 0; t < kPanelTiles; ++t) {
          const Streams streams{tiles_[t].values[0] + ahead, rows_.spacing * row_pitch(), pace};
          C* totals = totals_.data() + (t * count + n) * kGroup * kLanes<C>;
          if (expands) {
            const int64_t padded = method_.direct ? round_up(end - begin, method_.kernels.step) : end - begin;
            kernels.multiply[set - 1](expanded[t], 0, padded, x + n, begin, streams, totals);
          } else {
            kernels.multiply[set - 1](tiles_[t], begin, end, x + n, 0, streams, totals);
          }
        }
        n += set;
      }
    }
  }

  void expand(int64_t offset, int64_t begin, int64_t end) {
    if (method_.direct) {
      for (int t = 0; t < kPanelTiles; ++t)
        method_.kernels.expand(tiles_[t], begin, end, panel_ + t * kGroup * kPitch, kPitch);
      return;
    }
    const int64_t rows = std::min(kPanelRows, rows_.count - offset);
    restore(*weight_, {rows_.first + offset, begin, {rows, end - begin}}, panel_, kPitch);
    fill(panel_ + rows * kPitch, (kPanelRows - rows) * kPitch, C{0});
  }

  alignas(kLineBytes) C panel_[kPanelRows * kPitch];
  const Method<C>& method_;
  int64_t scale_pitch_;
  Buffer<float> scales_;
  Buffer<C> totals_;
  Buffer<C> results_;
  const Weight* weight_ = nullptr;
  JobRows rows_{};
  WeightTile tiles_[kPanelTiles] = {};
};

/// For a weight of floats whose columns are dense. Its results are sums of those columns.
template <class C>
class TransposedWorker {
 public:
  static bool suits(const Weight& weight) {
    return !weight.quantized && weight.values.row_stride == 1 && weight.values.column_stride != 1 &&
           weight.rows >= kLanes<C> && compute_type(weight.values.type) == dtype_of<C>;
  }

  /// Long enough to stream, unless the threads would go short. It changes no bit.
  static int64_t job_rows(const Weight& weight) {
    return std::min<int64_t>(1024, round_up(divide_up(weight.rows, thread_count()), kJobRows));
  }

  TransposedWorker(int64_t job_rows, int64_t most_rows)
      : job_rows_(job_rows),
        x_(most_rows * kDepth),
        sums_(most_rows * (job_rows + kLanes<C>)),
        results_(most_rows * job_rows) {}

  /// Returns job_rows results for each row of x.
  C* multiply(const Weight& weight, const JobRows& job, const C* const* x, int64_t count) {
    const int64_t rows = job.count;
    // The spare vector keeps the rows out of each other's cache sets.
    const int64_t pitch = job_rows_ + kLanes<C>;
    fill(results_.data(), count * job_rows_, C{0});
    for (int64_t begin = 0; begin < weight.columns; begin += kDepth) {
      const int64_t depth = std::min(kDepth, weight.columns - begin);
      for (int64_t n = 0; n < count; ++n) std::copy_n(x[n] + begin, depth, x_.data() + n * kDepth);
      fill(sums_.data(), count * pitch, C{0});
      add_rows({weight.values.at(job.first, begin), weight.values.type}, weight.values.column_stride,
               {depth, rows}, x_.data(), sums_.data(), {count, kDepth, pitch, true});
      for (int64_t n = 0; n < count; ++n)
        add_to(results_.data() + n * job_rows_, sums_.data() + n * pitch, rows);
    }
    return results_.data();
  }

 private:
  /// So many columns stay in L2 while the rows of x take turns.
  static constexpr int64_t kDepth = 128;

  int64_t job_rows_;
  Buffer<C> x_;
  Buffer<C> sums_;
  Buffer<C> results_;
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
