// A block of rows of a @ b is formed in the compute type, and goes through softmax while still in cache.

#include "cpu/backend.h"
#include "cpu/kernels/products.h"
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

/// scores = a @ panel, or with `adds` scores += a @ panel, for the first `rows` rows of one register tile.
template <class C>
HWY_NOINLINE void multiply_tile(const C* a, int64_t a_pitch, const C* panel, int64_t depth, C* scores,
                                int64_t pitch, int64_t rows, bool adds) {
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
    if (i / kVectors < rows) store(adds ? hn::Add(sums[i], load<C>(to)) : sums[i], to);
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
      for (int64_t at = 0; at < run_bytes_; at += kLineBytes) __builtin_prefetch(next_ + at, 0, 2);
    }
  }

 private:
  const std::byte* next_;
  int64_t stride_;
  int64_t run_bytes_;
  int64_t runs_;
};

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
        a_(round_up(rows, kRows) * a_pitch_),
        scores_(rows * pitch_) {
    fill<C>(a_.data(), round_up(rows, kRows) * a_pitch_, 0);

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

  void multiply(Input a, Input b, Extent extent) const {
    const Strides a_strides{problem_.a_stride[0], problem_.a_stride[1]};
    const Strides b_strides{problem_.b_stride[0], problem_.b_stride[1]};
    const bool takes_dots = problem_.m <= 2 * kRows && b_strides.row == 1 && problem_.k <= kDepth;
    for (int64_t start = 0; start < problem_.k; start += kDepth) {
      const int64_t depth = std::min(problem_.k - start, kDepth);
      widen(advance(a, start * a_strides.column), a_strides, {extent.rows, depth}, a_.data(), a_pitch_);
      // Serial, unless this is the problem's only block.
      const int64_t panel_cost = depth * kColumns<C> * kBytes<C> * (1 + extent.rows / 8);
      parallel_for(divide_up(extent.columns, kColumns<C>), panel_cost, [&](int64_t begin, int64_t end) {
        const int64_t first = begin * kColumns<C>;
        const int64_t columns = std::min(extent.columns, end * kColumns<C>) - first;
        const Input part = advance(b, start * b_strides.row + first * b_strides.column);
        if (takes_dots) {
          dot_rows(part, b_strides.column, {columns, depth}, a_.data(), scores_.data() + first,
                   {extent.rows, a_pitch_, pitch_});
        } else {
          multiply_panels(part, b_strides, {depth, columns}, extent.rows, scores_.data() + first, start > 0);
        }
      });
    }
  }

  void multiply_panels(Input b, Strides strides, Extent extent, int64_t rows, C* scores, bool adds) const {
    alignas(kLineBytes) C panel[kPanelDepth * kColumns<C>];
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
          multiply_tile(a_.data() + row * a_pitch_ + k, a_pitch_, panel, part.rows,
                        scores + row * pitch_ + column, pitch_, rows - row, adds || k > 0);
        }
      }
    }
  }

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
  const int64_t rows = std::min(problem.m, round_up(divide_up(problem.m, divide_up(problem.m, most)), kRows));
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
