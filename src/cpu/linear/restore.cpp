#include "cpu/linear/restore.h"

#include "cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Gives each code a byte: uint4 as it is, and e2m1 as the e4m3 of the same value.
template <class C>
void widen_nibbles(const Weight& weight, int64_t row, int64_t column, int64_t count, C* to) {
  alignas(16) static constexpr std::uint8_t kAsE4m3[16] = {0x00, 0x30, 0x38, 0x3C, 0x40, 0x44, 0x48, 0x4C,
                                                           0x80, 0xB0, 0xB8, 0xBC, 0xC0, 0xC4, 0xC8, 0xCC};
  const Tag<std::uint8_t> d;
  const bool is_float = weight.code == Code::e2m1;
  const auto table = hn::LoadDup128(d, kAsE4m3);
  std::byte gathered[kMostRestoredColumns / 2];
  const std::byte* packed = weight.values.at(row, column / 2);
  if (weight.values.column_stride != 1) {
    copy_runs(gathered, 1, packed, weight.values.column_stride, count / 2, 1);
    packed = gathered;
  }
  alignas(kLineBytes) std::uint8_t bytes[kMostRestoredColumns];
  for_each_vector<std::uint8_t>(count / 2, [&](int64_t i, auto lanes) {
    const auto pairs = detail::load_lanes(d, packed + i, lanes);
    const auto even = hn::And(pairs, hn::Set(d, 15));
    const auto odd = hn::ShiftRight<4>(pairs);
    hn::StoreInterleaved2(is_float ? hn::TableLookupBytes(table, even) : even,
                          is_float ? hn::TableLookupBytes(table, odd) : odd, d, bytes + 2 * i);
  });
  widen(Input{bytes, is_float ? DType::e4m3 : DType::u8}, 1, count, to);
}

template <class C>
void scale_row(const Weight& weight, int64_t row, int64_t column, int64_t count, C* values) {
  const int64_t width = weight.block.columns;
  const int64_t first = divide(column, width);
  const Patch blocks{divide(row, weight.block.rows), first, {1, divide(column + count - 1, width) + 1 - first}};
  alignas(kLineBytes) float scales[kMostRestoredColumns];
  widen_scales(weight.scales, blocks, scales, blocks.extent.columns);
  const int usual_zero = weight.code == Code::uint4 ? kMiddleNibble : 0;
  for (int64_t block = 0, begin = 0; begin < count; ++block) {
    const int64_t end = std::min(count, (first + block + 1) * width - column);
    const int zero = weight.zeros.data == nullptr
                         ? usual_zero
                         : std::to_integer<int>(*weight.zeros.at(blocks.row, first + block));
    for_each_vector<C>(end - begin, [&](int64_t i, auto lanes) {
      const Vec<C> centred = hn::Sub(load<C>(values + begin + i, lanes), splat<C>(zero));
      store(hn::Mul(centred, splat<C>(scales[block])), values + begin + i, lanes);
    });
    begin = end;
  }
}

template <class C>
void dequantize_as(const DequantizeProblem& problem) {
  const int64_t rows = problem.weight.rows;
  const int64_t columns = problem.weight.columns;
  parallel_for(problem.matrices.count() * rows, 4 * columns, [&](int64_t begin, int64_t end) {
    alignas(kLineBytes) C values[kMostRestoredColumns];
    for (int64_t line = begin; line < end; ++line) {
      const int64_t matrix = divide(line, rows);
      const int64_t row = line - matrix * rows;
      const auto offsets = Cursor(problem.matrices, matrix).offsets();
      const Weight weight = problem.weight.moved(offsets);
      const Plane out = problem.dense.moved(offsets[CodingProblem::kDense]);
      for (int64_t column = 0; column < columns; column += kMostRestoredColumns) {
        const int64_t count = std::min(kMostRestoredColumns, columns - column);
        restore(weight, {row, column, {1, count}}, values, kMostRestoredColumns);
        if (const C factor = weight.factor_as<C>(); factor != 1) scale_by(values, factor, count);
        narrow(values, out.target(row, column), out.column_stride, count);
      }
    }
  });
}

}  // namespace

void widen_scales(const Plane& scales, Patch patch, float* to, int64_t pitch) {
  widen(scales, patch, to, pitch);
  if (scales.type != DType::u8) return;
  const Tag<std::int32_t> d;
  for (int64_t i = 0; i < (patch.extent.rows - 1) * pitch + patch.extent.columns; i += kLanes<float>) {
    // As in e8m0_value.
    const auto bits = hn::ConvertInRangeTo(d, load<float>(to + i));
    const auto at_an_end = hn::Eq(hn::And(hn::Add(bits, hn::Set(d, 1)), hn::Set(d, 0xFE)), hn::Zero(d));
    const auto value = hn::Or(hn::ShiftLeft<23>(bits), hn::IfThenElseZero(at_an_end, hn::Set(d, 1 << 22)));
    store(hn::BitCast(Tag<float>(), value), to + i);
  }
}

template <class C>
void restore(const Weight& weight, Patch patch, C* to, int64_t pitch) {
  const bool nibbles = weight.quantized && codes_per_byte(weight.code) == 2;
  if (!nibbles) widen(weight.values, patch, to, pitch);
  for (int64_t row = 0; weight.quantized && row < patch.extent.rows; ++row) {
    if (nibbles) widen_nibbles(weight, patch.row + row, patch.column, patch.extent.columns, to + row * pitch);
    scale_row(weight, patch.row + row, patch.column, patch.extent.columns, to + row * pitch);
  }
}

template void restore(const Weight&, Patch, float*, int64_t);
template void restore(const Weight&, Patch, double*, int64_t);

void run(const DequantizeProblem& problem) {
  with_compute_type(problem.dense.type, [&]<class C>(std::type_identity<C>) { dequantize_as<C>(problem); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
