// A block of rows of a @ b is formed in the compute type, and goes through softmax while still in cache.

#include "cpu/backend.h"
#include "cpu/kernels/grid.h"
#include "cpu/parallel.h"
#include "problem/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// The product's register tile, which with one row of b and one element of a fills the registers.
constexpr int kRows = 6;
constexpr int kVectors = HWY_REGISTERS / 8;
template <class C>
constexpr int64_t kColumns = kVectors * kLanes<C>;

/// A panel of b is converted once per block of rows, and this much of it stays in L1.
constexpr int64_t kPanelBytes = 16 << 10;
/// The scores of a block of rows stay in L2 (1 MiB on Skylake-SP).
constexpr int64_t kScoreBytes = 768 << 10;
constexpr int64_t kMostRows = 16 * kRows;
/// Columns of a converted at a time.
constexpr int64_t kDepth = 512;

/// scores = a @ panel, or with `adds` scores += a @ panel, for one register tile.
template <class C>
HWY_NOINLINE void multiply_tile(const C* a, int64_t a_pitch, const C* panel, int64_t depth, C* scores,
                                int64_t pitch, bool adds) {
  Vec<C> sums[kRows * kVectors];
  HWY_UNROLL(24)
  for (Vec<C>& sum : sums) sum = splat<C>(0);
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    for (int64_t line = 0; line < kColumns<C> * kBytes<C>; line += kLineBytes)
      prefetch(scores + row * pitch, line);
  }
  for (int64_t k = 0; k < depth; ++k) {
    Vec<C> b[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) b[v] = load<C>(panel + k * kColumns<C> + v * kLanes<C>);
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      const Vec<C> factor = splat(a[row * a_pitch + k]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v)
        sums[row * kVectors + v] = hn::MulAdd(factor, b[v], sums[row * kVectors + v]);
    }
  }
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) {
    C* to = scores + i / kVectors * pitch + i % kVectors * kLanes<C>;
    store(adds ? hn::Add(sums[i], load<C>(to)) : sums[i], to);
  }
}

/// One thread's work.
template <class C>
class Block {
  using enum MatmulSoftmaxProblem::Array;

 public:
  Block(const MatmulSoftmaxProblem& problem, int64_t rows)
      // The extra line keeps the rows from sharing cache sets.
      : problem_(problem),
        pitch_(round_up(problem.n, kColumns<C>) + kLineBytes / kBytes<C>),
        a_pitch_(round_up(std::min(problem.k, kDepth), kLanes<C>) + kLanes<C>),
        a_(rows * a_pitch_),
        scores_(rows * pitch_) {
    fill<C>(a_.data(), rows * a_pitch_, 0);
    fill<C>(panel_, kPanelDepth * kColumns<C>, 0);
    if (problem.k == 0) fill<C>(scores_.data(), rows * pitch_, 0);
  }

  void run(const PerArray<5>& batch, int64_t first, int64_t rows) {
    const Scoring& scoring = problem_.scoring;
    // Softmax reads one column even where it sees none.
    const int64_t seen = scoring.causal
                             ? std::clamp<int64_t>(first + rows - 1 + scoring.causal_offset, 1, problem_.n)
                             : problem_.n;
    multiply(advance(Input{problem_.a, problem_.type}, batch[kA] + first * problem_.a_stride[0]),
             advance(Input{problem_.b, problem_.type}, batch[kB]), {rows, seen});

    SoftmaxProblem softmax{};
    softmax.x = {scores_.data(), dtype_of<C>};
    softmax.out = advance(Output{problem_.out, problem_.type}, batch[kOut] + first * problem_.out_stride[0]);
    softmax.scoring = scoring;
    softmax.scoring.mask = advance(scoring.mask, batch[kMask] + first * problem_.mask_row_stride);
    softmax.scoring.lengths = advance(scoring.lengths, batch[kLengths] + first * problem_.lengths_row_stride);
    softmax.scoring.causal_offset += first;
    softmax.columns = problem_.n;
    softmax.x_column_stride = 1;
    softmax.out_column_stride = problem_.out_stride[1];
    push_axis(softmax.rows, rows,
              {problem_.out_stride[0], pitch_, problem_.mask_row_stride, problem_.lengths_row_stride, 1});
    cpu::run(softmax);
  }

 private:
  static constexpr int64_t kPanelDepth = kPanelBytes / kBytes<C> / kColumns<C>;

  void multiply(Input a, Input b, Extent extent) {
    const Strides a_strides{problem_.a_stride[0], problem_.a_stride[1]};
    const Strides b_strides{problem_.b_stride[0], problem_.b_stride[1]};
    for (int64_t start = 0; start < problem_.k; start += kDepth) {
      const int64_t end = std::min(problem_.k, start + kDepth);
      widen(advance(a, start * a_strides.column), a_strides, {extent.rows, end - start}, a_.data(), a_pitch_);
      for (int64_t column = 0; column < extent.columns; column += kColumns<C>) {
        for (int64_t k = start; k < end; k += kPanelDepth) {
          const Extent part{std::min(kPanelDepth, end - k), std::min(kColumns<C>, extent.columns - column)};
          widen(advance(b, k * b_strides.row + column * b_strides.column), b_strides, part, panel_,
                kColumns<C>);
          for (int64_t row = 0; row < extent.rows; row += kRows) {
            multiply_tile(a_.data() + row * a_pitch_ + k - start, a_pitch_, panel_, part.rows,
                          scores_.data() + row * pitch_ + column, pitch_, k > 0);
          }
        }
      }
    }
  }

  alignas(kLineBytes) C panel_[kPanelDepth * kColumns<C>];
  const MatmulSoftmaxProblem& problem_;
  int64_t pitch_;
  int64_t a_pitch_;
  Buffer<C> a_;
  Buffer<C> scores_;
};

template <class C>
void matmul_softmax(const MatmulSoftmaxProblem& problem) {
  const int64_t most =
      std::clamp<int64_t>(kScoreBytes / kBytes<C> / problem.n / kRows * kRows, kRows, kMostRows);
  const int64_t rows = round_up(divide_up(problem.m, divide_up(problem.m, most)), kRows);
  const int64_t blocks = divide_up(problem.m, rows);
  parallel_for(problem.batches.count() * blocks, rows * problem.n * (problem.k / 16 + 3) * kBytes<C>,
               [&](int64_t begin, int64_t end) {
                 Block<C> block(problem, rows);
                 for (int64_t i = begin; i < end; ++i) {
                   const int64_t first = i % blocks * rows;
                   block.run(Cursor<5>(problem.batches, i / blocks).offsets(), first,
                             std::min(rows, problem.m - first));
                 }
               });
}

}  // namespace

void run(const MatmulSoftmaxProblem& problem) {
  (problem.type == DType::f64 ? matmul_softmax<double> : matmul_softmax<float>)(problem);
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
