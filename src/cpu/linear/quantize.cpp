// In f64, where the quotient of two floats lands on a tie between codes only if it truly is one.

#include <mutex>
#include <vector>

#include "cpu/linear/restore.h"
#include "cpu/parallel.h"
#include "cpu/simd/exp.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// An element takes about as long as moving so many bytes.
constexpr int64_t kQuantizeCost = 16;

/// The rows of one matrix that share their scales.
class Band {
 public:
  Band(const Weight& weight, const Plane& x, int64_t index)
      : weight_(weight), x_(x), index_(index), first_row_(index * weight.block.rows) {}

  void quantize() const {
    const int64_t rows = std::min(weight_.block.rows, weight_.rows - first_row_);
    const int64_t blocks = divide_up(weight_.columns, weight_.block.columns);
    std::vector<double> steps(blocks);
    std::mutex joining;
    parallel_for(rows, kQuantizeCost * weight_.columns, [&](int64_t begin, int64_t end) {
      std::vector<double> peaks(blocks);
      for (int64_t row = begin; row < end; ++row) measure(first_row_ + row, peaks.data());
      const std::scoped_lock lock(joining);
      for (int64_t block = 0; block < blocks; ++block) steps[block] = std::max(steps[block], peaks[block]);
    });
    const auto factor = weight_.factor_as<double>();
    for (int64_t block = 0; block < blocks; ++block) {
      const StoredScale scale = scale_for(steps[block], top_of(weight_.code) * factor, weight_.scales.type);
      static_assert(std::endian::native == std::endian::little);
      std::memcpy(weight_.scales.target(index_, block).data, &scale.bits, weight_.scales.width);
      steps[block] = factor * scale.value;
    }
    parallel_for(rows, kQuantizeCost * weight_.columns, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) encode(first_row_ + row, steps.data());
    });
  }

 private:
  /// Calls in_block(block, values, count) on each run of a row within one block, and after the runs of a
  /// stretch finish(column, values, count).
  template <class InBlock, class Finish>
  HWY_INLINE void along(int64_t row, const InBlock& in_block, const Finish& finish) const {
    alignas(kLineBytes) double values[kMostRestoredColumns];
    for (int64_t column = 0; column < weight_.columns; column += kMostRestoredColumns) {
      const int64_t count = std::min(kMostRestoredColumns, weight_.columns - column);
      widen(x_, {row, column, {1, count}}, values, count);
      for (int64_t block = divide(column, weight_.block.columns), begin = 0; begin < count; ++block) {
        const int64_t end = std::min(count, (block + 1) * weight_.block.columns - column);
        in_block(block, values + begin, end - begin);
        begin = end;
      }
      finish(column, values, count);
    }
  }

  /// NaN counts as infinity, since either makes the scale NaN.
  void measure(int64_t row, double* peaks) const {
    const auto in_block = [&](int64_t block, const double* values, int64_t count) {
      Vec<double> peak = splat(peaks[block]);
      for_each_vector<double>(count, [&](int64_t i, auto lanes) {
        const Vec<double> value = load<double>(values + i, lanes);
        peak = hn::Max(peak, hn::IfThenElse(hn::IsNaN(value), splat(kInfinity<double>), hn::Abs(value)));
      });
      peaks[block] = hn::ReduceMax(Tag<double>(), peak);
    };
    along(row, in_block, [](int64_t, double*, int64_t) {});
  }

  void encode(int64_t row, const double* steps) const {
    const auto in_block = [&](int64_t block, double* values, int64_t count) {
      for_each_vector<double>(count, [&](int64_t i, auto lanes) {
        const Vec<double> quotient = hn::Div(load<double>(values + i, lanes), splat(steps[block]));
        store(hn::IfThenZeroElse(hn::IsNaN(quotient), quotient), values + i, lanes);
      });
    };
    along(row, in_block,
          [&](int64_t column, double* values, int64_t count) { write(row, column, values, count); });
  }

  /// The bits of the nearest code, other than e4m3.
  [[nodiscard]] HWY_INLINE Vec<double> nearest(Vec<double> quotient) const {
    const Vec<double> top = splat<double>(top_of(weight_.code));
    const Vec<double> within = hn::Clamp(quotient, hn::Neg(top), top);
    if (weight_.code == Code::int8) return hn::Round(within);
    if (weight_.code == Code::uint4) return hn::Add(hn::Round(within), splat<double>(kMiddleNibble));
    // e2m1 has steps of a half, then one, then two.
    const Vec<double> size = hn::Abs(within);
    const Vec<double> index =
        hn::Min(hn::Min(hn::Round(hn::Add(size, size)), hn::Add(hn::Round(size), splat(2.0))),
                hn::Add(hn::Round(hn::Mul(size, splat(0.5))), splat(4.0)));
    return hn::Add(index, hn::IfThenElseZero(hn::IsNegative(quotient), splat(8.0)));
  }

  void write(int64_t row, int64_t column, const double* quotients, int64_t count) const {
    const Plane& codes = weight_.values;
    if (weight_.code == Code::e4m3) {
      narrow(quotients, codes.target(row, column), codes.column_stride, count);
      return;
    }
    alignas(kLineBytes) std::int8_t bytes[kMostRestoredColumns] = {};
    const hn::Rebind<std::int32_t, Tag<double>> words;
    const hn::Rebind<std::int8_t, Tag<double>> narrowed;
    for (int64_t i = 0; i < count; i += kLanes<double>) {
      const auto code = hn::DemoteInRangeTo(words, nearest(load<double>(quotients + i)));
      hn::StoreU(hn::DemoteTo(narrowed, code), narrowed, bytes + i);
    }
    const int per_byte = codes_per_byte(weight_.code);
    for (int64_t i = 0; per_byte == 2 && i < count; i += kLanes<std::int8_t>) {
      const auto pairs = detail::load_lanes(Tag<std::uint16_t>(), bytes + i, Whole{});
      const hn::Rebind<std::uint8_t, Tag<std::uint16_t>> packed;
      detail::store_lanes(hn::TruncateTo(packed, hn::Or(pairs, hn::ShiftRight<4>(pairs))), packed,
                          bytes + i / 2, Whole{});
    }
    copy_grid(codes.target(row, column / per_byte).data, {0, codes.column_stride}, bytes, {0, 1},
              {1, count / per_byte}, 1);
  }

  Weight weight_;
  Plane x_;
  int64_t index_;
  int64_t first_row_;
};

}  // namespace

void run(const QuantizeProblem& problem) {
  const Weight& first = problem.weight;
  const int64_t bands = divide_up(first.rows, first.block.rows);
  const auto quantize_bands = [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      const int64_t matrix = divide(band, bands);
      const auto offsets = Cursor(problem.matrices, matrix).offsets();
      const Plane x = problem.dense.moved(offsets[CodingProblem::kDense]);
      Band(first.moved(offsets), x, band - matrix * bands).quantize();
    }
  };
  // Too few bands share out their rows instead.
  const int64_t count = problem.matrices.count() * bands;
  parallel_for(count, count < thread_count() ? 0 : kQuantizeCost * first.block.rows * first.columns,
               quantize_bands);
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
