#pragma once

// What becomes of a chunk's sums in decode_attention. Several kernels join chunks and write results, so every
// rounding in those steps is written out.

#include <optional>

#include "cuda/attention/decode_work.cuh"

namespace eaves::cuda {

/// What some keys give a row: N features of the sum of their values, weighted against `weights.peak`.
template <class C, int N>
struct Attended {
  Partial<C> weights{-kInfinity<C>, 0};
  Values<C, N> sums{};

  /// Joining nothing, or to nothing, is exact.
  EAVES_DEVICE void join(const Attended& later) {
    const C peak = max_or_nan(weights.peak, later.weights.peak);
    const C own = fast_exp(weights.peak - shift_for(peak));
    const C other = fast_exp(later.weights.peak - shift_for(peak));
    weights = {peak, std::fma(later.weights.total, other, rounded_product(weights.total, own))};
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = std::fma(later.sums[i], other, rounded_product(sums[i], own));
  }
};

/// A thread's features come in runs of `Run`. The thread that has feature 0 also writes the weights.
template <int Run>
struct OwnFeatures {
  int first;
  int step = 0;
};

template <class C, int N, int Run>
EAVES_DEVICE void write_result(const DecodeAttentionProblem& problem, const QueryHead& row, Attended<C, N> all,
                               const OwnFeatures<Run>& own, bool padding) {
  if (problem.sinks.data != nullptr && !padding)
    all.join({.weights = {load_as<C>(problem.sinks, row.head * problem.sinks_stride), 1}});
  const C factor = rounded_product(all.weights.inverse(), value_of<C>(problem.v.scale));
  const HeadStrides& strides = problem.out_strides;
  const int64_t offset = row.query * strides.batch + row.head * strides.head + own.first * strides.feature;
  const int count = static_cast<int>(problem.v.features) - own.first;
  // The sign of a zero may follow the hidden keys that other rows brought along. Adding 0 removes it.
  for (C& sum : all.sums) sum = std::fma(sum, factor, C{0});
  if constexpr (N == 1) {
    if (count > 0) store_as({problem.out, problem.type}, offset, all.sums[0]);
  } else {
    // From the tensor cores, and so of 16 bits.
    const auto pack = problem.type == DType::f16 ? narrow<f16>(all.sums)
                                                 : std::bit_cast<Pack<f16, N>>(narrow<bf16>(all.sums));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int feature = i / Run * own.step + i % Run;
      if (feature < count)
        store_bits(static_cast<f16*>(problem.out) + offset + feature * strides.feature, pack.bits(i));
    }
  }
  if (own.first != 0) return;
  static_cast<C*>(
      problem.out_lse)[row.query * problem.out_lse_stride[0] + row.head * problem.out_lse_stride[1]] =
      std::fma(std::log(all.weights.total), C{1}, all.weights.peak);
}

/// Acts on a BlockWork.
class AttentionBlock {
 public:
  EAVES_DEVICE AttentionBlock(const DecodeAttention& args, const BlockWork& work) : args_(args), work_(work) {}

  EAVES_DEVICE const BlockWork* operator->() const { return &work_; }
  [[nodiscard]] EAVES_DEVICE int lag_of(int row) const { return work_.lag_of(args_, row); }
  /// The tile after the last that this block takes of a chunk.
  [[nodiscard]] EAVES_DEVICE int chunk_end(int tile) const {
    return std::min(args_.split.chunks.chunk_end(tile), work_.share.tiles.end);
  }

  [[nodiscard]] EAVES_DEVICE bool ends_chunk(int end) const { return chunk_end(end - 1) == end; }

  [[nodiscard]] EAVES_DEVICE int64_t q_offset(int row) const {
    const QueryHead place = place_of(row);
    return place.query * args_.problem.q_strides.batch + place.head * args_.problem.q_strides.head;
  }

  /// Takes a row's sums over the chunk before tile `end`. Block 0 gathers them in `joined` until its last.
  template <class C, int N, int Run>
  EAVES_DEVICE void deliver(int row, int end, const Attended<C, N>& chunk, Attended<C, N>& joined,
                            const OwnFeatures<Run>& own) const {
    if (work_.rank > 0) joined = {};
    joined.join(chunk);
    if (row >= work_.rows || (work_.rank == 0 && end < work_.share.tiles.end)) return;
    const QueryHead place = place_of(row);
    const SlotRange slots = slots_of(place);
    if (work_.rank == 0 && own.first == 0 && args_.filled != nullptr) args_.filled[index_of(place)] = slots;
    if (slots.count == 0) return write_result(args_.problem, place, joined, own, padding());
    const int64_t slot =
        slots.first + (work_.rank > 0 ? args_.split.chunks.chunk_of(end - 1) - work_.share.slot_origin : 0);
    if (own.first == 0) static_cast<Partial<C>*>(args_.slot_weights)[slot] = joined.weights;
#pragma unroll
    for (int i = 0; i < N; i += Run) {
      const int feature = own.first + i / Run * own.step;
      Values<C, Run> run;
#pragma unroll
      for (int k = 0; k < Run; ++k) run[k] = joined.sums[i + k];
      if (feature < args_.slot_pitch)
        store(static_cast<C*>(args_.slot_sums) + slot * args_.slot_pitch + feature, narrow<C>(run));
    }
  }

 private:
  [[nodiscard]] EAVES_DEVICE bool padding() const { return work_.sequence == args_.problem.sequences; }
  [[nodiscard]] EAVES_DEVICE QueryHead place_of(int row) const { return work_.place_of(args_, row); }
  [[nodiscard]] EAVES_DEVICE int index_of(const QueryHead& row) const {
    return row.query * static_cast<int>(args_.problem.query_heads) + row.head;
  }
  [[nodiscard]] EAVES_DEVICE SlotRange slots_of(const QueryHead& row) const {
    return {static_cast<int>(work_.first_slot + int64_t{index_of(row)} * work_.row_slots), work_.share.parts};
  }

  const DecodeAttention& args_;
  const BlockWork& work_;
};

struct AttentionKernel {
  void (*kernel)(DecodeAttention);
  AttentionNeeds needs;
};

/// For 16-bit q, and caches of one type with up to 256 features. It counts keys and pages with an int.
/// Otherwise nothing. The layout has no say, since the kernels round differently.
std::optional<AttentionKernel> tensor_attention_kernel(const DecodeAttentionProblem& problem);

}  // namespace eaves::cuda
