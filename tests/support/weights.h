#pragma once

// The weights of linear, plain or quantized, and what they stand for.

#include <optional>

#include "support/case.h"

namespace eaves::test {

inline constexpr std::array kCodes{Code::e4m3, Code::int8, Code::uint4, Code::e2m1};
inline constexpr std::array kScaleTypes{DType::f16, DType::bf16, DType::f32, DType::e4m3, DType::u8};
inline constexpr std::array kE2m1Sizes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};

struct SmallFormat {
  Code code;
  Block block;
  DType scale_type = DType::f32;
  bool zeros = false;

  /// Mostly the blocks that checkpoints have.
  static SmallFormat drawn(Case& c);

  [[nodiscard]] bool has_nibbles() const { return code == Code::uint4 || code == Code::e2m1; }
  [[nodiscard]] DType storage() const;
  [[nodiscard]] Shape codes_shape(Shape shape) const;
  [[nodiscard]] Shape scales_shape(Shape shape) const;
  /// Which scale an element has, both counted in C order.
  [[nodiscard]] int64_t block_of(const Shape& shape, int64_t element) const;
  /// One for each element, with uint4's zero not yet taken off.
  [[nodiscard]] Values code_values(const Array& codes) const;
};

Values scale_values(const Array& scales);

class AnyWeight {
 public:
  explicit AnyWeight(const Array& floats) : shape_(floats.shape()), values_(floats) {}
  /// Random and finite.
  AnyWeight(Case& c, const SmallFormat& format, const Shape& shape);

  [[nodiscard]] const Shape& shape() const { return shape_; }
  /// The floats or the codes.
  [[nodiscard]] const Array& stored() const { return values_; }
  [[nodiscard]] const Array& scales() const { return scales_.value(); }
  [[nodiscard]] Quantized quantized() const;
  [[nodiscard]] Values values() const;

  /// Calls body with a View or a Quantized.
  template <class Body>
  void visit(const Body& body) const {
    scales_ ? body(quantized()) : body(values_.in());
  }

 private:
  Shape shape_;
  Array values_;
  SmallFormat format_{};
  std::optional<Array> scales_;
  std::optional<Array> zeros_;
  std::optional<Array> factors_;
  double factor_ = 1;
};

}  // namespace eaves::test
