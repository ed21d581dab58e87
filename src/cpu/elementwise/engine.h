#pragma once

// The map engine. Long dense rows are mapped where they lie. Anything else goes in patches of several rows,
// where each array that is not dense over the patch, or not of its kernel's type, passes through a buffer.
//
// An Op<C> is made from the MapOptions, and its call maps a vector of each input to a vector of each output.

#include "cpu/engine/grid.h"
#include "cpu/parallel.h"
#include "cpu/simd/transpose.h"
#include "problem/map.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET::mapping {

inline constexpr int64_t kPatchBytes = 4096;
/// Rows this long pay for a call each.
inline constexpr int64_t kLongRowBytes = 512;
/// Dense spans are handed to threads in pieces of this size.
inline constexpr int64_t kSpanBytes = 16 << 10;

/// The base of an Op. A `Cheap` one waits on its stores rather than on its arithmetic.
template <int Inputs, int Outputs = 1, bool Cheap = false>
struct Arithmetic {
  static constexpr int kInputs = Inputs;
  static constexpr int kOutputs = Outputs;
  static constexpr bool kCheap = Cheap;
};

/// An Op compiled for dense spans. Arrays of other types are converted, and then these are the compute type.
struct Kernel {
  void (*function)(const MapOptions& options, const Output* out, const Input* in, int64_t count,
                   bool prefetches);
  DType in;
  DType out;

  [[nodiscard]] DType type(int array) const { return array < MapArrays::kIn ? out : in; }
};

template <class Op, class C, class In, class Out>
HWY_FLATTEN void map_span(const MapOptions& options, const Output* outputs, const Input* inputs, int64_t count,
                          bool prefetches) {
  const Op op(options);
  const In* in[Op::kInputs];
  Out* out[Op::kOutputs];
  for (int k = 0; k < Op::kInputs; ++k) in[k] = static_cast<const In*>(inputs[k].data);
  for (int k = 0; k < Op::kOutputs; ++k) out[k] = static_cast<Out*>(outputs[k].data);
  const auto map = [&]<int Vectors = 1>(int64_t i, auto lanes) {
    Vec<C> results[Vectors][Op::kOutputs];
    HWY_UNROLL(4)
    for (int v = 0; v < Vectors; ++v) {
      Vec<C> operands[Op::kInputs];
      HWY_UNROLL(4)
      for (int k = 0; k < Op::kInputs; ++k) operands[k] = load<C>(in[k] + i + v * kLanes<C>, lanes);
      op(operands, results[v]);
    }
    HWY_UNROLL(8)
    for (int n = 0; n < Vectors * Op::kOutputs; ++n)
      store(results[n % Vectors][n / Vectors], out[n / Vectors] + i + n % Vectors * kLanes<C>, lanes);
  };
  // On an AMD EPYC (Zen 3), sums were about 6% quicker at a quarter of the distance, and conversions 9% slower.
  constexpr int64_t kAhead = kPrefetchBytes / (HWY_TARGET == HWY_AVX2 && Op::kCheap && Op::kInputs > 1 ? 4 : 1);
  const auto fetch = [&](int64_t at) {
    HWY_UNROLL(4)
    for (const In* input : in) prefetch(input + at, kAhead);
    HWY_UNROLL(4)
    for (const Out* output : out) prefetch(output + at, kAhead);
  };

  int64_t i = 0;
  if constexpr (std::is_same_v<In, C> && std::is_same_v<Out, C> && Op::kCheap) {
    // Stores cost double across two cache lines.
    i = std::min(count, lanes_to_boundary<C>(out[0]));
    if (i > 0) map(0, Part{static_cast<std::size_t>(i)});
    for (; i + 4 * kLanes<C> <= count; i += 4 * kLanes<C>) {
      if (prefetches) {
        HWY_UNROLL(4)
        for (int64_t line = 0; line < 4 * kLanes<C>; line += kLineBytes / kBytes<C>) fetch(i + line);
      }
      map.template operator()<4>(i, Whole{});
    }
  }
  if constexpr (std::is_same_v<In, Out> && sizeof(In) == 2) {
    for (; i + 2 * kLanes<C> <= count; i += 2 * kLanes<C>) {
      fetch(i);
      Vec<C> operands[2][Op::kInputs];
      Vec<C> results[2][Op::kOutputs];
      HWY_UNROLL(4)
      for (int k = 0; k < Op::kInputs; ++k) {
        const auto [first, second] = load_unordered<C>(in[k] + i);
        operands[0][k] = first;
        operands[1][k] = second;
      }
      op(operands[0], results[0]);
      op(operands[1], results[1]);
      HWY_UNROLL(2)
      for (int k = 0; k < Op::kOutputs; ++k) store_unordered(results[0][k], results[1][k], out[k] + i);
    }
    // At most two vectors are left, so one form of the arithmetic serves them.
    for (; i < count; i += kLanes<C>) map(i, Part{static_cast<std::size_t>(std::min(count - i, kLanes<C>))});
    return;
  }
  for_each_vector<C>(count - i, [&](int64_t j, auto lanes) {
    fetch(i + j);
    map(i + j, lanes);
  });
}

