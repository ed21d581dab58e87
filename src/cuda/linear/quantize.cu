// quantize and dequantize. A thread takes runs of eight columns, which are whole bytes of any code.

#include "cuda/backend.h"
#include "cuda/device/lookahead.cuh"
#include "cuda/engine/reduce/reduce.cuh"
#include "cuda/linear/restore.cuh"

namespace eaves::cuda {
namespace {

constexpr int kRun = 8;
constexpr int kThreads = 256;
constexpr int kDense = CodingProblem::kDense;
/// The runs that a team holds at most while it finds their block's scale.
constexpr int kMaxHeldRuns = 2048;
/// From so many elements on, a warp's loads stay whole lines when each thread takes twice the runs.
constexpr int kLongBlock = 512;
/// The rows that a thread restores, which share the work of finding their place.
constexpr int kRestoredRows = 4;
/// What a warp measures of a block that no team can hold.
constexpr int kPieceElements = 4096;

int64_t matrix_strides(const CodingProblem& problem, int array) {
  int64_t bits = 0;
  for (int axis = 0; axis < problem.matrices.rank; ++axis) bits |= problem.matrices.stride[array][axis];
  return bits;
}

struct Position {
  Weight weight;
  Plane dense;
  int64_t row;
  int64_t column;
};

/// The matrices, cut into a grid of runs or of blocks.
struct CodingArgs {
  CodingArgs(const CodingProblem& problem, Block cell)
      : weight(problem.weight),
        dense(problem.dense),
        reader(weight, matrix_strides(problem, Weight::kValues)),
        dense_aligned(dense.column_stride == 1 && misalignment(dense.data) == 0 &&
                      (dense.row_stride | matrix_strides(problem, kDense)) * dense.width % kPackBytes == 0),
        rows(ceil_div(weight.rows, cell.rows)),
        columns(ceil_div(weight.columns, cell.columns)),
        count(problem.matrices.count() * rows.value() * columns.value()),
        matrices(problem.matrices) {}

  /// In cells.
  [[nodiscard]] EAVES_DEVICE Position operator[](int64_t index) const {
    const auto [line, column] = columns.divide(index);
    if (line < rows.value()) return {weight, dense, line, column};
    const auto [matrix, row] = rows.divide(line);
    const auto offsets = matrices(matrix);
    return {weight.moved(offsets), dense.moved(offsets[kDense]), row, column};
  }

