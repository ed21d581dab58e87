#include <utility>

#include "cuda/backend.h"
#include "cuda/engine/rows/packed_rows.h"
#include "cuda/plan/integers.h"
#include "problem/move.h"

namespace eaves::cuda {

PackedRows::PackedRows(const RowJob& job, const RowTraits& traits, const Queue& queue)
    : given_(job), result_(log2_of(static_cast<int>(traits.written))), queue_(queue), packed_(job) {
  const RowJob::Operand& result = job.operands[result_];
  bool result_is_free =
      result.column_stride == 1 && std::ranges::count(job.operands, result.data, &RowJob::Operand::data) == 1;
  for (int array = 0; array < kMaxRowOperands; ++array) {
    const bool is_read = ((traits.read & ~traits.shared) >> array & 1) != 0;
    if ((!is_read && array != result_) || job.operands[array].column_stride == 1 || job.columns == 1) continue;
    if (std::exchange(result_is_free, false)) {
      packed_.operands[array] = result;
      std::copy_n(job.rows.stride[result_], job.rows.rank, packed_.rows.stride[array]);
    } else {
      place_in_scratch(array);
    }
    if (is_read) move(array, given_, packed_);
  }
}

void PackedRows::unpack() const {
  if (scratch_[result_]) move(result_, packed_, given_);
}

void PackedRows::place_in_scratch(int array) {
  int64_t elements = packed_.columns;
  for (int axis = packed_.rows.rank - 1; axis >= 0; --axis) {
    packed_.rows.stride[array][axis] = elements;
    elements *= packed_.rows.size[axis];
  }
  RowJob::Operand& operand = packed_.operands[array];
  operand.data = scratch_[array].emplace(queue_, elements * size_of(operand.type)).as<void>();
  operand.column_stride = 1;
}

void PackedRows::move(int array, const RowJob& from, const RowJob& to) const {
  const RowJob::Operand& in = from.operands[array];
  const RowJob::Operand& out = to.operands[array];
  MoveProblem problem{in.data, const_cast<void*>(out.data), size_of(in.type), {}};
  for (int axis = 0; axis < from.rows.rank; ++axis)
    add_axis(problem.axes, from.rows.size[axis], {to.rows.stride[array][axis], from.rows.stride[array][axis]});
  add_axis(problem.axes, from.columns, {out.column_stride, in.column_stride});
  problem.follow_output();
  run(problem, queue_);
}

}  // namespace eaves::cuda
