// gemv and column_sum. A task sums one segment of the terms for one panel of the outputs, block by block.
// All three sizes follow from the problem alone, so the threads cannot change a sum's order. Blocks, and then
// segments, are added pairwise.

#include <numeric>

#include "cpu/engine/pairwise.h"
#include "cpu/engine/products.h"
#include "cpu/engine/short_products.h"
#include "cpu/parallel.h"
#include "problem/reduce.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Sums of a panel, or a block of x, take at most this much of L1.
constexpr int64_t kVectorBytes = 16 << 10;
/// The most terms that one lane adds in a row.
constexpr int64_t kChain = 128;
/// Work is cut into tasks of this many bytes, up to a count that any machine can balance.
constexpr int64_t kTaskBytes = 64 << 10;
constexpr int64_t kMostTasks = 128;
constexpr int64_t kFewTasks = 8;
constexpr int64_t kMostPanel = 512;
constexpr int64_t kStagedElements = 2048;

enum class Method : std::uint8_t {
  dots,    // an output's terms are neighbours
  rows,    // a term's outputs are neighbours
  folded,  // the same, with no x and rows so short that several are summed as one
};

struct Plan {
  Method method;
  /// Whether a must first be widened, for its strides or for a wider result.
  bool staged;
  int64_t panel;
  int64_t block;
  int64_t segment;
  /// Method::folded: the rows that make a whole number of vectors.
  int64_t fold = 1;
};

template <class C>
Plan make_plan(const MatvecProblem& problem, int64_t terms) {
  constexpr int64_t kRoom = kVectorBytes / kBytes<C>;
  const int64_t outputs = problem.outputs;
  const int64_t term_stride = problem.terms.inner_stride(MatvecProblem::kA);
  const bool along_terms =
      outputs == 1 || (terms > 1 && term_stride == 1) ||
      (problem.a_output_stride != 1 && std::abs(term_stride) < std::abs(problem.a_output_stride));
  Plan plan{};
  plan.method = along_terms ? Method::dots : Method::rows;
  plan.staged =
      (along_terms ? term_stride : problem.a_output_stride) != 1 || compute_type(problem.a.type) != dtype_of<C>;
  const bool native = !plan.staged && problem.a.type == dtype_of<C>;
  int64_t tasks = outputs * size_of(problem.a.type) * std::min(terms, 4 * kTaskBytes * kMostTasks) / kTaskBytes;
  // The prefetcher needs long bands and long rows to get going, so those are cut only to make a few tasks.
  const bool banded_dots = native && along_terms;
  if (banded_dots) tasks = std::max(tasks / 4, std::min(tasks, kFewTasks));
  tasks = std::clamp<int64_t>(tasks, 1, kMostTasks);
  if (along_terms) {
    plan.block = plan.staged ? kStagedElements / 8 : kRoom;
    // Each panel widens x again, unless one block holds it all.
    const int64_t least = terms <= plan.block ? 4 : 32;
    const int64_t step = native ? banded_rows<C>(problem.a_output_stride) : 4;
    plan.panel = plan.staged ? 8 : round_up(std::clamp(divide_up(outputs, tasks), least, kMostPanel), step);
  } else {
    const int64_t widest = plan.staged ? kStagedElements / 8 : kRoom;
    plan.panel = std::min(outputs, round_up(divide_up(outputs, divide_up(outputs, widest)), kLineBytes));
    plan.block = plan.staged ? std::min(kChain, kStagedElements / plan.panel) : kChain;
    // Longer rows are quicker, if there are enough of them.
    const int64_t folded = (tasks < kFewTasks ? 8 : 32) * kLanes<C>;
    if (!plan.staged && problem.x.data == nullptr && term_stride == outputs && outputs < folded) {
      plan.method = Method::folded;
      plan.fold = kLanes<C> / std::gcd(outputs, kLanes<C>);
      plan.fold *= divide_up(folded, plan.fold * outputs);
      plan.block *= plan.fold;
    }
  }
  // Segments of 256 terms keep the partial sums under 2% of a large a. A power of two shares out evenly.
  int64_t most = std::max(terms / 256, tasks < kMostTasks ? std::min<int64_t>(terms / 32, 8) : 0);
  const int64_t panels = divide_up(outputs, plan.panel);
  if (banded_dots && panels >= kFewTasks) most = terms / plan.block;
  const int64_t wanted = std::clamp<int64_t>(most, 1, std::max<int64_t>(1, divide(tasks + panels / 2, panels)));
  const auto segments = static_cast<int64_t>(std::bit_floor(static_cast<std::uint64_t>(wanted)));
  const int64_t step = native && plan.method == Method::rows ? banded_rows<C>(term_stride) : 4 * plan.fold;
  plan.segment = round_up(divide_up(terms, segments), along_terms ? kLineBytes : step);
  return plan;
}

