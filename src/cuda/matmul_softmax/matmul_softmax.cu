// matmul_softmax: the choice of kernel, and the plain one for what the tensor cores do not take.

#include "cuda/matmul_softmax/matmul_softmax.cuh"

namespace eaves::cuda {
namespace {

// The plain kernel's threads form a square, and each takes a smaller square of a tile.
constexpr int kSide = 16;
constexpr int kOwn = kScoreTileColumns / kSide;
constexpr int kPlainThreads = kSide * kSide;
constexpr int kPlainDepth = 16;

/// A slice of a or b along k. The padding keeps rows aligned and apart in the banks.
template <class C>
struct alignas(kPackBytes) Slice {
  C at[kPlainDepth][kScoreTileColumns + kLanes<C>];

  /// `count` rows of a or columns of b, `stride` apart, padded with zeros.
  template <class T>
  EAVES_DEVICE void fill(const T* data, int count, int64_t stride, int depth, int64_t depth_stride) {
#pragma unroll
    for (int item = 0; item < kPlainDepth * kScoreTileColumns; item += kPlainThreads) {
      const int index = item + thread_index();
      const int k = depth_stride == 1 ? index % kPlainDepth : index / kScoreTileColumns;
      const int i = depth_stride == 1 ? index / kPlainDepth : index % kScoreTileColumns;
      at[k][i] = i < count && k < depth ? load_value(data + i * stride + k * depth_stride) : 0;
    }
  }
};

template <class C>
using Square = std::array<Values<C, kOwn>, kOwn>;

EAVES_DEVICE int own_row() { return thread_index() / kSide * kOwn; }
EAVES_DEVICE int own_column() { return thread_index() % kSide * kOwn; }

template <class T, class C = Compute<T>>
EAVES_DEVICE Square<C> plain_products(const MatmulSoftmaxProblem& problem, const Band& band, int column) {
  __shared__ Slice<C> left;
  __shared__ Slice<C> right;
  const T* a = static_cast<const T*>(problem.a) + band.a_offset();
  const T* b = static_cast<const T*>(problem.b) + band.b_offset() + column * problem.b_stride[1];
  Square<C> products{};
  for (int64_t first = 0; first < problem.k; first += kPlainDepth) {
    const int depth = at_most(problem.k - first, kPlainDepth);
    __syncthreads();
    left.fill(a + first * problem.a_stride[1], band.rows(), problem.a_stride[0], depth, problem.a_stride[1]);
    right.fill(b + first * problem.b_stride[0], band.columns() - column, problem.b_stride[1], depth,
               problem.b_stride[0]);
    __syncthreads();
    Square<C> sums{};
#pragma unroll 4
    for (int k = 0; k < kPlainDepth; ++k) {
      const auto x = widen(load<C, kOwn>(&left.at[k][own_row()]));
      const auto y = widen(load<C, kOwn>(&right.at[k][own_column()]));
#pragma unroll
      for (int i = 0; i < kOwn * kOwn; ++i) sums[i / kOwn][i % kOwn] += x[i / kOwn] * y[i % kOwn];
    }
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) products[i / kOwn][i % kOwn] += sums[i / kOwn][i % kOwn];
  }
  return products;
}

template <class T, class C = Compute<T>>
EAVES_DEVICE Square<C> plain_scores(const MatmulSoftmaxProblem& problem, const Band& band, int first_column) {
  const Scoring& scoring = problem.scoring;
  Square<C> scores = plain_products<T>(problem, band, first_column);
#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    const int visible = band.visible(own_row() + r);
#pragma unroll
    for (int c = 0; c < kOwn; ++c) {
      const int column = first_column + own_column() + c;
      C& score = scores[r][c];
      score = column < visible ? score * static_cast<C>(scoring.scale) : -kInfinity<C>;
      if (column >= visible || scoring.mask.data == nullptr) continue;
      const int64_t offset = band.mask_offset(own_row() + r) + column * scoring.mask_column_stride;
      switch_mask<T>(scoring.mask.type, [&]<class M>(std::type_identity<M>) {
        score = masked(score, load<M, 1>(static_cast<const M*>(scoring.mask.data) + offset), 0);
      });
    }
  }
  return scores;
}

