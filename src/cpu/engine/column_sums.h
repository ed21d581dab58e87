#pragma once

// The row engine for a kernel that also sums over the rows, as a weight's gradient does. Its
// write(work, statistics, measured, sums) adds to kSums ColumnSums, and store(sums, first_column, columns)
// takes their totals. Blocks of rows are summed in turn and the blocks pairwise, so the threads change no bit.

#include "cpu/engine/rows.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// Running sums for each of a tile's columns.
template <class C>
struct ColumnSums {
  C* data;
  int64_t pitch;
  /// The tile's.
  int64_t rows;

  C* operator[](int sum) const { return data + sum * pitch; }

  template <bool Across>
  HWY_INLINE void add(int sum, Spot<C, Across> spot, Vec<C> terms) const {
    if constexpr (Across) {
      const auto real = hn::FirstN(Tag<C>(), static_cast<std::size_t>(std::min(rows - spot.index, kLanes<C>)));
      (*this)[sum][spot.line] += Sum::of_lanes(hn::IfThenElseZero(real, terms));
    } else {
      store(hn::Add(load<C>((*this)[sum] + spot.index), terms), (*this)[sum] + spot.index);
    }
  }
};

template <class C, int Arrays, class Kernel>
class SummingRowEngine : RowEngine<C, Arrays, Kernel> {
  using Engine = RowEngine<C, Arrays, Kernel>;
  using Engine::kernel_, Engine::segments_, Engine::tiles_, Engine::tiling_;
  using Work = TileWork<C, Arrays>;

 public:
  SummingRowEngine(const RowTiling<C, Arrays>& tiling, const Kernel& kernel)
      : Engine(tiling, kernel, true),
        block_(divide_up(kBlockRows, tiling.rows())),
        blocks_(divide_up(tiling.batches(), block_)),
        pitch_(round_up(tiling.columns(), kLineBytes / kBytes<C>)),
        size_(Kernel::kSums * pitch_) {}

  void run() const { tiles_ == 1 ? share_rows() : share_columns(); }

 private:
  static constexpr int64_t kBlockRows = 32;

  /// Each thread takes whole subtrees of blocks.
  void share_rows() const {
    const auto group = static_cast<int64_t>(
        std::bit_ceil(static_cast<std::uint64_t>(divide_up(blocks_, 16 * int64_t{thread_count()}))));
    const int64_t groups = divide_up(blocks_, group);
    const Buffer<C> sums(groups * size_);
    parallel_for(groups, std::min(group * block_, tiling_.batches()) * tiling_.tile_cost(),
                 [&](int64_t begin, int64_t end) {
                   Work work = tiling_.make_work();
                   const StatisticsBuffer<C> statistics = this->make_statistics(1);
                   const Buffer<C> slots(pairwise_slots(group) * size_);
                   for (int64_t i = begin; i < end; ++i) {
                     sum_blocks(i * group, std::min(blocks_, (i + 1) * group), slots.data(),
                                [&](const Cursor<Arrays>& rows, int64_t /*batch*/, C* slot) {
                                  tiling_.aim(work, rows, 0);
                                  kernel_.measure(work, statistics[0]);
                                  kernel_.conclude(work, statistics[0]);
                                  kernel_.write(work, statistics[0], true,
                                                {slot, pitch_, work.tile.extent.rows});
                                });
                     std::copy_n(slots.data(), size_, sums.data() + i * size_);
                   }
                 });
    join_pairwise(groups, [&](int64_t into, int64_t from) {
      add_to(sums.data() + into * size_, sums.data() + from * size_, size_);
    });
    kernel_.store({sums.data(), pitch_, 0}, 0, tiling_.columns());
  }

  /// Long rows are read twice in any case, so the second pass goes down the columns.
  void share_columns() const {
    const StatisticsBuffer<C> statistics = this->make_statistics(tiling_.batches() * segments_);
    this->measure_all(statistics);
    parallel_for(tiles_, tiling_.batches() * tiling_.tile_cost(), [&](int64_t begin, int64_t end) {
      Work work = tiling_.make_work();
      work.step = {tiling_.rows(), 0};
      const Buffer<C> slots(pairwise_slots(blocks_) * size_);
      for (int64_t tile = begin; tile < end; ++tile) {
        sum_blocks(0, blocks_, slots.data(), [&](const Cursor<Arrays>& rows, int64_t batch, C* slot) {
          tiling_.aim(work, rows, tile);
          kernel_.write(work, statistics[batch * segments_], false, {slot, pitch_, work.tile.extent.rows});
        });
        kernel_.store({slots.data(), pitch_, 0}, work.tile.first_column, work.tile.extent.columns);
      }
    });
  }

  /// Calls body(rows, batch, slot) for each batch of these blocks. Their sum ends in the first slot.
  template <class Body>
  void sum_blocks(int64_t block, int64_t end, C* slots, const Body& body) const {
    int64_t batch = block * block_;
    Cursor<Arrays> rows = tiling_.cursor(batch);
    sum_pairwise(
        [&](int i) {
          fill<C>(slots + i * size_, size_, 0);
          for (const int64_t last = std::min(tiling_.batches(), ++block * block_); batch < last;
               ++batch, rows.step())
            body(rows, batch, slots + i * size_);
          return block < end;
        },
        [&](int into, int from) { add_to(slots + into * size_, slots + from * size_, size_); });
  }

  /// The batches of a block.
  int64_t block_;
  int64_t blocks_;
  /// The elements of one sum, and of a slot that has them all.
  int64_t pitch_;
  int64_t size_;
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
