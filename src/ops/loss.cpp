#include "problem/loss.h"

#include "cpu/walk.h"
#include "eaves/training.h"
#include "ops/softcap.h"

namespace eaves {
namespace {

void check_targets(const Argument& targets, const CrossEntropyProblem& problem) {
  cpu::Cursor row(problem.rows, 0);
  for (int64_t left = problem.rows.count(); left > 0; --left, row.step()) {
    const int64_t target = cpu::index_at(problem.targets, row.offsets()[CrossEntropyProblem::kTargets]);
    if (target != problem.ignore_index && (target < 0 || target >= problem.columns)) {
      targets.refuse(text("be from 0 to ", problem.columns - 1, ", or ignore_index"), text(target));
    }
  }
}

void check_options(const Call& call, const CrossEntropyOptions& options) {
  if (!(options.label_smoothing >= 0 && options.label_smoothing <= 1)) {
    call.refuse("label_smoothing", "be from 0 to 1", text(options.label_smoothing));
  }
  if (options.gradient) return;
  if (options.alpha.data() != nullptr) call.refuse("alpha", "be 1 without gradient", "an array");
  if (options.alpha.value() != 1) call.refuse("alpha", "be 1 without gradient", text(options.alpha.value()));
  if (options.row_scale) call.refuse("row_scale", "be absent without gradient", "an array");
}

}  // namespace

void cross_entropy(const View& logits, const View& targets, const MutableView& out,
                   const CrossEntropyOptions& options, const Context& context) {
  const Call call("cross_entropy", logits.device(), context);
  const Argument scores = call.input("logits", logits);
  const Argument classes = call.input("targets", targets);
  const Argument row_scale = call.input("row_scale", options.row_scale);
  const Target gradient = call.output("gradient", options.gradient);
  const Target loss = call.output("out", out);
  const DType compute = compute_type(logits.dtype());
  scores.require_type(kFloats);
  classes.require_type(kIndices);
  loss.require_type(compute);
  scores.require_rank_at_least(1);
  classes.require_shape(without(logits.shape(), logits.rank() - 1));
  loss.require_shape(targets.shape());
  gradient.require_like(scores);
  row_scale.require_like(loss);
  check_options(call, options);
  const double softcap = checked_score_cap(call, options.softcap, compute);
  const ScalarArgument alpha = call.scalar("alpha", options.alpha, compute);
  gradient.require_apart_or_same(scores);
  gradient.require_apart(classes, alpha, row_scale);
  loss.require_apart(scores, classes, alpha, row_scale, gradient);
  if (loss.empty()) return;
  if (scores.empty()) scores.refuse_shape("have at least one class");
  const auto strides_of = [&](int axis) {
    return PerArray<5>{scores.stride(axis), gradient.stride(axis), classes.stride(axis), loss.stride(axis),
                       row_scale.stride(axis)};
  };
  const CrossEntropyProblem problem{
      .logits = scores.input(),
      .targets = classes.input(),
      .loss = out.data(),
      .row_scale = row_scale.data(),
      .gradient = gradient.address(),
      .alpha = alpha.factor(),
      .ignore_index = options.ignore_index,
      .smoothing = options.label_smoothing,
      .softcap = softcap,
      .columns = scores.size(-1),
      .column_stride = {scores.run_stride(), gradient.run_stride()},
      .rows = loop_over<5>(logits.shape(), logits.rank() - 1, CrossEntropyProblem::kLogits, strides_of)};
  if (call.on_cpu()) check_targets(classes, problem);
  call.run(problem);
}

}  // namespace eaves