template <template <class> class Op, class In, class Out = In,
          class C = std::common_type_t<Compute<In>, Compute<Out>>>
inline constexpr Kernel kKernel{map_span<Op<C>, C, In, Out>, dtype_of<In>, dtype_of<Out>};

inline bool is_dense(Strides strides, Extent extent) {
  return strides.column == 1 && (extent.rows == 1 || strides.row == extent.columns);
}

/// The buffer for one array's patches.
class Patch {
 public:
  /// An input's elements, dense and of this type. A patch that repeats, as a bias does, is gathered once.
  Input read(Input from, Strides strides, Extent extent, DType type) {
    if (from.type == type && is_dense(strides, extent)) return from;
    if (from.data != held_ || extent.columns != held_extent_.columns || extent.rows > held_extent_.rows) {
      gather(from, strides, extent, type);
      held_ = from.data;
      held_extent_ = extent;
    }
    return {bytes_, type};
  }

  /// Where a kernel puts an output's elements. write() then takes them to their place.
  Output target(Output to, Strides strides, Extent extent, DType type) {
    return to.type == type && is_dense(strides, extent) ? to : Output{bytes_, type};
  }

  void write(Output to, Strides strides, Extent extent, DType type) const {
    if (to.type != type) {
      with_compute_type(type, [&]<class C>(std::type_identity<C>) {
        narrow(reinterpret_cast<const C*>(bytes_), extent.columns, to, strides, extent);
      });
    } else if (!is_dense(strides, extent)) {
      copy_grid(to.data, strides, bytes_, {extent.columns, 1}, extent, size_of(type));
    }
  }

 private:
  void gather(Input from, Strides strides, Extent extent, DType type) {
    if (from.type != type) {
      return with_compute_type(type, [&]<class C>(std::type_identity<C>) {
        widen(from, strides, extent, reinterpret_cast<C*>(bytes_), extent.columns);
      });
    }
    if (strides.column != 0)
      return copy_grid(bytes_, {extent.columns, 1}, from.data, strides, extent, size_of(type));
    with_width(size_of(type), [&]<class U>(std::type_identity<U>) {
      for (int64_t row = 0; row < extent.rows; ++row) {
        U value;
        std::memcpy(&value, advance(from, row * strides.row).data, sizeof(U));
        U* to = reinterpret_cast<U*>(bytes_) + row * extent.columns;
        for (int64_t i = 0; i < extent.columns; i += kLanes<U>) hn::StoreU(splat(value), Tag<U>(), to + i);
      }
    });
  }

  /// With room for a vector that overhangs the patch.
  alignas(kLineBytes) std::byte bytes_[kPatchBytes + kLineBytes];
  const void* held_ = nullptr;
  Extent held_extent_{};
};

/// The loop nest with at least two axes, whose last but one is the one that a transposed input runs along.
inline Axes<MapArrays::kArrays> patch_axes(const MapArrays& arrays) {
  const Axes<MapArrays::kArrays>& axes = arrays.axes;
  const int rows = arrays.transposed_axis() >= 0 ? arrays.transposed_axis() : axes.rank - 2;
  Axes<MapArrays::kArrays> ordered;
  for (int axis = 0; axis < axes.rank - 1; ++axis) {
    if (axis != rows) push_axis(ordered, axes.size[axis], strides_of(axes, axis));
  }
  rows < 0 ? push_axis(ordered, 1, {}) : push_axis(ordered, axes.size[rows], strides_of(axes, rows));
  push_axis(ordered, axes.inner_size(), strides_of(axes, axes.rank - 1));
  return ordered;
}

