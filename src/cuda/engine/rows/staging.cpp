#include "cuda/engine/rows/staging.h"

namespace eaves::cuda {
namespace {

/// On an H200, bulk copies took softmax of 197 columns from 73% of a copy to 82%. Each has a long start: with
/// spans of 2 KB, a transposed softmax fell from 76% to 70%.
constexpr int kLeastBulkBytes = 4096;

/// An operand's strides between rows, ORed together in bytes: their low bits tell what all are multiples of.
int64_t stride_bits(const RowJob& job, int array, int axes) {
  int64_t bits = 0;
  for (int axis = 0; axis < axes; ++axis) bits |= job.rows.stride[array][axis];
  return bits * size_of(job.operands[array].type);
}

int64_t address_of(const RowJob& job, int array) {
  return static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(job.operands[array].data));
}

bool is_linear(const Axes<kRowArrays>& rows, int array) {
  for (int axis = 1; axis < rows.rank; ++axis) {
    if (rows.stride[array][axis - 1] != rows.stride[array][axis] * rows.size[axis]) return false;
  }
  return true;
}

/// A pitch at which the teams of a warp, reading neighbouring rows, fall in different banks.
int64_t padded(int64_t row_bytes, int team_bytes) {
  const int unit = std::max(team_bytes, kPackBytes);
  return unit >= kLineBytes ? round_up<int64_t>(row_bytes, kPackBytes)
                            : (ceil_div<int64_t>(row_bytes, unit) | 1) * unit;
}

Staging staging_of(const RowJob& job, int array, const RowPlan& plan, bool skewed) {
  const RowJob::Operand& operand = job.operands[array];
  const int width = size_of(operand.type);
  const int quad_bytes = kQuad * width;
  const int64_t slice_bytes = int64_t{plan.slice_segments} * plan.tree.segment() * width;
  const int64_t row_bytes = std::min(job.columns * width, slice_bytes);
  const int64_t row_bits = stride_bits(job, array, job.rows.rank);
  Staging staging{};
  staging.type = operand.type;
  staging.width = width;
  staging.linear = plan.band_rows == job.rows.inner_size() || is_linear(job.rows, array);
  staging.along_rows = runs_along_rows(job, array);
  staging.row_stride = job.rows.inner_stride(array) * width;
  staging.column_stride = operand.column_stride * width;
  int64_t pitch = padded(round_up<int64_t>(row_bytes, quad_bytes), plan.tree.lanes * quad_bytes);
  int64_t start_bits = 0;

  // A span keeps its misalignment in shared memory, so the pitch must be able to follow it from row to row.
  if (operand.column_stride == 1 && (plan.held || staging.linear || row_bits % kPackBytes == 0)) {
    staging.mover = Mover::spans;
    start_bits = row_start_bits(job, array) | (plan.slices > 1 ? slice_bytes : 0);
    staging.whole_packs = (start_bits | job.columns * width) % kPackBytes == 0;
    staging.contiguous = staging.linear && plan.slices == 1 && staging.row_stride == row_bytes;
    const bool wants_pitch = staging.whole_packs && (pitch != row_bytes || skewed);
    const bool saves_reads = job.ragged && plan.tree.lanes == kWarp;
    staging.flat = staging.contiguous && !wants_pitch && !saves_reads;
    if (!staging.whole_packs) {
      pitch = padded(row_bytes + 2 * kPackBytes, plan.tree.lanes * quad_bytes) +
              (staging.row_stride & (kPackBytes - 1));
    }
    if (staging.flat) pitch = row_bytes;
  } else {
    const int64_t group_bits =
        address_of(job, array) | stride_bits(job, array, job.rows.rank - 1) | staging.column_stride;
    const bool turns = staging.along_rows && staging.row_stride == width && (width == 2 || width == 4) &&
                       group_bits % quad_bytes == 0 && (job.rows.inner_size() | plan.tile_rows) % kQuad == 0;
    staging.mover = turns ? Mover::transpose : Mover::strided;
  }
  const bool broadcast = staging.linear && staging.row_stride == 0 && !job.ragged;
  staging.aligned_quads = plan.tree.interleaved && start_bits % std::min(quad_bytes, kPackBytes) == 0;
  staging.pitch = broadcast ? 0 : static_cast<int>(pitch);
  staging.skew = skewed && !broadcast && !staging.flat ? kPackBytes : 0;
  return staging;
}

/// Whether a result can replace the first operand in shared memory, each element in its own place.
bool can_replace_first(const RowJob& job, int array, const RowPlan& plan) {
  const Staging& first = plan.operands[0];
  const Staging& result = plan.operands[array];
  if (result.width != first.width || result.pitch != first.pitch || result.skew != first.skew) return false;
  const auto keeps_shift = [](const Staging& of) { return of.mover == Mover::spans && !of.whole_packs; };
  if (!keeps_shift(first) || !keeps_shift(result)) return keeps_shift(first) == keeps_shift(result);
  int64_t differences = address_of(job, 0) - address_of(job, array);
  for (int axis = 0; axis < job.rows.rank; ++axis) {
    differences |= (job.rows.stride[0][axis] - job.rows.stride[array][axis]) * first.width;
  }
  return differences % kPackBytes == 0;
}

/// Only where instructions are short. Without fast memory, that is in rows which are read by element; and their
/// results keep to plain stores, since compute-sanitizer's initcheck does not see bulk ones.
bool copies_in_bulk(const RowTree& tree, bool written, const DeviceInfo& device) {
  return device.has_hopper_features() && (device.has_fast_memory() || (!tree.interleaved && !written));
}

}  // namespace

