#include "support/formats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace eaves::test {
namespace {

struct Format {
  int mantissa_bits;
  double least_normal;
  double largest;
};

/// In the order of DType.
constexpr std::array<Format, 4> kNarrowFormats{
    {{3, 0x1p-6, 448}, {2, 0x1p-14, 57344}, {10, 0x1p-14, 65504}, {7, 0x1p-126, 0x1.FEp127}}};

const Format& format_of(DType type) { return kNarrowFormats.at(static_cast<std::size_t>(type)); }

/// The gap between the type's values around a magnitude.
double spacing(const Format& format, double magnitude) {
  constexpr std::uint64_t kExponent = 0x7FFULL << 52;
  const auto power = std::bit_cast<std::uint64_t>(std::max(magnitude, format.least_normal)) & kExponent;
  return std::bit_cast<double>(power - (static_cast<std::uint64_t>(format.mantissa_bits) << 52));
}

/// The value of each bit pattern without a sign: counting up from zero visits them in order.
std::vector<double> list_magnitudes(DType type) {
  const Format& format = format_of(type);
  std::vector<double> values{0};
  while (values.back() < format.largest) values.push_back(values.back() + spacing(format, values.back()));
  if (type != DType::e4m3) values.push_back(kInf);
  values.resize(std::size_t{1} << (8 * size_of(type) - 1), kNan);
  return values;
}

const std::vector<double>& magnitudes(DType type) {
  static const std::array tables{list_magnitudes(DType::e4m3), list_magnitudes(DType::e5m2),
                                 list_magnitudes(DType::f16), list_magnitudes(DType::bf16)};
  return tables.at(static_cast<std::size_t>(type));
}

template <class T>
T read(const std::byte* element) {
  T value;
  std::memcpy(&value, element, sizeof(T));
  return value;
}

template <class T>
void write(std::byte* element, T value) {
  std::memcpy(element, &value, sizeof(T));
}

}  // namespace

double epsilon(DType type) {
  if (type == DType::f64) return 0x1p-52;
  return type == DType::f32 ? 0x1p-23 : spacing(format_of(type), 1);
}

double rounded(DType type, double value) {
  if (type == DType::f32) return static_cast<float>(value);
  if (type > DType::f32 || std::isnan(value)) return value;
  const Format& format = format_of(type);
  const double magnitude = std::min(std::abs(value), 2 * format.largest);
  // In this sum the last place is the type's own, so the addition does the rounding.
  const double lift = spacing(format, magnitude) * 0x1p52;
  const double nearest = (magnitude + lift) - lift;
  const double overflow = size_of(type) == 1 ? format.largest : kInf;
  return std::copysign(nearest > format.largest ? overflow : nearest, value);
}

double decode(DType type, const std::byte* element) {
  if (type == DType::f32) return read<float>(element);
  if (type == DType::f64) return read<double>(element);
  if (type == DType::i32) return read<std::int32_t>(element);
  if (type == DType::i64) return static_cast<double>(read<std::int64_t>(element));
  if (type == DType::boolean) return read<std::uint8_t>(element);
  const std::vector<double>& table = magnitudes(type);
  const unsigned bits = size_of(type) == 1 ? read<std::uint8_t>(element) : read<std::uint16_t>(element);
  return std::copysign(table[bits & (table.size() - 1)], static_cast<int>(table.size()) - 0.5 - bits);
}

void encode(DType type, double value, std::byte* element) {
  if (type == DType::f32) return write(element, static_cast<float>(value));
  if (type == DType::f64) return write(element, value);
  if (type == DType::i32) return write(element, static_cast<std::int32_t>(value));
  if (type == DType::i64) return write(element, static_cast<std::int64_t>(value));
  if (type == DType::boolean) return write(element, value != 0);
  const std::vector<double>& table = magnitudes(type);
  std::size_t bits = table.size() - 1;
  if (!std::isnan(value)) {
    // Only fp8 saturates, and a test may still want e5m2's infinity as an input.
    const bool keep = std::isinf(value) && type == DType::e5m2;
    const double magnitude = std::abs(keep ? value : rounded(type, value));
    bits = std::ranges::partition_point(table, [&](double entry) { return entry < magnitude; }) - table.begin();
    if (std::signbit(value)) bits += table.size();
  }
  if (size_of(type) == 1) return write(element, static_cast<std::uint8_t>(bits));
  write(element, static_cast<std::uint16_t>(bits));
}

}  // namespace eaves::test
