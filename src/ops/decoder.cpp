#include "eaves/decoder.h"

#include <algorithm>
#include <cmath>

#include "core/axes.h"
#include "ops/engines.h"
#include "ops/heads.h"
#include "problem/decoder.h"

namespace eaves {
namespace {

DecodeAttentionProblem::Cache cache_of(const Argument& cache, const ScalarArgument& scale) {
  return {.array = cache.input(),
          .features = cache.size(-1),
          .strides = head_strides(cache),
          .scale = scale.factor()};
}

/// Checks on the host the pages that hold attended tokens. The others may hold anything.
void check_pages(const Argument& page_table, const Argument& lengths, const DecodeAttentionProblem& problem) {
  const int64_t capacity = problem.pages_per_sequence * problem.page_size;
  for (int64_t sequence = 0; sequence < problem.sequences; ++sequence) {
    const int64_t length = std::min(lengths.index_at(0, sequence), capacity);
    if (length <= 0) continue;
    const int64_t first = std::max<int64_t>(length - problem.window, 0);
    for (int64_t entry = first / problem.page_size; entry * problem.page_size < length; ++entry) {
      const int64_t page = page_table.index_at(sequence, entry);
      if (page < 0 || page >= problem.pages) {
        page_table.refuse(text("be at least 0 and below the ", problem.pages, " pages of the caches"),
                          text(page, " at ", Dims{sequence, entry}));
      }
    }
  }
}

/// Returns how many tokens a sequence can hold.
int64_t check_paging(const Argument& page_table, const Argument& k_cache, int64_t sequences) {
  if (!page_table.present()) {
    if (k_cache.size(0) < sequences) {
      k_cache.refuse_shape(text("have a page for each of the ", sequences, " sequences without a page_table"));
    }
    return k_cache.size(1);
  }
  page_table.require_type(kIndices);
  page_table.require_rank(2);
  page_table.require_shape({sequences, page_table.size(1)});
  int64_t capacity = 0;
  if (__builtin_mul_overflow(page_table.size(1), k_cache.size(1), &capacity)) {
    page_table.refuse_shape("give a sequence fewer than 2^63 tokens");
  }
  return capacity;
}

}  // namespace

void rms_norm(const View& x, const View& weight, const MutableView& out, const RmsNormOptions& options,
              const Context& context) {
  const Call call("rms_norm", x.device(), context);
  const Argument source = call.input("x", x);
  const Argument weights = call.input("weight", weight);
  const Target residual = call.output("residual", options.residual);
  const Target result = call.output("out", out);
  source.require_type(kFloats);
  weights.require_type({x.dtype(), compute_type(x.dtype())});
  residual.require_type({x.dtype(), compute_type(x.dtype())});
  source.require_rank_at_least(1);
  weights.require_shape({source.size(-1)});
  residual.require_shape(x.shape());
  result.require_like(source);
  if (std::isnan(options.eps) || options.eps < 0) call.refuse("eps", "be at least 0", text(options.eps));
  result.require_apart_or_same(source);
  result.require_apart(weights, residual);
  residual.require_apart(source, weights);
  if (result.empty()) return;
  const auto strides_of = [&](int axis) {
    return PerArray<3>{result.stride(axis), source.stride(axis), residual.stride(axis)};
  };
  call.run(RmsNormProblem{.x = source.input(),
                          .weight = weights.input(),
                          .residual = residual.output(),
                          .out = out.data(),
                          .eps = options.eps,
                          .columns = source.size(-1),
                          .column_stride = {result.run_stride(), source.run_stride(), residual.run_stride()},
                          .weight_stride = weights.run_stride(),
                          .rows = loop_over<3>(x.shape(), x.rank() - 1, RmsNormProblem::kX, strides_of)});
}

void swiglu(const View& gate, const View& up, const MutableView& out, const Context& context) {
  const Call call("swiglu", gate.device(), context);
  const Argument gates = call.input("gate", gate);
  const Argument ups = call.input("up", up);
  const Target result = call.output("out", out);
  gates.require_type(kFloats);
  ups.require_like(gates);
  result.require_like(gates);
  result.require_apart_or_same(gates);
  result.require_apart_or_same(ups);
  run_map(call, MapOp::swiglu, {&gates, &ups}, {&result});
}

void decode_attention(const View& q, const View& k_cache, const View& v_cache, const View& lengths,
                      const MutableView& out, const MutableView& out_lse, const DecodeAttentionOptions& options,
                      const Context& context) {
  const Call call("decode_attention", q.device(), context);
  const Argument queries = call.input("q", q);
  const Argument keys = call.input("k_cache", k_cache);
  const Argument values = call.input("v_cache", v_cache);
  const Argument counts = call.input("lengths", lengths);
  const Argument page_table = call.input("page_table", options.page_table);
  const Target result = call.output("out[0] (value)", out);
  const Target lse = call.output("out[1] (lse)", out_lse);
  queries.require_type(kFloats);
  counts.require_type(kIndices);
  result.require_type(q.dtype());
  lse.require_type(compute_type(q.dtype()));
  check_caches(keys, values, q.dtype());
  const auto k_scale = cache_scale(call, "k_scale", options.k_scale, keys, q.dtype());
  const auto v_scale = cache_scale(call, "v_scale", options.v_scale, values, q.dtype());
  queries.require_rank(3);
  const int64_t sequences = queries.size(0);
  const int64_t heads = queries.size(1);
  const int64_t features = queries.size(2);
  keys.require_shape({keys.size(0), keys.size(1), keys.size(2), features});
  if (keys.size(2) == 0 ? heads != 0 : heads % keys.size(2) != 0) {
    queries.refuse_shape(text("have a multiple of the caches' ", keys.size(2), " heads"));
  }
  counts.require_shape({sequences});
  result.require_shape({sequences, heads, values.size(3)});
  lse.require_shape({sequences, heads});
  const int64_t longest = std::max<int64_t>(check_paging(page_table, keys, sequences), 1);
  call.require_at_least("window", options.window.value_or(1), 1);
  result.require_apart(queries, keys, values, counts, page_table, k_scale, v_scale, lse);
  lse.require_apart(queries, keys, values, counts, page_table, k_scale, v_scale);
  // One token a sequence: the sequences are the batch.
  const auto query_strides = [](const Argument& array) {
    return HeadStrides{
        .batch = array.stride(0), .token = 0, .head = array.stride(1), .feature = array.run_stride()};
  };
  const DecodeAttentionProblem problem{
      .type = q.dtype(),
      .q = q.data(),
      .q_strides = query_strides(queries),
      .k = cache_of(keys, k_scale),
      .v = cache_of(values, v_scale),
      .out = out.data(),
      .out_strides = query_strides(result),
      .out_lse = out_lse.data(),
      .out_lse_stride = {lse.stride(0), lse.stride(1)},
      .sequences = sequences,
      .query_heads = heads,
      .cache_heads = keys.size(2),
      .pages = keys.size(0),
      .page_size = keys.size(1),
      .lengths = counts.input(),
      .lengths_stride = counts.stride(0),
      .page_table = page_table.input(),
      .page_table_stride = {page_table.stride(0), page_table.stride(1)},
      .pages_per_sequence = page_table.size(1),
      .window = std::min(options.window.value_or(longest), longest),
      .scale = options.scale.value_or(1 / std::sqrt(std::max<int64_t>(features, 1)))};
  if (call.on_cpu() && page_table.present()) check_pages(page_table, counts, problem);
  if (!lse.empty()) call.run(problem);
}

}  // namespace eaves
