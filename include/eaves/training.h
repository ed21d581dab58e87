#pragma once

#include <cstdint>
#include <optional>

#include "eaves/decoder.h"
#include "eaves/view.h"

namespace eaves {

struct LayerNormOptions {
  double eps = 1e-5;
  /// x is first added into it, in place, and what it then stores is normalised.
  std::optional<MutableView> residual = std::nullopt;
};

/// out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, along the last axis.
void layer_norm(const View& x, const std::optional<View>& weight, const std::optional<View>& bias,
                const MutableView& out, const LayerNormOptions& options = {}, const Context& context = {});

struct RmsNormBackwardOptions {
  double eps = 1e-6;
  double weight_offset = 0;
};

/// The gradients of rms_norm. dx may be dy. dweight needs a weight, has its type, and may be left out.
void rms_norm_backward(const View& dy, const View& x, const std::optional<View>& weight, const MutableView& dx,
                       const std::optional<MutableView>& dweight, const RmsNormBackwardOptions& options = {},
                       const Context& context = {});

struct LayerNormBackwardOptions {
  double eps = 1e-5;
};

/// The gradients of layer_norm. dx may be dy. dweight and dbias need a weight, have its type, and may be left
/// out.
void layer_norm_backward(const View& dy, const View& x, const std::optional<View>& weight,
                         const MutableView& dx, const std::optional<MutableView>& dweight,
                         const std::optional<MutableView>& dbias, const LayerNormBackwardOptions& options = {},
                         const Context& context = {});

enum class GeluApproximation : std::uint8_t { none, tanh };

struct GegluOptions {
  GeluApproximation approximate = GeluApproximation::none;
};

/// out = gelu(gate) * up.
void geglu(const View& gate, const View& up, const MutableView& out, const GegluOptions& options = {},
           const Context& context = {});

/// The gradients of swiglu. dgate and dup may each be one of the inputs.
void swiglu_backward(const View& dy, const View& gate, const View& up, const MutableView& dgate,
                     const MutableView& dup, const SwigluOptions& options = {}, const Context& context = {});

/// The gradients of geglu. dgate and dup may each be one of the inputs.
void geglu_backward(const View& dy, const View& gate, const View& up, const MutableView& dgate,
                    const MutableView& dup, const GegluOptions& options = {}, const Context& context = {});

struct CrossEntropyOptions {
  /// A row with this target has loss 0 and gradient 0.
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
  /// First turns each logit x into softcap * tanh(x / softcap).
  std::optional<double> softcap = std::nullopt;
  /// Receives alpha * row_scale * d loss / d logits. It may be the logits.
  std::optional<MutableView> gradient = std::nullopt;
  Scalar alpha = 1;
  /// Of the loss's shape and type.
  std::optional<View> row_scale = std::nullopt;
};

/// out = -log(softmax(logits)[targets]) along the last axis, in the compute type.
void cross_entropy(const View& logits, const View& targets, const MutableView& out,
                   const CrossEntropyOptions& options = {}, const Context& context = {});

}  // namespace eaves
