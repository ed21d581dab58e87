// Rotary position embedding, its tables, and the append to a cache. The angles of a block of tokens are
// prepared once and serve all of its heads.

#include "problem/rope.h"

#include <numbers>

#include "cpu/engine/grid.h"
#include "cpu/parallel.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Elements rotated at a time: few enough for the prefetches of one batch to cover the next.
constexpr int64_t kBatchElements = 1024;
/// The angles of a block of tokens take about this many elements.
constexpr int64_t kAngleElements = 4096;

/// Taylor's series in x * x, highest power first, of cos x (`Odd` = 0) or sin x / x (1), to the last bit
/// for |x| <= pi / 4.
template <int Odd, class C>
HWY_INLINE HWY_FLATTEN Vec<C> taylor(Vec<C> square) {
  constexpr int kTerms = std::is_same_v<C, float> ? 6 : 9;
  Vec<C> sum = splat<C>(1);
  HWY_UNROLL(8)
  for (int term = kTerms - 1; term > 0; --term) {
    const C ratio = C{1} / static_cast<C>((2 * term - 1 + Odd) * (2 * term + Odd));
    sum = hn::NegMulAdd(hn::Mul(square, splat(ratio)), sum, splat<C>(1));
  }
  return sum;
}

/// Fills whole vectors of cos and sin for one token, whose positions lie `section_stride` apart.
template <class C>
HWY_NOINLINE void form_angles(const Phases& phases, int64_t pairs, Input positions, int64_t section_stride,
                              C* cos, C* sin) {
  using Bits = hwy::MakeSigned<C>;
  constexpr int kBits = 8 * sizeof(C);
  alignas(kLineBytes) Bits turns[kMaxRotaryPairs + kLanes<C>];
  const auto phase = [&](int64_t pair, int64_t position) {
    return static_cast<Bits>(phases.turns[pair] * static_cast<std::uint64_t>(position) >> (64 - kBits));
  };
  if (phases.position_axes == nullptr) {
    const int64_t position = index_at(positions, 0);
    for (int64_t pair = 0; pair < pairs; ++pair) turns[pair] = phase(pair, position);
  } else {
    for (int64_t pair = 0; pair < pairs; ++pair)
      turns[pair] = phase(pair, index_at(positions, phases.position_axes[pair] * section_stride));
  }
  const Tag<C> d;
  const Tag<Bits> di;
  hn::StoreU(hn::Zero(di), di, turns + pairs);
  const Vec<C> amplitude = splat(static_cast<C>(phases.amplitude));
  const Vec<C> radians_per_unit = splat(std::numbers::pi_v<C> / 4 / static_cast<C>(1ULL << (kBits - 1)));
  for (int64_t i = 0; i < pairs; i += kLanes<C>) {
    // The nearest quarter turn is in the top two bits of `rounded`, and what is left is exact.
    const auto turn = hn::Load(di, turns + i);
    const auto rounded = hn::Add(turn, hn::Set(di, Bits{1} << (kBits - 3)));
    const Vec<C> x = hn::Mul(hn::ConvertTo(d, hn::ShiftLeft<2>(turn)), radians_per_unit);
    const Vec<C> even = hn::Mul(taylor<0, C>(hn::Mul(x, x)), amplitude);
    const Vec<C> odd = hn::Mul(hn::Mul(taylor<1, C>(hn::Mul(x, x)), x), amplitude);
    const auto swapped = hn::RebindMask(d, hn::IsNegative(hn::ShiftLeft<1>(rounded)));
    const Vec<C> sign = hn::And(hn::BitCast(d, rounded), hn::SignBit(d));
    store(hn::Xor(hn::IfThenElse(swapped, hn::Neg(odd), even), sign), cos + i);
    store(hn::Xor(hn::IfThenElse(swapped, even, odd), sign), sin + i);
  }
}

