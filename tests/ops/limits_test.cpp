// Offsets, counts and sums too large for 32 bits. The arrays have no copy on the host.

#include "support/case.h"

namespace eaves::test {
namespace {

using enum DType;

/// Memory that only the target holds. On the host, its pages cost nothing until they are touched.
class Huge {
 public:
  Huge(DType type, int64_t count) : type_(type), memory_(target().allocate(count * size_of(type))) {}

  [[nodiscard]] MutableView view(const Dims& shape, const Dims& strides, int64_t first = 0) const {
    return {static_cast<void*>(memory_.get() + first * size_of(type_)), type_, shape, strides,
            target().traits.device};
  }

  void write(int64_t first, const Values& values) const {
    const int width = size_of(type_);
    Bytes bits(values.size() * width);
    for (std::size_t i = 0; i < values.size(); ++i) encode(type_, values[i], &bits[i * width]);
    target().transfer(memory_.get() + first * width, bits.data(), bits.size());
  }

  [[nodiscard]] double read(int64_t index) const {
    Bytes bits(size_of(type_));
    target().transfer(bits.data(), memory_.get() + index * size_of(type_), bits.size());
    return decode(type_, bits.data());
  }

 private:
  DType type_;
  std::shared_ptr<std::byte> memory_;
};

class Limits : public testing::Test {
 protected:
  void SetUp() override {
    if (target().traits.effort < 1) GTEST_SKIP() << "needs a full effort";
  }
};

TEST_F(Limits, RowsLieMoreThan32BitsApart) {
  constexpr int64_t kStride = int64_t{1} << 31;
  const Huge memory(f16, 2 * kStride + 3);
  for (int row = 0; row < 3; ++row) memory.write(row * kStride, counting(3, 3 * row));
  const MutableView x = memory.view({3, 3}, {kStride, 1});
  const MutableView column = memory.view({3}, {kStride});
  Case c;
  const Array ones = c.given("ones", f16, {3}, {1, 1, 1});
  const Array matrix = c.output("matrix", f16, {3, 3});
  const Array vector = c.output("vector", f16, {3});
  const Array number = c.output("number", f32, {});
  c.run([&](const Context& context) { softmax(x, matrix.out(), {}, context); });
  for (int row = 0; row < 3; ++row) c.expect(matrix.select(0, row), {0.0900306, 0.2447285, 0.6652410}, 1e-6);
  c.run([&](const Context& context) { permute(x, {1, 0}, matrix.out(), context); });
  c.expect(matrix, {0, 3, 6, 1, 4, 7, 2, 5, 8});
  c.run([&](const Context& context) { add(x, ones.in(), matrix.out(), context); });
  c.expect(matrix, counting(9, 1));
  c.run([&](const Context& context) { column_sum(x, vector.out(), {}, context); });
  c.expect(vector, {9, 12, 15});
  c.run([&](const Context& context) { gemv(x, ones.in(), vector.out(), {}, context); });
  c.expect(vector, {3, 12, 21});
  c.run([&](const Context& context) { dot(column, ones.in(), number.out(), context); });
  c.expect(number, {9});
  c.run([&](const Context& context) { nrm2(column, number.out(), context); });
  c.expect(number, {std::sqrt(45)}, 1e-6);

  const MutableView heads = memory.view({3, 1, 2}, {kStride, 0, 1});
  const Array cos = c.given("cos", f16, {3, 1}, {0, 0, 0});
  target().run([&](const Context& context) { scal(2, column, context); }, false);
  EXPECT_EQ(memory.read(2 * kStride), 12);
  const Array turned = c.output("turned", f16, {3, 1, 2});
  c.run([&](const Context& context) {
    rope(heads, std::nullopt, cos.in(), ones.split_into({3, 1}).in(), RopeLayout::thd, turned.out(),
         std::nullopt, {}, context);
  });
  c.expect(turned, {-1, 0, -4, 6, -7, 12});
}

/// Writes one value to so many elements, in rows, so that the fill is a quick copy.
void fill(const Huge& memory, DType type, int64_t count, double value) {
  constexpr int64_t kRow = 4096;
  const Huge row(type, kRow);
  row.write(0, Values(kRow, value));
  const Dims shape{count / kRow, kRow};
  target().run([&](const Context& on) { copy(row.view(shape, {0, 1}), memory.view(shape, {kRow, 1}), {}, on); },
               false);
}

TEST_F(Limits, LongSumsAreBlocked) {
  if (target().traits.emulated) GTEST_SKIP() << "too slow to emulate";
  constexpr int64_t kCount = int64_t{1} << 25;
  const Huge memory(bf16, 2 * kCount);
  fill(memory, bf16, 2 * kCount, 1);
  const MutableView ones = memory.view({kCount}, {1});
  Case c;
  const Array pair = c.output("pair", f32, {2});
  const Array number = pair.select(0, 0);
  c.run([&](const Context& context) { column_sum(memory.view({kCount, 2}, {2, 1}), pair.out(), {}, context); });
  c.expect(pair, {0x1p25, 0x1p25});
  c.run([&](const Context& context) {
    gemv(memory.view({2, kCount}, {kCount, 1}), ones, pair.out(), {}, context);
  });
  c.expect(pair, {0x1p25, 0x1p25});
  c.run([&](const Context& context) { dot(ones, memory.view({kCount}, {2}), number.out(), context); });
  c.expect(number, {0x1p25});
  c.run([&](const Context& context) { nrm2(ones, number.out(), context); });
  c.expect(number, {std::sqrt(0x1p25)}, 1e-3);
  c.run([&](const Context& context) { logsumexp(ones, number.out(), {}, context); });
  c.expect(number, {1 + std::log(0x1p25)}, 1e-5);
}

TEST_F(Limits, ConcatCountsPast31Bits) {
  if (target().traits.emulated) GTEST_SKIP() << "too slow to emulate";
  constexpr int64_t kCount = int64_t{1} << 31;
  const Huge ones(e4m3, kCount);
  const Huge tail(e4m3, 2);
  const Huge out(e4m3, kCount + 2);
  fill(ones, e4m3, kCount, 1);
  tail.write(0, {2, 3});
  const std::array<View, 2> pieces{ones.view({kCount}, {1}), tail.view({2}, {1})};
  target().run([&](const Context& context) { concat(pieces, out.view({kCount + 2}, {1}), {}, context); },
               false);
  EXPECT_EQ((Values{out.read(0), out.read(kCount - 1), out.read(kCount), out.read(kCount + 1)}),
            (Values{1, 1, 2, 3}));
}

TEST_F(Limits, TheLossTakesMoreThan32BitsOfLogits) {
  if (on_cpu() || target().traits.emulated) GTEST_SKIP() << "too slow but on a GPU";
  constexpr int64_t kColumns = 1 << 15;
  constexpr int64_t kRows = 4 * kColumns + 1;
  const Huge memory(f16, kRows * kColumns);
  fill(memory, f16, kRows * kColumns, 0);
  const MutableView logits = memory.view({kRows, kColumns}, {kColumns, 1});
  Case c;
  const Array targets = c.given("targets", i64, {kRows}, Values(kRows, kColumns - 1));
  const Array loss = c.output("loss", f32, {kRows});
  c.run([&](const Context& context) { cross_entropy(logits, targets.in(), loss.out(), {}, context); });
  c.expect(loss, Values(kRows, 10.397208), 1e-5);
  target().run(
      [&](const Context& on) { cross_entropy(logits, targets.in(), loss.out(), {.gradient = logits}, on); },
      false);
  EXPECT_EQ((Values{memory.read(kRows * kColumns - 2), memory.read(kRows * kColumns - 1)}),
            (Values{0x1p-15, -1}));
}

TEST_F(Limits, RunsPast32Bits) {
  if (on_cpu() || target().traits.emulated) GTEST_SKIP() << "too slow but on a GPU";
  constexpr int64_t kColumns = 1 << 16;
  constexpr int64_t kRows = kColumns + 1;
  constexpr int64_t kCount = kRows * kColumns;
  const Huge x(e4m3, kCount);
  const Huge y(e4m3, kCount);
  fill(x, e4m3, kCount, 0);
  fill(y, e4m3, kCount, 7);
  x.write(kCount - 2, {3, 4});
  const MutableView flat = x.view({kCount}, {1});
  const MutableView matrix = x.view({kRows, kColumns}, {kColumns, 1});
  Case c;
  const Array number = c.output("number", f32, {});
  const Array sums = c.output("sums", f32, {kColumns});
  c.run([&](const Context& context) { nrm2(flat, number.out(), context); });
  c.expect(number, {5}, 1e-6);
  c.run([&](const Context& context) { column_sum(matrix, sums.out(), {}, context); });
  c.expect(sums.slice(0, kColumns - 3, 3), {0, 3, 4});
  c.run([&](const Context& context) {
    const MutableView result = y.view({kCount}, {1});
    permute(matrix, {1, 0}, y.view({kColumns, kRows}, {kRows, 1}), context);
    add(flat, result, result, context);
    dot(result, result, number.out(), context);
  });
  c.expect(number, {3 * 3 + 3 * 3 + 8 * 8});
  EXPECT_EQ((Values{y.read(kCount - kRows - 1), y.read(kCount - 2), y.read(kCount - 1)}), (Values{3, 3, 8}));
}

}  // namespace
}  // namespace eaves::test