  Weight weight;
  Plane dense;
  WeightReader reader;
  bool dense_aligned;
  Divisor rows;
  Divisor columns;
  int64_t count;
  Indexer<kDense + 1> matrices;
};

template <class T, int N>
EAVES_DEVICE void store_run(const Plane& plane, bool aligned, int64_t row, int64_t column,
                            const Pack<T, N>& pack, int count) {
  auto* first = static_cast<T*>(plane.target(row, column).data);
  if (aligned && count == N) return store(first, pack);
  store_some(first, pack, 0, count, plane.column_stride);
}

template <class C>
__global__ void __launch_bounds__(kThreads, kWidth<C> == 8 ? 1 : 0)
    dequantize_runs(const __grid_constant__ CodingArgs args) {
  const int64_t index = block_index() * kThreads + thread_index();
  const Position at = args[index];
  const int64_t column = at.column * kRun;
  const int64_t end = std::min((at.row + 1) * kRestoredRows, int64_t{at.weight.rows});
  begin_kernel();
  if (index >= args.count) return;
  const C factor = at.weight.factor_as<C>();
  const int count = at_most(at.weight.columns - column, kRun);
#pragma unroll 1
  for (int64_t row = at.row * kRestoredRows; row < end; ++row) {
    auto values = restore_codes<C, kRun>(at.weight, args.reader, row, column);
#pragma unroll
    for (C& value : values) value *= factor;
    const auto write = [&]<class T>(std::type_identity<T>) {
      store_run(at.dense, args.dense_aligned, row, column, narrow<T>(values), count);
    };
    if constexpr (std::is_same_v<C, double>) {
      write(std::type_identity<double>{});
    } else {
      switch_float<C>(at.dense.type, write);
    }
  }
}

/// The same for whole, aligned runs that each lie in one block. All of a thread's loads are in flight at once.
template <class T>
__global__ void __launch_bounds__(kThreads) dequantize_whole_runs(const __grid_constant__ CodingArgs args) {
  const int64_t index = block_index() * kThreads + thread_index();
  const Position at = args[index];
  const Weight& weight = at.weight;
  const int64_t column = at.column * kRun;
  const int64_t row = at.row * kRestoredRows;
  const int64_t block = args.reader.block_columns.divide(column).quotient;
  const Divisor::Result band = args.reader.block_rows.divide(row);
  const int rows = at_most(weight.rows - row, kRestoredRows);
  // A bit for each row after which a plane of blocks moves down.
  unsigned band_ends = 0;
#pragma unroll 1
  for (int r = at_most(weight.block.rows - 1 - band.remainder, kRestoredRows); r < kRestoredRows;
       r += at_most(weight.block.rows, kRestoredRows))
    band_ends |= 1U << r;
  const auto each_row = [&](auto* address, const Plane& plane, unsigned moves, const auto& body) {
#pragma unroll
    for (int r = 0; r < kRestoredRows; ++r) {
      if (r < rows) body(r, address);
      if (r + 1 < rows && (moves >> r & 1) != 0) address += plane.row_stride;
    }
  };
  begin_kernel();
  if (index >= args.count) return;

  Pack<e4m3, kRun> codes[kRestoredRows] = {};
  const bool nibbles = codes_per_byte(weight.code) == 2;
  each_row(reinterpret_cast<const e4m3*>(weight.values.at(row, nibbles ? column / 2 : column)), weight.values,
           ~0U, [&](int r, const e4m3* run) {
             codes[r] = nibbles ? Pack<e4m3, kRun>{{load<e4m3, kRun / 2>(run).word[0]}} : load<e4m3, kRun>(run);
           });
  uint32_t zeros[kRestoredRows];
#pragma unroll
  for (uint32_t& zero : zeros) zero = weight.code == Code::uint4 ? kMiddleNibble : 0;
  if (weight.zeros.data != nullptr) {
    each_row(weight.zeros.at(band.quotient, block), weight.zeros, band_ends,
             [&](int r, const std::byte* zero) { zeros[r] = load_bits(zero); });
  }
  float scales[kRestoredRows];
  switch_scale(weight.scales.type, [&]<class S>(std::type_identity<S>) {
    uint32_t bits[kRestoredRows] = {};
    each_row(reinterpret_cast<const S*>(weight.scales.at(band.quotient, block)), weight.scales, band_ends,
             [&](int r, const S* scale) { bits[r] = load<S, 1>(scale).word[0]; });
#pragma unroll
    for (int r = 0; r < kRestoredRows; ++r) scales[r] = scale_value<S>(bits[r]);
  });
  const auto factor = weight.factor_as<float>();
  each_row(static_cast<T*>(at.dense.target(row, column).data), at.dense, ~0U, [&](int r, T* run) {
    auto values = widen_codes(weight.code, codes[r]);
#pragma unroll
    for (float& value : values) value = (value - small_integer(zeros[r])) * scales[r] * factor;
    store(run, narrow<T>(values));
  });
}

/// x / step rounded to odd, so that rounding it again to a code is right even beside a tie. 0 for NaN.
EAVES_DEVICE float quotient_of(double x, double step) {
  const double quotient = x / step;
  return quotient == quotient ? before_narrowing(quotient) : 0;
}

EAVES_DEVICE bool is_moderate(float step) { return step > 0x1p-60F && step < 0x1p60F; }

/// The same from the exact remainder, for a moderate step.
class ModerateStep {
 public:
  EAVES_DEVICE explicit ModerateStep(float step)
      : step_(step), high_((1 - 0x1p-22F) / step), low_(fmaf(-high_, step, 1) * high_) {}

  [[nodiscard]] EAVES_DEVICE float quotient_of(float x) const {
    const float near = fmaf(x, high_, x * low_);
    const auto remainder = std::bit_cast<uint32_t>(fmaf(-fabsf(near), step_, fabsf(x)));
    return std::bit_cast<float>((std::bit_cast<uint32_t>(near) - (remainder >> 31)) | std::min(remainder, 1U));
  }

