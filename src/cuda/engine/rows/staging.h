#pragma once

#include "cuda/engine/rows/plan.h"

namespace eaves::cuda {

/// Whether an operand's next row is nearer in memory than its next column.
bool runs_along_rows(const RowJob& job, int array);

/// Given a plan's tile, chooses its bands and movers, and lays out shared memory. Returns the bytes needed.
int64_t lay_out_tile(const RowJob& job, const RowTraits& traits, RowPlan& plan);

/// Given a plan's threads, deals them to the movers.
void form_crews(const RowJob& job, const RowTraits& traits, const DeviceInfo& device, RowPlan& plan);

/// The low bits tell what the address of each of an operand's rows is a multiple of.
int64_t row_start_bits(const RowJob& job, int array);

}  // namespace eaves::cuda
