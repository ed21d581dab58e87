#include "ops/weight.h"

#include <algorithm>

namespace eaves {
namespace {

constexpr Types kScaleTypes = kHalves | Types{DType::f32, DType::e4m3, DType::u8};

DType storage_of(const Call& call, Code code) {
  switch (code) {
    case Code::e4m3:
      return DType::e4m3;
    case Code::int8:
      return DType::i8;
    case Code::uint4:
    case Code::e2m1:
      return DType::u8;
  }
  call.refuse("code", "be e4m3, int8, uint4 or e2m1", text(static_cast<int>(code)));
}

Argument factor_of(const Call& call, const Coefficient& factor) {
  if (!factor.array()) return static_cast<Argument>(call.scalar("factor", factor, DType::f32));
  return call.input("factor", factor.array());
}

int64_t blocks_in(int64_t size, int64_t block) { return size == 0 ? 0 : (size - 1) / block + 1; }

}  // namespace

Plane plane_of(const Argument& array) {
  return {.data = static_cast<const std::byte*>(array.data()),
          .type = array.type(),
          .width = array.width(),
          .row_stride = array.stride(-2),
          .column_stride = array.run_stride()};
}

WeightArgument::WeightArgument(const Call& call, const View& floats)
    : values_(call.input("weight", floats)),
      shape_(floats.shape()),
      first_{.values = plane_of(values_), .rows = values_.size(-2), .columns = values_.size(-1)} {}

WeightArgument::WeightArgument(const Call& call, const Quantized& small)
    : values_(call.input("codes", small.codes)),
      scales_(call.input("scales", small.scales)),
      zeros_(call.input("zeros", small.zeros)),
      factor_(factor_of(call, small.factor)),
      shape_(small.codes.shape()) {
  values_.require_type(storage_of(call, small.code));
  scales_.require_type(kScaleTypes);
  zeros_.require_type(DType::u8);
  factor_.require_type(DType::f32);
  if (zeros_.present() && small.code != Code::uint4)
    zeros_.refuse("be absent unless the code is uint4", "an array");
  const Block block = small.block;
  if (block.rows < 1 || block.columns < 1) {
    call.refuse("block", "have two sizes of at least 1", text(Dims{block.rows, block.columns}));
  }
  values_.require_rank_at_least(2);
  const int last = shape_.size() - 1;
  if (__builtin_mul_overflow(shape_[last], codes_per_byte(small.code), &shape_[last])) {
    values_.refuse_shape("stand for fewer than 2^63 columns");
  }
  const int64_t rows = shape_[last - 1];
  const int64_t columns = shape_[last];
  Dims blocks = shape_;
  blocks[last - 1] = blocks_in(rows, block.rows);
  blocks[last] = blocks_in(columns, block.columns);
  if (scales_.shape() != blocks) {
    scales_.refuse_shape(text("have shape ", blocks, " for blocks of ", Dims{block.rows, block.columns},
                              " in a weight of shape ", shape_));
  }
  zeros_.require_shape(blocks);
  factor_.require_broadcast_to(without(without(shape_, last), last - 1));
  first_ = {.values = plane_of(values_),
            .rows = rows,
            .columns = columns,
            .quantized = true,
            .code = small.code,
            .block = {std::clamp<int64_t>(rows, 1, block.rows), std::clamp<int64_t>(columns, 1, block.columns)},
            .scales = plane_of(scales_),
            .zeros = plane_of(zeros_),
            .factor = {.value = small.factor.value(), .data = factor_.data()}};
}

std::array<int64_t, Weight::kArrays> WeightArgument::strides(int axis) const {
  return {values_.stride(axis), scales_.stride(axis), zeros_.stride(axis),
          factor_.stride(axis - (shape_.size() - 2))};
}

}  // namespace eaves
