// Every head of one query is attended to a chunk of its keys, block by block, with a running peak and total.
// The chunks are joined in order, so it does not matter which threads took them.

#include <cmath>
#include <utility>
#include <vector>

#include "cpu/engine/products.h"
#include "cpu/engine/tile.h"
#include "cpu/parallel.h"
#include "cpu/simd/tanh.h"
#include "problem/attention.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Tokens whose keys, and then values, are read together.
constexpr int64_t kBlockTokens = 32;
/// dot_rows writes a little past its last row.
constexpr int64_t kScorePitch = kBlockTokens + 16;
/// A query's chunks become tasks of their own if it has more than so small a share of one thread's work.
constexpr int64_t kTasksPerThread = 8;

/// Some of the keys that a query sees.
struct Segment {
  int64_t query;
  /// kPadding for a query past the last offset.
  int64_t sequence;
  int64_t begin;
  int64_t end;

  static constexpr int64_t kPadding = -1;

  /// Removes and returns the keys in the first chunk.
  Segment take_chunk(const KeyChunks& chunks) {
    const int64_t first = std::exchange(
        begin, std::min(end, int64_t{chunks.chunk_end(static_cast<int>(begin / kTileKeys))} * kTileKeys));
    return {query, sequence, first, begin};
  }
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
    widen(advance(Input{problem_.q, problem_.type}, segment.query * strides.batch),
          {strides.head, strides.feature}, {problem_.query_heads, problem_.k.features}, q_.data(), q_pitch_);
    end_ = segment.end;
    for (int64_t token = segment.begin; token < segment.end; token += kBlockTokens) {
      const Segment block{segment.query, segment.sequence, token, std::min(segment.end, token + kBlockTokens)};
      score(block);
      for (int64_t head = 0; head < problem_.query_heads; ++head) exponentiate(head, block.end - token, state);
      accumulate(block, state);
    }
  }

 private:
  /// The element of a cache where a token of a sequence starts.
  [[nodiscard]] int64_t place_of(const DecodeAttentionProblem::Cache& cache, int64_t sequence,
                                 int64_t token) const {
    const int64_t column = divide(token, problem_.page_size);
    const int64_t entry = sequence * problem_.page_table_stride[0] + column * problem_.page_table_stride[1];
    const int64_t page = problem_.page_table.data != nullptr ? index_at(problem_.page_table, entry) : sequence;
    return page * cache.strides.batch + (token - column * problem_.page_size) * cache.strides.token;
  }

  /// Calls body(rows, stride, extent, first token in the block, first query head, upcoming) for each head of
  /// each page of a block.
  template <class Body>
  void for_each_piece(const DecodeAttentionProblem::Cache& cache, Segment block, const Body& body) {
    const bool in_place = cache.strides.feature == 1 && compute_type(cache.array.type) == dtype_of<C>;
    for (int64_t token = block.begin; token < block.end && cache.features > 0;) {
      const Extent extent{std::min(block.end - token, problem_.page_size - token % problem_.page_size),
                          cache.features};
      const int64_t place = place_of(cache, block.sequence, token);
      // The next page may lie anywhere.
      const int64_t next = token + extent.rows;
      const bool turns = in_place && next < end_ && next % problem_.page_size == 0;
      const int64_t upcoming =
          turns ? (place_of(cache, block.sequence, next) - place) * size_of(cache.array.type) : 0;
      for (int64_t head = 0; head < problem_.cache_heads; ++head) {
        Input rows = advance(cache.array, place + head * cache.strides.head);
        if (!in_place) {
          widen(rows, {cache.strides.token, cache.strides.feature}, extent, widened_.data(), cache.features);
          rows = {widened_.data(), dtype_of<C>};
        }
        body(rows, in_place ? cache.strides.token : cache.features, extent, token - block.begin, head * group_,
             upcoming);
      }
      token = next;
    }
  }

  void score(Segment block) {
    if (problem_.k.features == 0) fill<C>(scores_.data(), problem_.query_heads * kScorePitch, 0);
    for_each_piece(
        problem_.k, block,
        [&](Input keys, int64_t stride, Extent extent, int64_t token, int64_t head, int64_t upcoming) {
          dot_rows(keys, stride, extent, q_.data() + head * q_pitch_,
                   scores_.data() + head * kScorePitch + token,
                   {group_, q_pitch_, kScorePitch, true, upcoming});
        });
  }

  void exponentiate(int64_t head, int64_t tokens, const State<C>& state) {
    C* scores = scores_.data() + head * kScorePitch;
    Vec<C> peak = splat(-kInfinity<C>);
    for (int64_t i = 0; i < tokens; i += kLanes<C>) {
      const auto real = hn::FirstN(Tag<C>(), static_cast<std::size_t>(tokens - i));
      Vec<C> scaled = hn::Mul(load<C>(scores + i), splat(scale_));
      if (problem_.softcap > 0) scaled = softcap(scaled, splat(static_cast<C>(problem_.softcap)));
      scaled = hn::IfThenElse(real, scaled, splat(-kInfinity<C>));
      peak = hn::Max(peak, scaled);
      store(scaled, scores + i);
    }
    const Vec<C> shift = splat(state.raise(head, Peak::of_lanes(peak)));
    Vec<C> total = splat<C>(0);
    for (int64_t i = 0; i < tokens; i += kLanes<C>) {
      const Vec<C> weight = exp_of_shifted(load<C>(scores + i), shift);
      total = hn::Add(total, weight);
      store(weight, scores + i);
    }
    state.totals[head] += Sum::of_lanes(total);
  }

  void accumulate(Segment block, const State<C>& state) {
    for_each_piece(
        problem_.v, block,
        [&](Input values, int64_t stride, Extent extent, int64_t token, int64_t head, int64_t upcoming) {
          add_rows(values, stride, extent, scores_.data() + head * kScorePitch + token,
                   state.sums + head * state.pitch, {group_, kScorePitch, state.pitch, true, upcoming});
        });
  }

  const DecodeAttentionProblem& problem_;
  int64_t group_;
  int64_t q_pitch_;
  C scale_;
  Buffer<C> q_;
  Buffer<C> widened_;
  Buffer<C> scores_;
  /// The end of the segment in hand.
  int64_t end_ = 0;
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
void add_sinks(const DecodeAttentionProblem& problem, const State<C>& state) {
  for (int64_t head = 0; head < problem.query_heads; ++head) {
    C sink[kLanes<C>];
    widen(advance(problem.sinks, head * problem.sinks_stride), {0, 1}, {1, 1}, sink, kLanes<C>);
    const C weight = std::exp(sink[0] - state.raise(head, sink[0]));
    state.totals[head] += weight;
  }
}