/// Rotates batches of rows. It keeps cos and sin for a block of tokens.
template <class C>
class Rotator {
 public:
  Rotator(int64_t pairs, bool interleaved, int64_t tokens)
      : pairs_(pairs),
        interleaved_(interleaved),
        angle_pitch_(round_up(pairs, kLanes<C>) * (interleaved ? 2 : 1)),
        cos_(tokens * angle_pitch_),
        sin_(tokens * angle_pitch_) {}

  [[nodiscard]] int64_t angle_pitch() const { return angle_pitch_; }
  [[nodiscard]] C* cos(int64_t token) const { return cos_.data() + token * angle_pitch_; }
  [[nodiscard]] C* sin(int64_t token) const { return sin_.data() + token * angle_pitch_; }

  /// Call once cos and sin hold one value per pair.
  void prepare(int64_t tokens, bool backward) const {
    if (!backward && !interleaved_) return;
    const Tag<C> d;
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = round_up(pairs_, kLanes<C>) - kLanes<C>; i >= 0; i -= kLanes<C>) {
        const Vec<C> c = load<C>(cos(token) + i);
        const Vec<C> s = hn::Mul(load<C>(sin(token) + i), splat<C>(backward ? -1 : 1));
        if (!interleaved_) {
          store(s, sin(token) + i);
          continue;
        }
        // One value per feature, with the sign that multiplies its partner.
        store(hn::InterleaveWholeLower(d, c, c), cos(token) + 2 * i);
        store(hn::InterleaveWholeUpper(d, c, c), cos(token) + 2 * i + kLanes<C>);
        store(hn::InterleaveWholeLower(d, hn::Neg(s), s), sin(token) + 2 * i);
        store(hn::InterleaveWholeUpper(d, hn::Neg(s), s), sin(token) + 2 * i + kLanes<C>);
      }
    }
  }

  /// Row r, `pitch` after the one before, turns by the angles of token + r * token_step.
  HWY_NOINLINE HWY_FLATTEN void rotate(const C* from, C* to, int64_t pitch, int64_t rows, int64_t token,
                                       int64_t token_step) const {
    const int64_t pairs = pairs_;
    for (int64_t row = 0; row < rows; ++row, from += pitch, to += pitch) {
      const C* c = cos(token + row * token_step);
      const C* s = sin(token + row * token_step);
      if (interleaved_) {
        for_each_vector<C>(2 * pairs, [&](int64_t i, auto lanes) {
          const Vec<C> x = load<C>(from + i);
          store(hn::MulAdd(hn::Reverse2(Tag<C>(), x), load<C>(s + i), hn::Mul(x, load<C>(c + i))), to + i,
                lanes);
        });
      } else {
        for_each_vector<C>(pairs, [&](int64_t i, auto lanes) {
          const Vec<C> a = load<C>(from + i);
          const Vec<C> b = load<C>(from + pairs + i);
          store(hn::NegMulAdd(b, load<C>(s + i), hn::Mul(a, load<C>(c + i))), to + i, lanes);
          store(hn::MulAdd(a, load<C>(s + i), hn::Mul(b, load<C>(c + i))), to + pairs + i, lanes);
        });
      }
    }
  }

 private:
  int64_t pairs_;
  bool interleaved_;
  int64_t angle_pitch_;
  Buffer<C> cos_;
  Buffer<C> sin_;
};

/// Heads of one token, or tokens of one head.
struct Rows {
  Input in;
  Strides in_strides;
  Output out;
  Strides out_strides;
  Extent extent;
  /// The first row's token within the block, and whether each row has the next.
  int64_t token;
  int64_t token_step;
};

/// One thread's buffers, and the way of rows through them.
template <class C>
class RowMover {
 public:
  RowMover(int64_t pairs, bool interleaved, int64_t tokens, int64_t features)
      : rotator_(pairs, interleaved, tokens),
        pairs_(pairs),
        room_(std::max(kBatchElements, features)),
        read_(room_),
        rotated_(room_) {}

