// matmul_softmax in one pass, for rows that a block or a cluster can hold. Each warp keeps its columns of b in
// registers while the rows of a stream past, a few at a time, and the warps exchange only the rows' totals.

#include "cuda/device/mailbox.cuh"
#include "cuda/device/mma.cuh"
#include "cuda/matmul_softmax/matmul_softmax.cuh"
#include "cuda/matmul_softmax/weights.cuh"

namespace eaves::cuda {
namespace {

/// A warp's share of b, which fills half its registers. The scores fill another quarter.
constexpr int kWarpElements = 8192;

constexpr int kStages = 3;
constexpr int kPacksPerLane = 8;

/// Most rows need no peak: their weights are taken as 4^(score + 16), and stand if the total is in range.
constexpr float kUsualShift = -16;
constexpr float kLargestTotal = 0x1p126F;

/// A warp's scores for a few slabs of 16 rows. b's columns are dealt so that a lane's scores come in whole
/// packs.
template <class T, int Depth>
class Strip {
  static constexpr int kSlabs = Depth / 64;
  static constexpr int kSteps = Depth / 16;
  static constexpr int kGroups = kWarpElements / Depth / 8;
  /// The columns in which each of a row's four lanes has one pack.
  static constexpr int kSpan = 4 * kLanes<T>;

 public:
  static constexpr int kWarpColumns = kWarpElements / Depth;
  static constexpr int kHeight = 16 * kSlabs;
  /// One pack longer than the data, so that eight staged rows meet in no bank.
  static constexpr int kPitch = Depth + kLanes<T>;
  static constexpr int kRows = 2 * kSlabs;
  static constexpr int kColumns = kWarpColumns / 4;
  static constexpr int kSpanBytes = Depth * (kSpan + kLanes<T>)*kWidth<T>;

  /// Where a lane's score (r, c) lies in the strip, and among the block's columns.
  static EAVES_DEVICE int row_of(int r) { return 8 * r + lane_index() / 4; }
  static EAVES_DEVICE int first_column() { return warp_index() * kWarpColumns + lane_index() % 4 * kLanes<T>; }
  static constexpr int step_to(int c) { return c / kLanes<T> * kSpan + c % kLanes<T>; }

  EAVES_DEVICE float& operator()(int r, int c) { return scores_[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  template <class Visit>
  EAVES_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) visit((*this)(r, c), r, c);
    }
  }

  /// Reads the warp's columns of b, a span at a time, through its own part of shared memory.
  template <bool ByColumns>
  EAVES_DEVICE void take_columns(const MatmulSoftmaxProblem& problem, const Band& band) {
    constexpr int kLines = ByColumns ? kSpan : Depth;
    constexpr int kPacks = (ByColumns ? Depth : kSpan) / kLanes<T>;
    constexpr int kLinePitch = (kPacks + 1) * kLanes<T>;
    constexpr int kColumnStride = ByColumns ? kLinePitch : 1;
    constexpr int kDepthStride = ByColumns ? 1 : kLinePitch;
    const T* b = static_cast<const T*>(problem.b) + band.b_offset();
    T* staged = reinterpret_cast<T*>(dynamic_shared() + warp_index() * kSpanBytes);
    const T* own = staged + (lane_index() / 8 * 8 + lane_index() / 4 % 2) * kColumnStride +
                   lane_index() % 4 * 2 * kDepthStride;
#pragma unroll
    for (int span = 0; span < kWarpColumns / kSpan; ++span) {
#pragma unroll 1
      for (int line = lane_index() / kPacks; line < kLines; line += kWarp / kPacks) {
        const int along = lane_index() % kPacks * kLanes<T>;
        const int column = warp_index() * kWarpColumns + span * kSpan + (ByColumns ? line : along);
        const int k = ByColumns ? along : line;
        copy_async_padded(staged + line * kLinePitch + along,
                          b + k * problem.b_stride[0] + column * problem.b_stride[1],
                          column < band.columns() && k < problem.k ? kPackBytes : 0);
      }
      commit_copies();
      wait_copies();
      __syncwarp();
#pragma unroll
      for (int group = 0; group < 4; ++group) {
#pragma unroll
        for (int k = 0; k < Depth; k += 8) {
          const T* pair = own + 2 * group * kColumnStride + k * kDepthStride;
          b_[4 * span + group][k / 16][k / 8 % 2] =
              (ByColumns ? load<T, 2>(pair) : load_some<T, 2>(pair, 0, 2, kDepthStride)).word[0];
        }
      }
      __syncwarp();
    }
  }

