#include "cpu/engine/squares.h"
#include "problem/decoder.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

template <class C>
class RmsNorm : public MergesSquares<C> {
  using enum RmsNormProblem::Array;
  using Work = TileWork<C, 3>;

 public:
  explicit RmsNorm(const RmsNormProblem& problem)
      : MergesSquares<C>(static_cast<C>(problem.eps)), problem_(problem) {}

  void run() const {
    RowEngine(RowTiling<C, 3>(problem_.rows, problem_.columns, strides(kX)), *this, true).run();
  }

  void measure(Work& work, Statistics<C> statistics) const {
    C* values = work.values.data();
    if (has_residual()) {
      C* x = work.others.data();
      work.tile.read(x_of(work), strides(kX), x);
      read_normalised(work);
      work.tile.for_each([=](auto spot) { spot.set(values, hn::Add(spot.get(values), spot.get(x))); });
      work.tile.write(values, residual_of(work), strides(kResidual));
    }
    read_normalised(work);
    this->sum_squares(work.tile, values, statistics);
  }

  void conclude(const Work& work, Statistics<C> statistics) const {
    this->find_factors(statistics, {work.tile.extent.rows, problem_.columns});
  }

  void write(Work& work, Statistics<C> statistics, bool measured) const {
    if (!measured) read_normalised(work);
    const Strides weight_strides{0, problem_.weight_stride};
    if (has_residual()) {
      work.tile.read(problem_.weight, weight_strides, work.others.data());
    } else {
      work.others.read_once(work.tile, problem_.weight, weight_strides);
    }
    C* values = work.values.data();
    this->apply_gains(work.tile, values, statistics);
    work.tile.for_each([values, weight = work.others.data(), factor = statistics.total](auto spot) {
      spot.set(values, hn::Mul(hn::Mul(spot.get(values), spot.of_row(factor)), spot.get(weight)));
    });
    work.tile.write(values, advance(Output{problem_.out, problem_.x.type}, work.offsets[kOut]), strides(kOut));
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

  /// Reads what is to be normalised: the residual as it is stored, or without one x.
  void read_normalised(Work& work) const {
    work.tile.read(has_residual() ? as_input(residual_of(work)) : x_of(work),
                   strides(has_residual() ? kResidual : kX), work.values.data());
  }

  const RmsNormProblem& problem_;
};

}  // namespace

void run(const RmsNormProblem& problem) {
  with_compute_type(problem.x.type, [&]<class C>(std::type_identity<C>) { RmsNorm<C>(problem).run(); });
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
