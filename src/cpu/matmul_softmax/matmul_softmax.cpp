// A block of rows of a @ b is formed in the compute type, in the output itself if that can hold it, and
// goes through softmax at once.

#include "cpu/engine/pairwise.h"
#include "cpu/engine/products.h"
#include "cpu/matmul_softmax/suits_pairs.h"
#include "cpu/parallel.h"
#include "problem/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

void run(const SoftmaxProblem& problem);

namespace {

/// The product's register tile, which with one row of b and one element of a fills the registers.
constexpr int kRows = 6;
constexpr int kVectors = HWY_REGISTERS / 8;
template <class C>
constexpr int64_t kColumns = kVectors * kLanes<C>;

/// A panel of b is converted once per block of rows. This many of its rows take half of L1.
constexpr int64_t kPanelDepth = 64;
/// Columns of a converted at a time, into slices as wide as a panel is deep.
constexpr int64_t kDepth = 512;
/// The panels of so many terms are added in turn. Such chains are then added pairwise.
constexpr int64_t kChainedDepth = 128 * kPanelDepth;

/// Rows of scores, `pitch` apart.
template <class C>
struct Scores {
  C* data;
  int64_t pitch;

  [[nodiscard]] Scores at(int64_t row, int64_t column) const { return {data + row * pitch + column, pitch}; }
};

/// scores = a @ panel, or with `adds` scores += a @ panel, for the `extent` that exists of one register tile.
template <class C, bool Pairs>
HWY_NOINLINE HWY_FLATTEN void multiply_tile(const C* a, const C* panel, int64_t depth, Scores<C> scores,
                                            Extent extent, bool adds) {
  Vec<C> sums[kRows * kVectors];
  HWY_UNROLL(24)
  for (Vec<C>& sum : sums) sum = splat<C>(0);
  const auto add_products = [&](int64_t k) {
    prefetch(a + kRows * (kPanelDepth + k), 0);
    Vec<C> b[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) b[v] = load<C>(panel + k * kColumns<C> + v * kLanes<C>);
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      const Vec<C> factor = splat(a[row * kPanelDepth + k]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v)
        sums[row * kVectors + v] = add_product<Pairs>(factor, b[v], sums[row * kVectors + v]);
    }
  };
  // The scores are fetched a row at a time, as all at once would stall the arithmetic.
  constexpr int64_t kStepsPerRow = 8;
  int64_t k = 0;
  for (int64_t row = 0; row < kRows && k + kStepsPerRow <= depth; ++row) {
    HWY_UNROLL(4)
    for (int64_t line = 0; line < kColumns<C> * kBytes<C>; line += kLineBytes)
      prefetch(scores.at(row, 0).data, line);
    HWY_UNROLL(2)
    for (int64_t i = 0; i < kStepsPerRow; ++i) add_products(k++);
  }
  HWY_UNROLL(2)
  for (; k < depth; ++k) add_products(k);
  const auto put = [&](Vec<C> sum, C* to, auto lanes) {
    store(adds ? hn::Add(sum, load<C>(to, lanes)) : sum, to, lanes);
  };
  if (extent.rows >= kRows && extent.columns == kColumns<C>) {
    HWY_UNROLL(24)
    for (int i = 0; i < kRows * kVectors; ++i)
      put(sums[i], scores.at(i / kVectors, i % kVectors * kLanes<C>).data, Whole{});
    return;
  }
  alignas(kLineBytes) C tile[kRows * kColumns<C>];
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) store(sums[i], tile + i * kLanes<C>);
  for (int64_t row = 0; row < std::min<int64_t>(kRows, extent.rows); ++row) {
    for_each_vector<C>(extent.columns, [&](int64_t i, auto lanes) {
      put(load<C>(tile + row * kColumns<C> + i), scores.at(row, i).data, lanes);
    });
  }
}

/// Prefetches a panel of b in even steps, between the tiles of the panel before it.
class PanelFetcher {
 public:
  PanelFetcher(Input panel, Strides strides, Extent extent, int64_t steps)
      : next_(static_cast<const std::byte*>(panel.data)) {
    if (strides.column != 1) {
      strides = {strides.column, strides.row};
      extent = {extent.columns, extent.rows};
    }
    stride_ = strides.row * size_of(panel.type);
    run_bytes_ = extent.columns * size_of(panel.type);
    runs_ = strides.column == 1 ? divide_up(extent.rows, steps) : 0;
  }

  void step() {
    for (int64_t run = 0; run < runs_; ++run, next_ += stride_) {
      for (int64_t at = 0; at < run_bytes_; at += kLineBytes) prefetch_to_l2(next_ + at);
    }
  }

 private:
  const std::byte* next_;
  int64_t stride_;
  int64_t run_bytes_;
  int64_t runs_;
};

/// A few rows of a do not repay converting b, if its columns are dense.
bool takes_dots(const MatmulSoftmaxProblem& problem) {
  return problem.m <= 2 * kRows && problem.b_stride[0] == 1 && problem.k <= kDepth;
}

