#pragma once

// The two products of a matrix, whose rows are dense and `stride` apart, with a dense vector.
// C is the compute type of the matrix, which has at least one column.

#include "cpu/engine/grid.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// Vectors that lie `pitch` apart, and as many results. Several share each load of the matrix.
struct Vectors {
  int64_t count = 1;
  int64_t pitch = 0;
  int64_t result_pitch = 0;
  /// Whether the order of the sums must not follow the matrix's address and stride.
  bool invariant = false;
  /// The bytes from the matrix to one like it that is read soon. With 0, that is the rows that follow.
  int64_t upcoming = 0;
};

inline constexpr int kBands = 8;

/// A matrix in the compute type is summed in multiples of this many rows, a power of two, and what is left
/// over more slowly and in another order.
template <class C>
int64_t banded_rows(int64_t stride) {
  return kBands * kLanes<C> >> std::countr_zero(static_cast<std::uint64_t>(stride | kLanes<C>));
}

/// dots[row] = sum over columns of a * x. Up to three more dots are written.
template <class C>
void dot_rows(Input a, int64_t stride, Extent extent, const C* x, C* dots, Vectors vectors = {});

/// sums[column] += sum over rows of a * weights. `sums` is read and written in whole vectors.
template <class C>
void add_rows(Input a, int64_t stride, Extent extent, const C* weights, C* sums, Vectors vectors = {});

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
