#include "problem/attention.h"

#include <algorithm>
#include <cmath>

#include "eaves/decoder.h"
#include "ops/heads.h"
#include "ops/softcap.h"

namespace eaves {
namespace {

DecodeAttentionProblem::Cache cache_of(const Argument& cache, const ScalarArgument& scale) {
  return {.array = cache.input(),
          .features = cache.size(-1),
          .strides = head_strides(cache),
          .scale = scale.factor()};
}

void check_offsets(const Argument& offsets, int64_t queries) {
  for (int64_t i = 0; i < offsets.size(0); ++i) {
    const int64_t offset = offsets.index_at(0, i);
    if (i == 0 ? offset != 0 : offset < offsets.index_at(0, i - 1) || offset > queries) {
      offsets.refuse(text("start at 0, never fall, and stay within the ", queries, " rows of q"),
                     text(offset, " at ", i));
    }
  }
}

/// Checks on the host the pages that hold attended tokens. The others may hold anything.
void check_pages(const Argument& page_table, const Argument& lengths, const Argument& offsets,
                 const DecodeAttentionProblem& problem) {
  for (int64_t sequence = 0; sequence < problem.sequences; ++sequence) {
    const int64_t length = std::min(lengths.index_at(0, sequence), problem.capacity);
    const int64_t queries =
        offsets.present() ? offsets.index_at(0, sequence + 1) - offsets.index_at(0, sequence) : 1;
    if (length <= 0 || queries == 0) continue;
    const int64_t first = problem.seen(length, queries).begin;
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

void decode_attention(const View& q, const View& k_cache, const View& v_cache, const View& lengths,
                      const MutableView& out, const MutableView& out_lse, const DecodeAttentionOptions& options,
                      const Context& context) {
  const Call call("decode_attention", q.device(), context);
  const Argument queries = call.input("q", q);
  const Argument keys = call.input("k_cache", k_cache);
  const Argument values = call.input("v_cache", v_cache);
  const Argument counts = call.input("lengths", lengths);
  const Argument page_table = call.input("page_table", options.page_table);
  const Argument offsets = call.input("query_offsets", options.query_offsets);
  const Argument sinks = call.input("sinks", options.sinks);
  const Target result = call.output("out[0] (value)", out);
  const Target lse = call.output("out[1] (lse)", out_lse);
  queries.require_type(kFloats);
  counts.require_type(kIndices);
  offsets.require_type(kIndices);
  sinks.require_type({q.dtype(), compute_type(q.dtype())});
  result.require_type(q.dtype());
  lse.require_type(compute_type(q.dtype()));
  check_caches(keys, values, q.dtype());
  const auto k_scale = cache_scale(call, "k_scale", options.k_scale, keys, q.dtype());
  const auto v_scale = cache_scale(call, "v_scale", options.v_scale, values, q.dtype());
  queries.require_rank(3);
  offsets.require_rank(1);
  if (offsets.size(0) == 0) offsets.refuse_shape("have an element for each sequence, and one more");
  const int64_t rows = queries.size(0);
  const int64_t sequences = offsets.present() ? offsets.size(0) - 1 : rows;
  const int64_t heads = queries.size(1);
  const int64_t features = queries.size(2);
  keys.require_shape({keys.size(0), keys.size(1), keys.size(2), features});
  if (keys.size(2) == 0 ? heads != 0 : heads % keys.size(2) != 0) {
    queries.refuse_shape(text("have a multiple of the caches' ", keys.size(2), " heads"));
  }
  counts.require_shape({sequences});
  sinks.require_shape({heads});
  result.require_shape({rows, heads, values.size(3)});
  lse.require_shape({rows, heads});
  const int64_t capacity = check_paging(page_table, keys, sequences);
  call.require_at_least("window", options.window.value_or(1), 1);
  result.require_apart(queries, keys, values, counts, page_table, offsets, sinks, k_scale, v_scale, lse);
  lse.require_apart(queries, keys, values, counts, page_table, offsets, sinks, k_scale, v_scale);
  constexpr int64_t kLongest = DecodeAttentionProblem::kLongest;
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
      .queries = rows,
      .query_heads = heads,
      .cache_heads = keys.size(2),
      .pages = keys.size(0),
      .page_size = keys.size(1),
      .lengths = counts.input(),
      .lengths_stride = counts.stride(0),
      .page_table = page_table.input(),
      .page_table_stride = {page_table.stride(0), page_table.stride(1)},
      .capacity = std::min(capacity, kLongest),
      .query_offsets = offsets.input(),
      .query_offsets_stride = offsets.stride(0),
      .sinks = sinks.input(),
      .sinks_stride = sinks.stride(0),
      .window = std::min(options.window.value_or(kLongest), kLongest),
      .scale = options.scale.value_or(1 / std::sqrt(std::max<int64_t>(features, 1))),
      .softcap = checked_score_cap(call, options.softcap, lse.type())};
  if (call.on_cpu() && offsets.present()) check_offsets(offsets, rows);
  if (call.on_cpu() && page_table.present()) check_pages(page_table, counts, offsets, problem);
  if (!lse.empty()) call.run(problem);
}

}  // namespace eaves