 private:
  float step_;
  /// They sum to the inverse. Both are positive, which keeps the sign of a zero.
  float high_;
  float low_;
};

/// Adding kRounder leaves the nearest integer in a float's low bits.
EAVES_DEVICE uint32_t nearest_code(Code code, float quotient) {
  constexpr float kRounder = 0x1.8p23F;
  if (code == Code::e2m1) {
    // Its steps are a half, then one, then two.
    const float size = fabsf(quotient);
    const float index = fminf(fminf(fmaf(size, 2, kRounder), size + (kRounder + 2)),
                              fminf(fmaf(size, 0.5F, kRounder + 4), kRounder + 7));
    return (std::bit_cast<uint32_t>(index) & 7) | std::bit_cast<uint32_t>(quotient) >> 31 << 3;
  }
  const float within = fminf(fmaxf(quotient, -top_of(code)), top_of(code));
  return code == Code::int8 ? std::bit_cast<uint32_t>(within + kRounder) & 0xFF
                            : std::bit_cast<uint32_t>(within + (kRounder + kMiddleNibble)) & 15;
}

EAVES_DEVICE void store_codes(const Weight& weight, bool aligned, int64_t row, int64_t column,
                              const Values<float, kRun>& quotients, int count) {
  const auto encode = [&]<int PerByte>(Code code, std::integral_constant<int, PerByte>) {
    Pack<e4m3, kRun / PerByte> bytes{};
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      bytes.word[i / (4 * PerByte)] |= nearest_code(code, quotients[i]) << i * 8 / PerByte % 32;
    return bytes;
  };
  constexpr std::integral_constant<int, 1> kBytes;
  constexpr std::integral_constant<int, 2> kNibbles;
  if (codes_per_byte(weight.code) == 1) {
    store_run(weight.values, aligned, row, column,
              weight.code == Code::e4m3 ? narrow<e4m3>(quotients) : encode(Code::int8, kBytes), count);
  } else {
    store_run(weight.values, aligned, row, column / 2,
              weight.code == Code::e2m1 ? encode(Code::e2m1, kNibbles) : encode(Code::uint4, kNibbles),
              count / 2);
  }
}

EAVES_DEVICE StoredScale scale_of(const Weight& weight, double peak) {
  return scale_for(peak, top_of(weight.code) * weight.factor_as<double>(), weight.scales.type);
}

EAVES_DEVICE void store_scale(const Position& block, uint32_t bits) {
  const Plane& scales = block.weight.scales;
  void* target = scales.target(block.row, block.column).data;
  if (scales.width == 1) *static_cast<std::uint8_t*>(target) = static_cast<std::uint8_t>(bits);
  if (scales.width == 2) *static_cast<std::uint16_t*>(target) = static_cast<std::uint16_t>(bits);
  if (scales.width == 4) *static_cast<uint32_t*>(target) = bits;
}

struct HeldArgs : CodingArgs {
  Teams teams;
  SmallDivisor runs_per_row;
  /// Whether they are f32, with a factor of 1.
  bool plain_scales;
  /// If the blocks lie end to end in x, where that ends. Otherwise null.
  const void* x_end;
};

/// A team holds a whole block of aligned runs, so x is read once. Only bf16 on Hopper can spare registers for
/// more blocks.
template <class T, int Runs>
__global__ void __launch_bounds__(kMaxHeldRuns / Runs, !std::is_same_v<T, bf16> || kArchitecture != kHopper ? 1
                                                       : Runs == 4                                          ? 2
                                                                                                            : 3)
    quantize_held(const __grid_constant__ HeldArgs args) {
  const Teams& teams = args.teams;
  const int64_t index = block_index() * teams.count() + teams.team();
  const Position block = args[index];
  const int64_t first_row = block.row * args.weight.block.rows;
  const int64_t first_column = block.column * args.weight.block.columns;
  const int rows =
      index < args.count ? at_most(args.weight.rows - first_row, static_cast<int>(args.weight.block.rows)) : 0;
  const int runs = at_most((args.weight.columns - first_column) / kRun, args.runs_per_row.value());
  const auto for_each_run = [&](const auto& body) {
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      const auto [row, run] = args.runs_per_row.divide(teams.member() + i * teams.size());
      if (row < rows && run < runs) body(i, row, run * kRun);
    }
  };
  const T* x = reinterpret_cast<const T*>(block.dense.at(first_row, first_column));
  begin_kernel();

