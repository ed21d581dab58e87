#include <cmath>

#include "core/axes.h"
#include "ops/weight.h"

namespace eaves {
namespace {

CodingProblem coding_of(const WeightArgument& weight, const Argument& dense) {
  const auto strides_of = [&](int axis) {
    const auto [values, scales, zeros, factor] = weight.strides(axis);
    return std::array{values, scales, zeros, factor, dense.stride(axis)};
  };
  constexpr int kDense = CodingProblem::kDense;
  return {.weight = weight.first_matrix(),
          .dense = plane_of(dense),
          .matrices = loop_over<kDense + 1>(dense.shape(), dense.rank() - 2, kDense, strides_of)};
}

}  // namespace

void quantize(const View& x, Code code, Block block, const MutableView& codes, const MutableView& scales,
              const QuantizeOptions& options, const Context& context) {
  const Call call("quantize", x.device(), context);
  const Argument source = call.input("x", x);
  const Target written_codes = call.output("codes", codes);
  const Target written_scales = call.output("scales", scales);
  source.require_type(kFloats);
  source.require_rank_at_least(2);
  if (source.size(-1) % codes_per_byte(code) != 0)
    source.refuse_shape("have an even number of columns for 4 bits");
  Dims stored = x.shape();
  stored[x.rank() - 1] /= codes_per_byte(code);
  written_codes.require_shape(stored);
  const Coefficient& factor = options.factor;
  if (!factor.array() && factor.data() == nullptr && !(factor.value() > 0 && std::isfinite(factor.value()))) {
    call.refuse("factor", "be positive and finite", text(factor.value()));
  }
  const Quantized result{.codes = codes, .scales = scales, .code = code, .block = block, .factor = factor};
  const WeightArgument weight(call, result);
  written_codes.require_apart(source, written_scales);
  written_scales.require_apart(source);
  weight.require_factor_apart_from(written_codes);
  weight.require_factor_apart_from(written_scales);
  if (!source.empty()) call.run(QuantizeProblem{coding_of(weight, source)});
}

void dequantize(const Quantized& weight, const MutableView& out, const Context& context) {
  const Call call("dequantize", weight.codes.device(), context);
  const WeightArgument small(call, weight);
  const Target result = call.output("out", out);
  result.require_type(kAnyFloats);
  result.require_shape(small.shape());
  small.require_apart_from(result);
  if (!result.empty()) call.run(DequantizeProblem{coding_of(small, result)});
}

}  // namespace eaves
