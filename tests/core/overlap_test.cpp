#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "eaves/eaves.h"

namespace eaves {
namespace {

using std::int64_t;

/// The address of every byte of every element, in the order of the indices.
std::vector<const std::byte*> bytes_of(const View& view) {
  std::vector<const std::byte*> bytes(size_of(view.dtype()));
  std::iota(bytes.begin(), bytes.end(), static_cast<const std::byte*>(view.data()));
  for (int axis = 0; axis < view.rank(); ++axis) {
    std::vector<const std::byte*> more;
    for (int64_t i = 0; i < view.shape()[axis]; ++i) {
      for (const std::byte* byte : bytes)
        more.push_back(byte + (i * view.strides()[axis] * size_of(view.dtype())));
    }
    bytes = std::move(more);
  }
  return bytes;
}

bool must_refuse(const View& x, const View& out) {
  const auto read = bytes_of(x);
  const auto written = bytes_of(out);
  const std::set distinct(written.begin(), written.end());
  if (distinct.size() < written.size()) return true;
  return read != written &&
         std::ranges::any_of(read, [&](const std::byte* byte) { return distinct.contains(byte); });
}

template <class Body>
std::string refusal_of(Body body) {
  try {
    body();
  } catch (const ValueError& error) {
    return error.what();
  }
  return {};
}

TEST(Overlap, IsRefusedExactlyWhenAByteIsShared) {
  constexpr int kCases = 20000;
  std::mt19937 engine(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(engine); };
  std::vector<float> memory(1024);
  int refusals = 0;
  for (int index = 0; index < kCases; ++index) {
    Dims shape;
    for (int axes = between(0, 4); axes > 0; --axes) shape.push_back(between(1, 3));
    const auto draw = [&] {
      const DType type = std::array{DType::e4m3, DType::f16, DType::f32}[between(0, 2)];
      Dims strides = shape;
      for (int axis = 0; axis < shape.size(); ++axis) strides[axis] = between(-20, 20);
      void* const data = reinterpret_cast<std::byte*>(&memory[512]) + (int64_t{between(0, 12)} * size_of(type));
      return MutableView(data, type, shape, strides);
    };
    const MutableView x = draw();
    const MutableView out = draw();
    const std::string refusal = refusal_of([&] { copy(x, out); });
    ASSERT_EQ(!refusal.empty(), must_refuse(x, out)) << "case " << index << ": " << refusal;
    refusals += refusal.empty() ? 0 : 1;
  }
  EXPECT_GT(refusals, kCases / 10);
  EXPECT_LT(refusals, kCases - (kCases / 10));
}

TEST(Overlap, LongInterleavedVectorsAreToldApart) {
  constexpr int64_t kCount = 1 << 20;
  std::vector<std::uint8_t> memory(6 * kCount);
  const View even(memory.data(), {kCount}, {4});
  EXPECT_EQ(refusal_of([&] { copy(even, {memory.data() + 1, {kCount}, {6}}); }), "");
  EXPECT_EQ(refusal_of([&] { copy(even, {memory.data() + 2, {kCount}, {6}}); }),
            "copy: out must either be exactly or not overlap x, got memory that overlaps");
}

TEST(Overlap, ASearchThatRunsOutRefuses) {
  // Any fifteen of these strides fall short of the gap and any sixteen pass it, which only trying them shows.
  // The addresses are made up: alpha's wrong type stops the call if the overlap does not.
  constexpr int64_t kStep = int64_t{1} << 30;
  Dims shape;
  Dims x_strides;
  Dims out_strides;
  for (int axis = 0; axis < kMaxRank; ++axis) {
    shape.push_back(2);
    x_strides.push_back(kStep + (int64_t{3} << axis));
    out_strides.push_back(-(kStep + (int64_t{5} << axis)));
  }
  const auto at = [](int64_t address) { return std::bit_cast<e4m3*>(address); };
  const View x(at(kStep), shape, x_strides);
  const MutableView out(at((16 * kStep) + (kStep / 2)), shape, out_strides);
  const int alpha = 1;
  EXPECT_NE(refusal_of([&] { copy(x, out, {.alpha = View(&alpha, Dims{})}); }).find("too tangled"),
            std::string::npos);
}

TEST(Overlap, FinalizeWritesOnlyIntoTileZero) {
  std::array<float, 2> peak{1, 3};
  std::array<float, 2> total{2, 4};
  const auto into = [&](float& out_peak, float& out_inverse) {
    return refusal_of([&] {
      softmax_finalize({peak.data(), {2, 1}}, {total.data(), {2, 1}}, {&out_peak, {1}}, {&out_inverse, {1}});
    });
  };
  EXPECT_NE(into(peak[1], total[0]), "");
  EXPECT_NE(into(total[0], peak[0]), "");
  EXPECT_EQ(into(peak[0], total[0]), "");
  EXPECT_EQ(peak[0], 3);
  EXPECT_NEAR(total[0], 0.23415527, 1e-7);
}

TEST(Overlap, MergeWritesIntoAWholePartOnly) {
  std::array<float, 4> values{1, 0, 0, 1};
  std::array<float, 2> lse{1, 3};
  const auto into = [&](float& value) {
    return refusal_of(
        [&] { merge_attention({values.data(), {2, 2}}, lse, {&value, {2}}, {&lse[1], Dims{}}, {.base = 2}); });
  };
  EXPECT_NE(into(values[1]), "");
  EXPECT_EQ(into(values[2]), "");
  EXPECT_NEAR(values[2], 0.2, 1e-6);
  EXPECT_NEAR(values[3], 0.8, 1e-6);
}

}  // namespace
}  // namespace eaves
