#pragma once

// The two products of a matrix, whose rows are dense and `stride` apart, with a dense vector.
// C is the compute type of the matrix, which has at least one column.

#include "cpu/kernels/grid.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// dots[row] = sum over columns of a * x. Up to three more dots are written.
template <class C>
void dot_rows(Input a, int64_t stride, Extent extent, const C* x, C* dots);

/// sums[column] += sum over rows of a * weights. `sums` is read and written in whole vectors.
template <class C>
void add_rows(Input a, int64_t stride, Extent extent, const C* weights, C* sums);

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
