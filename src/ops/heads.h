#pragma once

// What the operations on attention heads and their caches share.

#include <optional>

#include "ops/call.h"
#include "problem/rope.h"

namespace eaves {

/// The strides of a (batch, token, head, feature) array, which may lack the batch. Axes count from the end.
inline HeadStrides head_strides(const Argument& array, int token_axis = -3, int head_axis = -2) {
  return {.batch = array.stride(-4),
          .token = array.stride(token_axis),
          .head = array.stride(head_axis),
          .feature = array.run_stride()};
}

/// Checks the two (pages, page_size, H, D) caches against the data's type and each other.
inline void check_caches(const Argument& k_cache, const Argument& v_cache, DType data) {
  k_cache.require_type(kFp8 | data);
  v_cache.require_type(kFp8 | data);
  k_cache.require_rank(4);
  v_cache.require_rank(4);
  v_cache.require_shape({k_cache.size(0), k_cache.size(1), k_cache.size(2), v_cache.size(3)});
}

inline ScalarArgument cache_scale(const Call& call, Name name, const std::optional<Scalar>& scale,
                                  const Argument& cache, DType data) {
  if (scale && !kFp8.has(cache.type())) {
    call.refuse(name, "come with an fp8 cache", text(cache.name(), " of type ", cache.type()));
  }
  return call.scalar(name, scale.value_or(1.0), compute_type(data));
}

}  // namespace eaves
