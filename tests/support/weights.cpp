#include "support/weights.h"

#include <algorithm>

namespace eaves::test {
namespace {

int64_t blocks_in(int64_t size, int64_t block) { return size / block + (size % block != 0 ? 1 : 0); }

void fill_bytes(Case& c, const Array& array, int low, int high) {
  Bytes bytes(array.size());
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(c.integer(low, high));
  array.assign_bits(bytes);
}

}  // namespace

SmallFormat SmallFormat::drawn(Case& c) {
  constexpr int64_t kAll = int64_t{1} << 40;
  const Block usual = c.pick<Block>(
      {{1, 16}, {1, 32}, {1, 32}, {1, 64}, {1, 128}, {128, 128}, {32, 48}, {1, kAll}, {kAll, kAll}});
  const Block block =
      c.chance(0.85) ? usual : Block{c.integer(1, 20), c.pick<int64_t>({8, 32, c.integer(1, 70)})};
  const Code code = c.pick(kCodes);
  c.note("code", static_cast<int>(code));
  c.note("block", Shape{block.rows, block.columns});
  return {code, block, c.pick(kScaleTypes), code == Code::uint4 && c.chance(0.5)};
}

DType SmallFormat::storage() const {
  if (has_nibbles()) return DType::u8;
  return code == Code::e4m3 ? DType::e4m3 : DType::i8;
}

Shape SmallFormat::codes_shape(Shape shape) const {
  shape.back() /= has_nibbles() ? 2 : 1;
  return shape;
}

Shape SmallFormat::scales_shape(Shape shape) const {
  shape.end()[-2] = blocks_in(shape.end()[-2], block.rows);
  shape.back() = blocks_in(shape.back(), block.columns);
  return shape;
}

int64_t SmallFormat::block_of(const Shape& shape, int64_t element) const {
  const int64_t rows = shape.end()[-2];
  const int64_t line = element / shape.back();
  const int64_t band = line / rows * blocks_in(rows, block.rows) + line % rows / block.rows;
  return band * blocks_in(shape.back(), block.columns) + element % shape.back() / block.columns;
}

Values SmallFormat::code_values(const Array& codes) const {
  if (code == Code::e4m3) return codes.values();
  Values values;
  for (const std::byte byte : codes.bits()) {
    const int bits = std::to_integer<int>(byte);
    if (code == Code::int8) {
      values.push_back(bits < 128 ? bits : bits - 256);
      continue;
    }
    for (const int nibble : {bits % 16, bits / 16})
      values.push_back(code == Code::uint4 ? nibble : kE2m1Sizes[nibble % 8] * (nibble < 8 ? 1 : -1));
  }
  return values;
}

Values scale_values(const Array& scales) {
  if (scales.type() != DType::u8) return scales.values();
  Values values;
  for (const std::byte byte : scales.bits())
    values.push_back(byte == std::byte{255} ? kNan : std::ldexp(1, std::to_integer<int>(byte) - 127));
  return values;
}

AnyWeight::AnyWeight(Case& c, const SmallFormat& format, const Shape& shape)
    : shape_(shape),
      values_(c.input("codes", format.storage(), format.codes_shape(shape))),
      format_(format),
      scales_(c.input("scales", format.scale_type, format.scales_shape(shape))) {
  if (format.scale_type == DType::u8) fill_bytes(c, *scales_, 124, 129);
  if (format.zeros) fill_bytes(c, zeros_.emplace(c.input("zeros", DType::u8, scales_->shape())), 0, 16);
  if (c.chance(0.3)) factor_ = c.note("factor", -0.375);
  if (c.chance(0.3)) factors_ = c.input("factor", DType::f32, without(without(shape, -1), -1));
}

Quantized AnyWeight::quantized() const {
  return {.codes = values_.in(),
          .scales = scales().in(),
          .code = format_.code,
          .block = format_.block,
          .zeros = in(zeros_),
          .factor = factors_ ? Coefficient(factors_->in()) : Coefficient(factor_)};
}

Values AnyWeight::values() const {
  if (!scales_) return values_.values();
  Values values = format_.code_values(values_);
  const Values scales = scale_values(*scales_);
  const Bytes zeros =
      zeros_ ? zeros_->bits() : Bytes(scales.size(), std::byte(format_.code == Code::uint4 ? 8 : 0));
  const Values factors = factors_ ? factors_->values() : Values{factor_};
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t block = format_.block_of(shape_, i);
    const double factor = factors[i / (std::ssize(values) / std::ssize(factors))];
    values[i] = (values[i] - std::to_integer<int>(zeros[block])) * scales[block] * factor;
  }
  return values;
}

}  // namespace eaves::test
