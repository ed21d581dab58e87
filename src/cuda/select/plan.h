#pragma once

// Selection compares and adds only integers, so no result depends on its plan.

#include <iosfwd>

#include "cuda/plan/device_info.h"
#include "cuda/plan/integers.h"
#include "problem/select.h"
#include "problem/take.h"

namespace eaves::cuda {

inline constexpr int kMostCrewBlocks = 16;
/// Shared memory begins with the few words that a crew's reductions pass through.
inline constexpr int kCrewHeaderBytes = 1152;
/// Each thread's share of the area that holds first the threads' peaks and then a histogram.
inline constexpr int kCrewWorkBytes = 32;
/// Up to so many listed ranks are ordered by comparing each with all the others.
inline constexpr int kMostCompared = 256;
/// A block's threads where each warp has a row.
inline constexpr int kWarpRowThreads = 128;
/// The bits that number the entries of a warp's list.
inline constexpr int kWarpListBits = 13;

/// The most packs that a warp reads again. The spare ones end its bisection sooner.
constexpr int kept_packs(int k) { return k + k / 4 + 8; }

/// How rows are read.
enum class RowForm : std::uint8_t {
  packed,   // f16, bf16 or f32 of unit stride, in aligned packs, with ranks of 64 bits
  general,  // any type and stride, as pairs of doubles, with ranks of 128 bits
};

constexpr int most_crew_threads(RowForm form) { return form == RowForm::packed ? 1024 : 512; }

enum class SelectDriver : std::uint8_t {
  crew,            // a block or a cluster takes a row
  warp_registers,  // a warp holds a row in registers
  warp_list,       // a warp lists the peaks of a row's packs in shared memory
};

struct SelectPlan {
  SelectDriver driver;
  RowForm form;
  /// For warp_registers.
  int lane_packs;
  /// For warp_list.
  int warp_bytes;
  /// For a crew, as is the rest.
  int cluster_log2;
  /// The bits that number a row's columns, and those of its last pack.
  int column_bits;
  /// Up to this k, the threads' peaks give a bound that few more than k elements reach.
  int most_bounded;
  /// The ranks that the shortlist holds.
  int capacity;
  /// A pass of radix selection decides so many bits. Each bin has copies, since floats crowd into few.
  int digit_bits;
  int copies_log2;
  int totals_offset;
  int list_offset;
  Grid grid;
};

SelectPlan plan_top_k(const TopKProblem& problem, const DeviceInfo& device);
SelectPlan plan_sample(const SampleProblem& problem, const DeviceInfo& device);

inline constexpr int kTakeThreads = 256;
/// The pieces that a thread has in flight.
inline constexpr int kTakeUnroll = 2;

struct TakePlan {
  /// A thread moves pieces of so many bytes.
  int width;
  /// The pieces are aligned in out alone, and those at a run's ends are partial.
  bool shifted;
  int64_t run_pieces;
  /// The problem's, in the order in which they are taken.
  Axes<3> runs;
  Grid grid;
};

TakePlan plan_take(const TakeProblem& problem);

std::ostream& operator<<(std::ostream& stream, const SelectPlan& plan);
std::ostream& operator<<(std::ostream& stream, const TakePlan& plan);

}  // namespace eaves::cuda