  [[nodiscard]] const Rotator<C>& rotator() const { return rotator_; }

  /// Rotates the leading features if asked, and stores everything divided by `divisor`.
  void move(const Rows& rows, bool rotates, C divisor = 1) const {
    const int64_t width = size_of(rows.in.type);
    const int64_t turning = rotates ? 2 * pairs_ : 0;
    // What neither turns nor changes type keeps its bits.
    const int64_t converted = rows.in.type == rows.out.type ? turning : rows.extent.columns;
    const int64_t kept = rows.in.data == rows.out.data ? 0 : rows.extent.columns - converted;
    const int64_t batch = converted == 0 ? rows.extent.rows : divide(room_, converted);
    for (int64_t row = 0; row < rows.extent.rows; row += batch) {
      const int64_t count = std::min(batch, rows.extent.rows - row);
      const Input in = advance(rows.in, row * rows.in_strides.row);
      const Output out = advance(rows.out, row * rows.out_strides.row);
      if (kept > 0) {
        copy_grid(advance(out, converted * rows.out_strides.column).data, rows.out_strides,
                  advance(in, converted * rows.in_strides.column).data, rows.in_strides, {count, kept}, width);
      }
      if (converted == 0) continue;
      widen(in, rows.in_strides, {count, converted}, read_.data(), converted);
      C* values = read_.data();
      if (turning > 0) {
        values = rotated_.data();
        if (turning < converted) std::copy_n(read_.data(), count * converted, values);
        rotator_.rotate(read_.data(), values, converted, count, rows.token + row * rows.token_step,
                        rows.token_step);
      }
      for (int64_t i = 0; divisor != 1 && i < count * converted; i += kLanes<C>) {
        store(hn::Div(load<C>(values + i), splat(divisor)), values + i);
      }
      narrow(values, converted, out, rows.out_strides, {count, converted});
    }
  }

 private:
  Rotator<C> rotator_;
  int64_t pairs_;
  int64_t room_;
  Buffer<C> read_;
  Buffer<C> rotated_;
};

Input positions_of(const Positions& positions, int64_t batch, int64_t token) {
  return advance(positions.array, batch * positions.batch_stride + token * positions.token_stride);
}

template <class C>
void load_angles(const RopeProblem& problem, int64_t batch, int64_t first, int64_t tokens,
                 const Rotator<C>& rotator) {
  const auto look_up = [&](int64_t table_batch, int64_t row, int64_t rows, int64_t token) {
    for (const auto& [table, to] :
         {std::pair{problem.cos, rotator.cos(token)}, std::pair{problem.sin, rotator.sin(token)}}) {
      widen(advance(Input{table.data, problem.table_type},
                    table_batch * table.batch_stride + row * table.row_stride),
            {table.row_stride, table.pair_stride}, {rows, problem.pairs}, to, rotator.angle_pitch());
    }
  };
  if (problem.positions.array.data == nullptr) {
    look_up(batch, first, tokens, 0);
  } else {
    for (int64_t token = 0; token < tokens; ++token) {
      const Input positions = positions_of(problem.positions, batch, first + token);
      if (problem.phases.turns != nullptr) {
        form_angles(problem.phases, problem.pairs, positions, problem.positions.section_stride,
                    rotator.cos(token), rotator.sin(token));
      } else {
        look_up(0, index_at(positions, 0), 1, token);
      }
    }
  }
  rotator.prepare(tokens, problem.backward);
}