  Pack<T, kRun> held[Runs] = {};
  for_each_run(
      [&](int i, int row, int column) { held[i] = load<T, kRun>(x + row * args.dense.row_stride + column); });
  admit_next_kernel();
  if (thread_index() == 0 && args.x_end != nullptr) {
    const T* later = x + kLookaheadBytes / kWidth<T>;
    prefetch_span(later, at_most(static_cast<const T*>(args.x_end) - later, teams.count() * runs * kRun));
  }
  float peak = 0;
#pragma unroll
  for (const auto& pack : held) {
#pragma unroll
    for (const float value : widen(pack)) peak = max_or_nan(peak, fabsf(value));
  }
  peak = teams.reduce(
      peak, [](float a, float b) { return max_or_nan(a, b); }, reinterpret_cast<float*>(dynamic_shared()));
  if (rows == 0) return;
  // The usual scale needs no arithmetic in f64.
  float short_step = peak / top_of(args.weight.code);
  StoredScale scale{std::bit_cast<uint32_t>(short_step), short_step};
  if (!args.plain_scales || !is_moderate(short_step)) {
    scale = scale_of(block.weight, peak);
    const double step = block.weight.factor_as<double>() * scale.value;
    short_step = static_cast<float>(step) == step ? static_cast<float>(step) : 0;
  }
  if (teams.member() == 0) store_scale(block, scale.bits);
  Weight target = block.weight;
  target.values.data = target.values.at(first_row, first_column >> (codes_per_byte(target.code) - 1));
  if (is_moderate(short_step)) {
    const ModerateStep step(short_step);
    for_each_run([&](int i, int row, int column) {
      auto quotients = widen(held[i]);
#pragma unroll
      for (float& value : quotients) value = step.quotient_of(value);
      store_codes(target, true, row, column, quotients, kRun);
    });
    return;
  }
  // Too rare to unroll, which means reading x again.
  const double step = block.weight.factor_as<double>() * scale.value;
#pragma unroll 1
  for (int i = teams.member(); i < rows * runs; i += teams.size()) {
    const int row = i / runs;
    const int column = i % runs * kRun;
    auto quotients = widen(load<T, kRun>(x + row * args.dense.row_stride + column));
#pragma unroll
    for (float& value : quotients) value = quotient_of(value, step);
    store_codes(target, true, row, column, quotients, kRun);
  }
}

struct PieceArgs : CodingArgs {
  /// Of each block. If there are several, they leave their peaks for a second launch to join.
  Divisor pieces;
  double* peaks;
  bool joins;
};

/// A warp finds the largest magnitude in a piece of a block. NaN counts as infinity: either makes the scale
/// NaN.
__global__ void __launch_bounds__(kThreads) measure_blocks(const __grid_constant__ PieceArgs args) {
  const int64_t warp = (block_index() * kThreads + thread_index()) / kWarp;
  const int lane = thread_index() % kWarp;
  const auto [index, piece] = args.joins ? Divisor::Result{warp, 0} : args.pieces.divide(warp);
  const Position block = args[index];
  const Block size = args.weight.block;
  begin_kernel();
  if (index >= args.count) return;
  double peak = 0;
  if (args.joins) {
    for (int64_t i = lane; i < args.pieces.value(); i += kWarp)
      peak = fmax(peak, args.peaks[index * args.pieces.value() + i]);
  } else {
    switch_float<double, false>(args.dense.type, [&]<class T>(std::type_identity<T>) {
      const int count = at_most(size.rows * size.columns - piece * kPieceElements, kPieceElements);
      Compute<T> own = 0;
#pragma unroll 4
      for (int i = lane; i < count; i += kWarp) {
        // Past the matrix's edge, a block's last row or column is read again.
        const auto [down, across] = args.reader.block_columns.divide(piece * kPieceElements + i);
        const auto value = load_value(reinterpret_cast<const T*>(
            block.dense.at(std::min(block.row * size.rows + down, args.weight.rows - 1),
                           std::min(block.column * size.columns + across, args.weight.columns - 1))));
        own = value == value ? fmax(own, fabs(value)) : kInfinity<Compute<T>>;
      }
      peak = own;
    });
  }
  peak = reduce_lanes(peak, [](double a, double b) { return fmax(a, b); });
  if (lane != 0) return;
  if (args.joins || args.pieces.value() == 1) {
    store_scale(block, scale_of(block.weight, peak).bits);
  } else {
    args.peaks[warp] = peak;
  }
}

/// From the scales as they were stored.
__global__ void __launch_bounds__(kThreads) encode_runs(const __grid_constant__ CodingArgs args) {
  const int64_t index = block_index() * kThreads + thread_index();
  const Position at = args[index];
  const int64_t column = at.column * kRun;
  const int count = at_most(at.weight.columns - column, kRun);
  const int64_t band = args.reader.block_rows.divide(at.row).quotient;
  begin_kernel();
  if (index >= args.count) return;
  Values<double, kRun> x;
  switch_float<double, false>(at.dense.type, [&]<class T>(std::type_identity<T>) {
    x = widen<double>(load_run<T, kRun>(at.dense, args.dense_aligned, at.row, column, count));
  });
  Values<float, kRun> quotients;
  double step = 1;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < count && (i == 0 || !args.reader.wide_blocks)) {
      step = at.weight.factor_as<double>() *
             load_scale(at.weight.scales, band, args.reader.block_columns.divide(column + i).quotient);
    }
    quotients[i] = quotient_of(x[i], step);
  }
  store_codes(at.weight, args.reader.aligned, at.row, column, quotients, count);
}

