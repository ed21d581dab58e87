#include "cuda/select/shortlist.cuh"

namespace eaves::cuda {
namespace {

struct SampleArgs : SampleArrays {
  SelectPlan plan;
  Indexer<kArrays> offsets;
};

/// A row's probabilities, and the goal of top_p for find_cut().
template <class C>
struct Probabilities {
  const SampleRow& options;
  C peak;
  C scale;
  C peak_mass;

  EAVES_DEVICE Probabilities(const SampleRow& row, C largest, double mass)
      : options(row),
        peak(largest),
        scale(row.scale<C>(sizeof(C) == 4 ? std::numbers::log2e : 1)),
        peak_mass(static_cast<C>(mass)) {}

  [[nodiscard]] EAVES_DEVICE Mass mass(C value) const {
    const C score = (value - peak) * scale;
    if constexpr (sizeof(C) == 4) {
      return static_cast<Mass>(std::ceil(fast_exp2(score) * peak_mass));
    } else {
      return static_cast<Mass>(std::ceil(fast_exp(score) * peak_mass));
    }
  }
  [[nodiscard]] EAVES_DEVICE Mass needed(Mass total) const { return options.nucleus(total); }
  /// Whether the bin is sure to hold few enough to list, with room to spare for exp's errors.
  [[nodiscard]] EAVES_DEVICE bool is_content(const Crossing& cut, C lowest) const {
    const auto few = static_cast<float>(std::min(block_threads() / 2, int{kMostCompared}));
    return lowest > -kInfinity<C> && static_cast<float>(cut.mass) <= few * static_cast<float>(mass(lowest));
  }
};

/// The least Rank that top_p keeps, of those from `least` up. Radix selection leaves a few, and each warp
/// of the crew sums what ranks before some of them.
template <class Row>
EAVES_DEVICE Row::Rank find_nucleus(const Crew& crew, const Row& row, typename Row::Rank least,
                                    const Probabilities<typename Row::C>& probabilities) {
  using Rank = Row::Rank;
  const Bin<Rank> bin = find_cut(crew, row, least, probabilities);
  const Rank own = Shortlist(crew, row).share_out(bin.lowest, bin.highest);
  const Mass mass = own != 0 ? probabilities.mass(Row::value_in(own)) : 0;
  Mass* masses = Crew::shared<Mass>();
  auto* ranks = reinterpret_cast<Rank*>(masses + block_threads());
  masses[thread_index()] = mass;
  ranks[thread_index()] = own;
  const int count = count_in_block(own != 0);
  const int warps = crew.blocks() * block_threads() / kWarp;
#pragma unroll 1
  for (int i = warp_index() * crew.blocks() + crew.block(); i < count; i += warps) {
    Mass before = 0;
#pragma unroll 2
    for (int other = lane_index(); other < count; other += kWarp)
      before += ranks[other] > ranks[i] ? masses[other] : 0;
    before = reduce_lanes(before, Plus{});
    if (bin.rest - before >= masses[i] || lane_index() >= crew.blocks()) continue;
    *(crew.blocks() == 1 ? &Crew::header().cut : in_cluster_block(&Crew::header().cut, lane_index())) =
        ranks[i];
  }
  crew.sync();
  return static_cast<Rank>(Crew::header().cut);
}

/// The leader draws among the first top_k, one to a thread.
template <class Row>
EAVES_DEVICE void draw_from_list(const Row& row, const typename Row::Rank* ranks,
                                 const Probabilities<typename Row::C>& probabilities, const auto& give) {
  const SampleRow& options = probabilities.options;
  const auto count = static_cast<int>(options.top_k);
  const bool has_one = thread_index() < count;
  Mass own = has_one ? probabilities.mass(Row::value_in(ranks[thread_index()])) : 0;
  const Crew::Sums sums = Crew::scan(own, count);
  Mass* kept = Crew::shared<Mass>();
  if (has_one) {
    if (sums.before >= options.nucleus(sums.total) || own < options.least_mass(probabilities.peak_mass))
      own = 0;
    kept[thread_index()] = own;
  }
  __syncthreads();
  if (own == 0) return;
  const auto column = row.column_in(ranks[thread_index()]);
  Mass before = 0;
  Mass total = 0;
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    total += kept[i];
    before += row.column_in(ranks[i]) < column ? kept[i] : 0;
  }
  if (options.target(total) - before < own) give(column);
}

/// Draws among the elements that reach a Rank. Each warp sums a span, and the leader narrows down the one that
/// holds the target.
template <class Row>
EAVES_DEVICE void draw_from_row(const Crew& crew, const Row& row, typename Row::Rank floor,
                                const Probabilities<typename Row::C>& probabilities, const auto& give) {
  using Column = Row::Column;
  const Mass least = probabilities.options.least_mass(probabilities.peak_mass);
  const auto kept = [&](typename Row::C value, Column column) {
    const Mass mass = probabilities.mass(value);
    return mass >= least && row.rank_of(Row::key_of(value), column) >= floor ? mass : 0;
  };
  const int warps = block_threads() / kWarp;
  const int spans = crew.blocks() * warps;
  const int span = crew.block() * warps + warp_index();
  const Column packs = packs_of(row);
  const Column span_packs = ceil_div<Column>(packs, spans);
  Mass sum = 0;
  each_pack<2>(row, span * span_packs + lane_index(), std::min(packs, (span + 1) * span_packs), kWarp,
               [&](const auto& values, Column column) {
#pragma unroll
                 for (int i = 0; i < Row::kLength; ++i) sum += kept(values[i], column + i);
               });
  sum = reduce_lanes(sum, Plus{});
  Mass* sums = Crew::shared<Mass>();
  if (opaque(lane_index()) == 0) crew.in_leader(sums)[span] = sum;
  crew.sync();
  if (!crew.leads()) return;

  Crossing found = Crew::crossing(thread_index() < spans ? sums[thread_index()] : 0, spans,
                                  [&](Mass total) { return probabilities.options.target(total); });
  Column length = span_packs * Row::kLength;
  Column first = found.thread * length - row.lead;
#pragma unroll 1
  while (length > 1) {
    const Column end = std::min(first + length, row.columns);
    length = ceil_div<Column>(length, block_threads());
    const Column start = first + thread_index() * length;
    sum = 0;
#pragma unroll 1
    for (Column column = std::max<Column>(start, 0); column < std::min(start + length, end); ++column) {
      sum += kept(row.at(column), column);
    }
    found = Crew::crossing(sum, block_threads(), [&](Mass /*total*/) { return found.rest; });
    first += found.thread * length;
  }
  if (thread_index() == 0) give(first);
}

template <class Row>
__global__ void __launch_bounds__(most_crew_threads(Row::kForm), 1)
    sample_rows(const __grid_constant__ SampleArgs args) {
  using C = Row::C;
  const Crew crew(args.plan);
  const auto at = args.offsets(crew.row());
  const Row row(args.logits, at[SampleArrays::kLogits], args.columns, args.column_stride,
                args.plan.column_bits);
  const auto give = [&](int64_t token) {
    args.out[args.offsets.offset(crew.row(), SampleArrays::kOut)] = token;
  };
  Shortlist shortlist(crew, row);
  admit_next_kernel();
  begin_kernel();
  SampleRow& options = Crew::header().options;
  if (thread_index() == 0) options = args.row(at);
  shortlist.survey();
  __syncthreads();
  const auto writes = [&] { return crew.leads() && thread_index() == 0; };
  const bool greedy = options.temperature == 0 || options.top_k == 1;

  if (!greedy && options.top_k <= args.plan.most_bounded) {
    const auto* ranks = shortlist.first(static_cast<int>(options.top_k));
    if (ranks == nullptr) return;
    const C peak = Row::value_in(ranks[0]);
    if (std::abs(peak) < kInfinity<C>) return draw_from_list(row, ranks, {options, peak, args.peak_mass}, give);
    if (writes()) give(greedy_token(peak, row.column_in(ranks[0])));
    return;
  }

  const auto best = shortlist.peak();
  const C peak = Row::value_in(best);
  if (greedy || !(std::abs(peak) < kInfinity<C>)) {
    if (writes()) give(greedy_token(peak, shortlist.first_in(best)));
    return;
  }
  const Probabilities<C> probabilities(options, peak, args.peak_mass);
  typename Row::Rank floor = 0;
  if (options.top_k < args.columns) {
    floor = find_cut(crew, row, floor, FirstFew{static_cast<Mass>(options.top_k), 0}).lowest;
    crew.sync();
  }
  if (options.top_p < 1) floor = find_nucleus(crew, row, floor, probabilities);
  draw_from_row(crew, row, floor, probabilities, give);
}

}  // namespace

void run(const SampleProblem& problem, const Queue& queue) {
  const SelectPlan plan = plan_sample(problem, queue.info());
  with_row(plan, problem.logits.type, [&]<class Row>(std::type_identity<Row>) {
    launch(sample_rows<Row>, plan.grid, queue, {problem, plan, Indexer(problem.rows)});
  });
}

}  // namespace eaves::cuda