/// Rotates every head of a block of tokens, walking along whichever of the two is nearer in memory.
template <class C>
void rotate_heads(const RowMover<C>& mover, const RotatedHeads& array, DType type, int64_t features,
                  int64_t batch, int64_t first, int64_t tokens) {
  if (array.heads == 0) return;
  const HeadStrides& from = array.in_strides;
  const HeadStrides& to = array.out_strides;
  const Input in = advance(Input{array.in, type}, batch * from.batch + first * from.token);
  const Output out = advance(Output{array.out, type}, batch * to.batch + first * to.token);
  const bool few_heads = array.heads < 4 && tokens > array.heads;
  if (few_heads || (tokens > 1 && std::abs(from.token) < std::abs(from.head))) {
    for (int64_t head = 0; head < array.heads; ++head) {
      mover.move({advance(in, head * from.head),
                  {from.token, from.feature},
                  advance(out, head * to.head),
                  {to.token, to.feature},
                  {tokens, features},
                  0,
                  1},
                 true);
    }
  } else {
    for (int64_t token = 0; token < tokens; ++token) {
      mover.move({advance(in, token * from.token),
                  {from.head, from.feature},
                  advance(out, token * to.token),
                  {to.head, to.feature},
                  {array.heads, features},
                  token,
                  0},
                 true);
    }
  }
}

template <class C>
void rope(const RopeProblem& problem) {
  const int64_t token_bytes =
      2 * (problem.q.heads + problem.k.heads) * problem.features * size_of(problem.type);
  const int64_t block = std::clamp<int64_t>(kAngleElements / std::max<int64_t>(2 * problem.pairs, kLineBytes),
                                            1, divide_up(problem.tokens, 2));
  const int64_t blocks = divide_up(problem.tokens, block);
  parallel_for(problem.batches * blocks, block * token_bytes, [&](int64_t begin, int64_t end) {
    const RowMover<C> mover(problem.pairs, problem.interleaved, block, 2 * problem.pairs);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t batch = i / blocks;
      const int64_t first = i % blocks * block;
      const int64_t tokens = std::min(block, problem.tokens - first);
      if (problem.pairs > 0) load_angles(problem, batch, first, tokens, mover.rotator());
      rotate_heads(mover, problem.q, problem.type, problem.features, batch, first, tokens);
      rotate_heads(mover, problem.k, problem.type, problem.features, batch, first, tokens);
    }
  });
}

template <class C>
void fill_table(const RopeTableProblem& problem) {
  using enum RopeTableProblem::Array;
  parallel_for(problem.rows.count(), 4 * kBytes<C> * problem.pairs, [&](int64_t begin, int64_t end) {
    alignas(kLineBytes) C cos[kMaxRotaryPairs];
    alignas(kLineBytes) C sin[kMaxRotaryPairs];
    for (Cursor<3> row(problem.rows, begin); begin < end; ++begin, row.step()) {
      form_angles(problem.phases, problem.pairs, advance(problem.positions, row.offsets()[kPositions]),
                  problem.section_stride, cos, sin);
      narrow(cos, advance(Output{problem.cos, problem.type}, row.offsets()[kCos]), problem.cos_pair_stride,
             problem.pairs);
      narrow(sin, advance(Output{problem.sin, problem.type}, row.offsets()[kSin]), problem.sin_pair_stride,
             problem.pairs);
    }
  });
}

/// The keys or the values of a block of tokens. Transposed ones are first gathered, a line at a time.
class NewHeads {
 public:
  static constexpr int64_t kBlockTokens = 32;

  NewHeads(const AppendProblem& problem, const CachedHeads& array)
      : problem_(problem),
        array_(array),
        gathers_(problem.tokens > 1 && Strides{array.in_strides.token, array.in_strides.feature}.transposed()),
        strides_(gathers_ ? HeadStrides{0, problem.heads * array.features, array.features, 1}
                          : array.in_strides),
        gathered_(gathers_ ? kBlockTokens * strides_.token * size_of(problem.type) : 0) {}

  void begin_block(int64_t first, int64_t tokens) {
    const HeadStrides& from = array_.in_strides;
    block_ = advance(Input{array_.in, problem_.type}, first * from.token);
    if (!gathers_) return;
    const Output to{gathered_.data(), problem_.type};
    for (int64_t head = 0; head < problem_.heads; ++head) {
      copy_grid(advance(to, head * strides_.head).data, {strides_.token, 1},
                advance(block_, head * from.head).data, {from.token, from.feature}, {tokens, array_.features},
                size_of(problem_.type));
    }
    block_ = as_input(to);
  }

