#pragma once

#include <optional>

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"
#include "problem/move.h"

namespace eaves::cuda {

inline constexpr int kTransposeThreads = 256;

/// Some of a tile's axes, innermost first, with strides in bytes.
struct TileAxes {
  struct Axis {
    int size;
    int shared_stride;
    int64_t global_stride;
  };
  /// A tile has under 2^16 elements and no unit axis.
  static constexpr int kMax = 15;

  int rank = 0;
  int count = 1;
  Axis axis[kMax];

  void push(const Axis& next) {
    axis[rank++] = next;
    count *= next.size;
  }
};

/// A tile is a box over any number of axes, chosen so that it is made of long runs in both arrays.
/// Threads read input runs in packs and scatter the elements into shared memory, which holds the output
/// runs at the same misalignment as the output does. Whole packs then go from there to the output.
struct TileShape {
  /// The elements of an input run, the input runs, and the output runs.
  TileAxes in_elements;
  TileAxes in_runs;
  TileAxes out_runs;
  /// A run that would be too long is cut, along the last axis of in_runs. The last cut's runs may be shorter.
  int last_cut_first_run;
  int last_cut_elements;
  int out_run_bytes;
  int shared_bytes;
  /// Spreads the scatter over the banks: see swizzled().
  int swizzle_shift;
};

/// Trades 16-byte packs within 128-byte lines, by three higher bits of the address.
constexpr int swizzled(int address, int shift) { return address ^ (address >> shift & 0x70); }

struct TransposePlan {
  /// The tiles along one axis. The last one is moved back to end with the axis, so every tile is whole,
  /// and a few elements are written twice with the same value.
  struct Steps {
    int64_t count;
    int64_t step;
    int64_t last_start;
    int64_t in_stride;
    int64_t out_stride;
  };
  TileShape tile;
  int rank;
  Steps steps[kMaxAxes];
  int64_t tiles;
  /// Every run of that array is a whole number of aligned packs.
  bool in_aligned;
  bool out_aligned;
  /// Writing part of a sector is slow. So along this entry of `steps`, if not -1, tiles overlap by a sector,
  /// and write only whole ones where they meet.
  int overlapping;
};

/// Nothing where tiles do not pay: the innermost runs are already long, or an array has no runs.
std::optional<TransposePlan> plan_transpose(const MoveProblem& problem, const DeviceInfo& device);

}  // namespace eaves::cuda
