#pragma once

// Radix selection: the Rank at which the masses of a row, taken in rank order, reach a goal. With a mass of 1
// for each element that is top-k's cut, and with probabilities it is top-p's. Each digit reads the row again.

#include "cuda/select/crew.cuh"
#include "cuda/select/row.cuh"

namespace eaves::cuda {

/// Masses by digit, for a whole crew. Shared memory adds only 32 bits at once, so the words of a sum lie apart.
class Histogram {
 public:
  EAVES_DEVICE explicit Histogram(const Crew& crew)
      : crew_(crew), low_(Crew::shared<uint32_t>()), high_(low_ + (bins() << crew.plan.copies_log2)) {}

  [[nodiscard]] EAVES_DEVICE int bins() const { return 1 << crew_.plan.digit_bits; }

  /// The barriers keep other uses of the memory apart.
  EAVES_DEVICE void clear() const {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCrewWorkBytes / 4; ++i) low_[i * block_threads() + thread_index()] = 0;
    __syncthreads();
  }

  EAVES_DEVICE void add(int bin, Mass mass) const {
    const int at = place(bin, thread_index());
    const auto low = static_cast<uint32_t>(mass);
    const uint32_t carry = fetch_add(low_ + at, low) + low < low ? 1 : 0;
    const uint32_t high = static_cast<uint32_t>(mass >> 32) + carry;
    if (high != 0) fetch_add(high_ + at, high);
  }

  /// Empties the bins, and gives thread i the crew's total of the i-th from the top.
  EAVES_DEVICE Mass take() {
    __syncthreads();
    const bool has_bin = thread_index() < bins();
    Mass total = 0;
    for (int first = 0; has_bin && first < 1 << crew_.plan.copies_log2; first += kCopiesAtOnce) {
      const int at = place(bins() - 1 - thread_index(), first + thread_index() * kCopiesAtOnce);
      const auto low = load(low_ + at);
      const auto high = load(high_ + at);
#pragma unroll
      for (int i = 0; i < kCopiesAtOnce; ++i) total += Mass{high.word[i]} << 32 | low.word[i];
      store(low_ + at, Pack<uint32_t>{});
      store(high_ + at, Pack<uint32_t>{});
    }
    if (crew_.blocks() == 1) return total;
    // Two sets alternate, since a block may be a pass ahead of one that still reads its totals.
    odd_ = !odd_;
    Mass* own = Crew::shared<Mass>(crew_.plan.totals_offset) + (odd_ ? bins() : 0) + thread_index();
    if (has_bin) *own = total;
    cluster_sync();
    if (!has_bin) return 0;
    total = 0;
    // Each block starts with another, so that they do not all queue at one.
#pragma unroll
    for (int i = 0; i < kMostCrewBlocks; ++i) {
      if (i < crew_.blocks()) total += *in_cluster_block(own, i ^ crew_.block());
    }
    return total;
  }

 private:
  static constexpr int kCopiesAtOnce = kLanes<uint32_t>;

  [[nodiscard]] EAVES_DEVICE int place(int bin, int copy) const {
    return bin << crew_.plan.copies_log2 | (copy & ((1 << crew_.plan.copies_log2) - 1));
  }

  const Crew& crew_;
  uint32_t* low_;
  uint32_t* high_;
  bool odd_ = false;
};

/// The Ranks among which the goal is reached: where their running mass first exceeds `rest`.
template <class Rank>
struct Bin {
  Rank lowest;
  Rank highest;
  Mass rest;
};

/// Narrows down the Ranks from `least` up. `Goal` has mass(value); needed(total), from 1 to the total; and
/// is_content(crossing, lowest value), which ends the search. The crew must sync before another search, and
/// before any of its blocks ends.
template <class Row, class Goal>
EAVES_DEVICE Bin<typename Row::Rank> find_cut(const Crew& crew, const Row& row, typename Row::Rank least,
                                              const Goal& goal) {
  using Rank = Row::Rank;
  const auto packs = packs_of(row);
  Histogram histogram(crew);
  histogram.clear();
  Rank prefix = 0;
  Bin<Rank> bin{least != 0 ? least : 1, ~Rank{0}, 0};
#pragma unroll 1
  for (int open = Row::kRankBits; open > 0;) {
    const int shift = std::max(open - crew.plan.digit_bits, 0);
    each_pack<2>(row, crew.share_start(packs, crew.block()) + thread_index(),
                 crew.share_start(packs, crew.block() + 1), block_threads(),
                 [&](const auto& values, auto column) {
#pragma unroll
                   for (int i = 0; i < Row::kLength; ++i) {
                     const Rank rank = rank_at(row, values[i], column + i);
                     if (rank < bin.lowest || rank > bin.highest) continue;
                     histogram.add(static_cast<int>((rank ^ prefix) >> shift), goal.mass(values[i]));
                   }
                 });
    const Crossing cut = Crew::crossing(histogram.take(), histogram.bins(), [&](Mass total) {
      return open == Row::kRankBits ? goal.needed(total) - 1 : bin.rest;
    });
    prefix |= static_cast<Rank>(histogram.bins() - 1 - cut.thread) << shift;
    open = row.live_bits(shift);
    bin = {prefix > bin.lowest ? prefix : bin.lowest, prefix | ((Rank{1} << open) - 1), cut.rest};
    if (goal.is_content(cut, Row::value_in(bin.lowest))) break;
  }
  return bin;
}

/// The goal of the first `count` elements, and at most `extra` more.
struct FirstFew {
  Mass count;
  Mass extra;

  static EAVES_DEVICE Mass mass(auto /*value*/) { return 1; }
  [[nodiscard]] EAVES_DEVICE Mass needed(Mass /*total*/) const { return count; }
  [[nodiscard]] EAVES_DEVICE bool is_content(const Crossing& cut, auto /*lowest*/) const {
    return cut.mass - 1 - cut.rest <= extra;
  }
};

}  // namespace eaves::cuda
