#include <new>

#include "support/case.h"

namespace eaves::test {
namespace {

using enum DType;

/// Hands out parts of one block, since nothing can be allocated while a graph is captured.
class Arena : public Allocator {
 public:
  explicit Arena(std::size_t capacity) : capacity_(capacity), memory_(target().allocate(capacity)) {}

  void* allocate(std::size_t bytes, Device /*device*/, CUstream_st* /*stream*/) override {
    if (bytes > capacity_ - used) throw std::bad_alloc();
    ++live;
    return memory_.get() + std::exchange(used, std::min(capacity_, used + (bytes + 15) / 16 * 16));
  }
  void deallocate(void* /*memory*/, Device /*device*/, CUstream_st* /*stream*/) noexcept override { --live; }

  std::size_t used = 0;
  int live = 0;

 private:
  std::size_t capacity_;
  std::shared_ptr<std::byte> memory_;
};

void run_with(Arena& arena, const Work& work) {
  target().run([&](const Context& context) { work({.stream = context.stream, .allocator = &arena}); }, false);
}

TEST(Scratch, StaysUnderTwoPercentOfALargeInput) {
  if (on_cpu() || target().traits.effort < 1) GTEST_SKIP() << "needs a GPU and a full effort";
  const int64_t count = target().traits.emulated ? 1 << 20 : 1 << 26;
  const std::shared_ptr<std::byte> memory = target().allocate(2 * count * sizeof(eaves::bf16));
  const auto view = [&](int half, const Dims& shape) {
    return MutableView(reinterpret_cast<eaves::bf16*>(memory.get()) + half * count, shape, Device::cuda());
  };
  for (const int64_t columns : {int64_t{32}, int64_t{4096}, count / 2}) {
    SCOPED_TRACE(columns);
    const int64_t rows = count / columns;
    const MutableView x = view(0, {rows, columns});
    Arena none(0);
    EXPECT_NO_THROW(
        run_with(none, [&](const Context& on) { permute(x, {1, 0}, view(1, {columns, rows}), on); }));
    for (const Work& work : {Work([&](const Context& on) { column_sum(x, view(1, {columns}), {}, on); }),
                             Work([&](const Context& on) { softmax(x, view(1, x.shape()), {}, on); })}) {
      Arena arena(count * sizeof(eaves::bf16) / 50);
      EXPECT_NO_THROW(run_with(arena, work));
      EXPECT_EQ(arena.live, 0);
    }
  }
}

TEST(Scratch, ANormsBackwardPassCopiesOneTransposedArrayIntoItsResult) {
  if (on_cpu()) GTEST_SKIP() << "needs a GPU";
  Case c;
  const Array x = c.input("x", f32, {40, 64});
  const Array dy = c.input("dy transposed", f32, {64, 40}).axis_last(0);
  const Array dx = c.output("dx", f32, x.shape());
  Arena none(0);
  EXPECT_NO_THROW(
      run_with(none, [&](const Context& on) { rms_norm_backward(dy.in(), x.in(), {}, dx.out(), {}, {}, on); }));
}

TEST(Scratch, AFailedAllocationLeavesTheNextCallWorking) {
  if (on_cpu()) GTEST_SKIP() << "needs a GPU";
  const int64_t count = target().traits.emulated ? 1 << 20 : 1 << 22;
  Case c;
  const Array x = c.input("x", f32, {count});
  const Array out = c.output("out", f32, {});
  x.fill(1);
  const Work work = [&](const Context& context) { dot(x.in(), x.in(), out.out(), context); };
  Arena none(0);
  EXPECT_THROW(run_with(none, work), std::bad_alloc);
  c.run(work);
  c.expect(out, {static_cast<double>(count)});
}

}  // namespace
}  // namespace eaves::test
