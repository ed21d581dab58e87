// Elementwise operations. Long dense rows are mapped where they lie. Anything else goes in patches of
// several rows, where each array that is not dense over the patch passes through a buffer.

#include "problem/map.h"

#include "cpu/engine/grid.h"
#include "cpu/parallel.h"
#include "cpu/simd/exp.h"

HWY_BEFORE_NAMESPACE();
namespace eaves::cpu::EAVES_TARGET {
namespace {

constexpr int64_t kPatchBytes = 4096;
/// Rows this long pay for a call each.
constexpr int64_t kLongRowBytes = 512;
/// Dense spans are handed to threads in pieces of this size.
constexpr int64_t kSpanBytes = 16 << 10;

/// The kernel for dense spans, and its settings.
struct Mapping {
  void (*function)(const Mapping& self, void* out, const void* a, const void* b, int64_t count);
  double alpha;
  bool prefetches;

  void operator()(void* out, const void* a, const void* b, int64_t count) const {
    function(*this, out, a, b, count);
  }
};

template <MapOp Op, class C, class T, class Lanes>
HWY_INLINE HWY_FLATTEN Vec<C> evaluate(Vec<C> alpha, const T* a, const T* b, int64_t i, Lanes lanes) {
  const Vec<C> x = load<C>(a + i, lanes);
  if constexpr (Op == MapOp::scale) {
    return hn::Mul(alpha, x);
  } else if constexpr (Op == MapOp::swiglu) {
    const Vec<C> small = exp(hn::Neg(hn::Abs(x)));
    const Vec<C> numerator = hn::IfThenElse(hn::Lt(x, splat<C>(0)), hn::Mul(x, small), x);
    return hn::Mul(hn::Div(numerator, hn::Add(small, splat<C>(1))), load<C>(b + i, lanes));
  } else {
    return hn::MulAdd(alpha, x, load<C>(b + i, lanes));
  }
}

/// `add` is `axpy` with alpha 1.
template <MapOp Op, class T, class Out = T>
HWY_FLATTEN void map_span(const Mapping& kernel, void* out_data, const void* a_data, const void* b_data,
                          int64_t count) {
  using C = std::common_type_t<Compute<T>, Compute<Out>>;
  auto* out = static_cast<Out*>(out_data);
  const auto* a = static_cast<const T*>(a_data);
  const auto* b = static_cast<const T*>(b_data);
  const Vec<C> alpha = splat(static_cast<C>(kernel.alpha));
  const auto map = [&](int64_t i, auto lanes) {
    store(evaluate<Op, C>(alpha, a, b, i, lanes), out + i, lanes);
  };

  int64_t i = 0;
  if constexpr (std::is_same_v<T, C> && std::is_same_v<Out, C> && Op != MapOp::swiglu) {
    // So little arithmetic waits on stores, which cost double across two cache lines.
    i = std::min(count, lanes_to_boundary<C>(out));
    if (i > 0) map(0, Part{static_cast<std::size_t>(i)});
    const int64_t unrolled_end = kernel.prefetches ? 0 : count - 4 * kLanes<C> + 1;
    for (; i < unrolled_end; i += 4 * kLanes<C>) {
      Vec<C> results[4];
      HWY_UNROLL(4)
      for (int k = 0; k < 4; ++k) results[k] = evaluate<Op, C>(alpha, a, b, i + k * kLanes<C>, Whole{});
      HWY_UNROLL(4)
      for (int k = 0; k < 4; ++k) store(results[k], out + i + k * kLanes<C>);
    }
  }
  for_each_vector<C>(count - i, [&](int64_t j, auto lanes) {
    prefetch(a + i + j);
    if constexpr (Op != MapOp::scale) prefetch(b + i + j);
    prefetch(out + i + j);
    map(i + j, lanes);
  });
}

Mapping choose_kernel(const MapProblem& problem) {
  const bool wide = compute_type(problem.a.type, problem.out.type) == DType::f64;
  Mapping kernel{nullptr, 1, problem.axes.count() * size_of(problem.out.type) > kCachedBytes};
  if (problem.op == MapOp::scale || problem.op == MapOp::axpy) {
    kernel.alpha = wide ? value_of<double>(problem.alpha) : value_of<float>(problem.alpha);
  }
  if (problem.op == MapOp::swiglu) {
    with_float(problem.a.type,
               [&]<class T>(std::type_identity<T>) { kernel.function = map_span<MapOp::swiglu, T>; });
  } else {
    with_any_float(problem.a.type, [&]<class T>(std::type_identity<T>) {
      kernel.function = problem.op != MapOp::scale
                            ? map_span<MapOp::axpy, T>
                            : with_any_float(problem.out.type, []<class Out>(std::type_identity<Out>) {
                                return &map_span<MapOp::scale, T, Out>;
                              });
    });
  }
  return kernel;
}

bool is_dense(Strides strides, Extent extent) {
  return strides.column == 1 && (extent.rows == 1 || strides.row == extent.columns);
}

/// One input's patches. A patch that repeats, as a bias does, is gathered once.
class Gatherer {
 public:
  Gatherer(Input array, Strides strides) : array_(array), strides_(strides) {}

