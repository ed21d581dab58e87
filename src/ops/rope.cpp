#include "eaves/rope.h"

#include "ops/heads.h"

namespace eaves {
namespace {

/// Whether the axes of an array from `first` to `last`, counted from the front, are (S) or (1 or B, S).
bool is_per_token(const Argument& array, int first, int last, int64_t batches, int64_t tokens) {
  const bool batched = last == first + 1 && (array.size(first) == 1 || array.size(first) == batches);
  return (last == first || batched) && array.size(last) == tokens;
}

Positions positions_of(const Argument& positions, bool sections, int64_t batches, int64_t tokens) {
  positions.require_type(kIndices);
  const int first = sections ? 1 : 0;
  if (positions.present() && (!is_per_token(positions, first, positions.rank() - 1, batches, tokens) ||
                              (sections && positions.size(0) != 3))) {
    positions.refuse_shape(sections ? text("have shape (3, ", tokens, ") or (3, 1 or ", batches, ", ", tokens,
                                           ") for frequencies with sections")
                                    : text("have shape (", tokens, ",) or (1 or ", batches, ", ", tokens, ")"));
  }
  return {.array = positions.input(),
          .section_stride = sections ? positions.stride(0) : 0,
          .batch_stride = positions.rank() - first == 2 ? positions.stride(-2) : 0,
          .token_stride = positions.stride(-1)};
}

int64_t pairs_of(const Call& call, const RopeFrequencies& frequencies, int64_t features) {
  if (frequencies.rotary_dim() > features) {
    call.refuse("frequencies", text("have a rotary_dim of at most the head size, ", features),
                text(frequencies.rotary_dim()));
  }
  return frequencies.rotary_dim() / 2;
}

/// Axes are counted from the end.
RotatedHeads rotated_heads(const Argument& in, const Target& out, int token_axis = -3, int head_axis = -2) {
  return {.in = in.data(),
          .out = out.address(),
          .heads = in.empty() ? 0 : in.size(head_axis),
          .in_strides = head_strides(in, token_axis, head_axis),
          .out_strides = head_strides(out, token_axis, head_axis)};
}

/// The q and k of rope and rope_at, and their outputs.
class Rotation {
 public:
  Rotation(const Call& call, const View& q, const std::optional<View>& k, RopeLayout layout,
           const MutableView& q_out, const std::optional<MutableView>& k_out)
      : q_(call.input("q", q)),
        k_(call.input("k", k)),
        q_out_(call.output("out[0] (q)", q_out)),
        k_out_(call.output("out[1] (k)", k_out)),
        token_axis_(layout == RopeLayout::bhsd ? -2 : -3),
        head_axis_(layout == RopeLayout::bhsd ? -3 : -2) {
    if (k.has_value() != k_out.has_value()) {
      call.refuse("out[1] (k)", "be given exactly when k is", k ? "k alone" : "no k");
    }
    q_.require_type(kFloats);
    k_.require_type(q.dtype());
    q_.require_rank(layout == RopeLayout::thd ? 3 : 4);
    if (k && (k_.rank() != q.rank() || k_.size(-4) != batches() || k_.size(token_axis_) != tokens() ||
              k_.size(-1) != features())) {
      k_.refuse_shape(text("match shape ", q.shape(), " of q except in its heads"));
    }
    q_out_.require_like(q_);
    k_out_.require_like(k_);
    q_out_.require_apart_or_same(q_);
    k_out_.require_apart_or_same(k_);
    q_out_.require_apart(k_, k_out_);
    k_out_.require_apart(q_);
  }

  [[nodiscard]] int64_t batches() const { return q_.size(-4); }
  [[nodiscard]] int64_t tokens() const { return q_.size(token_axis_); }
  [[nodiscard]] int64_t features() const { return q_.size(-1); }
  [[nodiscard]] bool empty() const { return q_.empty() && k_.empty(); }

  template <class... Inputs>
  void require_apart(const Inputs&... inputs) const {
    q_out_.require_apart(inputs...);
    k_out_.require_apart(inputs...);
  }

  /// All but the source of the angles.
  template <class Options>
  [[nodiscard]] RopeProblem problem(int64_t pairs, const Options& options, const Positions& positions) const {
    return {.type = q_.type(),
            .q = rotated_heads(q_, q_out_, token_axis_, head_axis_),
            .k = rotated_heads(k_, k_out_, token_axis_, head_axis_),
            .batches = batches(),
            .tokens = tokens(),
            .features = features(),
            .pairs = pairs,
            .interleaved = options.interleaved,
            .backward = options.backward,
            .positions = positions,
            .phases = {},
            .table_type = compute_type(q_.type()),
            .table_rows = 0,
            .cos = {},
            .sin = {}};
  }

