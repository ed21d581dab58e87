// The gradients of rms_norm and layer_norm. The statistics are worked out again from x.

#include "cpu/engine/column_sums.h"
#include "cpu/norm/centring.h"
#include "cpu/norm/parameter.h"
#include "problem/norm.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// x is held in a tile's `values`, and dy in its `others`.
template <class C>
class NormBackward : public MergesMoments<C> {
  using enum NormBackwardProblem::Array;
  using Base = MergesMoments<C>;
  using Work = TileWork<C, 3>;
  enum ColumnSum : std::uint8_t { kDweight, kDbias };

 public:
  static constexpr int kSums = 2;

  explicit NormBackward(const NormBackwardProblem& problem)
      : Base(problem.columns, problem.eps, problem.centred),
        problem_(problem),
        weight_(Parameter<C>::weight(problem.weight, problem.weight_stride)),
        offset_(static_cast<C>(problem.weight_offset)) {}

  void run() const {
    SummingRowEngine(
        RowTiling<C, 3>(problem_.rows, problem_.columns, {strides(kX), strides(kDy), strides(kDx)}, 3), *this)
        .run();
  }

  void measure(Work& work, Statistics<C> statistics) const {
    read(work);
    const C* x = work.values.data();
    this->find_frames(work.tile, x, statistics,
                      work.next_tile(rows_of(work, kX, problem_.x.data), strides(kX)));
    const Upcoming next = work.next_tile(rows_of(work, kDy, problem_.dy), strides(kDy));
    work.tile.sum_together({statistics[Base::kDeviations], statistics[Base::kSquares], statistics[Base::kPulls],
                            statistics[Base::kPulledDeviations]},
                           [=, dy = work.others.data(), weight = weight_.read(work.tile, work.weights),
                            offset = offset_](auto spot, Vec<C>* sums) {
                             spot.fetch(next);
                             const Vec<C> deviation = Base::deviation(spot, x, statistics);
                             const Vec<C> pull =
                                 hn::Mul(spot.get(dy), hn::Add(spot.get(weight), splat(offset)));
                             sums[0] = hn::Add(sums[0], deviation);
                             sums[1] = hn::MulAdd(deviation, deviation, sums[1]);
                             sums[2] = hn::Add(sums[2], pull);
                             sums[3] = hn::MulAdd(pull, deviation, sums[3]);
                           });
    if (problem_.centred) return;
    for (const int sum : {Base::kDeviations, Base::kPulls}) fill<C>(statistics[sum], work.tile.extent.rows, 0);
  }

  void write(Work& work, Statistics<C> statistics, bool measured, ColumnSums<C> sums) const {
    if (!measured) read(work);
    C* values = work.values.data();
    const Output dx = advance(Output{problem_.dx, problem_.x.type}, work.offsets[kDx]);
    const Upcoming out = work.tile.upcoming(as_input(dx), strides(kDx));
    work.tile.for_each([=, dy = work.others.data(), weight = weight_.read(work.tile, work.weights),
                        offset = offset_, has_bias = problem_.dbias.data != nullptr](auto spot) {
      spot.fetch(out);
      const auto of_row = [&](int value) { return spot.of_row(statistics[value]); };
      const Vec<C> unit = Base::normalised(spot, values, statistics);
      const Vec<C> incoming = spot.get(dy);
      const Vec<C> pull = hn::Mul(incoming, hn::Add(spot.get(weight), splat(offset)));
      const Vec<C> rest =
          hn::NegMulAdd(unit, of_row(Base::kProjection), hn::Sub(pull, of_row(Base::kMeanPull)));
      spot.set(values, hn::Mul(hn::Mul(rest, of_row(Base::kFactor)), of_row(Base::kGain)));
      sums.add(kDweight, spot, hn::Mul(incoming, unit));
      if (has_bias) sums.add(kDbias, spot, incoming);
    });
    work.tile.write(values, dx, strides(kDx));
  }

  void store(ColumnSums<C> sums, int64_t first_column, int64_t columns) const {
    const auto store_one = [&](int sum, Output to, int64_t stride) {
      if (to.data != nullptr) narrow(sums[sum], advance(to, first_column * stride), stride, columns);
    };
    store_one(kDweight, problem_.dweight, problem_.dweight_stride);
    store_one(kDbias, problem_.dbias, problem_.dbias_stride);
  }

 private:
  [[nodiscard]] Strides strides(int array) const {
    return {problem_.rows.inner_stride(array), problem_.column_stride[array]};
  }
  [[nodiscard]] Input rows_of(const Work& work, int array, const void* data) const {
    return advance(Input{data, problem_.x.type}, work.offsets[array]);
  }

  void read(Work& work) const {
    work.tile.read(rows_of(work, kX, problem_.x.data), strides(kX), work.values.data());
    work.tile.read(rows_of(work, kDy, problem_.dy), strides(kDy), work.others.data());
  }

  const NormBackwardProblem& problem_;
  Parameter<C> weight_;
  C offset_;
};

}  // namespace

void run(const NormBackwardProblem& problem) {
  with_compute_type(problem.x.type, [&]<class C>(std::type_identity<C>) { NormBackward<C>(problem).run(); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
