#include "eaves/rope_frequencies.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "core/axes.h"
#include "ops/call.h"
#include "problem/rope.h"

namespace eaves {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

[[noreturn]] void refuse(std::string_view argument, std::string_view expected, std::string_view got) {
  throw ValueError(complaint("RopeFrequencies", argument, expected, got));
}

template <class Number>
void require_positive(std::string_view argument, Number value) {
  if (!(value > 0) || !std::isfinite(value)) refuse(argument, "be positive and finite", text(value));
}

void check_basics(int rotary_dim, double base) {
  if (rotary_dim < 2 || rotary_dim > 2 * kMaxRotaryPairs || rotary_dim % 2 != 0) {
    refuse("rotary_dim", text("be even and from 2 to ", 2 * kMaxRotaryPairs), text(rotary_dim));
  }
  require_positive("base", base);
}

/// adjust(b, i) for each pair i, where b is its unscaled frequency.
template <class Adjust>
std::vector<double> adjusted(int rotary_dim, double base, Adjust adjust) {
  check_basics(rotary_dim, base);
  std::vector<double> values(static_cast<std::size_t>(rotary_dim / 2));
  for (int pair = 0; 2 * pair < rotary_dim; ++pair) {
    values[pair] = adjust(std::pow(base, -2.0 * pair / rotary_dim), pair);
  }
  return values;
}

/// The fraction of a turn that one position adds, in units of 2^-64. The division needs more bits than a
/// double has, as a position multiplies its error by up to 2^31.
std::uint64_t turn_of(double frequency) {
  const long double turns = std::abs(frequency) / (2 * std::numbers::pi_v<long double>);
  const auto fraction = static_cast<std::uint64_t>(std::ldexp(turns - std::floor(turns), 64));
  return frequency < 0 ? -fraction : fraction;
}

double ramp(double value, double low, double high) {
  return std::clamp((value - low) / (high - low), 0.0, 1.0);
}

double yarn_amplitude(const YarnScaling& scaling) {
  const auto growth = [&](double weight) {
    return scaling.factor <= 1 ? 1 : 1 + (0.1 * weight * std::log(scaling.factor));
  };
  const bool weighted = scaling.mscale != 0 && scaling.mscale_all_dim != 0;
  return scaling.attention_factor.value_or(weighted ? growth(scaling.mscale) / growth(scaling.mscale_all_dim)
                                                    : growth(1));
}

void check_factors(std::string_view argument, const std::vector<double>& factors, int pairs) {
  if (std::ssize(factors) != pairs) {
    refuse(argument, text("have rotary_dim / 2 = ", pairs, " values"),
           text(static_cast<int64_t>(factors.size())));
  }
  for (const double factor : factors) require_positive(argument, factor);
}

}  // namespace

RopeFrequencies::RopeFrequencies(std::vector<double> values, double amplitude)
    : values_(std::move(values)), amplitude_(amplitude) {
  if (values_.empty() || values_.size() > kMaxRotaryPairs) {
    refuse("values", text("hold from 1 to ", kMaxRotaryPairs, " frequencies"),
           text(static_cast<int64_t>(values_.size())));
  }
  if (!std::isfinite(amplitude)) refuse("amplitude", "be finite", text(amplitude));
  turns_.reserve(values_.size());
  for (const double value : values_) {
    if (!std::isfinite(value)) refuse("values", "be finite", text(value));
    turns_.push_back(turn_of(value));
  }
}

RopeFrequencies::RopeFrequencies(int rotary_dim, double base) : RopeFrequencies(linear(rotary_dim, base, 1)) {}

RopeFrequencies RopeFrequencies::from_values(std::span<const double> values, double amplitude) {
  return {std::vector<double>(values.begin(), values.end()), amplitude};
}

RopeFrequencies RopeFrequencies::linear(int rotary_dim, double base, double factor) {
  require_positive("factor", factor);
  return {adjusted(rotary_dim, base, [&](double plain, int) { return plain / factor; }), 1};
}

RopeFrequencies RopeFrequencies::dynamic(int rotary_dim, double base, double factor,
                                         int64_t max_position_embeddings, int64_t length) {
  require_positive("factor", factor);
  require_positive("max_position_embeddings", max_position_embeddings);
  require_positive("length", length);
  const double excess = static_cast<double>(std::max<int64_t>(length - max_position_embeddings, 0));
  const double stretch = 1 + (factor * excess / static_cast<double>(max_position_embeddings));
  // The base grows by stretch^(R / (R - 2)), which leaves the first pair alone.
  const auto adjust = [&](double plain, int pair) {
    return pair == 0 ? plain : plain * std::pow(stretch, -2.0 * pair / (rotary_dim - 2));
  };
  return {adjusted(rotary_dim, base, adjust), 1};
}

RopeFrequencies RopeFrequencies::llama3(int rotary_dim, double base, const Llama3Scaling& scaling) {
  const double low = scaling.low_freq_factor;
  const double high = scaling.high_freq_factor;
  require_positive("factor", scaling.factor);
  require_positive("low_freq_factor", low);
  require_positive("high_freq_factor", high);
  require_positive("original_max_position_embeddings", scaling.original_max_position_embeddings);
  if (high < low) refuse("high_freq_factor", text("be at least low_freq_factor, ", low), text(high));
  const auto adjust = [&](double plain, int) {
    const double turns = static_cast<double>(scaling.original_max_position_embeddings) * plain / kTwoPi;
    const double kept = turns >= high ? 1 : ramp(turns, low, high);
    return plain * (kept + ((1 - kept) / scaling.factor));
  };
  return {adjusted(rotary_dim, base, adjust), 1};
}

