#pragma once

#include <optional>

#include "cuda/engine/map/tiling.h"
#include "cuda/plan/divisor.h"

namespace eaves::cuda {

/// Some of a tile's axes, innermost first, with strides in bytes.
struct TileAxes {
  struct Axis {
    SmallDivisor size;
    int shared_stride;
    int64_t global_stride;
  };
  struct Place {
    int64_t global;
    int shared;
  };
  /// A tile has under 2^16 elements and no unit axis.
  static constexpr int kMax = 15;

  int rank = 0;
  int count = 1;
  Axis axis[kMax];

  void push(int64_t size, int shared_stride, int64_t global_stride) {
    axis[rank++] = {SmallDivisor(size), shared_stride, global_stride};
    count *= static_cast<int>(size);
  }

  [[nodiscard]] constexpr Place locate(int index) const {
    Place place{};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < rank; ++i) {
      const auto [outer, position] = axis[i].size.divide(index);
      place.global += static_cast<uint32_t>(position) * axis[i].global_stride;
      place.shared += position * axis[i].shared_stride;
      index = outer;
    }
    return place;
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
  /// A run that would be too long is cut, along the last axis of in_runs. The last cut is moved back to end
  /// with the run, as the last pack of each run is.
  int last_cut_first_run;
  TileAxes::Place last_cut_shift;
  int out_run_bytes;
  int shared_bytes;
};

/// Trades 16-byte packs within 128-byte lines, by three higher bits of the address.
constexpr int packs_traded(int address, int shift) { return address ^ (address >> shift & 0x70); }

/// How threads are laid over the input runs, and how they keep out of each other's banks.
struct Scatter {
  static constexpr int kNoSwizzle = 24;
  /// One instruction can pick any bytes from two words.
  static constexpr int kSkew = 7;

  struct Coordinates {
    int first_run;
    int pack;
  };

  int lanes;
  /// Of an input run.
  SmallDivisor packs;
  /// So many neighbouring threads take one pack of different runs, whose elements share words of the tile.
  int interleave_log2;
  /// A thread's runs are so many apart.
  int run_step;
  int swizzle_shift;
  /// In its turn i a thread stores element i ^ (pack & skew): for bytes, much cheaper than a swizzle.
  int skew;

  [[nodiscard]] constexpr Coordinates coordinates(int thread) const {
    const auto [group, pack] = packs.divide(thread >> interleave_log2);
    return {(group << interleave_log2) + (thread & ((1 << interleave_log2) - 1)), pack};
  }

  [[nodiscard]] constexpr int element(const TileShape& tile, int pack, int turn) const {
    return std::min(pack * lanes, tile.in_elements.count - lanes) + (turn ^ (pack & skew));
  }
};

struct TransposePlan {
  /// The tiles along one axis. The last one is moved back to end with the axis, so every tile is whole,
  /// and a few elements are written twice with the same value.
  struct Steps {
    SmallDivisor count;
    int step;
    int64_t last_start;
    int64_t in_stride;
    int64_t out_stride;
  };
  Grid grid;
  int rank;
  /// The entry of `steps` along which tiles overlap, or -1.
  int overlapping;
  /// Every run of that array is a whole number of aligned packs.
  bool in_aligned;
  bool out_aligned;
  /// The bytes that a tile reads, from its first element.
  int64_t in_begin;
  int64_t in_end;

  SmallDivisor out_packs;
  Scatter scatter;
  TileShape tile;
  Steps steps[kMaxAxes];
};

/// How a move would go without tiles.
struct DirectCopy {
  /// The output falls into aligned packs.
  bool stores_packs;
  /// The runs are short, and would go by lone elements.
  bool scatters_runs;
};

/// Nothing where tiles do not pay: the arrays' runs can be copied as they are, or one has no runs.
std::optional<TransposePlan> plan_transpose(const MoveProblem& problem, DirectCopy direct,
                                            const DeviceInfo& device);

}  // namespace eaves::cuda