 private:
  Argument q_;
  Argument k_;
  Target q_out_;
  Target k_out_;
  int token_axis_;
  int head_axis_;
};

void check_table(const Argument& table, bool looked_up, const Rotation& rotation, int64_t pairs) {
  if (table.rank() > 0 && table.size(-1) != pairs) {
    table.refuse_shape(text("have rotary_dim / 2 = ", pairs, " columns",
                            table.size(-1) == 2 * pairs
                                ? " (transformers' tables repeat each angle: pass their first half)"
                                : " (set rotary_dim to rotate only part of each head)"));
  }
  if (looked_up) {
    if (table.rank() != 2) table.refuse_shape(text("have shape (P, ", pairs, ") with positions"));
  } else if (!is_per_token(table, 0, table.rank() - 2, rotation.batches(), rotation.tokens())) {
    table.refuse_shape(text("have shape (", rotation.tokens(), ", ", pairs, ") or (1 or ", rotation.batches(),
                            ", ", rotation.tokens(), ", ", pairs, ")"));
  }
}

void check_lookups(const Argument& positions, int64_t rows) {
  for (int64_t batch = 0; batch < positions.size(-2); ++batch) {
    for (int64_t token = 0; token < positions.size(-1); ++token) {
      const int64_t position = positions.index_at(batch, token);
      if (position < 0 || position >= rows) {
        positions.refuse(text("be at least 0 and below the ", rows, " rows of cos and sin"), text(position));
      }
    }
  }
}

AngleTable angle_table(const Argument& table) {
  return {.data = table.data(),
          .batch_stride = table.stride(-3),
          .row_stride = table.stride(-2),
          .pair_stride = table.run_stride()};
}

/// The arguments of append_kv, which rope_append has too.
class Appending {
 public:
  template <class Options>
  Appending(const Call& call, const View& k, const View& v, const MutableView& k_cache,
            const MutableView& v_cache, const View& slots, const Options& options)
      : k_(call.input("k", k)),
        v_(call.input("v", v)),
        slots_(call.input("slots", slots)),
        k_cache_(call.output("k_cache", k_cache)),
        v_cache_(call.output("v_cache", v_cache)),
        k_scale_(cache_scale(call, "k_scale", options.k_scale, k_cache_, k.dtype())),
        v_scale_(cache_scale(call, "v_scale", options.v_scale, v_cache_, k.dtype())) {
    k_.require_type(kFloats);
    v_.require_type(k.dtype());
    slots_.require_type(kIndices);
    check_caches(k_cache_, v_cache_, k.dtype());
    k_.require_rank(3);
    v_.require_rank(3);
    v_.require_shape({k_.size(0), k_.size(1), v_.size(2)});
    slots_.require_shape({k_.size(0)});
    k_cache_.require_shape({k_cache_.size(0), k_cache_.size(1), k_.size(1), k_.size(2)});
    v_cache_.require_shape({k_cache_.size(0), k_cache_.size(1), k_.size(1), v_.size(2)});
    k_cache_.require_apart(v_cache_);
    require_caches_apart(k_, v_, slots_, k_scale_, v_scale_);
    if (call.on_cpu()) check_slots();
  }

  [[nodiscard]] bool empty() const { return slots_.empty() || (k_cache_.empty() && v_cache_.empty()); }

  template <class... Others>
  void require_caches_apart(const Others&... others) const {
    k_cache_.require_apart(others...);
    v_cache_.require_apart(others...);
  }

  void require_apart_from_all(const Target& out) const {
    out.require_apart(k_, v_, slots_, k_cache_, v_cache_, k_scale_, v_scale_);
  }

  /// With no rotation.
  [[nodiscard]] AppendProblem problem() const {
    return {.type = k_.type(),
            .k = cached_heads(k_, k_cache_, k_scale_),
            .v = cached_heads(v_, v_cache_, v_scale_),
            .tokens = k_.size(0),
            .heads = k_.size(1),
            .pages = k_cache_.size(0),
            .page_size = k_cache_.size(1),
            .slots = slots_.input(),
            .slots_stride = slots_.stride(0),
            .q = {},
            .pairs = 0,
            .interleaved = false,
            .positions = {},
            .phases = {}};
  }

 private:
  static CachedHeads cached_heads(const Argument& in, const Target& cache, const ScalarArgument& scale) {
    return {.in = in.data(),
            .cache = cache.output(),
            .features = in.size(-1),
            .in_strides = head_strides(in),
            .cache_strides = head_strides(cache),
            .scale = scale.factor()};
  }