/// Any type, size and strides. An output of the compute type holds the scores between the passes.
template <class T>
__global__ void __launch_bounds__(kPlainThreads, kArchitecture == kHopper ? 0 : 1)
    matmul_softmax_plain(const __grid_constant__ MatmulSoftmax args) {
  using C = Compute<T>;
  constexpr bool kKeepsScores = std::is_same_v<T, C>;
  const MatmulSoftmaxProblem& problem = args.problem;
  const Band band(args);
  const auto for_each_output = [&](int column, auto visit) {
    T* out = static_cast<T*>(problem.out) + band.out_offset() + own_row() * problem.out_stride[0] +
             (column + own_column()) * problem.out_stride[1];
#pragma unroll
    for (int i = 0; i < kOwn * kOwn; ++i) {
      const int r = i / kOwn;
      const int c = i % kOwn;
      if (own_row() + r < band.rows() && column + own_column() + c < band.columns()) {
        visit(out + r * problem.out_stride[0] + c * problem.out_stride[1], r, c);
      }
    }
  };
  const auto join = [](const Partial<C>& a, const Partial<C>& b) {
    const C peak = max_or_nan(a.peak, b.peak);
    return Partial<C>{peak, a.total_under(peak) + b.total_under(peak)};
  };
  begin_kernel();

  std::array<Partial<C>, kOwn> rows;
  for (Partial<C>& row : rows) row = {-kInfinity<C>, 0};
  if (!args.measures) rows = band.restore<C, kOwn>(own_row(), 1, kSide, join);
  for (int column = 0; args.measures && column < band.columns(); column += kScoreTileColumns) {
    const Square<C> scores = plain_scores<T>(problem, band, column);
    if constexpr (kKeepsScores) for_each_output(column, [&](T* out, int r, int c) { *out = scores[r][c]; });
#pragma unroll
    for (int r = 0; r < kOwn; ++r) {
      Partial<C> tile{-kInfinity<C>, 0};
      for (const C score : scores[r]) tile.peak = max_or_nan(tile.peak, score);
      for (const C score : scores[r]) tile.total += fast_exp(score - shift_for(tile.peak));
      rows[r] = join(rows[r], tile);
    }
  }

  C inverse[kOwn];
#pragma unroll
  for (int r = 0; r < kOwn; ++r) {
    rows[r] = merge_lanes(rows[r], kSide);
    inverse[r] = rows[r].inverse();
    if (!args.writes && own_column() == 0) band.save(own_row() + r, rows[r]);
  }
  for (int column = 0; args.writes && column < band.columns(); column += kScoreTileColumns) {
    Square<C> scores;
    if constexpr (kKeepsScores) {
      for_each_output(column, [&](const T* out, int r, int c) { scores[r][c] = *out; });
    } else {
      scores = plain_scores<T>(problem, band, column);
    }
    for_each_output(column, [&](T* out, int r, int c) {
      store_value(out, fast_exp(scores[r][c] - shift_for(rows[r].peak)) * inverse[r]);
    });
  }
}

BandKernel kernel_for(const MatmulSoftmax& args, const DeviceInfo& device) {
  const MatmulSoftmaxProblem& problem = args.problem;
#ifdef EAVES_SM_90A
  const bool mask_suits = problem.scoring.mask.data == nullptr || args.mask_in_packs;
  if (device.runs_sm_90a && suits_tensor_cores(problem) && args.b_by_columns && mask_suits) {
    const BandKernel kernel = warpgroup_band_kernel(problem);
    if (kernel.shared_bytes <= device.max_shared_bytes) return kernel;
  }
#endif
  return with_float(problem.type, [&]<class T>(std::type_identity<T>) -> BandKernel {
    if constexpr (kWidth<T> == 2) {
      if (suits_tensor_cores(problem)) return warp_band_kernel<T>(problem, device);
    }
    return {matmul_softmax_plain<T>, kScoreTileColumns, kPlainThreads, 0};
  });
}

/// All but the bands and the passes.
MatmulSoftmax describe(const MatmulSoftmaxProblem& problem) {
  using enum MatmulSoftmaxProblem::Array;
  const auto aligned = [&](const Input& array, int which, int64_t row_stride, int64_t column_stride,
                           int lanes) {
    return column_stride == 1 && row_stride % lanes == 0 &&
           starts_aligned(array.data, size_of(array.type), problem.batches, which, lanes);
  };
  const auto in_packs = [&](const void* data, int which, const int64_t (&strides)[2], int inner) {
    return aligned({data, problem.type}, which, strides[1 - inner], strides[inner],
                   kPackBytes / size_of(problem.type));
  };
  MatmulSoftmax args{};
  args.problem = problem;
  args.batches = Indexer<5>(problem.batches);
  args.scale = ScoreScale::of(problem.scoring.scale);
  args.b_by_columns = problem.b_stride[0] == 1;
  args.a_in_packs = in_packs(problem.a, kA, problem.a_stride, 1);
  args.b_in_packs = in_packs(problem.b, kB, problem.b_stride, args.b_by_columns ? 0 : 1);
  args.out_in_packs = in_packs(problem.out, kOut, problem.out_stride, 1);
  const auto mask_aligned = [&](int lanes) {
    return aligned(problem.scoring.mask, kMask, problem.mask_row_stride, problem.scoring.mask_column_stride,
                   lanes);
  };
  args.mask_in_pairs = mask_aligned(2);
  args.mask_in_packs = mask_aligned(kLanes<f16>) && problem.n % kLanes<f16> == 0;
  return args;
}

}  // namespace

void run(const MatmulSoftmaxProblem& problem, const Queue& queue) {
  MatmulSoftmax args = describe(problem);
  if (try_one_pass(args, queue)) return;

  const BandKernel chosen = kernel_for(args, queue.info());
  const int64_t batches = problem.batches.count();
  const int64_t bands = ceil_div(problem.m, chosen.rows);
  args.band_rows = chosen.rows;
  args.bands = Divisor(bands);
  args.split_columns = split_columns_for(problem.n, batches * bands, queue.info());
  const int64_t splits = ceil_div(problem.n, args.split_columns);
  args.splits = Divisor(splits);
  const int partial_bytes = 2 * size_of(compute_type(problem.type));
  const Scratch partials(queue, splits > 1 ? batches * problem.m * splits * partial_bytes : 0);
  args.partials = partials.as<void>();

  const auto launch_pass = [&](bool measures, bool writes) {
    args.measures = measures;
    args.writes = writes;
    launch(chosen.kernel, {batches * bands * splits, chosen.threads, chosen.shared_bytes}, queue, args);
  };
  launch_pass(true, splits == 1);
  if (splits > 1) launch_pass(false, true);
}

}  // namespace eaves::cuda