Grid grid_for(int64_t threads) { return {ceil_div<int64_t>(threads, kThreads), kThreads}; }

}  // namespace

void run(const DequantizeProblem& problem, const Queue& queue) {
  const CodingArgs args(problem, {kRestoredRows, kRun});
  const DType type = problem.dense.type;
  auto* kernel = type == DType::f64 ? dequantize_runs<double> : dequantize_runs<float>;
  if (args.dense_aligned && args.reader.aligned && args.reader.wide_blocks &&
      problem.weight.columns % kRun == 0 && (size_of(type) == 2 || type == DType::f32)) {
    kernel = with_type<f16, bf16, float>(
        type, []<class T>(std::type_identity<T>) { return dequantize_whole_runs<T>; });
  }
  launch(kernel, grid_for(args.count), queue, args);
}

void run(const QuantizeProblem& problem, const Queue& queue) {
  const Block size = problem.weight.block;
  const CodingArgs blocks(problem, size);
  const int64_t elements = size.rows * size.columns;
  // Finding a block and its scale takes as many instructions as encoding four runs, so threads take more if
  // they can.
  const int runs_each = problem.dense.width == 2 && elements >= kLongBlock ? 8 : 4;
  const int largest_team = std::min(kMaxHeldRuns / runs_each, queue.info().max_threads);
  // Eight bytes of codes, or four, are all that a store needs.
  const Plane& codes = problem.weight.values;
  const int run_bytes = kRun / codes_per_byte(problem.weight.code);
  const bool whole_runs = blocks.dense_aligned && (size.columns | problem.weight.columns) % kRun == 0 &&
                          codes.column_stride == 1 && misalignment(codes.data, run_bytes) == 0 &&
                          (codes.row_stride | matrix_strides(problem, Weight::kValues)) % run_bytes == 0;
  if (whole_runs && problem.dense.type != DType::f64 && elements <= largest_team * runs_each * kRun) {
    const int team = power_of_two(ceil_div<int64_t>(elements, runs_each * kRun), 1, largest_team);
    const int threads = std::max(team, kThreads / 2);
    const Grid grid{ceil_div<int64_t>(blocks.count, threads / team), threads, threads * kWidth<float>};
    const bool end_to_end =
        size.rows == 1 && problem.matrices.count() == 1 && problem.dense.row_stride == problem.weight.columns;
    with_type<f16, bf16, float>(problem.dense.type, [&]<class T>(std::type_identity<T>) {
      const Factor& factor = problem.weight.factor;
      constexpr int kMostRuns = sizeof(T) == 2 ? 8 : 4;
      launch(runs_each == 4 ? quantize_held<T, 4> : quantize_held<T, kMostRuns>, grid, queue,
             {blocks, Teams::of(threads, team, true), SmallDivisor(size.columns / kRun),
              problem.weight.scales.type == DType::f32 && factor.data == nullptr && factor.value == 1,
              end_to_end ? problem.dense.at(problem.weight.rows, 0) : nullptr});
    });
    return;
  }
  const int64_t pieces = ceil_div<int64_t>(elements, kPieceElements);
  const Scratch peaks(queue, pieces > 1 ? blocks.count * pieces * sizeof(double) : 0);
  launch(measure_blocks, grid_for(blocks.count * pieces * kWarp), queue,
         {blocks, Divisor(pieces), peaks.as<double>(), false});
  if (pieces > 1)
    launch(measure_blocks, grid_for(blocks.count * kWarp), queue,
           {blocks, Divisor(pieces), peaks.as<double>(), true});
  const CodingArgs runs(problem, {1, kRun});
  launch(encode_runs, grid_for(runs.count), queue, runs);
}

}  // namespace eaves::cuda
