// linear and expert_linear. The rows of x are widened once and sorted into batches that share a matrix. A job
// multiplies one batch by a few rows of its matrix.

#include <algorithm>
#include <memory>
#include <vector>

#include "cpu/linear/worker.h"
#include "cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

constexpr int64_t kBatchRows = 64;
/// Rows that are sorted by expert together.
constexpr int64_t kRoutedRows = 2048;
template <class C>
struct Row {
  int64_t expert;
  Input given;
  const C* x;
  /// For a Repeater.
  C least_result;
  Output out;
};

/// The product of pairs takes subnormal weights and sums as zero, and its lifted x may overflow. So a row whose
/// results are tiny or not finite is multiplied again, without pairs. That depends on no other row.
template <class C>
class Repeater {
 public:
  explicit Repeater(const Weight& weight) : method_(weight, false), worker_(method_, 1), x_(method_.x_pitch) {}

  /// The least result beside which all that is flushed counts for nothing. Codes lose nothing.
  static C least_result(const Weight& weight, C lifted_peak) {
    // A term loses under 2^-126 of x or of 1, and 2^26 times that no longer shows in f32.
    constexpr C kShown = 0x1p-100F / kPairLift;
    return weight.quantized || lifted_peak == 0 ? 0
                                                : kShown * static_cast<C>(weight.columns) * (lifted_peak + 1);
  }

  static bool is_needed(const C* results, int64_t count, C least) {
    for (int64_t i = 0; i < count; i += kLanes<C>) {
      const Vec<C> size = hn::Abs(load<C>(results + i));
      const auto safe = hn::And(hn::Ge(size, splat(least)), hn::Lt(size, splat(kInfinity<C>)));
      if (!hn::AllFalse(Tag<C>(), hn::AndNot(safe, hn::FirstN(Tag<C>(), std::min(count - i, kLanes<C>)))))
        return true;
    }
    return false;
  }

  void multiply(const Weight& weight, const JobRows& job, Input row, int64_t stride, C* results) {
    const C* x = x_.data();
    method_.arrange(row, stride, x_.data());
    std::copy_n(worker_.multiply(weight, job, &x, 1), kJobRows, results);
  }

 private:
  Method<C> method_;
  Worker<C> worker_;
  Buffer<C> x_;
};

template <class C>
class Product {
  using enum LinearProblem::Array;

 public:
  explicit Product(const LinearProblem& problem)
      : problem_(problem),
        method_(problem.weight, problem.x.type == DType::bf16),
        outputs_(problem.weight.rows),
        transposed_(TransposedWorker<C>::suits(problem.weight)),
        job_rows_(transposed_ ? TransposedWorker<C>::job_rows(problem.weight) : kJobRows),
        each_(problem.routed ? problem.rows.inner_size() : 1) {}

  void run() const {
    const int64_t tokens = problem_.routed ? problem_.rows.size[0] : problem_.rows.count();
    const int64_t slab =
        problem_.routed ? std::max<int64_t>(1, kRoutedRows / std::max<int64_t>(1, each_)) : kBatchRows;
    for (int64_t token = 0; token < tokens; token += slab) run_slab(token, std::min(slab, tokens - token));
  }

