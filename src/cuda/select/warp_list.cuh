#pragma once

// The first k of a row by one warp, with no barrier. The peak of every pack goes to shared memory. The first k
// elements lie in the first k packs, so only those are read again.

#include "cuda/select/crew.cuh"
#include "cuda/select/row.cuh"

namespace eaves::cuda {

template <class Row>
class WarpList {
  /// A key over the complement of a place in a list. That fits in the dead bits of a 16-bit value's key.
  using Entry = std::conditional_t<Row::kDeadBits >= kWarpListBits, uint32_t, uint64_t>;
  static constexpr int kKeyShift = std::max(kWarpListBits - Row::kDeadBits, 0);
  static constexpr int kPlaceMask = (1 << kWarpListBits) - 1;
  /// Lists are read so many entries at a time, and are padded with zeros.
  static constexpr int kGroup = kLanes<Entry>;

 public:
  /// Calls give(place, column) for the first k, each in some lane.
  static EAVES_DEVICE void first(const Row& row, int k, std::byte* shared, const auto& give) {
    auto* packs = reinterpret_cast<Entry*>(shared);
    each_pack<4>(row, lane_index(), packs_of(row), kWarp, [&](const auto& values, int column) {
      const auto pack = static_cast<int>(static_cast<uint32_t>(column + row.lead) / Row::kLength);
      packs[pack] = entry_of(Row::key_of(peak_of(values)), pack);
    });
    const Kept best = keep_first(packs, packs_of(row), k, kept_packs(k));
    const auto first_column = [&](int slot) { return place_in(packs[slot]) * Row::kLength - row.lead; };

    Entry* elements = packs + round_up(best.count, kGroup);
    const Entry floor = std::max<Entry>(best.floor & ~Entry{kPlaceMask}, 1);
    int count = 0;
#pragma unroll 1
    for (int slot = lane_index(); slot - lane_index() < best.count; slot += kWarp) {
      Entry found[Row::kLength] = {};
      if (slot < best.count) {
        const int pack = place_in(packs[slot]);
        each_pack<1>(row, pack, pack + 1, 1, [&](const auto& values, int column) {
#pragma unroll
          for (int i = 0; i < Row::kLength; ++i) {
            if (row.has(column + i)) found[i] = entry_of(Row::key_of(values[i]), slot * Row::kLength + i);
          }
        });
      }
      int own = 0;
#pragma unroll
      for (int i = 0; i < Row::kLength; ++i) own += found[i] >= floor ? 1 : 0;
      int end = count + sum_up_to_lane(own);
      count = __shfl_sync(kWholeWarp, end, kWarp - 1);
#pragma unroll
      for (int i = 0; i < Row::kLength; ++i) {
        if (found[i] >= floor) elements[--end] = found[i];
      }
    }

    count = keep_first(elements, count, k, (k + kWarp - 1) & -kWarp).count;
#pragma unroll 1
    for (int i = lane_index(); i < count; i += kWarp) {
      const Entry own = elements[i];
      int place = 0;
      each_entry(elements, 0, count, kGroup, [&](Entry other) { place += other > own ? 1 : 0; });
      if (place < k) give(place, first_column(place_in(own) / Row::kLength) + place_in(own) % Row::kLength);
    }
  }

 private:
  static EAVES_DEVICE Entry entry_of(uint32_t key, int place) {
    return Entry{key} << kKeyShift | static_cast<uint32_t>(place ^ kPlaceMask);
  }
  static EAVES_DEVICE int place_in(Entry entry) { return static_cast<int>(~entry & kPlaceMask); }

  static EAVES_DEVICE void each_entry(const Entry* list, int first, int count, int step, const auto& visit) {
#pragma unroll 4
    for (int i = first; i < count; i += step) {
      const auto group = std::bit_cast<std::array<Entry, kGroup>>(load(list + i));
#pragma unroll
      for (int j = 0; j < kGroup; ++j) visit(group[j]);
    }
  }

  static EAVES_DEVICE void pad(Entry* list, int count) {
    if (lane_index() < (-count & (kGroup - 1))) list[count + lane_index()] = 0;
    __syncwarp();
  }

  struct Kept {
    int count;
    Entry floor;
  };

  /// Cuts a list down to its largest k to `most` entries, which keep their order, by bisection.
  static EAVES_DEVICE Kept keep_first(Entry* list, int count, int k, int most) {
    pad(list, count);
    if (count <= most) return {count, 0};
    const auto each_own = [&](const auto& visit) {
      each_entry(list, lane_index() * kGroup, count, kWarp * kGroup, visit);
    };
    Entry peak = 0;
    each_own([&](Entry entry) { peak = std::max(peak, entry); });
    Entry low = 0;
    Entry high = max_of_lanes(peak);
    // About a hundred entries of a long list reach the least of the lanes' peaks, so it is the first guess.
    Entry floor = ~max_of_lanes<Entry>(peak != 0 ? ~peak : 0);
#pragma unroll 1
    for (;; floor = high - (high - low) / 2) {
      int reaching = 0;
      each_own([&](Entry entry) { reaching += entry >= floor ? 1 : 0; });
      reaching = sum_in_warp(reaching);
      if (reaching < k) {
        high = floor - 1;
      } else if (reaching > most) {
        low = floor;
      } else {
        break;
      }
    }
    int kept = 0;
#pragma unroll 2
    for (int i = lane_index(); i - lane_index() < count; i += kWarp) {
      const Entry entry = i < count ? list[i] : 0;
      const uint32_t votes = votes_in_warp(entry >= floor);
      __syncwarp();
      if (entry >= floor) list[kept + __popc(votes & ((1U << lane_index()) - 1))] = entry;
      kept += __popc(votes);
    }
    pad(list, kept);
    return {kept, floor};
  }
};

}  // namespace eaves::cuda