  /// Calls meanwhile(i) for each i below kPacksPerLane, spread among the products.
  template <class Meanwhile>
  EAVES_DEVICE void multiply(const T* staged, Meanwhile meanwhile) {
    staged += lane_index() % 16 * kPitch + lane_index() / 16 * 8;
    // In two halves, so that the first's exponentials overlap the second's products.
    constexpr int kHalfGroups = kGroups * kSlabs / 2;
#pragma unroll
    for (int first = 0; first < kGroups * kSlabs; first += kHalfGroups) {
      const int slab = first / kGroups;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto a = load_matrices<false>(staged + 16 * (slab * kPitch + step));
#pragma unroll
        for (int group = first % kGroups; group < first % kGroups + kHalfGroups; ++group) {
          if (step == 0) scores_[slab][group] = {};
          multiply_add<T>(scores_[slab][group], a, b_[group][step]);
        }
        if ((step + 1) % kSlabs == 0) meanwhile((first / kHalfGroups * kSteps + step) / kSlabs);
      }
    }
  }

 private:
  std::array<uint32_t, 2> b_[kGroups][kSteps];
  std::array<float, 4> scores_[kSlabs][kGroups];
};

/// Reduces a value for each of a lane's rows over all the cluster's columns. Each call is a barrier.
template <int Rows>
class RowExchange {
  static constexpr int kWarpFloats = 8 * Rows;
  /// A slot for each warp of the block, then one for each block of the cluster.
  static constexpr int kFloats = (2 * kOnePassWarps) * kWarpFloats;

 public:
  /// Two sets of slots take turns, so that one barrier a call is enough.
  static constexpr int kSharedBytes = 2 * kFloats * sizeof(float) + sizeof(Mailbox);

  EAVES_DEVICE explicit RowExchange(int cluster)
      : cluster_(cluster), rank_(static_cast<int>(blockIdx.x) % cluster) {
    if (cluster > 1) {
      if (thread_index() == 0) mailbox().open();
      cluster_sync();
    }
    __syncthreads();
  }

  template <class Op>
  EAVES_DEVICE Values<float, Rows> reduce(Values<float, Rows> values, float nothing, Op op) {
    const int warps = block_threads() / kWarp;
    const int quarter = lane_index() % 4;
    const auto over_quarters = [&] {
      for (float& value : values) value = reduce_lanes(value, op, 4);
    };
    const auto gather = [&](const float* slots, int count) {
      for (float& value : values) value = nothing;
#pragma unroll
      for (int first = 0; first < kOnePassWarps; first += 4) {
        const auto theirs = widen(load<float, Rows>(slots + (first + quarter) * kWarpFloats));
#pragma unroll
        for (int r = 0; r < Rows; ++r) values[r] = op(values[r], first + quarter < count ? theirs[r] : nothing);
      }
      over_quarters();
    };
    const int turn = turns_++;
    float* slots = reinterpret_cast<float*>(dynamic_shared()) + (turn & 1) * kFloats + lane_index() / 4 * Rows;
    over_quarters();
    if (quarter == 0) store(slots + warp_index() * kWarpFloats, narrow<float>(values));
    __syncthreads();
    gather(slots, warps);
    if (cluster_ == 1) return values;

    slots += kOnePassWarps * kWarpFloats;
    // A block of a cluster has at least two warps.
    if (const int to = quarter * warps + warp_index(); to < cluster_) {
#pragma unroll
      for (int r = 0; r < Rows; r += 2)
        mailbox().send(turn, slots + rank_ * kWarpFloats + r, to, std::array{values[r], values[r + 1]});
    }
    mailbox().receive(turn, cluster_ * kWarpFloats * kWidth<float>);
    gather(slots, cluster_);
    return values;
  }

 private:
  static EAVES_DEVICE Mailbox& mailbox() {
    return *reinterpret_cast<Mailbox*>(dynamic_shared() + 2 * kFloats * sizeof(float));
  }

  int cluster_;
  int rank_;
  int turns_ = 0;
};

/// Holds a warp's results in shared memory, from where they leave as whole lines during the next products.
template <class T, int Depth>
class StripWriter {
  using Scores = Strip<T, Depth>;
  static constexpr int kPacks = Scores::kWarpColumns / kLanes<T>;
  static constexpr int kRowStep = kWarp / kPacks;
  /// Two rows' spans meet in no bank.
  static constexpr int kPitch = Scores::kWarpColumns + 4 * kLanes<T>;

 public:
  static constexpr int kWarpBytes = Scores::kHeight * kPitch * kWidth<T>;

