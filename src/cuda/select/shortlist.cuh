#pragma once

// The first k of a row, for about one read of it. Each thread notes the best of its packs. k elements reach the
// k-th best of those, so only the few packs that reach it are read again, and their elements listed and sorted.
// A large k, or a row that defeats the bound, gets its cut by radix selection instead.

#include "cuda/select/radix.cuh"

namespace eaves::cuda {

template <class Row>
class Shortlist {
  using Key = Row::Key;
  using Rank = Row::Rank;
  using Column = Row::Column;

 public:
  EAVES_DEVICE Shortlist(const Crew& crew, const Row& row)
      : crew_(crew),
        row_(row),
        first_(crew.share_start(packs_of(row), crew.block())),
        last_(crew.share_start(packs_of(row), crew.block() + 1)) {}

  /// Reads the row. It comes before peak(), and before a list of up to the plan's most_bounded.
  EAVES_DEVICE void survey() {
    Key best = 0;
    Column best_column = 0;
    each_pack<4>(row_, first_ + thread_index(), last_, block_threads(), [&](const auto& values, Column column) {
      const Key key = Row::key_of(peak_of(values));
      second_ = std::max(second_, std::min(key, best));
      if (key > best) best_column = column;
      best = std::max(key, best);
    });
    if (best != 0) best_ = row_.rank_of(best, best_column + Row::kLength - 1);
  }

  /// The Rank of the row's best pack, which holds its largest value.
  [[nodiscard]] EAVES_DEVICE Rank peak() const { return crew_.largest(best_); }

  /// The column of the first in rank, given peak().
  [[nodiscard]] EAVES_DEVICE Column first_in(Rank peak) const {
    Rank best = 0;
    each_pack<1>(row_, pack_in(peak), pack_in(peak) + 1, 1, [&](const auto& values, Column column) {
#pragma unroll
      for (int i = 0; i < Row::kLength; ++i) best = std::max(best, rank_at(row_, values[i], column + i));
    });
    return row_.column_in(best);
  }

  /// Gives the leader the first k in order. The other blocks get null, and may end.
  [[nodiscard]] EAVES_DEVICE const Rank* first(int k) const {
    int count = k <= crew_.plan.most_bounded ? list_peaks(bound(k)) : -1;
    if (count < 0 || count > crew_.plan.capacity) count = list_by_radix(k);
    if (!crew_.leads()) return nullptr;
    sort(count);
    return list();
  }

  /// Gives thread i of every block the i-th of the ranks between two, in no order, or 0 past the last. There
  /// are no more than the threads and the capacity, and nothing was listed before. No block may end
  /// before the crew's next sync.
  [[nodiscard]] EAVES_DEVICE Rank share_out(Rank lowest, Rank highest) const {
    // Each block lists its own, since an atomic in another block takes a round trip.
    uint32_t* length = &Crew::header().listed;
    append_to<2>(length, list(), first_ + thread_index(), last_, block_threads(), lowest, highest);
    crew_.sync();
    const auto place = static_cast<uint32_t>(thread_index());
    if (crew_.blocks() == 1) return place < *length ? list()[place] : 0;
    const uint32_t ends =
        sum_up_to_lane(lane_index() < crew_.blocks() ? *in_cluster_block(length, lane_index()) : 0);
    int owner = 0;
    uint32_t start = 0;
#pragma unroll
    for (int step = kMostCrewBlocks; step > 0; step /= 2) {
      const uint32_t end = __shfl_sync(kWholeWarp, ends, owner + step - 1);
      if (end > place) continue;
      owner += step;
      start = end;
    }
    return owner < crew_.blocks() ? in_cluster_block(list(), owner)[place - start] : 0;
  }

 private:
  [[nodiscard]] EAVES_DEVICE Rank* list() const { return Crew::shared<Rank>(crew_.plan.list_offset); }
  [[nodiscard]] EAVES_DEVICE Column pack_in(Rank rank) const {
    return static_cast<Key>(row_.column_in(rank) + row_.lead) / Row::kLength;
  }

  /// The best pack of a set of threads, one set for each thread of a block. All blocks see the same sets.
  [[nodiscard]] EAVES_DEVICE Rank set_best() const {
    if (crew_.blocks() == 1) return best_;
    Rank* own = Crew::shared<Rank>();
    Rank* sets = own + block_threads();
    own[opaque(thread_index())] = best_;
    __syncthreads();
    // Neighbouring packs go to different sets, since a row's best are often neighbours.
    const int count = block_threads() >> crew_.plan.cluster_log2;
    const int set = thread_index() & (count - 1);
    Rank best = 0;
#pragma unroll 4
    for (int member = set; member < block_threads(); member += count) best = std::max(best, own[member]);
    in_cluster_block(sets, thread_index() / count)[crew_.block() * count + set] = best;
    cluster_sync();
    return sets[thread_index()];
  }

  /// A Rank that k packs or a few more reach, by bisection of the keys and then, among ties, of the columns. It
  /// is under every pack's if fewer than k sets have one.
  [[nodiscard]] EAVES_DEVICE Rank bound(int k) const {
    const Rank own = set_best();
    int reaching = block_threads();
    const auto bisect = [&](Key value, Key low, Key high, int spare) {
#pragma unroll 1
      while (low < high && reaching > k + spare) {
        const Key middle = high - (high - low) / 2;
        const int count = count_in_block(value >= middle);
        if (count < k) {
          high = middle - 1;
        } else {
          low = middle;
          reaching = count;
        }
      }
      return low;
    };
    const Key own_key = Row::key_in(own) >> Row::kDeadBits;
    const auto [least, largest] = Crew::range(own_key);
    const Key key = bisect(own_key, least, largest, k / 16);
    const Key last = row_.complement(0);
    const Key column = bisect(own_key == key  ? static_cast<Key>(own)
                              : own_key > key ? last
                                              : 0,
                              0, last, k / 4 + 4);
    return Rank{key << Row::kDeadBits} << Row::kKeyBits | column;
  }

