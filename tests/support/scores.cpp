#include "support/scores.h"

#include <algorithm>

#include "support/sums.h"

namespace eaves::test {

RowTotal RowTotal::of(std::span<const double> scores) {
  double peak = -kInf;
  for (const double score : scores) peak = score > peak || std::isnan(score) ? score : peak;
  if (!std::isfinite(peak)) return {peak, peak == -kInf ? 0 : kNan};
  Sum total;
  for (const double score : scores) total.add(std::exp(score - peak));
  return {peak, total.value()};
}

double RowTotal::logsumexp() const { return std::isinf(peak) ? peak : peak + std::log(total); }

double RowTotal::log_probability(double score) const {
  return total == 0 ? -kInf : score - peak - std::log(total);
}

double RowTotal::probability(double score) const { return total == 0 ? 0 : std::exp(score - peak) / total; }

double exp_error(DType compute, double largest_score) {
  return epsilon(compute) * (2 * kSumEpsilons + 6 * largest_score);
}

double least_probability(DType compute) { return compute == DType::f32 ? 0x1p-120 : 0x1p-1000; }

void spoil_rows(Case& c, const Array& x, int axis, bool poison) {
  if (x.size() == 0 || c.chance(0.4)) return;
  const auto some_element = [&] { return c.some_line(x, axis).select(0, c.integer(0, x.size(axis) - 1)); };
  if (c.chance(0.3)) c.fill_normal(c.some_line(x, axis), 2, c.pick({-300, 300}));
  if (c.chance(0.3)) some_element().fill(120);
  for (int i = 0; i < 3; ++i) {
    if (c.chance(0.4)) c.some_stretch(c.some_line(x, axis)).fill(-kInf);
  }
  if (c.chance(0.25)) c.some_line(x, axis).fill(-kInf);
  for (const double special : {kNan, kInf}) {
    if (poison && c.chance(0.25)) some_element().fill(special);
  }
}

Masking Masking::draw(Case& c, const Shape& shape, int axis, DType type, DType compute) {
  Masking masking;
  masking.scale = c.note("scale", c.pick({1.0, 1.0, 0.125, 2.5, -0.75}));
  if (c.chance(0.45)) return masking;
  if (c.chance(0.6)) {
    const Array mask = c.input("mask", c.pick({DType::boolean, type, compute}), c.shrunk(shape));
    const double hidden = mask.type() == DType::boolean ? 0 : -kInf;
    if (is_float(mask.type()) && c.chance(0.7)) c.fill_from(mask, {0, 0, -1.5, 2.25, hidden});
    if (mask.rank() > 0 && mask.size() > 0 && c.chance(0.5)) c.some_stretch(c.some_line(mask, -1)).fill(hidden);
    masking.mask = mask;
  }
  if (axis != std::ssize(shape) - 1) return masking;
  masking.causal = c.note("causal", c.chance(0.4));
  if (c.chance(0.4)) {
    const Array lengths = c.input("lengths", c.pick(kIndices), c.shrunk(without(shape, -1), true));
    const auto columns = static_cast<double>(shape.back());
    const double huge = lengths.type() == DType::i64 ? 0x1p32 + 1 : 0x1p31 - 1;
    Values choices{-3, 0, 1, columns, columns + 5, huge, -huge};
    for (int i = 0; i < 16; ++i) choices.push_back(std::round(c.uniform(0, columns)));
    c.fill_from(lengths, choices);
    masking.lengths = lengths;
  }
  return masking;
}

Values Masking::apply(Values inputs, const Shape& shape, int axis) const {
  for (double& score : inputs) score *= scale;
  if (mask) {
    const bool keeps = mask->type() == DType::boolean;
    const Values terms = mask->broadcast_to(shape).axis_last(axis).values();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = terms[i] == (keeps ? 0 : -kInf) ? -kInf : inputs[i] + (keeps ? 0 : terms[i]);
    }
  }
  if (inputs.empty()) return inputs;
  const int64_t columns = shape[axis];
  const int64_t height = shape.size() > 1 ? shape[shape.size() - 2] : 1;
  const Values limits = lengths ? lengths->broadcast_to(without(shape, -1)).values() : Values();
  for (int64_t row = 0; row < std::ssize(inputs) / columns; ++row) {
    int64_t visible = causal ? row % height + columns - height + 1 : columns;
    if (lengths) visible = std::min(visible, static_cast<int64_t>(limits[row]));
    for (int64_t j = std::max<int64_t>(visible, 0); j < columns; ++j) inputs[row * columns + j] = -kInf;
  }
  return inputs;
}

Expected softmax_reference(Form form, const Values& scores, int64_t rows, DType compute, double score_error) {
  Expected expected(form == Form::logsumexp ? rows : std::ssize(scores));
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t columns = std::ssize(scores) / rows;
    const std::span<const double> line(scores.data() + row * columns, columns);
    const RowTotal total = RowTotal::of(line);
    if (form == Form::logsumexp) {
      expected.values[row] = total.logsumexp();
      expected.slack[row] = exp_error(compute, std::abs(total.peak)) + score_error;
      continue;
    }
    for (int64_t i = row * columns; i < (row + 1) * columns; ++i) {
      const double error =
          exp_error(compute, std::max(std::abs(total.peak), std::abs(scores[i]))) + 2 * score_error;
      const double value =
          form == Form::softmax ? total.probability(scores[i]) : total.log_probability(scores[i]);
      expected.values[i] = value;
      if (scores[i] == -kInf) continue;
      expected.slack[i] = form == Form::softmax ? value * error + least_probability(compute) : error;
    }
  }
  return expected;
}

}  // namespace eaves::test
