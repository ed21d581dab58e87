// A task attends every head of one sequence to one segment of its tokens, block by block, with a running
// peak and total. The segments are then merged pairwise.

#include <cmath>
#include <vector>

#include "cpu/engine/pairwise.h"
#include "cpu/engine/products.h"
#include "cpu/engine/tile.h"
#include "cpu/parallel.h"
#include "problem/decoder.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Tokens whose keys, and then values, are read together.
constexpr int64_t kBlockTokens = 32;
/// dot_rows writes a little past its last row.
constexpr int64_t kScorePitch = kBlockTokens + 16;
/// Segments are this long at least, and no more numerous than any machine needs for balance.
constexpr int64_t kLeastSegment = 4 * kBlockTokens;
constexpr int64_t kEnoughTasks = 64;
/// A segment is one running sum, whose error grows with its length.
constexpr int64_t kLongestSegment = 8192;

struct Segment {
  int64_t sequence;
  int64_t begin;
  int64_t end;
};

/// For each query head: the peak score, the total of exp(score - peak), and the values weighted likewise.
template <class C>
struct State {
  C* peaks;
  C* totals;
  C* sums;
  int64_t pitch;

  static int64_t pitch_of(const DecodeAttentionProblem& problem) {
    return round_up(problem.v.features, kLanes<C>);
  }
  static int64_t heads_of(const DecodeAttentionProblem& problem) {
    return round_up(problem.query_heads, kLanes<C>);
  }
  static int64_t size(const DecodeAttentionProblem& problem) {
    return 2 * heads_of(problem) + problem.query_heads * pitch_of(problem);
  }

  State(const DecodeAttentionProblem& problem, C* memory)
      : peaks(memory),
        totals(peaks + heads_of(problem)),
        sums(totals + heads_of(problem)),
        pitch(pitch_of(problem)) {}

  /// Brings a head to a peak at least as high as `peak`, and returns what to subtract from new scores.
  [[nodiscard]] C raise(int64_t head, C peak) const {
    if (peak > peaks[head]) {
      const C factor = std::exp(peaks[head] - peak);
      peaks[head] = peak;
      totals[head] *= factor;
      scale_by(sums + head * pitch, factor, pitch);
    }
    return peaks[head] == -kInfinity<C> ? 0 : peaks[head];
  }
};

/// One thread's work.
template <class C>
class Attender {
 public:
  explicit Attender(const DecodeAttentionProblem& problem)
      : problem_(problem),
        group_(problem.query_heads / problem.cache_heads),
        q_pitch_(round_up(problem.k.features, kLanes<C>)),
        scale_(static_cast<C>(problem.scale) * value_of<C>(problem.k.scale)),
        q_(problem.query_heads * q_pitch_),
        widened_(kBlockTokens * std::max(q_pitch_, State<C>::pitch_of(problem))),
        scores_(problem.query_heads * kScorePitch) {
    fill<C>(scores_.data(), problem.query_heads * kScorePitch, 0);
  }

  void attend(Segment segment, const State<C>& state) {
    fill<C>(state.peaks, State<C>::size(problem_), 0);
    fill(state.peaks, problem_.query_heads, -kInfinity<C>);
    const HeadStrides& strides = problem_.q_strides;
    widen(advance(Input{problem_.q, problem_.type}, segment.sequence * strides.batch),
          {strides.head, strides.feature}, {problem_.query_heads, problem_.k.features}, q_.data(), q_pitch_);
    for (int64_t token = segment.begin; token < segment.end; token += kBlockTokens) {
      const Segment block{segment.sequence, token, std::min(segment.end, token + kBlockTokens)};
      score(block);
      for (int64_t head = 0; head < problem_.query_heads; ++head) exponentiate(head, block.end - token, state);
      accumulate(block, state);
    }
  }

