#include "eaves/select.h"

#include <cmath>

#include "core/axes.h"
#include "ops/call.h"
#include "problem/select.h"

namespace eaves {
namespace {

void require_rows(const Argument& x) {
  x.require_type(kFloats);
  x.require_rank_at_least(1);
  if (x.size(-1) == 0) x.refuse_shape("have at least one element in a row");
}

struct CheckedOption : Argument {
  double number;

  template <class Number>
  CheckedOption(const Call& call, Name name, const PerRow<Number>& given, const Target& out, bool is_share)
      : Argument(call.input(name, given.array())), number(static_cast<double>(given.number())) {
    require_type(std::is_integral_v<Number> ? kIndices : DType::f32);
    require_broadcast_to(out.shape());
    out.require_apart(*this);
    if (!(number >= 0 && std::isfinite(number)) || (is_share && number > 1)) {
      call.refuse(name, is_share ? "be from 0 to 1" : "be finite and at least 0", text(given.number()));
    }
  }

  [[nodiscard]] SampleArrays::Option option() const { return {input(), number}; }
};

}  // namespace

void top_k(const View& x, int64_t k, const MutableView& values, const MutableView& indices,
           const Context& context) {
  const Call call("top_k", x.device(), context);
  const Argument source = call.input("x", x);
  const Target best = call.output("out[0] (values)", values);
  const Target places = call.output("out[1] (indices)", indices);
  require_rows(source);
  const int64_t most = std::min<int64_t>(source.size(-1), kMaxTopK);
  if (k < 1 || k > most) call.refuse("k", text("be from 1 to ", most), text(k));
  Dims shape = x.shape();
  shape[x.rank() - 1] = k;
  best.require_type(x.dtype());
  places.require_type(DType::i64);
  best.require_shape(shape);
  places.require_shape(shape);
  best.require_apart(source, places);
  places.require_apart(source);
  if (best.empty()) return;
  const auto strides_of = [&](int axis) {
    return PerArray<3>{source.stride(axis), best.stride(axis), places.stride(axis)};
  };
  call.run(TopKProblem{.x = source.input(),
                       .values = values.data(),
                       .indices = static_cast<int64_t*>(indices.data()),
                       .k = static_cast<int>(k),
                       .columns = source.size(-1),
                       .column_stride = {source.run_stride(), best.run_stride(), places.run_stride()},
                       .rows = loop_over<3>(shape, x.rank() - 1, TopKProblem::kX, strides_of)});
}

void sample(const View& logits, const View& uniform, const MutableView& out, const SampleOptions& options,
            const Context& context) {
  const Call call("sample", logits.device(), context);
  const Argument source = call.input("logits", logits);
  const Argument draws = call.input("uniform", uniform);
  const Target tokens = call.output("out", out);
  require_rows(source);
  const Dims shape = without(logits.shape(), logits.rank() - 1);
  draws.require_type({DType::f32, DType::f64});
  draws.require_shape(shape);
  tokens.require_type(DType::i64);
  tokens.require_shape(shape);
  tokens.require_apart(source, draws);
  const CheckedOption temperature(call, "temperature", options.temperature, tokens, false);
  const CheckedOption count(call, "top_k", options.top_k, tokens, false);
  const CheckedOption top_p(call, "top_p", options.top_p, tokens, true);
  const CheckedOption min_p(call, "min_p", options.min_p, tokens, true);
  if (tokens.empty()) return;
  const auto strides_of = [&](int axis) {
    const int back = axis - shape.size();
    return PerArray<SampleArrays::kArrays>{source.stride(axis),      tokens.stride(back), draws.stride(back),
                                           temperature.stride(back), count.stride(back),  top_p.stride(back),
                                           min_p.stride(back)};
  };
  const int64_t columns = source.size(-1);
  const int mass_bits = 62 - static_cast<int>(std::bit_width(static_cast<std::uint64_t>(columns - 1)));
  call.run(
      SampleProblem{{.logits = source.input(),
                     .out = static_cast<int64_t*>(out.data()),
                     .uniform = {draws.input()},
                     .temperature = temperature.option(),
                     .top_k = count.option(),
                     .top_p = top_p.option(),
                     .min_p = min_p.option(),
                     .columns = columns,
                     .column_stride = source.run_stride(),
                     .peak_mass = std::ldexp(1.0, mass_bits)},
                    loop_over<SampleArrays::kArrays>(shape, shape.size(), SampleArrays::kLogits, strides_of)});
}

}  // namespace eaves