RopeFrequencies RopeFrequencies::yarn(int rotary_dim, double base, const YarnScaling& scaling) {
  check_basics(rotary_dim, base);
  if (base == 1) refuse("base", "differ from 1 for yarn", text(base));
  require_positive("factor", scaling.factor);
  require_positive("original_max_position_embeddings", scaling.original_max_position_embeddings);
  require_positive("beta_fast", scaling.beta_fast);
  require_positive("beta_slow", scaling.beta_slow);
  const auto pair_that_turns = [&](double turns) {
    const auto length = static_cast<double>(scaling.original_max_position_embeddings);
    return rotary_dim * std::log(length / (kTwoPi * turns)) / (2 * std::log(base));
  };
  const double fast = pair_that_turns(scaling.beta_fast);
  const double slow = pair_that_turns(scaling.beta_slow);
  const double low = std::max(scaling.truncate ? std::floor(fast) : fast, 0.0);
  double high = std::min(scaling.truncate ? std::ceil(slow) : slow, rotary_dim - 1.0);
  if (high == low) high += 0.001;
  const auto adjust = [&](double plain, int pair) {
    const double scaled = ramp(pair, low, high);
    return plain * (1 - scaled + (scaled / scaling.factor));
  };
  return {adjusted(rotary_dim, base, adjust), yarn_amplitude(scaling)};
}

RopeFrequencies RopeFrequencies::longrope(int rotary_dim, double base, const LongropeScaling& scaling,
                                          int64_t length) {
  check_basics(rotary_dim, base);
  check_factors("short_factor", scaling.short_factor, rotary_dim / 2);
  check_factors("long_factor", scaling.long_factor, rotary_dim / 2);
  require_positive("factor", scaling.factor);
  require_positive("original_max_position_embeddings", scaling.original_max_position_embeddings);
  require_positive("length", length);
  const int64_t original = scaling.original_max_position_embeddings;
  const std::vector<double>& factors = length > original ? scaling.long_factor : scaling.short_factor;
  const double amplitude =
      scaling.factor <= 1 ? 1 : std::sqrt(1 + (std::log(scaling.factor) / std::log(original)));
  return {adjusted(rotary_dim, base, [&](double plain, int pair) { return plain / factors[pair]; }),
          scaling.attention_factor.value_or(amplitude)};
}

RopeFrequencies RopeFrequencies::proportional(int head_dim, double base, double partial_rotary_factor,
                                              double factor) {
  require_positive("factor", factor);
  if (std::isnan(partial_rotary_factor) || partial_rotary_factor < 0 || partial_rotary_factor > 1) {
    refuse("partial_rotary_factor", "be from 0 to 1", text(partial_rotary_factor));
  }
  const double turning = std::floor(partial_rotary_factor * head_dim / 2);
  return {adjusted(head_dim, base, [&](double plain, int pair) { return pair < turning ? plain / factor : 0; }),
          1};
}

RopeFrequencies RopeFrequencies::with_sections(std::array<int, 3> sections, bool interleaved) const {
  const int64_t pairs = rotary_dim() / 2;
  const Dims counts{sections[0], sections[1], sections[2]};
  if (std::ranges::min(sections) < 0 || counts[0] + counts[1] + counts[2] != pairs) {
    refuse("sections", text("be pair counts that sum to rotary_dim / 2 = ", pairs), text(counts));
  }
  RopeFrequencies result = *this;
  result.sections_ = sections;
  result.sections_interleaved_ = interleaved;
  result.position_axes_.assign(values_.size(), 0);
  for (int pair = 0; pair < pairs; ++pair) {
    if (interleaved) {
      if (pair < 3 * sections[pair % 3]) result.position_axes_[pair] = static_cast<std::uint8_t>(pair % 3);
    } else if (pair >= sections[0]) {
      result.position_axes_[pair] = pair < sections[0] + sections[1] ? 1 : 2;
    }
  }
  return result;
}

void RopeFrequencies::table(const View& positions, const MutableView& cos, const MutableView& sin,
                            const Context& context) const {
  const Call call("RopeFrequencies.table", positions.device(), context);
  const Argument places = call.input("positions", positions);
  const Target cosines = call.output("cos", cos);
  const Target sines = call.output("sin", sin);
  places.require_type(kIndices);
  cosines.require_type(kFloats);
  if (sections_ && places.size(0) != 3)
    places.refuse_shape("have a leading axis of 3 for frequencies with sections");
  const int leading = sections_ ? 1 : 0;
  Dims shape = without(positions.shape(), leading - 1);
  shape.push_back(rotary_dim() / 2);
  cosines.require_shape(shape);
  sines.require_like(cosines);
  cosines.require_apart(places, sines);
  sines.require_apart(places);
  if (cosines.empty()) return;
  const auto strides_of = [&](int axis) {
    return PerArray<3>{places.stride(axis + leading), cosines.stride(axis), sines.stride(axis)};
  };
  call.run(RopeTableProblem{.phases = Phases::of(*this),
                            .pairs = rotary_dim() / 2,
                            .positions = places.input(),
                            .section_stride = sections_ ? places.stride(0) : 0,
                            .type = cos.dtype(),
                            .cos = cos.data(),
                            .sin = sin.data(),
                            .cos_pair_stride = cosines.run_stride(),
                            .sin_pair_stride = sines.run_stride(),
                            .rows = loop_over<3>(shape, shape.size() - 1, RopeTableProblem::kCos, strides_of)});
}

Phases Phases::of(const RopeFrequencies& frequencies) {
  return {.turns = frequencies.turns_.data(),
          .position_axes = frequencies.sections_ ? frequencies.position_axes_.data() : nullptr,
          .amplitude = frequencies.amplitude_};
}

}  // namespace eaves