/// Whether the output can hold the scores. Dots would write past its rows.
bool scores_in_output(const MatmulSoftmaxProblem& problem) {
  return problem.type == compute_type(problem.type) && problem.out_stride[1] == 1 && problem.k > 0 &&
         !takes_dots(problem);
}

/// One thread's work.
template <class C>
class Block {
  using enum MatmulSoftmaxProblem::Array;

 public:
  Block(const MatmulSoftmaxProblem& problem, int64_t rows, bool pairs)
      : problem_(problem),
        pairs_(pairs),
        terms_(problem.k >> pairs_),
        slice_(round_up(rows, kRows) * kPanelDepth),
        slices_(divide_up(std::min(terms_, kDepth), kPanelDepth)),
        // The extra line keeps the rows from sharing cache sets.
        pitch_(round_up(problem.n, kLanes<C>) + kLineBytes / kBytes<C>),
        a_(slices_ * slice_),
        scratch_(scores_in_output(problem) ? 0 : rows * pitch_),
        slots_((pairwise_slots(std::max<int64_t>(1, divide_up(terms_, kChainedDepth))) - 1) * rows * pitch_) {
    fill<C>(a_.data(), slices_ * slice_, 0);
    if (problem.k == 0) fill<C>(scratch_.data(), rows * pitch_, 0);
  }

  void run(const PerArray<5>& batch, int64_t first, int64_t rows) {
    const Scoring& scoring = problem_.scoring;
    // Softmax reads one column even where it sees none.
    const int64_t seen = scoring.causal
                             ? std::clamp<int64_t>(first + rows - 1 + scoring.causal_offset, 1, problem_.n)
                             : problem_.n;
    const Output out =
        advance(Output{problem_.out, problem_.type}, batch[kOut] + first * problem_.out_stride[0]);
    const Scores<C> scores = scores_in_output(problem_)
                                 ? Scores<C>{static_cast<C*>(out.data), problem_.out_stride[0]}
                                 : Scores<C>{scratch_.data(), pitch_};
    multiply(advance(Input{problem_.a, problem_.type}, batch[kA] + first * problem_.a_stride[0]),
             advance(Input{problem_.b, problem_.type}, batch[kB]), scores, {rows, seen});

    SoftmaxProblem softmax{};
    softmax.x = {scores.data, dtype_of<C>};
    softmax.out = out;
    softmax.scoring = scoring;
    softmax.scoring.mask = advance(scoring.mask, batch[kMask] + first * problem_.mask_row_stride);
    softmax.scoring.lengths = advance(scoring.lengths, batch[kLengths] + first * problem_.lengths_row_stride);
    softmax.scoring.causal_offset += first;
    softmax.columns = problem_.n;
    softmax.x_column_stride = 1;
    softmax.out_column_stride = problem_.out_stride[1];
    push_axis(softmax.rows, rows,
              {problem_.out_stride[0], scores.pitch, problem_.mask_row_stride, problem_.lengths_row_stride, 1});
    EAVES_TARGET::run(softmax);
  }

 private:
  void multiply(Input a, Input b, Scores<C> scores, Extent extent) const {
    const auto slot = [&](int i) {
      return i == 0 ? scores : Scores<C>{slots_.data(), pitch_}.at((i - 1) * extent.rows, 0);
    };
    int64_t term = 0;
    sum_pairwise(
        [&](int i) {
          multiply_chain(a, b, term, slot(i), extent);
          term += kChainedDepth;
          return term < terms_;
        },
        [&](int into, int from) {
          for (int64_t row = 0; row < extent.rows; ++row) {
            C* sums = slot(into).at(row, 0).data;
            std::transform(sums, sums + extent.columns, slot(from).at(row, 0).data, sums, std::plus());
          }
        });
  }

  void multiply_chain(Input a, Input b, int64_t term, Scores<C> scores, Extent extent) const {
    if (pairs_ != 0) a.type = b.type = DType::f32;
    const Strides a_strides{problem_.a_stride[0] >> pairs_, problem_.a_stride[1]};
    const Strides b_strides{problem_.b_stride[0], problem_.b_stride[1] >> pairs_};
    const bool dots = takes_dots(problem_);
    // Dots need whole rows, as one slice.
    const int64_t a_pitch = dots ? slices_ * kPanelDepth : kPanelDepth;
    // Threads take whole bands of dots, or they could change a sum's order.
    const int64_t share = dots ? std::max(kColumns<C>, banded_rows<C>(b_strides.column)) : kColumns<C>;
    for (int64_t start = term; start < std::min(terms_, term + kChainedDepth); start += kDepth) {
      const int64_t depth = std::min(terms_ - start, kDepth);
      for (int64_t k = 0; k < depth; k += a_pitch) {
        widen(advance(a, (start + k) * a_strides.column), a_strides,
              {extent.rows, std::min(a_pitch, depth - k)}, slice(k), a_pitch);
      }
      // Serial, unless the blocks are.
      const int64_t cost = depth * share * kBytes<C> * (1 + extent.rows / 8);
      parallel_for(divide_up(extent.columns, share), cost, [&](int64_t begin, int64_t end) {
        const int64_t first = begin * share;
        const int64_t columns = std::min(extent.columns, end * share) - first;
        const Input part = advance(b, start * b_strides.row + first * b_strides.column);
        if (dots) {
          dot_rows(part, b_strides.column, {columns, depth}, a_.data(), scores.data + first,
                   {extent.rows, a_pitch, scores.pitch});
        } else {
          multiply_panels(part, b_strides, {depth, columns}, extent.rows, scores.at(0, first), start > term);
        }
      });
    }
  }