template <class C>
void finish(const DecodeAttentionProblem& problem, const Segment& segment, const State<C>& state) {
  if (problem.sinks.data != nullptr && segment.sequence != Segment::kPadding) add_sinks(problem, state);
  C* lse = static_cast<C*>(problem.out_lse) + segment.query * problem.out_lse_stride[0];
  for (int64_t head = 0; head < problem.query_heads; ++head) {
    const C total = state.totals[head];
    lse[head * problem.out_lse_stride[1]] = state.peaks[head] + std::log(total);
    scale_by(state.sums + head * state.pitch, total == 0 ? 0 : value_of<C>(problem.v.scale) / total,
             state.pitch);
  }
  const HeadStrides& strides = problem.out_strides;
  narrow(state.sums, state.pitch, advance(Output{problem.out, problem.type}, segment.query * strides.batch),
         {strides.head, strides.feature}, {problem.query_heads, problem.v.features});
}

/// All that each query sees.
std::vector<Segment> segments_of(const DecodeAttentionProblem& problem) {
  std::vector<Segment> segments;
  segments.reserve(problem.queries);
  for (int64_t sequence = 0; sequence < problem.sequences; ++sequence) {
    const int64_t length =
        std::clamp<int64_t>(index_at(problem.lengths, sequence * problem.lengths_stride), 0, problem.capacity);
    const int64_t end_query =
        problem.query_offsets.data != nullptr
            ? index_at(problem.query_offsets, (sequence + 1) * problem.query_offsets_stride)
            : sequence + 1;
    for (int64_t query = std::ssize(segments); query < end_query; ++query) {
      const auto [begin, end] = problem.seen(length - (end_query - 1 - query));
      segments.push_back({query, sequence, begin, end});
    }
  }
  while (std::ssize(segments) < problem.queries)
    segments.push_back({std::ssize(segments), Segment::kPadding, 0, 0});
  return segments;
}

