#include <algorithm>
#include <array>
#include <string>

#include "core/axes.h"
#include "eaves/move.h"
#include "ops/engines.h"

namespace eaves {
namespace {

constexpr int kMaxSizes = 3;

/// How each of the last axes splits, slowest part first: a digit is that entry of `sizes`, and * is the rest.
using Splits = std::array<std::string_view, 3>;

/// The digits trade places between the two sides; the rest of an axis stays in that axis.
struct Layout {
  std::string_view name;
  int sizes;
  Splits logical;
  Splits permuted;
};

constexpr std::array<Layout, 6> kLayouts{{
    {.name = "0213_row", .sizes = 2, .logical = {"*0", "1*"}, .permuted = {"*1", "0*"}},
    {.name = "0213_column", .sizes = 2, .logical = {"0*", "*1"}, .permuted = {"1*", "*0"}},
    {.name = "20314_row", .sizes = 3, .logical = {"*0", "12*"}, .permuted = {"1*", "20*"}},
    {.name = "02413_column", .sizes = 3, .logical = {"0*", "*21"}, .permuted = {"1*", "20*"}},
    {.name = "bmm0213_row", .sizes = 1, .logical = {"*0", "*", "*"}, .permuted = {"*", "*", "0*"}},
    {.name = "bmm0321_column", .sizes = 1, .logical = {"*0", "*", "*"}, .permuted = {"*", "0*", "*"}},
}};

[[noreturn]] void refuse(std::string_view argument, std::string_view expected, std::string_view got) {
  throw ValueError(complaint("permute_matrix", argument, expected, got));
}

const Layout& find_layout(std::string_view name) {
  for (const Layout& layout : kLayouts) {
    if (layout.name == name) return layout;
  }
  std::string names;
  for (const Layout& layout : kLayouts) names += text(names.empty() ? "\"" : ", \"", layout.name, "\"");
  refuse("layout", "be one of " + names, text("\"", name, "\""));
}

/// A layout applied to one shape. Its parts are the entries of `sizes`, then the rest of each split axis.
class Rearrangement {
 public:
  Rearrangement(const Dims& shape, std::string_view name, const Dims& sizes, bool inverse) : result_(shape) {
    const Layout& layout = find_layout(name);
    from_ = inverse ? layout.permuted : layout.logical;
    to_ = inverse ? layout.logical : layout.permuted;
    if (sizes.size() != layout.sizes || std::ranges::min(sizes) < 1) {
      refuse("sizes", text("be ", layout.sizes, " positive integers for layout \"", name, "\""), text(sizes));
    }
    const bool is_stack = !from_.back().empty();
    batch_axes_ = shape.size() - (is_stack ? 3 : 2);
    if (batch_axes_ < 0 || (is_stack && batch_axes_ > 0)) {
      refuse("x", is_stack ? "have 3 axes" : "have at least 2 axes", text("shape ", shape));
    }
    part_size_.fill(1);
    std::ranges::copy(sizes, part_size_.begin());
    for (int split = 0; batch_axes_ + split < shape.size(); ++split) {
      const int axis = batch_axes_ + split;
      const int64_t divisor = product(from_, split, sizes);
      if (shape[axis] % divisor != 0) {
        refuse("sizes", text("divide x of shape ", shape),
               text(sizes, ", for which axis ", axis, " must be a multiple of ", divisor));
      }
      part_size_[kMaxSizes + split] = shape[axis] / divisor;
      result_[axis] = product(to_, split, sizes);
    }
  }

  [[nodiscard]] const Dims& result_shape() const { return result_; }

  void add_axes(Axes<2>& axes, const Argument& x, const Argument& out) const {
    for (int axis = 0; axis < batch_axes_; ++axis)
      add_axis(axes, x.size(axis), {out.stride(axis), x.stride(axis)});
    const PerPart x_strides = part_strides(from_, x);
    const PerPart out_strides = part_strides(to_, out);
    for (std::size_t part = 0; part < part_size_.size(); ++part) {
      add_axis(axes, part_size_[part], {out_strides[part], x_strides[part]});
    }
  }

 private:
  using PerPart = std::array<int64_t, kMaxSizes + std::tuple_size_v<Splits>>;

  static int part_of(char symbol, int split) { return symbol == '*' ? kMaxSizes + split : symbol - '0'; }

  [[nodiscard]] int64_t product(const Splits& splits, int split, const Dims& sizes) const {
    int64_t size = 1;
    for (const char symbol : splits[split]) {
      if (__builtin_mul_overflow(size, part_size_[part_of(symbol, split)], &size)) {
        refuse("sizes", "give axes that fit in 64 bits", text(sizes));
      }
    }
    return size;
  }

  [[nodiscard]] PerPart part_strides(const Splits& splits, const Argument& array) const {
    PerPart strides{};
    for (int split = 0; batch_axes_ + split < array.rank(); ++split) {
      int64_t stride = array.stride(batch_axes_ + split);
      for (const char symbol : splits[split] | std::views::reverse) {
        strides[part_of(symbol, split)] = stride;
        stride *= part_size_[part_of(symbol, split)];
      }
    }
    return strides;
  }

  Splits from_;
  Splits to_;
  int batch_axes_ = 0;
  PerPart part_size_{};
  Dims result_;
};

}  // namespace

Dims permute_matrix_shape(const Dims& shape, std::string_view layout, const Dims& sizes,
                          const PermuteMatrixOptions& options) {
  return Rearrangement(shape, layout, sizes, options.inverse).result_shape();
}

void permute_matrix(const View& x, std::string_view layout, const Dims& sizes, const MutableView& out,
                    const PermuteMatrixOptions& options, const Context& context) {
  const Call call("permute_matrix", x.device(), context);
  const Argument source = call.input("x", x);
  const Target result = call.output("out", out);
  const Rearrangement rearrangement(x.shape(), layout, sizes, options.inverse);
  require_movable(result, x.dtype());
  result.require_shape(rearrangement.result_shape());
  result.require_apart(source);
  if (result.empty()) return;
  MoveProblem problem;
  problem.in = x.data();
  problem.out = out.data();
  problem.width = source.width();
  rearrangement.add_axes(problem.axes, source, result);
  run_move(call, problem);
}

}  // namespace eaves
