#include <dlpack/dlpack.h>
#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

#include "eaves/eaves.h"

namespace eaves {
namespace {

using std::int64_t;

/// The interface of a column-major 2 by 3 std::mdspan.
struct Mdspan {
  float* data;
  [[nodiscard]] float* data_handle() const { return data; }
  static std::size_t rank() { return 2; }
  static std::size_t extent(std::size_t axis) { return axis + 2; }
  static std::size_t stride(std::size_t axis) { return axis + 1; }
};

TEST(View, TakesPointersRangesAndMdspans) {
  std::vector<float> values(6);
  const View matrix(values.data(), {2, 3});
  EXPECT_EQ(matrix.dtype(), DType::f32);
  EXPECT_EQ(matrix.strides(), (Dims{3, 1}));
  EXPECT_EQ(matrix.size(), 6);
  EXPECT_EQ(matrix.transposed().shape(), (Dims{3, 2}));
  EXPECT_EQ(matrix.transposed().strides(), (Dims{1, 3}));
  EXPECT_EQ(View(values).shape(), Dims{6});
  EXPECT_EQ(View(Mdspan{values.data()}).shape(), (Dims{2, 3}));
  EXPECT_EQ(View(Mdspan{values.data()}).strides(), (Dims{1, 2}));
  EXPECT_EQ(View(nullptr, DType::f32, {0, 3}).size(), 0);
}

TEST(View, RefusesWhatCannotBeAnArray) {
  constexpr int64_t kHuge = int64_t{1} << 40;
  std::array<float, 2> values{};
  const float* const data = values.data();
  EXPECT_THROW(View(data, {-1}), ValueError);
  EXPECT_THROW(View(data, {2, 2}, Dims{1}), ValueError);
  EXPECT_THROW(View(data, {kHuge, kHuge}, {0, 0}), ValueError);
  EXPECT_THROW(View(data, {kHuge}, Dims{kHuge}), ValueError);
  EXPECT_THROW(View(data, {2}, Dims{std::numeric_limits<int64_t>::min()}), ValueError);
  EXPECT_THROW(View(nullptr, DType::f32, {1}), ValueError);
  EXPECT_THROW(View(reinterpret_cast<const std::byte*>(data) + 2, DType::f32, {1}), ValueError);
  EXPECT_THROW(Dims(std::vector<int64_t>(kMaxRank + 1, 1)), ValueError);
  EXPECT_THROW(static_cast<void>(View(values).transposed()), ValueError);
  EXPECT_THROW(Scalar(View(data, {2})), ValueError);
}

class Dlpack : public testing::Test {
 protected:
  std::array<float, 3> values{1, 2, 3};
  int64_t size = 3;
  DLTensor tensor{.data = values.data(),
                  .device = {.device_type = kDLCPU, .device_id = 0},
                  .ndim = 1,
                  .dtype = {.code = kDLFloat, .bits = 32, .lanes = 1},
                  .shape = &size,
                  .strides = nullptr,
                  .byte_offset = 0};
};

TEST_F(Dlpack, NoStridesMeanContiguous) { EXPECT_EQ(View(tensor).strides(), Dims{1}); }

TEST_F(Dlpack, ANegativeStrideMayArriveUnsigned) {
  tensor.byte_offset = 2 * sizeof(float);
  for (int64_t stride : {int64_t{-1}, (int64_t{1} << 62) - 1}) {
    tensor.strides = &stride;
    float product = 0;
    dot(tensor, std::array<float, 3>{10, 20, 30}, {&product, Dims{}});
    EXPECT_EQ(product, 100);
  }
}

TEST_F(Dlpack, OtherTypesAreOpaqueUnlessNarrowerThanAByte) {
  tensor.dtype = {.code = kDLComplex, .bits = 128, .lanes = 1};
  EXPECT_EQ(View(tensor).dtype(), DType::bytes16);
  tensor.dtype = {.code = kDLUInt, .bits = 32, .lanes = 1};
  EXPECT_EQ(View(tensor).dtype(), DType::bytes4);
  tensor.dtype = {.code = kDLFloat4_e2m1fn, .bits = 4, .lanes = 1};
  EXPECT_THROW(View{tensor}, TypeError);
}

TEST_F(Dlpack, DevicesAreTheCpuOrCuda) {
  tensor.device = {.device_type = kDLCUDAHost, .device_id = 0};
  EXPECT_EQ(View(tensor).device(), Device::cpu());
  tensor.device = {.device_type = kDLCUDA, .device_id = 1};
  EXPECT_EQ(View(tensor).device(), Device::cuda(1));
  tensor.device = {.device_type = kDLMetal, .device_id = 0};
  EXPECT_THROW(View{tensor}, ValueError);
}

TEST(View, OpaqueElementsMoveAtAnyAlignment) {
  constexpr int kWidth = 16;
  alignas(kWidth) std::array<std::uint8_t, std::size_t{7} * kWidth> in{};
  alignas(kWidth) std::array<std::uint8_t, std::size_t{7} * kWidth> out{};
  std::iota(in.begin(), in.end(), 0);
  for (const int offset : {1, 2, 4, 8}) {
    permute({&in[offset], DType::bytes16, {2, 3}}, {1, 0}, {out.data(), DType::bytes16, {3, 2}});
    for (int byte = 0; byte < 6 * kWidth; ++byte) {
      const int element = byte / kWidth;
      ASSERT_EQ(out[byte], offset + (((element % 2 * 3) + (element / 2)) * kWidth) + (byte % kWidth));
    }
  }
}

}  // namespace
}  // namespace eaves