  EAVES_DEVICE StripWriter(const MatmulSoftmaxProblem& problem, const Band& band, std::byte* shared)
      : problem_(problem), band_(band), shared_(shared) {}

  /// Takes the weights of the rows from `first_row`, each row's times its factor.
  EAVES_DEVICE void put(Scores& weights, const Values<float, Scores::kRows>& factors, int first_row) {
#pragma unroll
    for (int r = 0; r < Scores::kRows; ++r) {
#pragma unroll
      for (int c = 0; c < Scores::kColumns; c += kLanes<T>) {
        Values<float, kLanes<T>> results;
#pragma unroll
        for (int i = 0; i < kLanes<T>; ++i) results[i] = weights(r, c + i) * factors[r];
        store(staged() + Scores::row_of(r) * kPitch + lane_index() % 4 * kLanes<T> + Scores::step_to(c),
              narrow<T>(results));
      }
    }
    __syncwarp();
    const int row = first_row + lane_index() / kPacks;
    const int column = warp_index() * Scores::kWarpColumns + lane_index() % kPacks * kLanes<T>;
    rows_ = column < band_.columns() ? band_.rows() - row : 0;
    to_ = static_cast<T*>(problem_.out) + band_.out_offset() + row * problem_.out_stride[0] + column;
  }

  /// For each i below kPacksPerLane in turn, between one put() and the next barrier.
  EAVES_DEVICE void write(int i) {
    const Pack<T> pack =
        load(staged() + (i * kRowStep + lane_index() / kPacks) * kPitch + lane_index() % kPacks * kLanes<T>);
    store_global_if(i * kRowStep < rows_, to_, pack.word);
    to_ += kRowStep * problem_.out_stride[0];
  }

  EAVES_DEVICE void write_all() {
#pragma unroll 1
    for (int i = 0; i < kPacksPerLane; ++i) write(i);
  }

 private:
  [[nodiscard]] EAVES_DEVICE T* staged() const {
    return reinterpret_cast<T*>(shared_ + warp_index() * kWarpBytes);
  }

  const MatmulSoftmaxProblem& problem_;
  const Band& band_;
  std::byte* shared_;
  T* to_ = nullptr;
  int rows_ = 0;
};

template <class T, int Depth>
__global__ void __launch_bounds__(kOnePassWarps* kWarp)
    matmul_softmax_one_pass(const __grid_constant__ MatmulSoftmax args) {
  using Scores = Strip<T, Depth>;
  using Weights = RowWeights<false>;
  using Exchange = RowExchange<Scores::kRows>;
  using ByRow = Values<float, Scores::kRows>;
  constexpr int kStageElements = Scores::kHeight * Scores::kPitch;
  const MatmulSoftmaxProblem& problem = args.problem;
  const Band band(args);
  const float scale = args.scale.base_four;
  const bool limited = problem.scoring.causal || problem.scoring.lengths.data != nullptr;
  auto* stages = reinterpret_cast<T*>(dynamic_shared() + Exchange::kSharedBytes);
  const auto stage_of = [&](int first_row) {
    return stages + first_row / Scores::kHeight % kStages * kStageElements;
  };
  const auto fetch = [&](int first_row) {
    constexpr unsigned kPacks = Depth / kLanes<T>;
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < Scores::kHeight * kPacks; item += blockDim.x) {
      const auto row = static_cast<int>(item / kPacks);
      const auto k = static_cast<int>(item % kPacks * kLanes<T>);
      copy_async_padded(
          stage_of(first_row) + row * Scores::kPitch + k,
          static_cast<const T*>(problem.a) + band.a_offset() + (first_row + row) * problem.a_stride[0] + k,
          first_row + row < band.rows() && k < problem.k ? kPackBytes : 0);
    }
    commit_copies();
  };
  begin_kernel();

  Scores scores;
  if (args.b_by_columns) {
    scores.template take_columns<true>(problem, band);
  } else {
    scores.template take_columns<false>(problem, band);
  }
  __syncthreads();
  fetch(0);
  fetch(Scores::kHeight);
  wait_copies<1>();
  Exchange exchange(static_cast<int>(args.splits.value()));
  StripWriter<T, Depth> writer(problem, band, reinterpret_cast<std::byte*>(stages + kStages * kStageElements));
  // Every thread of the cluster sees the same totals, so they all turn careful together.
  bool careful = false;
