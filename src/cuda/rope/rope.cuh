#pragma once

// What the kernels share that rotate heads and move them, to an output or into a cache.

#include <span>

#include "cuda/rope/angles.cuh"
#include "cuda/rope/plan.h"

namespace eaves::cuda {

/// One of q, k and v. One that is `cached` goes to its tokens' slots.
struct HeadArray {
  const void* in;
  Output out;
  HeadStrides in_strides;
  HeadStrides out_strides;
  int64_t heads;
  int64_t features;
  int64_t pairs;
  bool cached = false;
  Factor scale = {};

  [[nodiscard]] bool empty() const { return heads == 0 || features == 0; }
};

/// What the arrays of one launch have in common.
struct Tokens {
  static constexpr int64_t kSkipped = std::numeric_limits<int64_t>::min();

  int64_t batches;
  int64_t count;
  bool interleaved;
  Positions positions;
  Input slots = {};
  int64_t slots_stride = 0;
  int64_t capacity = 0;
  Divisor page_size = {};

  [[nodiscard]] EAVES_DEVICE int64_t position_offset(int64_t batch, int64_t token, int section) const {
    return section * positions.section_stride + batch * positions.batch_stride + token * positions.token_stride;
  }

  /// Without positions, a token's is its number.
  [[nodiscard]] EAVES_DEVICE int64_t position_at(int64_t offset, int64_t token) const {
    return positions.array.data != nullptr ? load_index(positions.array, offset) : token;
  }

  [[nodiscard]] EAVES_DEVICE int64_t slot_of(const HeadArray& array, int64_t token) const {
    return array.cached ? load_index(slots, token * slots_stride) : token;
  }

  [[nodiscard]] EAVES_DEVICE int64_t out_offset(const HeadArray& array, int64_t slot) const {
    if (!array.cached) return slot * array.out_strides.token;
    if (slot < 0 || slot >= capacity) return kSkipped;
    const auto [page, offset] = page_size.divide(slot);
    return page * array.out_strides.batch + offset * array.out_strides.token;
  }
};

/// Shares one launch's blocks among up to three arrays, each with its own Work.
template <class Work>
class BlockShares {
 public:
  void add(const Work& work, int64_t blocks) {
    work_[count_++] = work;
    const int64_t end = this->blocks() + blocks;
    std::fill(starts_ + count_, std::end(starts_), end);
  }
  [[nodiscard]] int64_t blocks() const { return starts_[kMost]; }

  [[nodiscard]] EAVES_DEVICE const Work& work() const { return work_[owner()]; }
  /// This block's number among its array's.
  [[nodiscard]] EAVES_DEVICE int64_t block() const { return block_index() - starts_[owner()]; }

 private:
  static constexpr int kMost = 3;

  [[nodiscard]] EAVES_DEVICE int owner() const {
    return block_index() >= starts_[2] ? 2 : block_index() >= starts_[1] ? 1 : 0;
  }

  int64_t starts_[kMost + 1]{};
  int count_ = 0;
  Work work_[kMost]{};
};

template <class Work, class Angles>
struct RopeArgs {
  Tokens tokens;
  BlockShares<Work> shares;
  Angles angles;
};

template <class Body>
EAVES_DEVICE void switch_fp8(DType type, Body&& body) {
  if (type == DType::e4m3) return body(std::type_identity<e4m3>{});
  body(std::type_identity<e5m2>{});
}

}  // namespace eaves::cuda