inline HWY_NOINLINE void map_patches(const MapProblem& problem, const Kernel& kernel, bool prefetches) {
  Axes<MapArrays::kArrays> patches = patch_axes(problem);
  const int row_axis = patches.rank - 2;
  const int column_axis = patches.rank - 1;
  const Extent whole{patches.size[row_axis], patches.size[column_axis]};
  const int64_t width = std::max(size_of(kernel.in), size_of(kernel.out));
  Strides strides[MapArrays::kArrays];
  int64_t bytes = 0;
  bool direct = whole.columns * width >= kLongRowBytes;
  // If the only buffers are for a row that repeats, they are filled once, and spare a call for each row.
  bool repeats = whole.columns * width <= kPatchBytes / 2 && whole.rows >= 64;
  bool transposed = false;
  for (int array = 0; array < MapArrays::kArrays; ++array) {
    if (!problem.has(array)) continue;
    const auto [row, column] = strides[array] = {patches.stride[array][row_axis], patches.inner_stride(array)};
    bytes += std::max<int64_t>(width, sizeof(float));
    direct = direct && column == 1 && problem[array].type == kernel.type(array);
    repeats = repeats && (row == 0 || row == whole.columns);
    transposed = transposed || Strides{row, column}.transposed();
  }
  direct = direct && !repeats;
  const int64_t room = (direct ? kSpanBytes : kPatchBytes) / width;
  const int64_t columns =
      std::min(whole.columns, transposed ? std::max(kLineBytes, room / whole.rows & -kLineBytes) : room);
  const Extent patch{direct ? 1 : std::min(whole.rows, room / columns), columns};
  cut_into_blocks(patches, row_axis, patch.rows);
  cut_into_blocks(patches, column_axis, patch.columns);

  parallel_for(patches.count(), patch.rows * patch.columns * bytes, [&](int64_t begin, int64_t end) {
    Patch buffers[MapArrays::kArrays];
    Input in[MapArrays::kMaxInputs];
    Output out[MapArrays::kMaxOutputs];
    for (Cursor<MapArrays::kArrays> cursor(patches, begin); begin < end; ++begin, cursor.step()) {
      const Extent extent{std::min(patch.rows, whole.rows - cursor.index(row_axis) * patch.rows),
                          std::min(patch.columns, whole.columns - cursor.index(column_axis) * patch.columns)};
      const auto& at = cursor.offsets();
      for (int k = MapArrays::kIn; k < MapArrays::kArrays && problem.has(k); ++k)
        in[k - MapArrays::kIn] = buffers[k].read(advance(problem[k], at[k]), strides[k], extent, kernel.in);
      for (int k = 0; k < MapArrays::kIn && problem.has(k); ++k)
        out[k] = buffers[k].target(advance(problem.out[k], at[k]), strides[k], extent, kernel.out);
      kernel.function(problem.options, out, in, extent.rows * extent.columns, prefetches);
      for (int k = 0; k < MapArrays::kIn && problem.has(k); ++k)
        buffers[k].write(advance(problem.out[k], at[k]), strides[k], extent, kernel.out);
    }
  });
}

/// Every input that the kernel takes must be present.
HWY_INLINE void map(const MapProblem& problem, const Kernel& kernel) {
  const int64_t bytes = problem.axes.count() * size_of(kernel.out);
  const bool prefetches = bytes > kCachedBytes;
  bool one_span = problem.axes.rank == 1 && 4 * bytes < kParallelBytes;
  HWY_UNROLL(8)
  for (int k = 0; k < MapArrays::kArrays; ++k)
    one_span &= !problem.has(k) || (problem.axes.stride[k][0] == 1 && problem[k].type == kernel.type(k));
  if (!one_span) return map_patches(problem, kernel, prefetches);
  kernel.function(problem.options, problem.out, problem.in, problem.axes.size[0], prefetches);
}

}  // namespace eaves::cpu::EAVES_TARGET::mapping
HWY_AFTER_NAMESPACE();
