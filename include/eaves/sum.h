#pragma once

#include "eaves/view.h"

namespace eaves {

/// out = a + b, where a and b broadcast against each other.
void add(const View& a, const View& b, const MutableView& out, const Context& context = {});

struct ColumnSumOptions {
  /// Adds to what out holds.
  bool accumulate = false;
};

/// Sums x over every axis but the last.
void column_sum(const View& x, const MutableView& out, const ColumnSumOptions& options = {},
                const Context& context = {});

}  // namespace eaves