  const void* operator()(int64_t offset, Extent extent) {
    if (array_.data == nullptr) return nullptr;
    const void* source = advance(array_, offset).data;
    if (is_dense(strides_, extent)) return source;
    if (source != held_ || extent.columns != held_extent_.columns || extent.rows > held_extent_.rows) {
      copy_grid(buffer_, {extent.columns, 1}, source, strides_, extent, size_of(array_.type));
      held_ = source;
      held_extent_ = extent;
    }
    return buffer_;
  }

 private:
  alignas(kLineBytes) std::byte buffer_[kPatchBytes];
  Input array_;
  Strides strides_;
  const void* held_ = nullptr;
  Extent held_extent_{};
};

Extent choose_patch(const Strides (&strides)[3], Extent whole, int arrays, int64_t width) {
  bool unit = true;
  bool transposed = false;
  for (int array = 0; array < arrays; ++array) {
    unit = unit && strides[array].column == 1;
    transposed = transposed ||
                 (strides[array].row != 0 && std::abs(strides[array].row) < std::abs(strides[array].column));
  }
  if (unit && whole.columns * width >= kLongRowBytes) return {1, std::min(whole.columns, kSpanBytes / width)};
  const int64_t room = kPatchBytes / width;
  const int64_t columns = std::min(whole.columns, transposed ? std::max(kLineBytes, room / whole.rows) : room);
  return {std::min(whole.rows, room / columns), columns};
}

HWY_NOINLINE void map_patches(const MapProblem& problem, const Mapping& kernel) {
  Axes<3> patches = problem.axes;
  if (patches.rank == 1) {
    patches.rank = 0;
    push_axis(patches, 1, {0, 0, 0});
    push_axis(patches, problem.axes.size[0], strides_of(problem.axes, 0));
  }
  const int row_axis = patches.rank - 2;
  const int column_axis = patches.rank - 1;
  const Extent whole{patches.size[row_axis], patches.size[column_axis]};
  Strides strides[3];
  for (int array = 0; array < 3; ++array) {
    strides[array] = {patches.stride[array][row_axis], patches.stride[array][column_axis]};
  }
  const int arrays = problem.b.data != nullptr ? 3 : 2;
  const int64_t width = std::max(size_of(problem.a.type), size_of(problem.out.type));
  const Extent patch = choose_patch(strides, whole, arrays, width);
  cut_into_blocks(patches, row_axis, patch.rows);
  cut_into_blocks(patches, column_axis, patch.columns);

  parallel_for(patches.count(), patch.rows * patch.columns * width * arrays, [&](int64_t begin, int64_t end) {
    Gatherer a(problem.a, strides[MapProblem::kA]);
    Gatherer b(problem.b, strides[MapProblem::kB]);
    alignas(kLineBytes) std::byte results[kPatchBytes];
    for (Cursor<3> cursor(patches, begin); begin < end; ++begin, cursor.step()) {
      const Extent extent{std::min(patch.rows, whole.rows - cursor.index(row_axis) * patch.rows),
                          std::min(patch.columns, whole.columns - cursor.index(column_axis) * patch.columns)};
      const auto& offsets = cursor.offsets();
      void* out = advance(problem.out, offsets[MapProblem::kOut]).data;
      const bool dense = is_dense(strides[MapProblem::kOut], extent);
      kernel(dense ? out : results, a(offsets[MapProblem::kA], extent), b(offsets[MapProblem::kB], extent),
             extent.rows * extent.columns);
      if (!dense)
        copy_grid(out, strides[MapProblem::kOut], results, {extent.columns, 1}, extent,
                  size_of(problem.out.type));
    }
  });
}

HWY_NOINLINE void map_flat(const MapProblem& problem, const Mapping& kernel) {
  const int64_t count = problem.axes.size[0];
  constexpr int64_t kPiece = 2048;
  const int64_t bytes = std::max(4, size_of(problem.a.type)) * (problem.b.data != nullptr ? 3 : 2);
  parallel_for(divide_up(count, kPiece), kPiece * bytes, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kPiece;
    kernel(advance(problem.out, first).data, advance(problem.a, first).data,
           problem.b.data != nullptr ? advance(problem.b, first).data : nullptr,
           std::min(count, end * kPiece) - first);
  });
}

}  // namespace

HWY_FLATTEN void run(const MapProblem& problem) {
  const Mapping kernel = choose_kernel(problem);
  if (problem.op == MapOp::axpy && kernel.alpha == 0) return;
  const Axes<3>& axes = problem.axes;
  const bool flat = axes.rank == 1 && axes.stride[MapProblem::kOut][0] == 1 &&
                    axes.stride[MapProblem::kA][0] == 1 &&
                    (problem.b.data == nullptr || axes.stride[MapProblem::kB][0] == 1);
  if (!flat) {
    map_patches(problem, kernel);
  } else if (kernel.prefetches) {
    map_flat(problem, kernel);
  } else {
    kernel(problem.out.data, problem.a.data, problem.b.data, axes.size[0]);
  }
}

}  // namespace eaves::cpu::EAVES_TARGET
HWY_AFTER_NAMESPACE();
