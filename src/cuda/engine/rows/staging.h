#pragma once

#include "cuda/engine/rows/plan.h"

namespace eaves::cuda {

/// Whether an operand's next row is nearer in memory than its next column.
bool runs_along_rows(const RowJob& job, int array);

/// Given a plan's tile, chooses its bands and movers, and lays out shared memory. Returns the bytes needed.
int64_t lay_out_tile(const RowJob& job, const RowTraits& traits, RowPlan& plan);

/// Given a plan's threads, deals them to the movers.
void form_crews(const RowJob& job, RowPlan& plan);

}  // namespace eaves::cuda
