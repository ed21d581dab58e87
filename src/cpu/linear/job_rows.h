#pragma once

#include "cpu/engine/short_products.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {

/// A job's rows of the weight: kGroup runs that lie `spacing` apart. Only the first `count` of them exist.
struct JobRows {
  int64_t first;
  int64_t run;
  int64_t spacing;
  int64_t count;

  /// A `banded` job has a run from each quarter of the weight, so that job after job reads four long streams,
  /// however short the rows are. On two Zen 5 cores, that took rows of 960 bf16 from 33 GB/s to 40.
  static JobRows of(int64_t job, int64_t size, int64_t rows, bool banded) {
    const int64_t run = size / kGroup;
    const int64_t first = job * (banded ? run : size);
    const int64_t spacing = banded ? divide_up(rows, size) * run : run;
    int64_t count = 0;
    for (int k = 0; k < kGroup; ++k) count += std::clamp<int64_t>(rows - first - k * spacing, 0, run);
    return {first, run, spacing, count};
  }

  /// Calls body(offset, row, length) for each run, which starts at that offset among the job's rows.
  template <class Body>
  void for_each_run(const Body& body) const {
    for (int64_t offset = 0, row = first; offset < count; offset += run, row += spacing)
      body(offset, row, std::min(run, count - offset));
  }

  /// Rounds a result for each of these rows to its place in `out`.
  template <class C>
  void write(const C* results, Output out, int64_t stride) const {
    if (count == kGroup * run)
      return narrow(results, run, advance(out, first * stride), {spacing * stride, stride}, {kGroup, run});
    for_each_run([&](int64_t offset, int64_t row, int64_t length) {
      narrow(results + offset, advance(out, row * stride), stride, length);
    });
  }
};

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
