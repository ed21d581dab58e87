#pragma once

#include "core/operand.h"

namespace eaves {

class RopeFrequencies;

inline constexpr int kMaxRotaryPairs = 512;

/// Frequencies as the kernels use them, in host memory.
struct Phases {
  /// Per pair, frequency / 2 pi in units of 2^-64: its wrapping product with a position is the phase.
  const std::uint64_t* turns = nullptr;
  /// Per pair, which of the three positions it follows; null without sections.
  const std::uint8_t* position_axes = nullptr;
  double amplitude = 1;

  static Phases of(const RopeFrequencies& frequencies);
};

/// i32 or i64, indexed by (section, batch, token).
struct Positions {
  Input array;
  int64_t section_stride;
  int64_t batch_stride;
  int64_t token_stride;
};

/// The strides of a (batch, token, head, feature) array. In a cache the first two are page and offset.
struct HeadStrides {
  int64_t batch;
  int64_t token;
  int64_t head;
  int64_t feature;
};

/// out may be exactly in. An absent k has no heads.
struct RotatedHeads {
  const void* in;
  void* out;
  int64_t heads;
  HeadStrides in_strides;
  HeadStrides out_strides;
};

/// Indexed by (batch, token, pair), or with positions by (0, position, pair).
struct AngleTable {
  const void* data;
  int64_t batch_stride;
  int64_t row_stride;
  int64_t pair_stride;
};

/// rope, or rope_at where `phases.turns` is set. Packed tokens are one batch. `pairs` may be zero.
/// ops/ checks looked-up positions on the CPU; on the GPU a bad one gives NaN.
struct RopeProblem {
  DType type;
  RotatedHeads q;
  RotatedHeads k;
  int64_t batches;
  int64_t tokens;
  int64_t features;
  int64_t pairs;
  bool interleaved;
  bool backward;
  Positions positions;
  Phases phases;
  /// The data's type or the compute type.
  DType table_type;
  int64_t table_rows;
  AngleTable cos;
  AngleTable sin;
};

/// RopeFrequencies::table. cos and sin have one type, from f16 to f64.
struct RopeTableProblem {
  enum Array : std::uint8_t { kPositions, kCos, kSin };
  Phases phases;
  int64_t pairs;
  Input positions;
  int64_t section_stride;
  DType type;
  void* cos;
  void* sin;
  int64_t cos_pair_stride;
  int64_t sin_pair_stride;
  Axes<3> rows;
};

/// (token, head, feature) values and their cache, which has the data's type, or is fp8 and stores value /
/// scale.
struct CachedHeads {
  const void* in;
  Output cache;
  int64_t features;
  HeadStrides in_strides;
  HeadStrides cache_strides;
  Factor scale;
};

/// append_kv, or rope_append where `phases.turns` is set: then q and k share their features, and rotate.
/// Negative slots are skipped. ops/ refuses slots past the end on the CPU; the GPU skips them.
struct AppendProblem {
  DType type;
  CachedHeads k;
  CachedHeads v;
  int64_t tokens;
  int64_t heads;
  int64_t pages;
  int64_t page_size;
  Input slots;
  int64_t slots_stride;
  RotatedHeads q;
  int64_t pairs;
  bool interleaved;
  Positions positions;
  Phases phases;
};

}  // namespace eaves