  void check_slots() const {
    const int64_t capacity = k_cache_.size(0) * k_cache_.size(1);
    for (int64_t token = 0; token < slots_.size(0); ++token) {
      const int64_t slot = slots_.index_at(0, token);
      if (slot >= capacity) {
        slots_.refuse(text("be below the ", capacity, " slots of the caches"),
                      text(slot, " for token ", token));
      }
    }
  }

  Argument k_;
  Argument v_;
  Argument slots_;
  Target k_cache_;
  Target v_cache_;
  ScalarArgument k_scale_;
  ScalarArgument v_scale_;
};

}  // namespace

void rope(const View& q, const std::optional<View>& k, const View& cos, const View& sin, RopeLayout layout,
          const MutableView& q_out, const std::optional<MutableView>& k_out, const RopeOptions& options,
          const Context& context) {
  const Call call("rope", q.device(), context);
  const Rotation rotation(call, q, k, layout, q_out, k_out);
  const Argument cosines = call.input("cos", cos);
  const Argument sines = call.input("sin", sin);
  const Argument positions = call.input("positions", options.positions);
  cosines.require_type({q.dtype(), compute_type(q.dtype())});
  const int64_t rotary_dim = options.rotary_dim.value_or(rotation.features());
  if (rotary_dim < 0 || rotary_dim > rotation.features() || rotary_dim % 2 != 0) {
    call.refuse("rotary_dim", text("be even and from 0 to the head size, ", rotation.features()),
                text(rotary_dim));
  }
  check_table(cosines, positions.present(), rotation, rotary_dim / 2);
  sines.require_like(cosines);
  RopeProblem problem = rotation.problem(rotary_dim / 2, options,
                                         positions_of(positions, false, rotation.batches(), rotation.tokens()));
  rotation.require_apart(cosines, sines, positions);
  if (call.on_cpu() && !positions.empty()) check_lookups(positions, cosines.size(0));
  if (rotation.empty()) return;
  problem.table_type = cos.dtype();
  problem.table_rows = cosines.size(-2);
  problem.cos = angle_table(cosines);
  problem.sin = angle_table(sines);
  call.run(problem);
}

void rope_at(const View& q, const std::optional<View>& k, const RopeFrequencies& frequencies,
             const View& positions, RopeLayout layout, const MutableView& q_out,
             const std::optional<MutableView>& k_out, const RopeAtOptions& options, const Context& context) {
  const Call call("rope_at", q.device(), context);
  const Rotation rotation(call, q, k, layout, q_out, k_out);
  const Argument places = call.input("positions", positions);
  const int64_t pairs = pairs_of(call, frequencies, rotation.features());
  RopeProblem problem = rotation.problem(
      pairs, options,
      positions_of(places, frequencies.sections().has_value(), rotation.batches(), rotation.tokens()));
  rotation.require_apart(places);
  if (rotation.empty()) return;
  problem.phases = Phases::of(frequencies);
  call.run(problem);
}

void append_kv(const View& k, const View& v, const MutableView& k_cache, const MutableView& v_cache,
               const View& slots, const AppendKvOptions& options, const Context& context) {
  const Call call("append_kv", k.device(), context);
  const Appending appending(call, k, v, k_cache, v_cache, slots, options);
  if (!appending.empty()) call.run(appending.problem());
}

void rope_append(const View& q, const View& k, const View& v, const RopeFrequencies& frequencies,
                 const View& positions, const MutableView& k_cache, const MutableView& v_cache,
                 const View& slots, const MutableView& q_out, const RopeAppendOptions& options,
                 const Context& context) {
  const Call call("rope_append", q.device(), context);
  const Argument queries = call.input("q", q);
  const Argument places = call.input("positions", positions);
  const Target result = call.output("out", q_out);
  const Appending appending(call, k, v, k_cache, v_cache, slots, options);
  AppendProblem problem = appending.problem();
  queries.require_type(k.dtype());
  queries.require_rank(3);
  queries.require_shape({problem.tokens, queries.size(1), problem.k.features});
  result.require_like(queries);
  problem.q = rotated_heads(queries, result);
  problem.pairs = pairs_of(call, frequencies, problem.k.features);
  problem.interleaved = options.interleaved;
  problem.positions = positions_of(places, frequencies.sections().has_value(), 1, problem.tokens);
  problem.phases = Phases::of(frequencies);
  result.require_apart_or_same(queries);
  result.require_apart(places);
  appending.require_apart_from_all(result);
  appending.require_caches_apart(queries, places);
  if (!appending.empty() || !result.empty()) call.run(problem);
}

}  // namespace eaves
