#pragma once

#include <cstdint>
#include <optional>

#include "eaves/view.h"

namespace eaves {

struct RmsNormOptions {
  double eps = 1e-6;
  /// x is first added into it, in place, and what it then stores is normalised.
  std::optional<MutableView> residual = std::nullopt;
  /// Added to the weight in the compute type.
  double weight_offset = 0;
};

/// out = x / sqrt(mean(x * x) + eps) * weight, along the last axis.
void rms_norm(const View& x, const View& weight, const MutableView& out, const RmsNormOptions& options = {},
              const Context& context = {});
/// The same with no weight.
void rms_norm(const View& x, std::nullopt_t weight, const MutableView& out, const RmsNormOptions& options = {},
              const Context& context = {});

struct SwigluOptions {
  double slope = 1;
  /// g is min(gate, limit), and u is up clamped to [-limit, limit].
  std::optional<double> limit = std::nullopt;
  double up_offset = 0;
};

/// out = silu(gate) * up.
void swiglu(const View& gate, const View& up, const MutableView& out, const Context& context = {});
/// out = g * sigmoid(slope * g) * (u + up_offset).
void swiglu(const View& gate, const View& up, const MutableView& out, const SwigluOptions& options,
            const Context& context);
/// A template, so that `swiglu(gate, up, out, {})` is not ambiguous.
template <class = void>
void swiglu(const View& gate, const View& up, const MutableView& out, const SwigluOptions& options) {
  swiglu(gate, up, out, options, Context{});
}

struct DecodeAttentionOptions {
  /// (B, pages per sequence). Without it, sequence b owns page b.
  std::optional<View> page_table = std::nullopt;
  /// Attends only to so many of the latest tokens.
  std::optional<std::int64_t> window = std::nullopt;
  /// By default D^-0.5.
  std::optional<double> scale = std::nullopt;
  std::optional<Scalar> k_scale = std::nullopt;
  std::optional<Scalar> v_scale = std::nullopt;
  /// (B + 1,). q is then (T, Hq, D), and its rows from query_offsets[b] to the next are sequence b's newest
  /// tokens.
  std::optional<View> query_offsets = std::nullopt;
  /// c turns a scaled score s into c * tanh(s / c).
  std::optional<double> softcap = std::nullopt;
  /// (Hq,): one more score for each head, with a value of zeros.
  std::optional<View> sinks = std::nullopt;
};

/// Attends one query per sequence, (B, Hq, D), to its first lengths[b] cached tokens.
void decode_attention(const View& q, const View& k_cache, const View& v_cache, const View& lengths,
                      const MutableView& out, const MutableView& out_lse,
                      const DecodeAttentionOptions& options = {}, const Context& context = {});

}  // namespace eaves