/// One thread's work.
template <class C>
class Summer {
 public:
  Summer(const MatvecProblem& problem, const Plan& plan)
      : problem_(problem),
        plan_(plan),
        x_(std::min(plan.block, plan.segment)),
        pitch_(round_up(plan.panel * plan.fold, kLineBytes / kBytes<C>) + kLineBytes / kBytes<C>),
        slots_(pairwise_slots(most_blocks(problem, plan)) * pitch_),
        staged_(plan.staged ? kStagedElements : 0) {
    if (problem.x.data == nullptr) fill<C>(x_.data(), std::min(plan.block, plan.segment), 1);
  }

  /// Sums the terms from `term` to `end` for a panel, into whole vectors.
  void sum(int64_t output, int64_t outputs, int64_t term, int64_t end, C* sums) {
    const auto slot = [&](int i) { return slots_.data() + i * pitch_; };
    Cursor<2> cursor(problem_.terms, term);
    sum_pairwise(
        [&](int i) {
          const int64_t count = std::min({plan_.block, cursor.run(), end - term});
          const Input a =
              advance(problem_.a, output * problem_.a_output_stride + cursor.offsets()[MatvecProblem::kA]);
          sum_block(a, outputs, count, x_block(term, count, cursor.offsets()[MatvecProblem::kX]), slot(i));
          term += count;
          cursor.step(count);
          return term < end;
        },
        [&](int into, int from) { add_to(slot(into), slot(from), outputs); });
    std::copy_n(slot(0), round_up(outputs, kLanes<C>), sums);
  }

 private:
  /// A block also ends where the innermost axis of the terms does.
  static int64_t most_blocks(const MatvecProblem& problem, const Plan& plan) {
    const int64_t runs = problem.terms.rank == 1 ? 0 : divide_up(plan.segment, problem.terms.inner_size());
    return divide_up(plan.segment, plan.block) + runs;
  }

  const C* x_block(int64_t term, int64_t count, int64_t offset) {
    if (problem_.x.data == nullptr) return x_.data();
    if (term != held_term_) {
      held_ = view_or_widen(advance(problem_.x, offset), problem_.terms.inner_stride(MatvecProblem::kX), count,
                            x_.data());
      held_term_ = term;
    }
    return held_;
  }

  void sum_block(Input a, int64_t outputs, int64_t terms, const C* x, C* sums) {
    Strides strides{problem_.terms.inner_stride(MatvecProblem::kA), problem_.a_output_stride};
    Extent extent{terms, outputs};
    if (plan_.method == Method::dots) {
      strides = {strides.column, strides.row};
      extent = {outputs, terms};
    }
    if (plan_.staged) {
      widen(a, strides, extent, staged_.data(), extent.columns);
      a = {staged_.data(), dtype_of<C>};
      strides.row = extent.columns;
    }
    if (plan_.method == Method::dots) {
      store(splat<C>(0), sums + (outputs - 1) / kLanes<C> * kLanes<C>);
      dot_rows(a, strides.row, extent, x, sums);
      return;
    }
    const int64_t width = outputs * plan_.fold;
    const int64_t whole = divide(terms, plan_.fold);
    fill<C>(sums, width, 0);
    // A block of short rows would make bands too short to stream.
    const bool short_rows = plan_.method == Method::folded || width * kBytes<C> < 1024;
    add_rows(a, strides.row * plan_.fold, {whole, width}, x, sums, {.invariant = short_rows});
    if (plan_.method == Method::rows) return;
    const int64_t rest = (terms - whole * plan_.fold) * outputs;
    if (rest > 0) add_rows(advance(a, whole * width), 0, {1, rest}, x, sums);
    for (int64_t i = width - 1; i >= outputs; --i) sums[i - outputs] += sums[i];
  }

