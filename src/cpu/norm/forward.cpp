// rms_norm and layer_norm.

#include "cpu/engine/squares.h"
#include "cpu/norm/centring.h"
#include "cpu/norm/parameter.h"
#include "problem/norm.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

/// The arrays of either norm.
template <class C>
class NormArrays {
  using enum NormProblem::Array;
  using Work = TileWork<C, 3>;

 public:
  explicit NormArrays(const NormProblem& problem) : problem_(problem) {}

  [[nodiscard]] RowTiling<C, 3> tiling() const {
    return {problem_.rows,
            problem_.columns,
            {strides(kX), strides(kResidual), strides(kOut)},
            problem_.centred ? 4 : 3};
  }

  void add_to_residual(Work& work) const {
    if (!has_residual()) return;
    C* x = work.others.data();
    work.tile.read(x_of(work), strides(kX), x);
    C* values = read_normalised(work);
    work.tile.for_each([=](auto spot) { spot.set(values, hn::Add(spot.get(values), spot.get(x))); });
    work.tile.write(values, residual_of(work), strides(kResidual));
  }

  /// Reads what is to be normalised: the residual as it is stored, or without one x.
  C* read_normalised(Work& work) const {
    work.tile.read(has_residual() ? as_input(residual_of(work)) : x_of(work),
                   strides(has_residual() ? kResidual : kX), work.values.data());
    return work.values.data();
  }

  const C* read_weight(Work& work) const {
    return Parameter<C>::weight(problem_.weight, problem_.weight_stride).read(work.tile, work.weights);
  }
  const C* read_bias(Work& work) const {
    return Parameter<C>::bias(problem_.bias, problem_.bias_stride).read(work.tile, work.biases);
  }

  [[nodiscard]] Upcoming next_x(const Work& work) const { return work.next_tile(x_of(work), strides(kX)); }
  [[nodiscard]] Upcoming upcoming_out(const Work& work) const {
    return work.tile.upcoming(as_input(out_of(work)), strides(kOut));
  }

  template <class Term>
  void write_out(const Work& work, const Term& term) const {
    work.tile.write_terms(term, work.values.data(), out_of(work), strides(kOut));
  }

 private:
  [[nodiscard]] bool has_residual() const { return problem_.residual.data != nullptr; }
  [[nodiscard]] Strides strides(int array) const {
    return {problem_.rows.inner_stride(array), problem_.column_stride[array]};
  }
  [[nodiscard]] Input x_of(const Work& work) const { return advance(problem_.x, work.offsets[kX]); }
  [[nodiscard]] Output residual_of(const Work& work) const {
    return advance(problem_.residual, work.offsets[kResidual]);
  }
  [[nodiscard]] Output out_of(const Work& work) const {
    return advance(Output{problem_.out, problem_.x.type}, work.offsets[kOut]);
  }

  const NormProblem& problem_;
};

template <class C>
class RmsNorm : public MergesSquares<C> {
  using Work = TileWork<C, 3>;

 public:
  explicit RmsNorm(const NormProblem& problem)
      : MergesSquares<C>(static_cast<C>(problem.eps)),
        arrays_(problem),
        columns_(problem.columns),
        weight_offset_(static_cast<C>(problem.weight_offset)) {}

  void run() const { RowEngine(arrays_.tiling(), *this, true).run(); }

  void measure(Work& work, Statistics<C> statistics) const {
    arrays_.add_to_residual(work);
    this->sum_squares(work.tile, arrays_.read_normalised(work), statistics);
  }

  void conclude(const Work& work, Statistics<C> statistics) const {
    this->find_factors(statistics, {work.tile.extent.rows, columns_});
  }

  void write(Work& work, Statistics<C> statistics, bool measured) const {
    C* values = measured ? work.values.data() : arrays_.read_normalised(work);
    this->apply_gains(work.tile, values, statistics);
    arrays_.write_out(work, [values, weight = arrays_.read_weight(work), offset = weight_offset_,
                             factor = statistics.total](auto spot) {
      return hn::Mul(hn::Mul(spot.get(values), spot.of_row(factor)), hn::Add(spot.get(weight), splat(offset)));
    });
  }

 private:
  NormArrays<C> arrays_;
  int64_t columns_;
  C weight_offset_;
};

template <class C>
class LayerNorm : public MergesMoments<C> {
  using Base = MergesMoments<C>;
  using Work = TileWork<C, 3>;

 public:
  explicit LayerNorm(const NormProblem& problem) : Base(problem.columns, problem.eps, true), arrays_(problem) {}

  void run() const { RowEngine(arrays_.tiling(), *this, true).run(); }

  void measure(Work& work, Statistics<C> statistics) const {
    arrays_.add_to_residual(work);
    const C* x = arrays_.read_normalised(work);
    this->find_frames(work.tile, x, statistics, arrays_.next_x(work));
    work.tile.sum_together({statistics[Base::kDeviations], statistics[Base::kSquares]},
                           [=, out = arrays_.upcoming_out(work)](auto spot, Vec<C>* sums) {
                             spot.fetch(out);
                             const Vec<C> deviation = Base::deviation(spot, x, statistics);
                             sums[0] = hn::Add(sums[0], deviation);
                             sums[1] = hn::MulAdd(deviation, deviation, sums[1]);
                           });
  }

  void write(Work& work, Statistics<C> statistics, bool measured) const {
    C* values = measured ? work.values.data() : arrays_.read_normalised(work);
    arrays_.write_out(work, [=, weight = arrays_.read_weight(work), bias = arrays_.read_bias(work)](auto spot) {
      return hn::MulAdd(Base::normalised(spot, values, statistics), spot.get(weight), spot.get(bias));
    });
  }

 private:
  NormArrays<C> arrays_;
};

}  // namespace

void run(const NormProblem& problem) {
  with_compute_type(problem.x.type, [&]<class C>(std::type_identity<C>) {
    problem.centred ? LayerNorm<C>(problem).run() : RmsNorm<C>(problem).run();
  });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
