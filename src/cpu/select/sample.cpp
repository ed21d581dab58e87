#include <array>
#include <cmath>
#include <numeric>

#include "cpu/select/shortlist.h"
#include "cpu/simd/exp.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// Weighing a logit takes about as long as moving so many bytes.
constexpr int64_t kWeighedBytes = 16;

template <class C>
class Sampler {
 public:
  explicit Sampler(const SampleArrays& arrays) : arrays_(arrays) {}

  int64_t token(Input logits, const SampleRow& row) {
    const int64_t columns = arrays_.columns;
    const bool listed = row.temperature != 0 && row.top_k < columns;
    const std::span<Rank> ranks =
        shortlist_.first(listed ? row.top_k : 1, logits, arrays_.column_stride, columns);
    const Rank top = std::ranges::max(ranks);
    peak_ = ranked_value<C>(top);
    if (row.temperature == 0 || !std::isfinite(peak_)) return greedy_token(peak_, column_of(top));
    scale_ = row.scale<C>(1);
    values_.resize(row.top_k + kLanes<C>);
    if (!listed)
      return draw(view_or_widen(logits, arrays_.column_stride, columns, values_.data()), columns, row);
    std::ranges::sort(ranks, {}, column_of);
    std::ranges::transform(ranks, values_.begin(), ranked_value<C>);
    return column_of(ranks[draw(values_.data(), row.top_k, row)]);
  }

 private:
  /// top_p finds its cut in a histogram of the distance from the peak, and then sorts one bin.
  static constexpr int kBins = 1024;
  static constexpr C kBinsPerNat = 32;

  int64_t draw(const C* values, int64_t count, const SampleRow& row) {
    masses_.resize(count + kLanes<C>);
    bins_.resize(count + kLanes<C>);
    parallel_for(divide_up(count, kLanes<C>), kLanes<C> * kWeighedBytes, [&](int64_t begin, int64_t end) {
      weigh(values, begin * kLanes<C>, std::min(end * kLanes<C>, count));
    });
    if (row.top_p < 1) keep_nucleus(values, count, row);
    const Mass least = row.least_mass(arrays_.peak_mass);
    const auto kept = [least](Mass mass) { return mass >= least ? mass : 0; };
    Mass rest = row.target(std::transform_reduce(masses_.data(), &masses_[count], Mass{0}, std::plus(), kept));
    int64_t column = 0;
    for (; kept(masses_[column]) <= rest; ++column) rest -= kept(masses_[column]);
    return column;
  }

  /// Fills whole vectors of masses_ and bins_.
  void weigh(const C* values, int64_t first, int64_t last) {
    const hn::Rebind<std::int32_t, Tag<C>> d32;
    const Tag<int64_t> d64;
    for_each_vector<C>(last - first, [&](int64_t i, auto lanes) {
      const Vec<C> score = hn::Mul(hn::Sub(load<C>(values + first + i, lanes), splat(peak_)), splat(scale_));
      const Vec<C> bin = hn::Min(hn::Mul(score, splat(-kBinsPerNat)), splat<C>(kBins - 1));
      if constexpr (std::is_same_v<C, float>) {
        hn::StoreU(hn::ConvertTo(d32, bin), d32, &bins_[first + i]);
      } else {
        hn::StoreU(hn::DemoteTo(d32, bin), d32, &bins_[first + i]);
      }
      C masses[kLanes<C>];
      store(hn::Ceil(hn::Mul(exp(score), splat(static_cast<C>(arrays_.peak_mass)))), masses);
      for (int64_t lane = 0; lane < kLanes<C>; lane += kLanes<double>) {
        hn::StoreU(hn::ConvertTo(d64, load<double>(masses + lane)), d64,
                   reinterpret_cast<int64_t*>(&masses_[first + i + lane]));
      }
    });
  }

  /// Zeroes the masses that top_p drops.
  void keep_nucleus(const C* values, int64_t count, const SampleRow& row) {
    std::array<Mass, kBins> histogram{};
    Mass* masses = masses_.data();
    const std::int32_t* bins = bins_.data();
    for (int64_t i = 0; i < count; ++i) histogram[bins[i]] += masses[i];
    Mass needed = row.nucleus(std::reduce(histogram.begin(), histogram.end()));
    int cut = 0;
    for (; histogram[cut] < needed; ++cut) needed -= histogram[cut];
    undecided_.clear();
    for (int64_t i = 0; i < count; ++i) {
      masses[i] &= -static_cast<Mass>(bins[i] <= cut);
      if (bins[i] == cut) undecided_.push_back(rank_of(values[i], i));
    }
    std::ranges::sort(undecided_, std::greater());
    for (const Rank rank : undecided_) {
      Mass& mass = masses[column_of(rank)];
      if (needed == 0) mass = 0;
      needed -= std::min(needed, mass);
    }
  }

  const SampleArrays& arrays_;
  Shortlist<C> shortlist_;
  C peak_ = 0;
  C scale_ = 0;
  std::vector<C> values_;
  std::vector<Mass> masses_;
  std::vector<std::int32_t> bins_;
  std::vector<Rank> undecided_;
};

}  // namespace

void run(const SampleProblem& problem) {
  with_compute_type(problem.logits.type, [&]<class C>(std::type_identity<C>) {
    parallel_for(problem.rows.count(), problem.columns * kWeighedBytes, [&](int64_t begin, int64_t end) {
      Sampler<C> sampler(problem);
      for (Cursor cursor(problem.rows, begin); begin < end; ++begin, cursor.step()) {
        const auto& at = cursor.offsets();
        problem.out[at[SampleArrays::kOut]] =
            sampler.token(advance(problem.logits, at[SampleArrays::kLogits]), problem.row(at));
      }
    });
  });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