 private:
  /// Calls body(rows, stride, extent, first token in the block, first query head) for each head of each
  /// page of a block.
  template <class Body>
  void for_each_piece(const DecodeAttentionProblem::Cache& cache, Segment block, const Body& body) {
    const bool in_place = cache.strides.feature == 1 && compute_type(cache.array.type) == dtype_of<C>;
    for (int64_t token = block.begin; token < block.end && cache.features > 0;) {
      const int64_t offset = token % problem_.page_size;
      const Extent extent{std::min(block.end - token, problem_.page_size - offset), cache.features};
      const int64_t entry = block.sequence * problem_.page_table_stride[0] +
                            token / problem_.page_size * problem_.page_table_stride[1];
      const int64_t page =
          problem_.page_table.data != nullptr ? index_at(problem_.page_table, entry) : block.sequence;
      for (int64_t head = 0; head < problem_.cache_heads; ++head) {
        Input rows = advance(
            cache.array, page * cache.strides.batch + offset * cache.strides.token + head * cache.strides.head);
        if (!in_place) {
          widen(rows, {cache.strides.token, cache.strides.feature}, extent, widened_.data(), cache.features);
          rows = {widened_.data(), dtype_of<C>};
        }
        body(rows, in_place ? cache.strides.token : cache.features, extent, token - block.begin, head * group_);
      }
      token += extent.rows;
    }
  }

  void score(Segment block) {
    if (problem_.k.features == 0) fill<C>(scores_.data(), problem_.query_heads * kScorePitch, 0);
    for_each_piece(problem_.k, block,
                   [&](Input keys, int64_t stride, Extent extent, int64_t token, int64_t head) {
                     dot_rows(keys, stride, extent, q_.data() + head * q_pitch_,
                              scores_.data() + head * kScorePitch + token, {group_, q_pitch_, kScorePitch});
                   });
  }

  void exponentiate(int64_t head, int64_t tokens, const State<C>& state) {
    C* scores = scores_.data() + head * kScorePitch;
    Vec<C> peak = splat(-kInfinity<C>);
    for (int64_t i = 0; i < tokens; i += kLanes<C>) {
      const auto real = hn::FirstN(Tag<C>(), static_cast<std::size_t>(tokens - i));
      const Vec<C> scaled =
          hn::IfThenElse(real, hn::Mul(load<C>(scores + i), splat(scale_)), splat(-kInfinity<C>));
      peak = hn::Max(peak, scaled);
      store(scaled, scores + i);
    }
    const Vec<C> shift = splat(state.raise(head, Peak::of_lanes(peak)));
    Vec<C> total = splat<C>(0);
    for (int64_t i = 0; i < tokens; i += kLanes<C>) {
      const Vec<C> weight = exp(hn::Sub(load<C>(scores + i), shift));
      total = hn::Add(total, weight);
      store(weight, scores + i);
    }
    state.totals[head] += Sum::of_lanes(total);
  }

  void accumulate(Segment block, const State<C>& state) {
    for_each_piece(problem_.v, block,
                   [&](Input values, int64_t stride, Extent extent, int64_t token, int64_t head) {
                     add_rows(values, stride, extent, scores_.data() + head * kScorePitch + token,
                              state.sums + head * state.pitch, {group_, kScorePitch, state.pitch});
                   });
  }

  const DecodeAttentionProblem& problem_;
  int64_t group_;
  int64_t q_pitch_;
  C scale_;
  Buffer<C> q_;
  Buffer<C> widened_;
  Buffer<C> scores_;
};

template <class C>
void merge_into(const State<C>& state, const State<C>& other, int64_t heads) {
  for (int64_t head = 0; head < heads; ++head) {
    const C factor = std::exp(other.peaks[head] - state.raise(head, other.peaks[head]));
    state.totals[head] += factor * other.totals[head];
    add_scaled(state.sums + head * state.pitch, factor, other.sums + head * state.pitch, state.pitch);
  }
}

