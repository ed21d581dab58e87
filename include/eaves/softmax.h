#pragma once

#include <cstdint>
#include <numbers>
#include <optional>
#include <span>

#include "eaves/view.h"

namespace eaves {

struct SoftmaxOptions {
  int axis = -1;
  double scale = 1;
  /// Broadcasts to the scores. A float mask is added to them; a bool mask keeps them where true.
  std::optional<View> mask = std::nullopt;
  /// Hides column j from row i where j > i + columns - rows, so that the last row sees all.
  bool causal = false;
  /// Hides each row's columns from its length on.
  std::optional<View> lengths = std::nullopt;
};

/// The softmax of scale * x + mask. A row with nothing visible gives zeros.
void softmax(const View& x, const MutableView& out, const SoftmaxOptions& options = {},
             const Context& context = {});

/// The logarithm of softmax. A row with nothing visible gives -inf.
void log_softmax(const View& x, const MutableView& out, const SoftmaxOptions& options = {},
                 const Context& context = {});

/// The logarithm of softmax's denominator; out lacks the axis.
void logsumexp(const View& x, const MutableView& out, const SoftmaxOptions& options = {},
               const Context& context = {});

struct SoftmaxBackwardOptions {
  int axis = -1;
  double scale = 1;
};

/// The gradient of softmax: out = scale * y * (dy - sum(y * dy)).
void softmax_backward(const View& y, const View& dy, const MutableView& out,
                      const SoftmaxBackwardOptions& options = {}, const Context& context = {});

struct SoftmaxPartialsOptions {
  std::int64_t tile = 128;
  double scale = 1;
};

/// For x of (..., M, N), each tile's largest score and its sum of exp(score - peak), as (..., T, M).
void softmax_partials(const View& x, const MutableView& peak, const MutableView& total,
                      const SoftmaxPartialsOptions& options = {}, const Context& context = {});

/// From (..., T, M) partials, each row's largest score and one over its whole sum, as (..., M).
void softmax_finalize(const View& peak, const View& total, const MutableView& out_peak,
                      const MutableView& out_inverse, const Context& context = {});

struct SoftmaxApplyOptions {
  double scale = 1;
};

/// out = exp(scale * x - peak) * inverse.
void softmax_apply(const View& x, const View& peak, const View& inverse, const MutableView& out,
                   const SoftmaxApplyOptions& options = {}, const Context& context = {});

struct SoftmaxFinalizeGroupedOptions {
  std::int64_t tile = 128;
};

/// Finalizes G problems of flat arrays into their tile 0. sizes is (G, 2), holding M and N.
void softmax_finalize_grouped(const MutableView& peak, const MutableView& total, const View& sizes,
                              const View& peak_offsets, const View& total_offsets,
                              const SoftmaxFinalizeGroupedOptions& options = {}, const Context& context = {});

struct MatmulSoftmaxOptions {
  double scale = 1;
  std::optional<View> mask = std::nullopt;
  bool causal = false;
  std::optional<View> lengths = std::nullopt;
};

/// The softmax of a @ b along its last axis. The scores are never rounded to 16 bits.
void matmul_softmax(const View& a, const View& b, const MutableView& out,
                    const MatmulSoftmaxOptions& options = {}, const Context& context = {});

struct MergeAttentionOptions {
  /// The base of the logarithms, in and out: e or 2.
  double base = std::numbers::e;
};

/// Joins attention over P key ranges, stacked: values is (P, ..., D) and lse is (P, ...).
void merge_attention(const View& values, const View& lse, const MutableView& out, const MutableView& out_lse,
                     const MergeAttentionOptions& options = {}, const Context& context = {});

/// The same with the parts listed: each value is (..., D) and each lse is (...).
void merge_attention(std::span<const View> values, std::span<const View> lse, const MutableView& out,
                     const MutableView& out_lse, const MergeAttentionOptions& options = {},
                     const Context& context = {});

}  // namespace eaves
