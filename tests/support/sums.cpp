#include "support/sums.h"

namespace eaves::test {

Sum Sum::of_products(const double* a, const double* b, int64_t count) {
  Sum sum;
  for (int64_t i = 0; i < count; ++i) sum.add(a[i] * b[i]);
  return sum;
}

double sum_error(Case& c, DType compute, std::initializer_list<Array> factors) {
  if (c.chance(0.5)) return kSumEpsilons * epsilon(compute);
  for (const Array& factor : factors) c.fill_from(factor, {-2, -1, 1, 2});
  return 0;
}

}  // namespace eaves::test
