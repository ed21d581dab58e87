// linear and expert_linear: choosing the kernel, and the small ones that may run before and after it.

#include <optional>

#include "core/axes.h"
#include "cuda/backend.h"
#include "cuda/linear/kernel.cuh"
#include "cuda/linear/pieces.cuh"

namespace eaves::cuda {

extern template LinearKernels tensor_kernels<f16>(const Weight&, int);
extern template LinearKernels tensor_kernels<bf16>(const Weight&, int);

namespace {

using enum LinearProblem::Array;

constexpr int kThreads = 256;

struct GatherArgs {
  Input x;
  int64_t x_stride;
  Output rows;
  int64_t columns;
  int64_t count;
  Divisor pitch;
  /// Whether each row becomes its pieces.
  bool splits;
  Indexer<1> places;
};

/// Copies x to aligned rows, padded with zeros to whole packs. The product then runs as on any other x, and so
/// gives the same bits.
__global__ void __launch_bounds__(kThreads) gather_x(const __grid_constant__ GatherArgs args) {
  const int64_t index = block_index() * kThreads + thread_index();
  const auto [row, column] = args.pitch.divide(index);
  admit_next_kernel();
  begin_kernel();
  if (index >= args.count) return;
  const double value =
      column < args.columns ? load_as<double>(args.x, args.places(row)[0] + column * args.x_stride) : 0;
  if (!args.splits) return store_as(args.rows, index, value);
  for (int piece = 0; piece < kPieces; ++piece) {
    store_value(static_cast<bf16*>(args.rows.data) + (row * kPieces + piece) * args.pitch.value() + column,
                piece_of(static_cast<float>(value), piece));
  }
}

struct JoinArgs {
  const float* products;
  Input choices;
  int64_t experts;
  Plane bias;
  Output out;
  int64_t out_stride;
  int64_t count;
  Divisor outputs;
  Indexer<LinearProblem::kArrays> rows;
};

__global__ void __launch_bounds__(kThreads) join_pieces(const __grid_constant__ JoinArgs args) {
  const int64_t index = block_index() * kThreads + thread_index();
  const auto [row, output] = args.outputs.divide(index);
  const auto offsets = args.rows(row);
  admit_next_kernel();
  begin_kernel();
  if (index >= args.count) return;
  float sum =
      joined_pieces(args.products + row * kPieces * args.outputs.value() + output, args.outputs.value());
  const int64_t expert = args.choices.data != nullptr ? load_index(args.choices, offsets[kChoice]) : 0;
  if (args.bias.data != nullptr && expert >= 0 && expert < args.experts)
    sum += load_as<float>({args.bias.at(expert, output), args.bias.type}, 0);
  store_as(args.out, offsets[kOut] + output * args.out_stride, sum);
}

struct MixArgs {
  const void* products;
  Input choices;
  Input mix;
  Output out;
  int64_t out_stride;
  int64_t each;
  int64_t count;
  Divisor outputs;
  /// Along the tokens, then along the choices.
  int64_t strides[LinearProblem::kArrays][2];
};

template <class C>
__global__ void __launch_bounds__(kThreads) mix_experts(const __grid_constant__ MixArgs args) {
  const int64_t index = block_index() * kThreads + thread_index();
  const auto [token, output] = args.outputs.divide(index);
  const C* products = static_cast<const C*>(args.products) + token * args.each * args.outputs.value() + output;
  admit_next_kernel();
  begin_kernel();
  if (index >= args.count) return;
  C sum = 0;
  switch_float<C, false>(args.mix.type, [&]<class T>(std::type_identity<T>) {
#pragma unroll 4
    for (int64_t choice = 0; choice < args.each; ++choice) {
      const int64_t expert =
          load_index(args.choices, token * args.strides[kChoice][0] + choice * args.strides[kChoice][1]);
      const C share = load_value(static_cast<const T*>(args.mix.data) + token * args.strides[kMix][0] +
                                 choice * args.strides[kMix][1]);
      sum = fma(expert < 0 ? 0 : share, products[choice * args.outputs.value()], sum);
    }
  });
  store_as(args.out, token * args.strides[kOut][0] + output * args.out_stride, sum);
}

/// The columns that share a scale on the tensor cores; 0 if they cannot read this weight's scales.
int group_of(const Weight& weight) {
  const Plane& scales = weight.scales;
  const Plane& zeros = weight.zeros;
  constexpr int64_t kLimit = int64_t{1} << 30;
  const int64_t reach = std::abs(scales.row_stride) * ceil_div(weight.rows, weight.block.rows) +
                        std::abs(scales.column_stride) * ceil_div(weight.columns, weight.block.columns);
  const bool alike = zeros.data == nullptr ||
                     (zeros.row_stride == scales.row_stride && zeros.column_stride == scales.column_stride);
  // A warp's rows have a scale each, or one for all.
  const bool regular = weight.block.rows == 1 || weight.block.rows == weight.rows ||
                       weight.block.rows % (2 * kWeightTileRows) == 0;
  if (std::max({weight.rows, weight.columns, reach}) >= kLimit || !alike || !regular) return 0;
  if (weight.block.columns == weight.columns) return 128;
  for (const int group : {128, 32, 16}) {
    if (weight.block.columns % group == 0) return group;
  }
  return 0;
}

bool is_packed(const LinearProblem& problem) {
  const Weight& weight = problem.weight;
  return WeightReader(weight, problem.expert_strides[Weight::kValues]).aligned &&
         weight.row_bytes() % kPackBytes == 0;
}

struct Method {
  LinearKernels kernels;
  bool direct;
};

/// It must not depend on x's layout or on the number of rows.
Method method_for(const LinearProblem& problem) {
  const Weight& weight = problem.weight;
  const DType type = weight.values.type;
  const bool packed = is_packed(problem);
  if (compute_type(problem.x.type, problem.out.type) == DType::f64)
    return {kernels_of<ScalarFormat<double, double>>(), packed && type == DType::f64};
  if (const int group = weight.quantized ? group_of(weight) : 0; !weight.quantized || (packed && group > 0)) {
    if (problem.x.type == DType::f16) return {tensor_kernels<f16>(weight, group), packed};
    if (problem.x.type == DType::bf16) return {tensor_kernels<bf16>(weight, group), packed};
  }
  if (packed && type == DType::f16) return {kernels_of<ScalarFormat<float, f16>>(), true};
  if (packed && type == DType::bf16) return {kernels_of<ScalarFormat<float, bf16>>(), true};
  return {kernels_of<ScalarFormat<float, float>>(), packed && type == DType::f32};
}

/// Gives one array of `rows` the strides of dense rows, which repeat along the axes where it did if `shared`.
/// Returns how many there are.
int64_t make_dense(Axes<LinearProblem::kArrays>& rows, int array, int64_t pitch, bool shared) {
  int64_t count = 1;
  for (int axis = rows.rank - 1; axis >= 0; --axis) {
    if (shared && rows.stride[array][axis] == 0) continue;
    rows.stride[array][axis] = count * pitch;
    count *= rows.size[axis];
  }
  return count;
}

/// With several `pieces`, each row is followed by room for its others.
void gather(LinearProblem& problem, DType type, int pieces, std::optional<Scratch>& memory,
            const Queue& queue) {
  Axes<1> distinct;
  for (int axis = 0; axis < problem.rows.rank; ++axis) {
    if (problem.rows.stride[kX][axis] != 0)
      push_axis(distinct, problem.rows.size[axis], {problem.rows.stride[kX][axis]});
  }
  if (distinct.rank == 0) push_axis(distinct, 1, {0});
  const int64_t columns = problem.weight.columns;
  const int64_t pitch = round_up<int64_t>(columns, kPackBytes / size_of(type));
  const int64_t count = make_dense(problem.rows, kX, pieces * pitch, true);
  const Output rows{memory.emplace(queue, count * pieces * pitch * size_of(type)).as<void>(), type};
  launch(gather_x, {ceil_div<int64_t>(count * pitch, kThreads), kThreads}, queue,
         {problem.x, problem.x_stride, rows, columns, count * pitch, Divisor(pitch), pieces > 1,
          Indexer<1>(distinct)});
  problem.x = {rows.data, type};
  problem.x_stride = 1;
}

void launch_tiles(LinearProblem problem, const Queue& queue) {
  const Weight& weight = problem.weight;
  const WeightReader reader(weight, problem.expert_strides[Weight::kValues]);
  const auto [found, direct] = method_for(problem);
  std::optional<Scratch> gathered;
  const int x_width = size_of(problem.x.type);
  if (weight.columns > 0 &&
      (problem.x.type != found.x_type || problem.x_stride != 1 || weight.columns * x_width % kPackBytes != 0 ||
       !starts_aligned(problem.x.data, x_width, problem.rows, kX, kPackBytes / x_width))) {
    gather(problem, found.x_type, 1, gathered, queue);
  }
  const int64_t row_bytes = direct ? weight.row_bytes() : weight.columns * size_of(found.x_type);
  LinearPlan plan =
      plan_linear({found.chunk, weight.rows, row_bytes, problem.rows.count(), problem.routed, problem.experts},
                  queue.info());
  if (!direct) plan.early_blocks = 0;
  // An L2 miss brings in 64 bytes. Beyond a kilobyte a row, scales would be evicted before their turn.
  const int64_t scale_bytes = std::max<int64_t>(1, std::abs(weight.scales.column_stride)) * weight.scales.width;
  const auto small = [](int64_t size) { return SmallDivisor(std::min<int64_t>(size, 1 << 30)); };
  launch(found.kernels[log2_of(plan.x_tiles)], plan.grid, queue,
         {.plan = plan,
          .x = static_cast<const std::byte*>(problem.x.data),
          .x_width = size_of(found.x_type),
          .out = problem.out,
          .out_stride = problem.out_stride,
          .out_aligned = problem.out_stride == 1 && starts_aligned(problem.out.data, size_of(problem.out.type),
                                                                   problem.rows, kOut, kResultRun),
          .direct = direct,
          .row_bytes = row_bytes,
          .row_pitch = weight.values.row_stride * weight.values.width,
          .weight = weight,
          .reader = reader,
          .block_rows = small(weight.block.rows),
          .block_columns = small(weight.block.columns),
          .scale_row_step = weight.block.rows == 1 ? static_cast<int>(weight.scales.row_stride) : 0,
          .early_scales =
              static_cast<int>(std::min(ceil_div(weight.columns, weight.block.columns), 1024 / scale_bytes)),
          .scales_per_fetch = static_cast<int>(std::max<int64_t>(1, 64 / scale_bytes)),
          .bias = problem.bias,
          .routed = problem.routed,
          .choices = problem.choices,
          .experts = problem.experts,
          .expert_strides = problem.expert_strides,
          .row_count = problem.rows.count(),
          .rows = Indexer<LinearProblem::kArrays>(problem.rows)});
}

void multiply(const LinearProblem& problem, const Queue& queue) {
  const Weight& weight = problem.weight;
  const bool splits = problem.x.type == DType::f32 && problem.out.type != DType::f64 && weight.quantized &&
                      weight.columns > 0 && is_packed(problem) && group_of(weight) > 0;
  if (!splits) return launch_tiles(problem, queue);
  LinearProblem pieces = problem;
  std::optional<Scratch> x;
  gather(pieces, DType::bf16, kPieces, x, queue);
  // A weight that is packed has whole packs of x too.
  push_axis(pieces.rows, kPieces, {weight.columns, 0, 0, 0});
  const Scratch products(queue,
                         make_dense(pieces.rows, kOut, weight.rows, false) * weight.rows * sizeof(float));
  pieces.out = {products.as<float>(), DType::f32};
  pieces.out_stride = 1;
  pieces.bias = {};
  launch_tiles(pieces, queue);
  const int64_t count = problem.rows.count() * weight.rows;
  launch(join_pieces, {ceil_div<int64_t>(count, kThreads), kThreads}, queue,
         {products.as<float>(), problem.choices, problem.experts, problem.bias, problem.out, problem.out_stride,
          count, Divisor(weight.rows), Indexer<LinearProblem::kArrays>(problem.rows)});
}

}  // namespace

void run(const LinearProblem& problem, const Queue& queue) {
  if (!problem.mixes) return multiply(problem, queue);
  const DType compute = compute_type(problem.x.type, problem.out.type);
  const int64_t outputs = problem.weight.rows;
  LinearProblem unmixed = problem;
  const int64_t rows = make_dense(unmixed.rows, kOut, outputs, false);
  const Scratch products(queue, rows * outputs * size_of(compute));
  unmixed.out = {products.as<void>(), compute};
  unmixed.out_stride = 1;
  if (rows > 0) multiply(unmixed, queue);
  MixArgs args{unmixed.out.data,
               problem.choices,
               problem.mix,
               problem.out,
               problem.out_stride,
               problem.rows.size[1],
               problem.rows.size[0] * outputs,
               Divisor(outputs),
               {}};
  for (int array = 0; array < LinearProblem::kArrays; ++array)
    std::copy_n(problem.rows.stride[array], 2, args.strides[array]);
  launch(compute == DType::f64 ? mix_experts<double> : mix_experts<float>,
         {ceil_div<int64_t>(args.count, kThreads), kThreads}, queue, args);
}

}  // namespace eaves::cuda
