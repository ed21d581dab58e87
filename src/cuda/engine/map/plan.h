#pragma once

#include <iosfwd>
#include <optional>

#include "cuda/engine/map/tile_plan.h"
#include "cuda/engine/map/transpose_plan.h"

namespace eaves::cuda {

inline constexpr int kMapThreads = 256;
/// The packs that a thread of map_aligned or map_strided has in flight.
inline constexpr int kMapUnroll = 2;
/// The lone elements of a thread on the path `scattered`. Eight mainly helped bytes and broadcasts (H200).
inline constexpr int kScatteredUnroll = 4;
/// The packs of map_periodic that share one gather.
inline constexpr int kPeriodicUnroll = 8;

enum class MapPath : std::uint8_t {
  dense,       // contiguous and aligned
  aligned,     // runs of whole, aligned packs; an input may be constant along them, as a column is
  periodic,    // contiguous, against a repeated row that is no whole number of packs
  strided,     // packs at any alignment
  tiled,       // through shared memory, with types known only at run time: transposed inputs, and rare types
  transposed,  // a move that reorders axes, or whose runs start within packs
  scattered,   // several lone elements for each thread: short runs, and steps
  elements,    // an element for each thread: small problems, and whatever nothing else takes
};

/// The paths that are compiled for a problem's types, beside `scattered` and `elements`.
enum class MapKernels : std::uint8_t {
  untyped,  // only `tiled`
  dense,    // and `tiled`
  packs,    // all but `transposed`
  moves,    // `dense`, `aligned` and `strided`
};

struct MapPlan {
  MapPath path;
  Grid grid;
  /// strided: the first pack starts this many elements early, so that the output's packs are aligned.
  int lead = 0;
  /// periodic: which input repeats, and how many packs lie between a thread's.
  int row = 0;
  int64_t step = 0;
  /// aligned: the packs of a thread, which is one while the GPU has threads enough.
  int turns = 0;
  std::optional<TilePlan> tiles = std::nullopt;
  std::optional<TransposePlan> transpose = std::nullopt;
};

MapPlan plan_map(const MapArrays& arrays, MapKernels kernels, const DeviceInfo& device);

MapArrays arrays_of(const MoveProblem& problem);
MapPlan plan_move(const MoveProblem& problem, const DeviceInfo& device);

std::ostream& operator<<(std::ostream& stream, MapPath path);
std::ostream& operator<<(std::ostream& stream, const MapPlan& plan);

}  // namespace eaves::cuda