  const MatvecProblem& problem_;
  const Plan& plan_;
  Buffer<C> x_;
  /// With a spare line, since a row of sums may be overrun by a vector.
  int64_t pitch_;
  Buffer<C> slots_;
  Buffer<C> staged_;
  const C* held_ = nullptr;
  int64_t held_term_ = -1;
};

/// to = alpha * sums + beta * old. With beta 0, `old` is not read.
template <class C>
HWY_INLINE HWY_FLATTEN void combine(C alpha, const C* sums, C beta, const C* old, C* to, int64_t count) {
  for_each_vector<C>(count, [&](int64_t i, auto lanes) {
    const Vec<C> scaled = hn::Mul(load<C>(sums + i), splat(alpha));
    store(beta != 0 ? hn::MulAdd(splat(beta), load<C>(old + i, lanes), scaled) : scaled, to + i, lanes);
  });
}

/// Any output, by way of buffers. No sums stand for zeros, whatever they would be scaled by.
template <class C>
HWY_NOINLINE void stage_outputs(const MatvecProblem& problem, int64_t first, int64_t outputs, const C* sums) {
  constexpr int64_t kChunk = 512;
  alignas(kLineBytes) C results[kChunk];
  alignas(kLineBytes) C spare[kChunk];
  const C alpha = sums != nullptr ? value_of<C>(problem.alpha) : 0;
  const C beta = value_of<C>(problem.beta);
  for (int64_t done = 0; done < outputs; done += kChunk) {
    const int64_t count = std::min(kChunk, outputs - done);
    const Output out = advance(problem.out, (first + done) * problem.out_stride);
    const C* terms = results;
    if (sums == nullptr) {
      fill<C>(results, count, 0);
    } else if (problem.row_scale != nullptr) {
      const Input row_scale{problem.row_scale, dtype_of<C>};
      widen(advance(row_scale, (first + done) * problem.row_scale_stride), problem.row_scale_stride, count,
            results);
      for (int64_t i = 0; i < count; i += kLanes<C>)
        store(hn::Mul(load<C>(sums + done + i), load<C>(results + i)), results + i);
    } else {
      terms = sums + done;
    }
    const C* old = beta != 0 ? view_or_widen(as_input(out), problem.out_stride, count, spare) : nullptr;
    combine(alpha, terms, beta, old, results, count);
    narrow(results, out, problem.out_stride, count);
  }
}

/// Scales a panel's sums and stores them.
template <class C>
HWY_INLINE void store_outputs(const MatvecProblem& problem, int64_t first, int64_t outputs, const C* sums) {
  if (problem.out.type == dtype_of<C> && problem.out_stride == 1 && problem.row_scale == nullptr) {
    C* out = static_cast<C*>(problem.out.data) + first;
    combine(value_of<C>(problem.alpha), sums, value_of<C>(problem.beta), out, out, outputs);
  } else {
    stage_outputs(problem, first, outputs, sums);
  }
}