int64_t row_start_bits(const RowJob& job, int array) {
  return address_of(job, array) | stride_bits(job, array, job.rows.rank);
}

bool runs_along_rows(const RowJob& job, int array) {
  const int64_t row_stride = std::abs(job.rows.inner_stride(array));
  return job.operands[array].data != nullptr && row_stride != 0 &&
         row_stride < std::abs(job.operands[array].column_stride);
}

int64_t lay_out_tile(const RowJob& job, const RowTraits& traits, RowPlan& plan) {
  // Within the inner axis every operand is linear, which is worth a partial tile at its end if it is long.
  const int64_t inner = job.rows.inner_size();
  const bool banded = !plan.held && (inner % plan.tile_rows == 0 || inner >= int64_t{4} * plan.tile_rows);
  plan.band_rows = banded ? inner : job.rows.count();
  plan.bands_adjacent = banded && job.rows.rank > 1 &&
                        std::abs(job.rows.stride[0][job.rows.rank - 2]) < std::abs(job.rows.inner_stride(0));

  bool skewed = false;
  for (int array = 0; array < kMaxRowOperands; ++array) skewed = skewed || runs_along_rows(job, array);
  const int64_t columns = std::min(job.columns, int64_t{plan.slice_segments} * plan.tree.segment());
  const int64_t lengths_bytes = job.ragged ? round_up<int64_t>(plan.tile_rows * sizeof(int), kLineBytes) : 0;
  int64_t bytes = plan.held ? 0 : kTileHeaderBytes + lengths_bytes;
  bool first_is_free = (traits.written & 1) == 0;
  for (int array = 0; array < kMaxRowOperands; ++array) {
    Staging& staging = plan.operands[array];
    staging = job.operands[array].data != nullptr ? staging_of(job, array, plan, skewed) : Staging{};
    if (staging.mover == Mover::absent || plan.held) continue;
    if (first_is_free && (traits.read >> array & 1) == 0 && can_replace_first(job, array, plan)) {
      first_is_free = false;
      staging.offset = plan.operands[0].offset;
      continue;
    }
    staging.offset = static_cast<int>(bytes);
    const int64_t last_row =
        int64_t{plan.tile_rows - 1} * staging.pitch + plan.tile_rows / kQuad * staging.skew;
    bytes += round_up<int64_t>(last_row + round_up<int64_t>(columns, kQuad) * staging.width + kPackBytes,
                               kLineBytes);
  }
  if (plan.driver == RowDriver::cluster) bytes += kMailboxBytes;
  plan.states_offset = static_cast<int>(bytes);
  if (plan.driver != RowDriver::block && plan.driver != RowDriver::cluster) return bytes;
  return bytes + traits.reductions * plan.tile_rows * plan.tree.segments * traits.state_bytes;
}

void form_crews(const RowJob& job, const RowTraits& traits, const DeviceInfo& device, RowPlan& plan) {
  const int threads = plan.grid.threads;
  const int64_t slice = std::min(job.columns, int64_t{plan.slice_segments} * plan.tree.segment());
  for (Staging& staging : plan.operands) {
    staging.turn_bytes = plan.rows_at_once * staging.pitch + plan.rows_at_once / kQuad * staging.skew;
    const int rows = staging.flat || staging.pitch == 0 ? 1 : plan.tile_rows;
    const int64_t span_bytes = (staging.flat ? plan.tile_rows : 1) * slice * staging.width;
    const bool written = (traits.written >> (&staging - plan.operands) & 1) != 0;
    staging.bulk = copies_in_bulk(plan.tree, written, device) && staging.mover == Mover::spans &&
                   span_bytes >= kLeastBulkBytes;
    if (staging.bulk) {
      // The others of a crew move the elements before and after the whole packs.
      staging.crew_size = kWarp / 2;
      staging.crew_shift = log2_of(staging.crew_size);
      staging.crews = threads / staging.crew_size;
    } else if (staging.along_rows) {
      staging.crews =
          power_of_two(staging.mover == Mover::transpose ? rows / kQuad : rows, 1, threads & -threads);
      staging.crew_shift = log2_of(staging.crews);
      staging.crew_size = threads / staging.crews;
    } else if (rows * kWarp < threads) {
      staging.crews = 1;
      staging.crew_shift = log2_of(power_of_two(threads, 1, threads));
      staging.crew_size = threads;
    } else {
      // Smaller crews spread a row's arithmetic over more packs, but must still cover whole lines.
      const int most = std::max(staging.whole_packs ? kWarp / 4 : kWarp / 2, threads / rows);
      const int64_t steps =
          ceil_div<int64_t>(slice * staging.width,
                            staging.mover == Mover::spans ? kPackBytes : kQuad * std::max(1, staging.width));
      staging.crew_size = power_of_two(steps, 1, most);
      staging.crew_shift = log2_of(staging.crew_size);
      staging.crews = threads / staging.crew_size;
      staging.downwards = staging.linear && !job.ragged && staging.skew == 0 && staging.row_stride > 0 &&
                          staging.crews * staging.row_stride % kPackBytes == 0 &&
                          rows / staging.crews > steps / staging.crew_size;
    }
  }
}

}  // namespace eaves::cuda
