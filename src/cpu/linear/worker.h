#pragma once

// A worker multiplies a batch of rows of x by a job's rows of the weight.

#include <vector>

#include "cpu/engine/products.h"
#include "cpu/linear/restore.h"
#include "cpu/linear/tiles.h"
#include "cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

inline constexpr int64_t kJobRows = 32;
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
        results_(most_rows * kJobRows) {}

  /// Returns kJobRows results for each row of x, with no factor yet.
  C* multiply(const Weight& weight, int64_t first_row, const C* const* x, int64_t count) {
    weight_ = &weight;
    first_row_ = first_row;
    end_row_ = std::min(weight.rows, first_row + kJobRows);
    if (method_.blocks_per_row > 0) read_scales();
    for (int64_t index = 0; index < kJobTiles && first_row + offset_of(index, 0) < end_row_;
         index += kPanelTiles) {
      fill(totals_.data(), count * kPanelRows * kLanes<C>, C{0});
      const WeightTile tiles[kPanelTiles] = {tile_at(index), tile_at(index + 1)};
      if (count == 1 && method_.direct) {
        stream_panel(tiles, index, x);
      } else {
        share_panel(tiles, index, x, count);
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
  /// How far ahead to prefetch in each of a tile's streams.
  static constexpr int64_t kLeadBytes = kPrefetchBytes / kGroup;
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
    first_band_ = band_of(first_row_);
    const Patch patch{first_band_, 0, {band_of(end_row_ - 1) + 1 - first_band_, method_.blocks_per_row}};
    if (scale_pitch_ > method_.blocks_per_row)
      fill(scales_.data(), 2 * (kJobRows * scale_pitch_ + kLanes<float>), 0.0F);
    widen_scales(weight_->scales, patch, scales_.data(), scale_pitch_);
    if (weight_->zeros.data != nullptr) widen(weight_->zeros, patch, zeros(), scale_pitch_);
  }

  /// Which of the job's rows is row k of a tile. With one from each quarter, tiles read four long streams
  /// however short the rows are: 22 GB/s for 14, with 960 columns of bf16 on one core of a Zen 3.
  [[nodiscard]] int64_t offset_of(int64_t tile, int k) const {
    return method_.direct ? tile + k * kJobTiles : tile * kGroup + k;
  }

  [[nodiscard]] WeightTile tile_at(int64_t index) const {
    WeightTile tile;
    tile.blocks = method_.blocks.data();
    tile.lane_blocks = method_.lane_blocks;
    tile.span_log2 = method_.span_log2;
    tile.span_blocks = method_.kernels.scales_sums ? method_.span_blocks.data() : nullptr;
    for (int k = 0; k < kGroup; ++k) {
      const int64_t row = std::min(first_row_ + offset_of(index, k), end_row_ - 1);
      const int64_t offset = (band_of(row) - first_band_) * scale_pitch_;
      tile.values[k] = weight_->values.at(row, 0);
      tile.scales[k] = scales_.data() + offset;
      tile.zeros[k] = zeros() + offset;
    }
    return tile;
  }

  [[nodiscard]] int64_t row_pitch() const { return weight_->values.row_stride * weight_->values.width; }
  [[nodiscard]] int64_t bytes_of(int64_t columns) const {
    return weight_->quantized ? columns >> (codes_per_byte(weight_->code) - 1)
                              : columns * weight_->values.width;
  }

  /// The bytes from a tile to one that is so many later, which may be in the next job.
  [[nodiscard]] int64_t distance(int64_t index, int64_t tiles) const {
    return (tiles + (index + tiles < kJobTiles ? 0 : kJobRows - kJobTiles)) * row_pitch();
  }

  /// One row of x takes each weight straight from memory.
  void stream_panel(const WeightTile (&tiles)[kPanelTiles], int64_t index, const C* const* x) const {
    const int64_t bytes = weight_->row_bytes();
    for (int t = 0; t < kPanelTiles; ++t) {
      const int64_t lead =
          bytes >= 4 * kLeadBytes ? kLeadBytes : distance(index + t, bytes >= kLeadBytes ? 1 : 4);
      const Streams ahead{tiles[t].values[0] + lead, kJobTiles * row_pitch(), bytes_of(method_.kernels.step)};
      method_.kernels.multiply[0](tiles[t], 0, weight_->columns, x, 0, ahead,
                                  totals_.data() + t * kGroup * kLanes<C>);
    }
  }

  /// The sets of x take turns at a chunk of the panel, and each prefetches its share of the next panel's.
  void share_panel(const WeightTile (&tiles)[kPanelTiles], int64_t index, const C* const* x, int64_t count) {
    const bool expands = !method_.direct || method_.kernels.expand != nullptr;
    const TileKernels<C>& kernels = expands ? method_.dense : method_.kernels;
    const int64_t turns = divide_up(count, kWidestSet);
    // Even sets, since one row alone waits on its own sums.
    const int64_t least_set = divide(count, turns);
    const int64_t pace = divide(bytes_of(kernels.step), turns);
    WeightTile expanded[kPanelTiles] = {tiles[0], tiles[1]};
    for (int k = 0; k < kPanelRows; ++k)
      expanded[k / kGroup].values[k % kGroup] = reinterpret_cast<const std::byte*>(panel_ + k * kPitch);
    for (int64_t begin = 0; begin < weight_->columns; begin += kernels.chunk) {
      const int64_t end = std::min(weight_->columns, begin + kernels.chunk);
      if (expands) expand(tiles, first_row_ + offset_of(index, 0), begin, end);
      const int64_t share = divide(bytes_of(end - begin), turns);
      int64_t ahead = distance(index, kPanelTiles) + bytes_of(begin);
      for (int64_t n = 0, turn = 0; turn < turns; ++turn, ahead += share) {
        const int64_t set = least_set + (turn < count - least_set * turns ? 1 : 0);
        for (int t = 0; t < kPanelTiles; ++t) {
          const Streams streams{tiles[t].values[0] + ahead, offset_of(0, 1) * row_pitch(), pace};
          C* totals = totals_.data() + (t * count + n) * kGroup * kLanes<C>;
          if (expands) {
            const int64_t padded = method_.direct ? round_up(end - begin, method_.kernels.step) : end - begin;
            kernels.multiply[set - 1](expanded[t], 0, padded, x + n, begin, streams, totals);
          } else {
            kernels.multiply[set - 1](tiles[t], begin, end, x + n, 0, streams, totals);
          }
        }
        n += set;
      }
    }
  }

  void expand(const WeightTile (&tiles)[kPanelTiles], int64_t row, int64_t begin, int64_t end) {
    if (method_.direct) {
      for (int t = 0; t < kPanelTiles; ++t)
        method_.kernels.expand(tiles[t], begin, end, panel_ + t * kGroup * kPitch, kPitch);
      return;
    }
    const int64_t rows = std::min(kPanelRows, end_row_ - row);
    restore(*weight_, {row, begin, {rows, end - begin}}, panel_, kPitch);
    fill(panel_ + rows * kPitch, (kPanelRows - rows) * kPitch, C{0});
  }

  alignas(kLineBytes) C panel_[kPanelRows * kPitch];
  const Method<C>& method_;
  int64_t scale_pitch_;
  Buffer<float> scales_;
  Buffer<C> totals_;
  Buffer<C> results_;
  const Weight* weight_ = nullptr;
  int64_t first_row_ = 0;
  int64_t end_row_ = 0;
  int64_t first_band_ = 0;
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
    return std::min<int64_t>(1024, round_up(divide_up(weight.rows, thread_count()), 2 * kJobRows));
  }

  TransposedWorker(int64_t job_rows, int64_t most_rows)
      : job_rows_(job_rows),
        x_(most_rows * kDepth),
        sums_(most_rows * (job_rows + kLanes<C>)),
        results_(most_rows * job_rows) {}

  /// Returns job_rows results for each row of x.
  C* multiply(const Weight& weight, int64_t first_row, const C* const* x, int64_t count) {
    const int64_t rows = std::min(job_rows_, weight.rows - first_row);
    // The spare vector keeps the rows out of each other's cache sets.
    const int64_t pitch = job_rows_ + kLanes<C>;
    fill(results_.data(), count * job_rows_, C{0});
    for (int64_t begin = 0; begin < weight.columns; begin += kDepth) {
      const int64_t depth = std::min(kDepth, weight.columns - begin);
      for (int64_t n = 0; n < count; ++n) std::copy_n(x[n] + begin, depth, x_.data() + n * kDepth);
      fill(sums_.data(), count * pitch, C{0});
      add_rows({weight.values.at(first_row, begin), weight.values.type}, weight.values.column_stride,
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