/// A dense matrix that is one task and one block takes less time than its plan would.
template <class C>
HWY_INLINE bool multiply_small(const MatvecProblem& problem, int64_t terms) {
  constexpr int64_t kMostSide = 512;
  // Threads would also have to plan, and to hand over their sums.
  constexpr int64_t kSmallBytes = kParallelBytes * 4 / 3;
  const int64_t term_stride = problem.terms.inner_stride(MatvecProblem::kA);
  if (problem.x.data == nullptr || terms > kMostSide || problem.outputs > kMostSide ||
      terms * problem.outputs * kBytes<C> >= kSmallBytes ||
      (term_stride != 1 && problem.a_output_stride != 1) || compute_type(problem.a.type) != dtype_of<C>) {
    return false;
  }
  alignas(kLineBytes) C spare[kMostSide];
  alignas(kLineBytes) C sums[kMostSide];
  const C* x = view_or_widen(problem.x, problem.terms.inner_stride(MatvecProblem::kX), terms, spare);
  const bool dots = term_stride == 1;
  const int64_t stride = dots ? problem.a_output_stride : term_stride;
  const Extent extent = dots ? Extent{problem.outputs, terms} : Extent{terms, problem.outputs};
  if (problem.a.type == dtype_of<C> && extent.rows >= kGroup && extent.columns <= (dots ? 4 : 8) * kLanes<C>) {
    const auto* a = static_cast<const C*>(problem.a.data);
    if (dots) {
      store(splat<C>(0), sums + (problem.outputs - 1) / kLanes<C> * kLanes<C>);
      dot_short_rows(a, stride, extent, x, sums);
    } else {
      sum_short_rows(a, stride, extent, x, sums);
    }
  } else {
    fill<C>(sums, problem.outputs, 0);
    (dots ? dot_rows<C> : add_rows<C>)(problem.a, stride, extent, x, sums, {});
  }
  store_outputs(problem, 0, problem.outputs, sums);
  return true;
}

template <class C>
HWY_NOINLINE void multiply_planned(const MatvecProblem& problem, int64_t terms) {
  const Plan plan = make_plan<C>(problem, terms);
  const int64_t panels = divide_up(problem.outputs, plan.panel);
  const int64_t segments = divide_up(terms, plan.segment);
  const int64_t pitch = round_up(plan.panel, kLineBytes / kBytes<C>);
  const auto outputs_of = [&](int64_t panel) {
    return std::min(plan.panel, problem.outputs - panel * plan.panel);
  };
  const Buffer<C> partials(segments > 1 ? segments * panels * pitch : 0);

  // In cache, a narrow element takes as long as a wide one.
  const int64_t task_bytes = plan.panel * std::min(plan.segment, terms) * kBytes<C>;
  parallel_for(segments * panels, task_bytes, [&](int64_t begin, int64_t end) {
    Summer<C> summer(problem, plan);
    const Buffer<C> own(segments > 1 ? 0 : pitch);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t segment = divide(task, panels);
      const int64_t panel = task - segment * panels;
      const int64_t term = segment * plan.segment;
      C* sums = segments > 1 ? partials.data() + task * pitch : own.data();
      summer.sum(panel * plan.panel, outputs_of(panel), term, std::min(terms, term + plan.segment), sums);
      if (segments == 1) store_outputs(problem, panel * plan.panel, outputs_of(panel), sums);
    }
  });
  if (segments == 1) return;
  parallel_for(panels, segments * pitch * kBytes<C>, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      C* sums = partials.data() + panel * pitch;
      join_pairwise(segments, [&](int64_t into, int64_t from) {
        add_to(sums + into * panels * pitch, sums + from * panels * pitch, outputs_of(panel));
      });
      store_outputs(problem, panel * plan.panel, outputs_of(panel), sums);
    }
  });
}

template <class C>
void matvec(const MatvecProblem& problem) {
  const int64_t terms = problem.terms.count();
  if (terms == 0 || value_of<C>(problem.alpha) == 0) {
    stage_outputs<C>(problem, 0, problem.outputs, nullptr);
  } else if (!multiply_small<C>(problem, terms)) {
    multiply_planned<C>(problem, terms);
  }
}

}  // namespace

void run(const MatvecProblem& problem) {
  if (compute_type(problem.a.type, problem.out.type) == DType::f64) {
    matvec<double>(problem);
  } else {
    matvec<float>(problem);
  }
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
