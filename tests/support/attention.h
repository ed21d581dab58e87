#pragma once

#include "support/caches.h"

namespace eaves::test {

/// The arguments of decode_attention.
struct Attention {
  Array q;
  Cache k;
  Cache v;
  Array lengths;
  Array out;
  Array lse;
  std::optional<Array> page_table = std::nullopt;
  std::optional<int64_t> window = std::nullopt;
  std::optional<double> scale = std::nullopt;
  std::optional<Array> query_offsets = std::nullopt;
  std::optional<double> softcap = std::nullopt;
  std::optional<Array> sinks = std::nullopt;
};

Work attending(const Attention& a);

/// Fills the caches' other slots with NaN, runs the call, and checks every result against the reference.
void expect_attention(Case& c, const Attention& a);

}  // namespace eaves::test