template <class C>
void finish(const DecodeAttentionProblem& problem, int64_t sequence, const State<C>& state) {
  C* lse = static_cast<C*>(problem.out_lse) + sequence * problem.out_lse_stride[0];
  for (int64_t head = 0; head < problem.query_heads; ++head) {
    const C total = state.totals[head];
    lse[head * problem.out_lse_stride[1]] = state.peaks[head] + std::log(total);
    scale_by(state.sums + head * state.pitch, total == 0 ? 0 : value_of<C>(problem.v.scale) / total,
             state.pitch);
  }
  const HeadStrides& strides = problem.out_strides;
  narrow(state.sums, state.pitch, advance(Output{problem.out, problem.type}, sequence * strides.batch),
         {strides.head, strides.feature}, {problem.query_heads, problem.v.features});
}

Segment attended(const DecodeAttentionProblem& problem, int64_t sequence) {
  const int64_t length = std::clamp<int64_t>(index_at(problem.lengths, sequence * problem.lengths_stride), 0,
                                             problem.pages_per_sequence * problem.page_size);
  return {sequence, std::max<int64_t>(0, length - problem.window), length};
}

template <class C>
void decode_attention(const DecodeAttentionProblem& problem) {
  int64_t tokens = 0;
  for (int64_t sequence = 0; sequence < problem.sequences; ++sequence) {
    const Segment whole = attended(problem, sequence);
    tokens += whole.end - whole.begin;
  }
  const int64_t longest =
      std::clamp(round_up(tokens / kEnoughTasks, kBlockTokens), kLeastSegment, kLongestSegment);

  // Only the segments of a sequence that has several keep their state, each in its own slot.
  constexpr int64_t kNoSlot = -1;
  std::vector<std::pair<Segment, int64_t>> tasks;
  int64_t slots = 0;
  for (int64_t sequence = 0; sequence < problem.sequences; ++sequence) {
    const Segment whole = attended(problem, sequence);
    const int64_t count = divide_up(whole.end - whole.begin, longest);
    if (count <= 1) {
      tasks.emplace_back(whole, kNoSlot);
      continue;
    }
    const int64_t length = round_up(divide_up(whole.end - whole.begin, count), kBlockTokens);
    for (int64_t begin = whole.begin; begin < whole.end; begin += length) {
      tasks.emplace_back(Segment{sequence, begin, std::min(whole.end, begin + length)}, slots++);
    }
  }

  const int64_t size = State<C>::size(problem);
  const Buffer<C> kept(slots * size);
  const auto state_in = [&](int64_t slot) { return State<C>(problem, kept.data() + slot * size); };
  const int64_t token_cost = problem.query_heads * (problem.k.features + problem.v.features) * kBytes<C> / 2;
  parallel_for(std::ssize(tasks), (tokens / std::ssize(tasks) + 1) * token_cost,
               [&](int64_t begin, int64_t end) {
                 Attender<C> attender(problem);
                 const Buffer<C> own(size);
                 for (int64_t i = begin; i < end; ++i) {
                   const auto [segment, slot] = tasks[i];
                   const State<C> state = slot == kNoSlot ? State<C>(problem, own.data()) : state_in(slot);
                   attender.attend(segment, state);
                   if (slot == kNoSlot) finish(problem, segment.sequence, state);
                 }
               });
  for (std::size_t i = 0; i < tasks.size();) {
    const auto [first, slot] = tasks[i++];
    if (slot == kNoSlot) continue;
    int64_t count = 1;
    for (; i < tasks.size() && tasks[i].first.sequence == first.sequence; ++i) ++count;
    join_pairwise(count, [&, slot = slot](int64_t into, int64_t from) {
      merge_into(state_in(slot + into), state_in(slot + from), problem.query_heads);
    });
    finish(problem, first.sequence, state_in(slot));
  }
}

}  // namespace

void run(const DecodeAttentionProblem& problem) {
  with_compute_type(problem.type, [&]<class C>(std::type_identity<C>) { decode_attention<C>(problem); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
