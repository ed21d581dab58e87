// Divides in f64, where the quotient of two floats lands on a tie between codes only if it truly is one.
// Rounding it to odd keeps that true in f32.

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
template <class C>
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
  /// Calls in_block(block, values, begin, end) on each run of a row within one block, and after the runs of a
  /// stretch finish(column, count).
  template <class InBlock, class Finish>
  HWY_INLINE void along(int64_t row, const InBlock& in_block, const Finish& finish) const {
    alignas(kLineBytes) C values[kMostRestoredColumns];
    for (int64_t column = 0; column < weight_.columns; column += kMostRestoredColumns) {
      const int64_t count = std::min(kMostRestoredColumns, weight_.columns - column);
      widen(x_, {row, column, {1, count}}, values, count);
      for (int64_t block = divide(column, weight_.block.columns), begin = 0; begin < count; ++block) {
        const int64_t end = std::min(count, (block + 1) * weight_.block.columns - column);
        in_block(block, values, begin, end);
        begin = end;
      }
      finish(column, count);
    }
  }

  /// NaN counts as infinity, since either makes the scale NaN.
  void measure(int64_t row, double* peaks) const {
    const auto in_block = [&](int64_t block, const C* values, int64_t begin, int64_t end) {
      // Magnitudes are ordered like their bits, with NaN last.
      const hn::RebindToSigned<Tag<C>> d;
      auto bits = hn::Zero(d);
      for_each_vector<C>(end - begin, [&](int64_t i, auto lanes) {
        bits = hn::Max(bits, hn::BitCast(d, hn::Abs(load<C>(values + begin + i, lanes))));
      });
      const C peak = std::bit_cast<C>(hn::ReduceMax(d, bits));
      peaks[block] = std::max<double>(peaks[block], peak == peak ? peak : kInfinity<C>);
    };
    along(row, in_block, [](int64_t, int64_t) {});
  }

  void encode(int64_t row, const double* steps) const {
    alignas(kLineBytes) float quotients[kMostRestoredColumns];
    const auto in_block = [&](int64_t block, const C* values, int64_t begin, int64_t end) {
      const Vec<double> step = splat(steps[block]);
      for_each_vector<double>(end - begin, [&](int64_t i, auto lanes) {
        const Vec<double> quotient = hn::Div(load<double>(values + begin + i, lanes), step);
        store(detail::round_to_odd(hn::IfThenZeroElse(hn::IsNaN(quotient), quotient)), quotients + begin + i,
              lanes);
      });
    };
    along(row, in_block, [&](int64_t column, int64_t count) { write(row, column, quotients, count); });
  }

  /// The bits of the nearest code, other than e4m3.
  [[nodiscard]] HWY_INLINE Vec<float> nearest(Vec<float> quotient) const {
    const Vec<float> top = splat<float>(top_of(weight_.code));
    const Vec<float> within = hn::Clamp(quotient, hn::Neg(top), top);
    if (weight_.code == Code::int8) return hn::Round(within);
    if (weight_.code == Code::uint4) return hn::Add(hn::Round(within), splat<float>(kMiddleNibble));
    // e2m1 has steps of a half, then one, then two.
    const Vec<float> size = hn::Abs(within);
    const Vec<float> index =
        hn::Min(hn::Min(hn::Round(hn::Add(size, size)), hn::Add(hn::Round(size), splat(2.0F))),
                hn::Add(hn::Round(hn::Mul(size, splat(0.5F))), splat(4.0F)));
    return hn::Add(index, hn::IfThenElseZero(hn::IsNegative(quotient), splat(8.0F)));
  }

  void write(int64_t row, int64_t column, const float* quotients, int64_t count) const {
    const Plane& codes = weight_.values;
    if (weight_.code == Code::e4m3) {
      narrow(quotients, codes.target(row, column), codes.column_stride, count);
      return;
    }
    alignas(kLineBytes) std::int8_t bytes[kMostRestoredColumns] = {};
    const hn::Rebind<std::int8_t, Tag<float>> narrowed;
    for_each_vector<float>(count, [&](int64_t i, auto lanes) {
      const auto code = hn::ConvertInRangeTo(Tag<std::int32_t>(), nearest(load<float>(quotients + i, lanes)));
      hn::StoreU(hn::DemoteTo(narrowed, code), narrowed, bytes + i);
    });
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
      with_compute_type(x.type, [&]<class C>(std::type_identity<C>) {
        Band<C>(first.moved(offsets), x, band - matrix * bands).quantize();
      });
    }
  };
  // Too few bands share out their rows instead.
  const int64_t count = problem.matrices.count() * bands;
  parallel_for(count, count < thread_count() ? 0 : kQuantizeCost * first.block.rows * first.columns,
               quantize_bands);
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
