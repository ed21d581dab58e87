#pragma once

// What the kernels of matmul_softmax share. A block takes a band of rows. Where its cluster cannot hold whole
// rows of scores, it computes them twice: first to measure each row's peak and total, then to write. If such
// bands are few, the columns are split among blocks too, and the two passes are two launches.

#include "cuda/device/mask.cuh"
#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/matmul_softmax/plan.h"
#include "cuda/matmul_softmax/weights.cuh"
#include "problem/softmax.h"

namespace eaves::cuda {

struct MatmulSoftmax {
  MatmulSoftmaxProblem problem;
  Indexer<5> batches;
  ScoreScale scale;
  int band_rows;
  Divisor bands;
  Divisor splits;
  int64_t split_columns;
  bool measures;
  bool writes;
  /// From the launch that measures to the one that writes, as (batch, row, split).
  void* partials;

  /// Whether each row of the array starts on a pack. b's rows run along k where `b_by_columns`.
  bool a_in_packs;
  bool b_in_packs;
  bool out_in_packs;
  bool b_by_columns;
  bool mask_in_pairs;
  /// Its rows are whole, aligned runs of as many columns as a pack of the result has.
  bool mask_in_packs;
};

/// One block's rows and columns. Rows past the last stand for it, and are not written.
class Band {
 public:
  EAVES_DEVICE explicit Band(const MatmulSoftmax& args) : args_(args) {
    const auto [flat_band, split] = args.splits.divide(block_index());
    const auto [batch, band] = args.bands.divide(flat_band);
    offsets_ = args.batches(batch);
    // Under `causal` the last rows take longest, so they start first.
    first_row_ = (args.bands.value() - 1 - band) * args.band_rows;
    first_column_ = split * args.split_columns;
    batch_ = batch;
    split_ = static_cast<int>(split);
    rows_ = at_most(args.problem.m - first_row_, args.band_rows);
    columns_ = at_most(args.problem.n - first_column_, static_cast<int>(args.split_columns));
  }

  [[nodiscard]] EAVES_DEVICE int rows() const { return rows_; }
  [[nodiscard]] EAVES_DEVICE int columns() const { return columns_; }

  [[nodiscard]] EAVES_DEVICE int64_t a_offset() const {
    return offsets_[MatmulSoftmaxProblem::kA] + first_row_ * args_.problem.a_stride[0];
  }
  [[nodiscard]] EAVES_DEVICE int64_t b_offset() const {
    return offsets_[MatmulSoftmaxProblem::kB] + first_column_ * args_.problem.b_stride[1];
  }
  [[nodiscard]] EAVES_DEVICE int64_t out_offset() const {
    return offsets_[MatmulSoftmaxProblem::kOut] + first_row_ * args_.problem.out_stride[0] +
           first_column_ * args_.problem.out_stride[1];
  }
  [[nodiscard]] EAVES_DEVICE int64_t mask_offset(int row) const {
    return offsets_[MatmulSoftmaxProblem::kMask] + row_in_matrix(row) * args_.problem.mask_row_stride +
           first_column_ * args_.problem.scoring.mask_column_stride;
  }

  /// How many of the band's columns `causal` and `lengths` leave to a row.
  [[nodiscard]] EAVES_DEVICE int visible(int row) const {
    const Scoring& scoring = args_.problem.scoring;
    int64_t end = scoring.causal ? row_in_matrix(row) + scoring.causal_offset : args_.problem.n;
    if (scoring.lengths.data != nullptr) {
      const int64_t offset =
          offsets_[MatmulSoftmaxProblem::kLengths] + row_in_matrix(row) * args_.problem.lengths_row_stride;
      end = std::min(end, std::max<int64_t>(0, load_index(scoring.lengths, offset)));
    }
    return at_most(end - first_column_, columns_);
  }

  template <class C>
  EAVES_DEVICE void save(int row, const Partial<C>& partial) const {
    if (row < rows_) partials_of<C>(row)[split_] = partial;
  }

  /// One lane's share of what the splits measured for rows `row_step` apart, where `lanes` hold a row.
  template <class C, int Rows, class Join>
  [[nodiscard]] EAVES_DEVICE std::array<Partial<C>, Rows> restore(int first_row, int row_step, int lanes,
                                                                  Join join) const {
    std::array<Partial<C>, Rows> shares;
    for (Partial<C>& share : shares) share = {-kInfinity<C>, 0};
#pragma unroll 1
    for (int split = thread_index() % lanes; split < args_.splits.value(); split += lanes) {
#pragma unroll
      for (int r = 0; r < Rows; ++r)
        shares[r] = join(shares[r], partials_of<C>(first_row + r * row_step)[split]);
    }
    return shares;
  }

 private:
  [[nodiscard]] EAVES_DEVICE int64_t row_in_matrix(int row) const {
    return first_row_ + std::min(row, rows_ - 1);
  }

  template <class C>
  [[nodiscard]] EAVES_DEVICE Partial<C>* partials_of(int row) const {
    return static_cast<Partial<C>*>(args_.partials) +
           (batch_ * args_.problem.m + row_in_matrix(row)) * args_.splits.value();
  }

  const MatmulSoftmax& args_;
  Offsets<5> offsets_;
  int64_t batch_;
  int64_t first_row_;
  int64_t first_column_;
  int split_;
  int rows_;
  int columns_;
};

/// A kernel, and the rows of its bands.
struct BandKernel {
  void (*kernel)(MatmulSoftmax);
  int rows;
  int threads;
  int shared_bytes;
};

/// Their kernels multiply the scale by log2(e), which must not overflow.
inline bool suits_tensor_cores(const MatmulSoftmaxProblem& problem) {
  return size_of(problem.type) == 2 && problem.k <= 256 && std::abs(problem.scoring.scale) <= 0x1p127;
}

/// For a problem that suits the tensor cores.
template <class T>
BandKernel warp_band_kernel(const MatmulSoftmaxProblem& problem, const DeviceInfo& device);

/// The same, if b's columns run along k and any mask is in packs. A build has it only if it includes sm_90a.
BandKernel warpgroup_band_kernel(const MatmulSoftmaxProblem& problem);

/// Launches the kernel of one pass if it suits the problem, and tells whether it did. It sets the bands itself.
bool try_one_pass(const MatmulSoftmax& args, const Queue& queue);

}  // namespace eaves::cuda