#pragma unroll 1
  for (int first_row = 0; first_row < band.rows(); first_row += Scores::kHeight) {
    fetch(first_row + 2 * Scores::kHeight);
    int visible[Scores::kRows];
    bool sees_all = true;
#pragma unroll
    for (int r = 0; r < Scores::kRows; ++r) {
      visible[r] =
          (limited ? band.visible(first_row + Scores::row_of(r)) : band.columns()) - Scores::first_column();
      sees_all &= visible[r] > Scores::step_to(Scores::kColumns - 1);
    }
    const auto seen = [&](int r, int c) { return Scores::step_to(c) < visible[r]; };
    const auto sum_rows = [&] {
      ByRow sums[2] = {};
      scores.for_each([&](float weight, int r, int c) { sums[c % 2][r] += weight; });
#pragma unroll
      for (int r = 0; r < Scores::kRows; ++r) sums[0][r] += sums[1][r];
      wait_copies<1>();
      return exchange.reduce(sums[0], 0, Plus{});
    };

    ByRow totals;
    if (careful) {
      writer.write_all();
    } else {
      scores.multiply(stage_of(first_row), [&](int i) { writer.write(i); });
      scores.for_each(
          [&](float& x, int /*r*/, int /*c*/) { x = Weights::quick_weight(x, args.scale, kUsualShift); });
      if (!sees_all) scores.for_each([&](float& weight, int r, int c) { weight = seen(r, c) ? weight : 0; });
      totals = sum_rows();
      for (const float total : totals) careful |= total < 1 || total > kLargestTotal || total != total;
      careful = __any_sync(kWholeWarp, careful);
    }
    if (careful) {
      scores.multiply(stage_of(first_row), [](int /*i*/) {});
      ByRow peaks;
      for (float& peak : peaks) peak = -kInfinity<float>;
      scores.for_each([&](float x, int r, int c) {
        if (seen(r, c)) peaks[r] = max_or_nan(peaks[r], scale < 0 ? -x : x);
      });
      // Scaled only now, as there are no registers for the scores beside the products.
      for (float& peak : peaks) {
        if (peak != -kInfinity<float>) peak = Weights::score(peak, std::abs(scale));
      }
      peaks = exchange.reduce(peaks, -kInfinity<float>, Max{});
      scores.for_each([&](float& x, int r, int c) {
        x = Weights::careful_weight(x, scale, shift_for(peaks[r]), seen(r, c));
      });
      totals = sum_rows();
    }

    for (float& total : totals) total = total == 0 ? 0 : fast_inverse(total);
    writer.put(scores, totals, first_row);
  }
  writer.write_all();
  wait_copies();
  if (args.splits.value() > 1) cluster_sync();
}

template <class T, int Depth>
bool try_depth(MatmulSoftmax args, const Queue& queue) {
  using Scores = Strip<T, Depth>;
  const MatmulSoftmaxProblem& problem = args.problem;

  const int64_t batches = problem.batches.count();
  const auto plan = plan_one_pass({batches, problem.m, ceil_div(problem.n, Scores::kWarpColumns),
                                   Scores::kHeight, Depth, problem.scoring.causal},
                                  queue.info());
  if (!plan) return false;
  const auto [warps, cluster, band_rows] = *plan;
  args.band_rows = band_rows;
  args.bands = Divisor(ceil_div(problem.m, args.band_rows));
  args.split_columns = int64_t{warps} * Scores::kWarpColumns;
  args.splits = Divisor(cluster);
  const int shared_bytes =
      std::max(warps * Scores::kSpanBytes, RowExchange<Scores::kRows>::kSharedBytes +
                                               kStages * Scores::kHeight * Scores::kPitch * kWidth<T> +
                                               warps * StripWriter<T, Depth>::kWarpBytes);
  launch(matmul_softmax_one_pass<T, Depth>,
         {batches * args.bands.value() * cluster, warps * kWarp, shared_bytes, cluster}, queue, args);
  return true;
}

}  // namespace

bool try_one_pass(const MatmulSoftmax& args, const Queue& queue) {
  const MatmulSoftmaxProblem& problem = args.problem;
  const bool in_packs =
      args.a_in_packs && args.b_in_packs && args.out_in_packs && (problem.n | problem.k) % kLanes<f16> == 0;
  if (!suits_tensor_cores(problem) || !in_packs || problem.scoring.mask.data != nullptr || problem.k > 128)
    return false;
  return with_type<f16, bf16>(problem.type, [&]<class T>(std::type_identity<T>) {
    return problem.k <= 64 ? try_depth<T, 64>(args, queue) : try_depth<T, 128>(args, queue);
  });
}

}  // namespace eaves::cuda
