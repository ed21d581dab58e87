#pragma once

// Which box of elements a block transposes, and in what order the boxes go.

#include <array>
#include <optional>

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"
#include "problem/move.h"

namespace eaves::cuda {

inline constexpr int kMaxTransposeThreads = 512;

using Extents = std::array<int64_t, kMaxAxes>;

/// The axes that are contiguous in one array, innermost first.
struct ContiguousAxes {
  int length = 0;
  int64_t elements = 1;
  std::array<int, kMaxAxes> axis{};

  ContiguousAxes(const Axes<2>& axes, int array);

  /// The elements in one of a tile's runs.
  [[nodiscard]] int64_t run(const Axes<2>& axes, const Extents& extents) const;
  /// The first axis that a tile does not cover whole, or -1.
  [[nodiscard]] int first_split(const Axes<2>& axes, const Extents& extents) const;
};

struct Tiling {
  Extents extents;
  /// Writing part of a sector is slow. So tiles may overlap by so many steps along the output, and write
  /// only whole sectors where they meet.
  int overlap;
  /// Whether consecutive tiles are neighbours in the input rather than in the output.
  bool follows_input;
  int threads;
};

/// Nothing if even the shortest runs make too large a tile.
std::optional<Tiling> choose_tiling(const MoveProblem& problem, const ContiguousAxes& in,
                                    const ContiguousAxes& out, const DeviceInfo& device);

}  // namespace eaves::cuda
