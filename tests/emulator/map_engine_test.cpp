// The map engine with as many inputs and outputs as it takes.

#include "core/axes.h"
#include "cuda/engine/map/map.cuh"
#include "support/case.h"

namespace eaves::cuda {
namespace {

struct SumAndDifference : Arithmetic<float, 3, 2> {
  EAVES_DEVICE Results operator()(const Operands& in) const { return {in[0] + in[1], in[0] - in[2]}; }
};

void run_sum_and_difference(const std::array<View, 3>& in, const std::array<MutableView, 2>& out) {
  MapArrays arrays;
  for (int axis = 0; axis < out[0].rank(); ++axis) {
    const auto stride = [&](const auto& view) { return view.strides()[axis]; };
    push_axis(arrays.axes, out[0].shape()[axis],
              {stride(out[0]), stride(out[1]), stride(in[0]), stride(in[1]), stride(in[2])});
  }
  const auto start = flip_axes(arrays.axes, MapArrays::kOut);
  collapse(arrays.axes, MapArrays::kOut);
  for (int i = 0; i < 2; ++i) arrays.out[i] = {advanced(out[i].data(), 2 * start[i]), DType::f16};
  for (int i = 0; i < 3; ++i)
    arrays.in[i] = {advanced(in[i].data(), 2 * start[MapArrays::kIn + i]), DType::f16};
  map<f16>(SumAndDifference{}, arrays, Queue(Device::cuda(), {}));
}

TEST(MapEngine, TakesThreeInputsAndTwoOutputsInAnyLayout) {
  test::for_cases(100, [](test::Case& c) {
    const test::Shape shape{1 + c.extent(3), 1 + c.extent(60), c.pick({1 + c.extent(100), 8 * c.extent(12)})};
    const auto input = [&](const std::string& name) {
      return c.input(name, DType::f16, c.chance(0.2) ? c.shrunk(shape) : shape).broadcast_to(shape);
    };
    const std::array in{input("a"), input("b"), input("c")};
    const std::array out{c.output("sum", DType::f16, shape), c.output("difference", DType::f16, shape)};
    c.run([&](const Context& /*context*/) {
      run_sum_and_difference({in[0].in(), in[1].in(), in[2].in()}, {out[0].out(), out[1].out()});
    });
    for (const int k : {0, 1}) {
      test::Values expected = in[0].values();
      std::ranges::transform(expected, in[1 + k].values(), expected.begin(),
                             [&](double a, double b) { return static_cast<float>(k == 0 ? a + b : a - b); });
      c.expect(out[k], expected);
    }
  });
}

}  // namespace
}  // namespace eaves::cuda