 private:
  void run_slab(int64_t first_token, int64_t tokens) const {
    const int64_t count = tokens * each_;
    const bool shares_x = problem_.routed && problem_.rows.inner_stride(kX) == 0;
    const int64_t pitch = method_.x_pitch;
    const Buffer<C> x((shares_x ? tokens : count) * pitch);
    const Buffer<C> unmixed(problem_.mixes ? count * outputs_ : 0);
    std::vector<Row<C>> rows(count);
    parallel_for(tokens, (shares_x ? 1 : each_) * pitch * 4 * kBytes<C>, [&](int64_t begin, int64_t end) {
      if (each_ == 0) return;
      C least = 0;
      Cursor cursor(problem_.rows, (first_token + begin) * each_);
      for (int64_t i = begin * each_; i < end * each_; ++i, cursor.step()) {
        const auto& at = cursor.offsets();
        C* own = x.data() + (shares_x ? divide(i, each_) : i) * pitch;
        const Input given = advance(problem_.x, at[kX]);
        if (!shares_x || cursor.index(1) == 0) {
          method_.arrange(given, problem_.x_stride, own);
          if (method_.kernels.pairs) least = Repeater<C>::least_result(problem_.weight, method_.pack(own));
        }
        rows[i] = {problem_.routed ? index_at(problem_.choices, at[kChoice]) : 0, given, own, least,
                   problem_.mixes ? Output{unmixed.data() + i * outputs_, dtype_of<C>}
                                  : advance(problem_.out, at[kOut])};
      }
    });
    if (problem_.routed) std::ranges::sort(rows, {}, &Row<C>::expert);
    multiply(rows);
    if (!problem_.mixes) return;
    parallel_for(tokens, each_ * outputs_ * kBytes<C>, [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token)
        mix(first_token + token, unmixed.data() + token * each_ * outputs_);
    });
  }

  void multiply(const std::vector<Row<C>>& rows) const {
    std::vector<int64_t> starts;
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      if (i == 0 || rows[i].expert != rows[i - 1].expert || i - starts.back() == kBatchRows)
        starts.push_back(i);
    }
    const int64_t batches = std::ssize(starts);
    if (batches == 0) return;
    starts.push_back(std::ssize(rows));
    const int64_t jobs = divide_up(outputs_, job_rows_);
    const int64_t turns = divide_up(std::ssize(rows), batches * kWidestSet);
    const int64_t cost =
        job_rows_ * (1 + std::max(problem_.weight.row_bytes(), problem_.weight.columns)) * turns;
    parallel_for(batches * jobs, cost, [&](int64_t begin, int64_t end) {
      std::unique_ptr<Repeater<C>> repeater;
      const auto run_jobs = [&](auto&& worker) {
        for (int64_t job = begin; job < end; ++job) {
          const int64_t batch = divide(job, jobs);
          run_job(worker, repeater, &rows[starts[batch]], starts[batch + 1] - starts[batch],
                  JobRows::of(job - batch * jobs, job_rows_, outputs_, !transposed_ && method_.direct));
        }
      };
      const int64_t most_rows = std::min(kBatchRows, std::ssize(rows));
      transposed_ ? run_jobs(TransposedWorker<C>(job_rows_, most_rows))
                  : run_jobs(Worker<C>(method_, most_rows));
    });
  }

  template <class AnyWorker>
  void run_job(AnyWorker& worker, std::unique_ptr<Repeater<C>>& repeater, const Row<C>* rows, int64_t count,
               const JobRows& job) const {
    const int64_t expert = rows->expert;
    const int64_t stride = problem_.mixes ? 1 : problem_.out_stride;
    const Buffer<C> biases(job_rows_);
    C* bias = biases.data();
    fill(bias, job_rows_, C{0});
    if (expert < 0) {
      for (int64_t n = 0; n < count; ++n) job.write(bias, rows[n].out, stride);
      return;
    }
    const Weight weight = problem_.weight.of_expert(expert, problem_.expert_strides);
    const C* x[kBatchRows];
    for (int64_t n = 0; n < count; ++n) x[n] = rows[n].x;
    C* results = worker.multiply(weight, job, x, count);
    if (problem_.bias.data != nullptr) {
      job.for_each_run([&](int64_t offset, int64_t row, int64_t length) {
        widen(problem_.bias, {expert, row, {1, length}}, bias + offset, job_rows_);
      });
    }
    const Vec<C> factor = splat(weight.factor_as<C>());
    for (int64_t n = 0; n < count; ++n, results += job_rows_) {
      if (method_.kernels.pairs && Repeater<C>::is_needed(results, job.count, rows[n].least_result)) {
        if (!repeater) repeater = std::make_unique<Repeater<C>>(weight);
        repeater->multiply(weight, job, rows[n].given, problem_.x_stride, results);
      }
      for (int64_t i = 0; i < job.count; i += kLanes<C>)
        store(hn::MulAdd(load<C>(results + i), factor, load<C>(bias + i)), results + i);
      job.write(results, rows[n].out, stride);
    }
  }

  void mix(int64_t token, const C* unmixed) const {
    const auto& stride = problem_.rows.stride;
    const Buffer<C> sums(outputs_);
    const Buffer<C> shares(each_);
    fill(sums.data(), outputs_, C{0});
    widen(advance(problem_.mix, token * stride[kMix][0]), stride[kMix][1], each_, shares.data());
    for (int64_t choice = 0; choice < each_; ++choice) {
      if (index_at(problem_.choices, token * stride[kChoice][0] + choice * stride[kChoice][1]) < 0) continue;
      add_scaled(sums.data(), shares.data()[choice], unmixed + choice * outputs_, outputs_);
    }
    narrow(sums.data(), advance(problem_.out, token * stride[kOut][0]), problem_.out_stride, outputs_);
  }

  const LinearProblem& problem_;
  Method<C> method_;
  int64_t outputs_;
  bool transposed_;
  int64_t job_rows_;
  /// The rows of one token.
  int64_t each_;
};

}  // namespace

void run(const LinearProblem& problem) {
  with_type<float, double>(compute_type(problem.x.type, problem.out.type),
                           [&]<class C>(std::type_identity<C>) { Product<C>(problem).run(); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
