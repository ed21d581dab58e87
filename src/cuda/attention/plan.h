#pragma once

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"

namespace eaves::cuda {

inline constexpr int kAttentionWarps = 8;

/// The blocks that share a sequence's tokens: so many parts for the merge, each from a cluster.
struct TokenSplit {
  int64_t parts;
  int cluster;
};

/// Only the device knows the lengths, so this goes by the most `runs` that a sequence can have, and leans to
/// what suits a shorter one. `blocks` is their number without a split.
TokenSplit split_tokens(int64_t runs, int64_t blocks, const DeviceInfo& device);

}  // namespace eaves::cuda