  void multiply_panels(Input b, Strides strides, Extent extent, int64_t rows, Scores<C> scores,
                       bool adds) const {
    alignas(kLineBytes) C panel[kPanelDepth * kColumns<C>];
    const auto kernel = pairs_ != 0 ? multiply_tile<C, std::is_same_v<C, float>> : multiply_tile<C, false>;
    if (extent.columns < kColumns<C>) fill<C>(panel, std::min(kPanelDepth, extent.rows) * kColumns<C>, 0);
    for (int64_t column = 0; column < extent.columns; column += kColumns<C>) {
      for (int64_t k = 0; k < extent.rows; k += kPanelDepth) {
        const Extent part{std::min(kPanelDepth, extent.rows - k),
                          std::min(kColumns<C>, extent.columns - column)};
        widen(advance(b, k * strides.row + column * strides.column), strides, part, panel, kColumns<C>);
        const bool deeper = k + kPanelDepth < extent.rows;
        const Input next = advance(b, deeper ? (k + kPanelDepth) * strides.row + column * strides.column
                                             : (column + kColumns<C>)*strides.column);
        PanelFetcher fetcher(next, strides, part, divide_up(rows, kRows));
        for (int64_t row = 0; row < rows; row += kRows) {
          fetcher.step();
          kernel(slice(k) + row * kPanelDepth, panel, part.rows, scores.at(row, column),
                 {rows - row, part.columns}, adds || k > 0);
        }
      }
    }
  }

  [[nodiscard]] C* slice(int64_t k) const { return a_.data() + k / kPanelDepth * slice_; }

  const MatmulSoftmaxProblem& problem_;
  /// 1 if a term is a pair of elements, and otherwise 0.
  int pairs_;
  int64_t terms_;
  int64_t slice_;
  int64_t slices_;
  int64_t pitch_;
  Buffer<C> a_;
  Buffer<C> scratch_;
  Buffer<C> slots_;
};

/// More rows share the conversion of b, but their scores should stay in L2 (1 MiB on Skylake-SP).
template <class C>
int64_t rows_per_block(const MatmulSoftmaxProblem& problem) {
  constexpr int64_t kCachedScoreBytes = 768 << 10;
  constexpr int64_t kMostRows = 32 * kRows;
  const int64_t row_bytes = problem.n * kBytes<C>;
  int64_t most = kCachedScoreBytes / row_bytes;
  if (scores_in_output(problem)) {
    // A deep product outweighs the scores' trip to memory.
    most = std::max(most, problem.k);
  } else {
    // Together, the threads' scratch stays under 2% of a large output.
    constexpr int64_t kLeastScoreBytes = 256 << 10;
    constexpr int64_t kOtherBytes = 64 << 10;
    const int64_t out_bytes = problem.batches.count() * problem.m * problem.n * size_of(problem.type);
    most =
        std::min(most, std::max(kLeastScoreBytes, out_bytes / 50 / thread_count() - kOtherBytes) / row_bytes);
  }
  int64_t blocks = divide_up(problem.m, std::clamp<int64_t>(most / kRows * kRows, kRows, kMostRows));
  // A power of two shares out evenly.
  if (blocks * problem.batches.count() < 8)
    blocks = static_cast<int64_t>(std::bit_ceil(static_cast<std::uint64_t>(blocks)));
  return std::min(problem.m, round_up(divide_up(problem.m, blocks), kRows));
}

template <class C>
void matmul_softmax(const MatmulSoftmaxProblem& problem) {
  const int64_t rows = rows_per_block<C>(problem);
  const int64_t blocks = divide_up(problem.m, rows);
  const int64_t tasks = problem.batches.count() * blocks;
  const bool pairs = !takes_dots(problem) && suits_pairs(problem);
  const auto take_blocks = [&](int64_t begin, int64_t end) {
    Block<C> block(problem, rows, pairs);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i % blocks * rows;
      block.run(Cursor<5>(problem.batches, i / blocks).offsets(), first, std::min(rows, problem.m - first));
    }
  };
  if (tasks < thread_count() && problem.n > tasks * kColumns<C>) {
    take_blocks(0, tasks);
  } else {
    parallel_for(tasks, rows * problem.n * (problem.k / 16 + 3) * kBytes<C>, take_blocks);
  }
}

}  // namespace

void run(const MatmulSoftmaxProblem& problem) {
  with_compute_type(problem.type, [&]<class C>(std::type_identity<C>) { matmul_softmax<C>(problem); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
