// linear and expert_linear. The rows of x are widened once and sorted into batches that share a matrix. A job
// multiplies one batch by a few rows of its matrix.

#include <algorithm>
#include <vector>

#include "cpu/linear/restore.h"
#include "cpu/linear/tiles.h"
#include "cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

constexpr int64_t kBatchRows = 64;
/// Rows that are sorted by expert together.
constexpr int64_t kRoutedRows = 2048;
constexpr int64_t kJobRows = 32;
constexpr int64_t kJobTiles = kJobRows / kGroup;
/// A chunk of so many rows of the weight stays in L1 while x passes by.
constexpr int kPanelTiles = 2;
constexpr int64_t kPanelRows = kPanelTiles * kGroup;

template <class C>
struct Row {
  int64_t expert;
  const C* x;
  Output out;
};

/// How one call reads its weight.
template <class C>
struct Method {
  explicit Method(const Weight& weight) : direct(kernels_for<C>(weight)), kernels(direct.value_or(dense)) {
    if (!direct || !weight.quantized) return;
    const int64_t granule = kernels.step() / kernels.granules;
    blocks_per_row = divide_up(weight.columns, weight.block.columns);
    blocks.resize(round_up(weight.columns, kernels.step()) / granule);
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

  TileKernels<C> dense = TileKernels<C>::template of<Floats<C>>();
  std::optional<TileKernels<C>> direct;
  TileKernels<C> kernels;
  int64_t blocks_per_row = 0;
  std::vector<std::int32_t> blocks;
  std::int32_t lane_blocks[kLanes<float>] = {};
  int span_log2 = std::countr_zero<std::uint64_t>(kChunk<C>);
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
      const C* total = totals_.data();
      for (int64_t tile = index; tile < index + kPanelTiles; ++tile) {
        for (int64_t n = 0; n < count; ++n, total += kGroup * kLanes<C>) {
          C sums[kGroup];
          store_sums({load<C>(total), load<C>(total + kLanes<C>), load<C>(total + 2 * kLanes<C>),
                      load<C>(total + 3 * kLanes<C>)},
                     sums);
          for (int k = 0; k < kGroup; ++k) results_.data()[n * kJobRows + offset_of(tile, k)] = sums[k];
        }
      }
    }
    return results_.data();
  }

 private:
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
      const int64_t lead = bytes >= 2 * kPrefetchBytes
                               ? kPrefetchBytes / 2
                               : distance(index + t, bytes >= kPrefetchBytes / 2 ? 1 : 4);
      const Streams ahead{tiles[t].values[0] + lead, kJobTiles * row_pitch(), bytes_of(method_.kernels.step())};
      method_.kernels.multiply[0](tiles[t], 0, weight_->columns, x, 0, ahead,
                                  totals_.data() + t * kGroup * kLanes<C>);
    }
  }

  /// The sets of x take turns at a chunk of the panel, and each prefetches its share of a later one.
  void share_panel(const WeightTile (&tiles)[kPanelTiles], int64_t index, const C* const* x, int64_t count) {
    const bool expands = !method_.direct || method_.kernels.expand != nullptr;
    const TileKernels<C>& kernels = expands ? method_.dense : method_.kernels;
    const int64_t turns = divide_up(count, kWidestSet);
    const int64_t share = divide(bytes_of(kChunk<C>), turns);
    const int64_t pace = divide(bytes_of(kernels.step()), turns);
    WeightTile expanded[kPanelTiles] = {tiles[0], tiles[1]};
    for (int k = 0; k < kPanelRows; ++k)
      expanded[k / kGroup].values[k % kGroup] = reinterpret_cast<const std::byte*>(panel_ + k * kPitch);
    for (int64_t begin = 0; begin < weight_->columns; begin += kChunk<C>) {
      const int64_t end = std::min(weight_->columns, begin + kChunk<C>);
      if (expands) expand(tiles, first_row_ + offset_of(index, 0), begin, end);
      int64_t ahead = end < weight_->columns ? bytes_of(end) : distance(index, kPanelTiles);
      for (int64_t n = 0; n < count; ahead += share) {
        const int order = std::bit_width(static_cast<unsigned>(std::min<int64_t>(count - n, kWidestSet))) - 1;
        for (int t = 0; t < kPanelTiles; ++t) {
          const Streams streams{tiles[t].values[0] + ahead, offset_of(0, 1) * row_pitch(), pace};
          C* totals = totals_.data() + (t * count + n) * kGroup * kLanes<C>;
          if (expands) {
            const int64_t padded = method_.direct ? round_up(end - begin, method_.kernels.step()) : end - begin;
            kernels.multiply[order](expanded[t], 0, padded, x + n, begin, streams, totals);
          } else {
            kernels.multiply[order](tiles[t], begin, end, x + n, 0, streams, totals);
          }
        }
        n += 1 << order;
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

template <class C>
class Product {
  using enum LinearProblem::Array;

 public:
  explicit Product(const LinearProblem& problem)
      : problem_(problem),
        method_(problem.weight),
        outputs_(problem.weight.rows),
        // The spare vector keeps the rows out of each other's cache sets.
        pitch_(round_up(problem.weight.columns, method_.kernels.step()) + kLanes<C>),
        each_(problem.routed ? problem.rows.inner_size() : 1) {}

  void run() const {
    const int64_t tokens = problem_.routed ? problem_.rows.size[0] : problem_.rows.count();
    const int64_t slab =
        problem_.routed ? std::max<int64_t>(1, kRoutedRows / std::max<int64_t>(1, each_)) : kBatchRows;
    for (int64_t token = 0; token < tokens; token += slab) run_slab(token, std::min(slab, tokens - token));
  }

 private:
  void run_slab(int64_t first_token, int64_t tokens) const {
    const int64_t count = tokens * each_;
    const bool shares_x = problem_.routed && problem_.rows.inner_stride(kX) == 0;
    const Buffer<C> x((shares_x ? tokens : count) * pitch_);
    const Buffer<C> unmixed(problem_.mixes ? count * outputs_ : 0);
    std::vector<Row<C>> rows(count);
    parallel_for(tokens, (shares_x ? 1 : each_) * pitch_ * 4 * kBytes<C>, [&](int64_t begin, int64_t end) {
      if (each_ == 0) return;
      Cursor cursor(problem_.rows, (first_token + begin) * each_);
      for (int64_t i = begin * each_; i < end * each_; ++i, cursor.step()) {
        const auto& at = cursor.offsets();
        C* own = x.data() + (shares_x ? divide(i, each_) : i) * pitch_;
        if (!shares_x || cursor.index(1) == 0) arrange(advance(problem_.x, at[kX]), own);
        rows[i] = {problem_.routed ? index_at(problem_.choices, at[kChoice]) : 0, own,
                   problem_.mixes ? Output{unmixed.data() + i * outputs_, dtype_of<C>}
                                  : advance(problem_.out, at[kOut])};
      }
    });
    if (problem_.routed) std::ranges::sort(rows, {}, &Row<C>::expert);
    multiply(rows);
    if (!problem_.mixes) return;
    parallel_for(tokens, each_ * outputs_ * kBytes<C>, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token)
        mix(first_token + token, unmixed.data() + token * each_ * outputs_);
    });
  }

  /// Widens a row of x into the decoder's order.
  void arrange(Input row, C* to) const {
    const int64_t columns = problem_.weight.columns;
    widen(row, problem_.x_stride, columns, to);
    std::fill(to + columns, to + pitch_, C{0});
    const int64_t step = method_.kernels.step();
    for (int64_t first = 0; method_.kernels.interleaved && first < columns; first += step) {
      // Each round takes one bit from the bottom of a column's number to the top.
      const int half = method_.kernels.vectors / 2;
      for (int bit = 1; bit <= half; bit *= 2) {
        Vec<C> vectors[8];
        for (int v = 0; v < 2 * half; ++v) vectors[v] = load<C>(to + first + v * kLanes<C>);
        for (int v = 0; v < half; ++v) {
          store(hn::ConcatEven(Tag<C>(), vectors[2 * v + 1], vectors[2 * v]), to + first + v * kLanes<C>);
          store(hn::ConcatOdd(Tag<C>(), vectors[2 * v + 1], vectors[2 * v]),
                to + first + (half + v) * kLanes<C>);
        }
      }
    }
  }

  void multiply(const std::vector<Row<C>>& rows) const {
    std::vector<int64_t> starts;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      if (i == 0 || rows[i].expert != rows[i - 1].expert || i - starts.back() == kBatchRows)
        starts.push_back(i);
    }
    const int64_t batches = std::ssize(starts);
    if (batches == 0) return;
    starts.push_back(std::ssize(rows));
    const int64_t jobs = divide_up(outputs_, kJobRows);
    const int64_t turns = divide_up(std::ssize(rows), batches * kWidestSet);
    const int64_t cost =
        kJobRows * (1 + std::max(problem_.weight.row_bytes(), problem_.weight.columns)) * turns;
    parallel_for(batches * jobs, cost, [&](int64_t begin, int64_t end) {
      Worker<C> worker(method_, std::min(kBatchRows, std::ssize(rows)));
      for (int64_t job = begin; job < end; ++job) {
        const int64_t batch = divide(job, jobs);
        run_job(worker, &rows[starts[batch]], starts[batch + 1] - starts[batch],
                (job - batch * jobs) * kJobRows);
      }
    });
  }

  void run_job(Worker<C>& worker, const Row<C>* rows, int64_t count, int64_t first) const {
    const int64_t expert = rows->expert;
    const int64_t outputs = std::min(kJobRows, outputs_ - first);
    const int64_t stride = problem_.mixes ? 1 : problem_.out_stride;
    alignas(kLineBytes) C bias[kJobRows] = {};
    if (expert < 0) {
      for (int64_t n = 0; n < count; ++n) narrow(bias, advance(rows[n].out, first * stride), stride, outputs);
      return;
    }
    const Weight weight = problem_.weight.of_expert(expert, problem_.expert_strides);
    const C* x[kBatchRows];
    for (int64_t n = 0; n < count; ++n) x[n] = rows[n].x;
    C* results = worker.multiply(weight, first, x, count);
    if (problem_.bias.data != nullptr) widen(problem_.bias, {expert, first, {1, outputs}}, bias, kJobRows);
    const Vec<C> factor = splat(weight.factor_as<C>());
    for (int64_t n = 0; n < count; ++n, results += kJobRows) {
      for (int64_t i = 0; i < outputs; i += kLanes<C>) {
        const Vec<C> sum = hn::Mul(load<C>(results + i), splat(method_.kernels.unit));
        store(hn::MulAdd(sum, factor, load<C>(bias + i)), results + i);
      }
      narrow(results, advance(rows[n].out, first * stride), stride, outputs);
    }
  }

  void mix(int64_t token, const C* unmixed) const {
    const auto& stride = problem_.rows.stride;
    const Buffer<C> sums(outputs_);
    const Buffer<C> shares(each_);
    fill(sums.data(), outputs_, C{0});
    widen(advance(problem_.mix, token * stride[kMix][0]), stride[kMix][1], each_, shares.data());
    for (int64_t choice = 0; choice < each_; ++choice) {
      if (index_at(problem_.choices, token * stride[kChoice][0] + choice * stride[kChoice][1]) < 0) continue;
      add_scaled(sums.data(), shares.data()[choice], unmixed + choice * outputs_, outputs_);
    }
    narrow(sums.data(), advance(problem_.out, token * stride[kOut][0]), problem_.out_stride, outputs_);
  }

  const LinearProblem& problem_;
  Method<C> method_;
  int64_t outputs_;
  int64_t pitch_;
  /// The rows of one token.
  int64_t each_;
};

}  // namespace

void run(const LinearProblem& problem) {
  with_type<float, double>(compute_type(problem.x.type, problem.out.type),
                           [&]<class C>(std::type_identity<C>) { Product<C>(problem).run(); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