  [[nodiscard]] Output place_of(int64_t slot) const {
    const int64_t page = divide(slot, problem_.page_size);
    const HeadStrides& to = array_.cache_strides;
    return advance(array_.cache, page * to.batch + (slot - page * problem_.page_size) * to.token);
  }

  /// The heads of a token of the block, on their way to a place in the cache.
  [[nodiscard]] Rows rows(int64_t token, Output place) const {
    const HeadStrides& to = array_.cache_strides;
    return {advance(block_, token * strides_.token),
            {strides_.head, strides_.feature},
            place,
            {to.head, to.feature},
            {problem_.heads, array_.features},
            0,
            0};
  }

 private:
  const AppendProblem& problem_;
  const CachedHeads& array_;
  bool gathers_;
  HeadStrides strides_;
  Buffer<std::byte> gathered_;
  Input block_{};
};

template <class C>
void append_block(const AppendProblem& problem, const RowMover<C>& mover, NewHeads& k, NewHeads& v,
                  int64_t first, int64_t tokens) {
  const bool rotates = problem.phases.turns != nullptr;
  // Slots are scattered, so their first lines are all asked for ahead.
  std::array<Output, 2> places[NewHeads::kBlockTokens];
  for (int64_t i = 0; i < tokens; ++i) {
    const int64_t slot = index_at(problem.slots, (first + i) * problem.slots_stride);
    places[i] = slot < 0 || problem.heads == 0 ? std::array<Output, 2>{}
                                               : std::array{k.place_of(slot), v.place_of(slot)};
    for (const Output& place : places[i]) prefetch(place.data, 0);
  }
  k.begin_block(first, tokens);
  v.begin_block(first, tokens);
  for (int64_t i = 0; i < tokens; ++i) {
    if (rotates) {
      const Rotator<C>& rotator = mover.rotator();
      form_angles(problem.phases, problem.pairs, positions_of(problem.positions, 0, first + i),
                  problem.positions.section_stride, rotator.cos(0), rotator.sin(0));
      rotator.prepare(1, false);
      rotate_heads(mover, problem.q, problem.type, problem.k.features, 0, first + i, 1);
    }
    const auto [key, value] = places[i];
    if (key.data != nullptr) mover.move(k.rows(i, key), rotates, value_of<C>(problem.k.scale));
    if (value.data != nullptr) mover.move(v.rows(i, value), false, value_of<C>(problem.v.scale));
  }
}

template <class C>
void append(const AppendProblem& problem) {
  const bool rotates = problem.phases.turns != nullptr;
  const int64_t elements = ((rotates ? problem.q.heads : 0) + problem.heads) * problem.k.features +
                           problem.heads * problem.v.features;
  parallel_for(problem.tokens, 2 * elements * size_of(problem.type), [&](int64_t begin, int64_t end) {
    const RowMover<C> mover(rotates ? problem.pairs : 0, problem.interleaved, 1,
                            std::max(problem.k.features, problem.v.features));
    NewHeads k(problem, problem.k);
    NewHeads v(problem, problem.v);
    for (int64_t first = begin; first < end; first += NewHeads::kBlockTokens)
      append_block(problem, mover, k, v, first, std::min(NewHeads::kBlockTokens, end - first));
  });
}

}  // namespace

void run(const RopeProblem& problem) {
  with_compute_type(problem.type, [&]<class C>(std::type_identity<C>) { rope<C>(problem); });
}

void run(const RopeTableProblem& problem) {
  with_compute_type(problem.type, [&]<class C>(std::type_identity<C>) { fill_table<C>(problem); });
}

void run(const AppendProblem& problem) {
  with_compute_type(problem.type, [&]<class C>(std::type_identity<C>) { append<C>(problem); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