template <class C>
void decode_attention(const DecodeAttentionProblem& problem) {
  const KeyChunks chunks(problem.window);
  const std::vector<Segment> segments = segments_of(problem);
  int64_t tokens = 0;
  for (const Segment& segment : segments) tokens += segment.end - segment.begin;
  const int64_t longest = thread_count() == 1 ? tokens : tokens / (kTasksPerThread * thread_count());

  // A chunk that is a task keeps its state, in a slot of its own.
  constexpr int64_t kNoSlot = -1;
  std::vector<std::pair<Segment, int64_t>> tasks;
  int64_t slots = 0;
  for (Segment rest : segments) {
    if (rest.end - rest.begin <= longest || Segment(rest).take_chunk(chunks).end == rest.end) {
      tasks.emplace_back(rest, kNoSlot);
      continue;
    }
    while (rest.begin < rest.end) tasks.emplace_back(rest.take_chunk(chunks), slots++);
  }

  const int64_t size = State<C>::size(problem);
  const Buffer<C> kept(slots * size);
  const auto state_in = [&](int64_t slot) { return State<C>(problem, kept.data() + slot * size); };
  const int64_t token_cost = problem.query_heads * (problem.k.features + problem.v.features) * kBytes<C> / 2;
  // Tasks differ in length, so the threads share out their tokens, and take the tasks that start there.
  std::vector<int64_t> starts{0};
  for (const auto& [task, slot] : tasks) starts.push_back(starts.back() + task.end - task.begin + 1);
  const auto task_from = [&](int64_t token) {
    return std::ranges::lower_bound(starts, token) - starts.begin();
  };
  const auto run_tasks = [&](int64_t begin, int64_t end) {
    if (begin == end) return;
    Attender<C> attender(problem);
    const Buffer<C> own(2 * size);
    const State<C> later(problem, own.data() + size);
    for (int64_t i = begin; i < end; ++i) {
      auto [rest, slot] = tasks[i];
      const State<C> state = slot == kNoSlot ? State<C>(problem, own.data()) : state_in(slot);
      attender.attend(rest.take_chunk(chunks), state);
      while (rest.begin < rest.end) {
        attender.attend(rest.take_chunk(chunks), later);
        merge_into(state, later, problem.query_heads);
      }
      if (slot == kNoSlot) finish(problem, rest, state);
    }
  };
  parallel_for(starts.back(), token_cost,
               [&](int64_t begin, int64_t end) { run_tasks(task_from(begin), task_from(end)); });
  for (std::size_t i = 0; i < tasks.size();) {
    const auto [first, slot] = tasks[i++];
    if (slot == kNoSlot) continue;
    for (; i < tasks.size() && tasks[i].first.query == first.query; ++i)
      merge_into(state_in(slot), state_in(tasks[i].second), problem.query_heads);
    finish(problem, first, state_in(slot));
  }
}

}  // namespace

void run(const DecodeAttentionProblem& problem) {
  with_compute_type(problem.type, [&]<class C>(std::type_identity<C>) { decode_attention<C>(problem); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