  /// Lists the elements that reach the floor in the packs that do, and returns how many there are.
  [[nodiscard]] EAVES_DEVICE int list_peaks(Rank floor) const {
    // A thread with two such packs has forgotten where the second is, so the block reads all of its packs.
    const bool reaches = best_ != 0 && best_ >= floor;
    const bool crowded = reaches && second_ >= Row::key_in(floor);
    int* owners = Crew::shared<int>();
    if (crowded) owners[fetch_add(&Crew::header().crowded, 1)] = thread_index();
    if (reaches && !crowded) append<1>(pack_in(best_), pack_in(best_) + 1, 1, floor);
    __syncthreads();
    const auto count = static_cast<int>(Crew::header().crowded);
    int team_log2 = 0;
    while (count != 0 && 2 * count << team_log2 <= block_threads()) ++team_log2;
    if (thread_index() >> team_log2 < count) {
      const int member = thread_index() & ((1 << team_log2) - 1);
      const Column start = first_ + owners[thread_index() >> team_log2] + member * block_threads();
      append<2>(start, last_, block_threads() << team_log2, floor);
    }
    return listed();
  }

  [[nodiscard]] EAVES_DEVICE int list_by_radix(int k) const {
    // A reference into the kernel's parameters would put the other number on the stack.
    const int most = std::min(int{crew_.plan.capacity}, std::max(2 * k, int{kWarp}));
    Rank floor = 0;
    crew_.sync();
    if (thread_index() == 0) Crew::header().listed = 0;
    if (row_.columns > most) {
      floor = find_cut(crew_, row_, 0, FirstFew{static_cast<Mass>(k), static_cast<Mass>(most - k)}).lowest;
    } else {
      crew_.sync();
    }
    append<2>(first_ + thread_index(), last_, block_threads(), floor);
    return listed();
  }

  /// The order of arrival varies, but the list is sorted afterwards.
  template <int Unroll>
  EAVES_DEVICE void append(Column first, Column last, int step, Rank floor) const {
    append_to<Unroll>(crew_.in_leader(&Crew::header().listed), crew_.in_leader(list()), first, last, step,
                      floor, ~Rank{0});
  }

  template <int Unroll>
  EAVES_DEVICE void append_to(uint32_t* length, Rank* ranks, Column first, Column last, int step, Rank floor,
                              Rank ceiling) const {
    floor = std::max(floor, Rank{1});
    const auto capacity = static_cast<uint32_t>(crew_.plan.capacity);
    each_pack<Unroll>(row_, first, last, step, [&](const auto& values, Column column) {
      Rank found[Row::kLength];
      uint32_t count = 0;
#pragma unroll
      for (int i = 0; i < Row::kLength; ++i) {
        found[i] = rank_at(row_, values[i], column + i);
        if (found[i] > ceiling) found[i] = 0;
        count += found[i] >= floor ? 1 : 0;
      }
      if (count == 0) return;
      uint32_t place = fetch_add(length, count);
      if (place + count > capacity) {
        // The count need only stay too large, and in a long enough row it would wrap.
        if (place > capacity) fetch_add(length, 0U - count);
        return;
      }
#pragma unroll
      for (int i = 0; i < Row::kLength; ++i) {
        if (found[i] >= floor) ranks[place++] = found[i];
      }
    });
  }

  /// How many were appended, which is more than the capacity if some found no room.
  [[nodiscard]] EAVES_DEVICE int listed() const {
    crew_.sync();
    const auto count = static_cast<int>(*crew_.in_leader(&Crew::header().listed));
    if (crew_.blocks() > 1) cluster_sync();
    return count;
  }

  EAVES_DEVICE void sort(int count) const {
    Rank* ranks = list();
    if (count > std::min(block_threads(), int{kMostCompared})) return sort_bitonic(ranks, count);
    const bool has_one = thread_index() < count;
    const Rank own = has_one ? ranks[thread_index()] : 0;
    int place = 0;
    if (has_one) {
#pragma unroll 8
      for (int i = 0; i < count; ++i) place += ranks[i] > own ? 1 : 0;
    }
    __syncthreads();
    if (has_one) ranks[place] = own;
    __syncthreads();
  }

  /// In this form of the network every exchange moves the larger forward, so the list needs no padding.
  static EAVES_DEVICE void sort_bitonic(Rank* ranks, int count) {
#pragma unroll 1
    for (int half = 1; half < count; half *= 2) {
#pragma unroll 1
      for (int gap = half; gap > 0; gap /= 2) {
        for (int pair = thread_index();; pair += block_threads()) {
          const int front = pair + (pair & -gap);
          if (front >= count) break;
          const int back = front ^ (gap == half ? 2 * half - 1 : gap);
          if (back >= count) continue;
          const Rank a = ranks[front];
          const Rank b = ranks[back];
          if (a > b) continue;
          ranks[front] = b;
          ranks[back] = a;
        }
        __syncthreads();
      }
    }
  }

  const Crew& crew_;
  const Row& row_;
  /// This block's packs.
  Column first_;
  Column last_;
  /// This thread's best pack, ranked by its peak and its last column, and the peak of its next best.
  Rank best_ = 0;
  Key second_ = 0;
};

}  // namespace eaves::cuda
