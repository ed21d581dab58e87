#include <algorithm>

#include "support/scores.h"
#include "support/sums.h"

namespace eaves::test {
namespace {

using enum DType;

Work multiplying(const Array& a, const Array& b, const Array& out, const MatmulSoftmaxOptions& options = {}) {
  return [=](const Context& context) { matmul_softmax(a.in(), b.in(), out.out(), options, context); };
}

void check(Case& c, const Array& a, const Array& b, const Array& out, const Masking& masking) {
  const DType type = out.type();
  const Shape& shape = out.shape();
  const Shape batch = without(without(shape, -1), -1);
  const int64_t m = out.size(-2);
  const int64_t n = out.size(-1);
  const int64_t k = a.size(-1);
  const Values rows = a.broadcast_to(joined(batch, {m, k})).values();
  const Values columns = b.broadcast_to(joined(batch, {k, n})).axis_last(-2).values();
  Values products(out.size());
  double magnitude = 0;
  for (int64_t i = 0; i < std::ssize(products); ++i) {
    const Sum sum =
        Sum::of_products(rows.data() + i / n * k, columns.data() + (i / (m * n) * n + i % n) * k, k);
    products[i] = sum.value();
    magnitude = std::max(magnitude, sum.magnitude());
  }
  c.run(multiplying(a, b, out,
                    {.scale = masking.scale,
                     .mask = in(masking.mask),
                     .causal = masking.causal,
                     .lengths = in(masking.lengths)}));
  const double score_error = 4 * epsilon(compute_type(type)) * magnitude * std::abs(masking.scale);
  c.expect_within(out, softmax_reference(Form::softmax, masking.apply(products, shape, out.rank() - 1),
                                         out.size() / n, compute_type(type), score_error));
}

TEST(MatmulSoftmax, MatchesTheReference) {
  for_cases(300, [](Case& c) {
    const DType type = c.pick({f16, f16, bf16, bf16, f32, f64});
    const int64_t k = c.chance(0.6) ? c.pick({16, 32, 64, 64, 80, 96, 128, 128, 192, 256}) : c.extent(320) - 1;
    const Shape batch = c.chance(0.5) ? Shape{} : c.shape(c.pick({1, 2, 3}), 6);
    const int64_t elements = c.budget() * 32 / (k + 32) / std::max<int64_t>(count_of(batch), 1) + 64;
    const int64_t m = c.chance(0.5) ? c.extent_near(std::llround(std::sqrt(elements))) : c.extent(elements / 8);
    const int64_t n = c.extent_near(std::min(elements / m, 2 * c.budget() / (k + 1) + 300));
    const bool a_is_whole = c.chance(0.7);
    const Array a = c.input("a", type, joined(a_is_whole ? batch : c.shrunk(batch), {m, k}));
    const Shape b_batch = a_is_whole && c.chance(0.5) ? c.shrunk(batch) : batch;
    const Array b = c.chance(0.65) ? c.input("b transposed", type, joined(b_batch, {n, k})).axis_last(-2)
                                   : c.input("b", type, joined(b_batch, {k, n}));
    const Shape shape = joined(batch, {m, n});
    const Array out = c.output("out", type, shape);
    const Masking masking = Masking::draw(c, shape, out.rank() - 1, type, compute_type(type));
    c.fill_normal(a, c.pick({0.25, 1.0}));
    for (const Array& factor : {a, b}) {
      if (factor.size() > 0 && c.chance(0.08)) c.some_stretch(c.some_line(factor, -1)).select(0, 0).fill(kNan);
    }

    check(c, a, b, out, masking);
  });
}

TEST(MatmulSoftmax, MatchesTheReferenceOnQueriesAndKeys) {
  for_cases(60, [](Case& c) {
    const DType type = c.pick({f16, bf16});
    const int64_t k = c.pick({40, 64, 104, 128, 136, 256});
    const int64_t m = c.pick({3, 70, 130});
    const int64_t n = 8 * c.extent(48);
    const Array a = c.input("a", type, {m, k});
    const Array b = c.input("b transposed", type, {n, k}).axis_last(-2);
    const Array out = c.output("out", type, {m, n});
    Masking masking = Masking::draw(c, {m, n}, 1, type, f32);
    if (c.chance(0.5)) masking.mask = c.input("whole mask", c.pick({boolean, type, f32}), {m, n});
    c.fill_normal(a, 0.25);
    check(c, a, b, out, masking);
  });
}

TEST(MatmulSoftmax, KeepsScoresThatSixteenBitsCannotHold) {
  for (const DType type : {f16, bf16}) {
    Case c;
    const Array a = c.given("a", type, {1, 2}, {256, 1});
    const Array b = c.given("b", type, {2, 2}, {256, 256, 0, 1});
    const Array out = c.output("out", type, {1, 2});
    c.run(multiplying(a, b, out));
    c.expect(out, {0.2689414, 0.7310586}, 1e-6);
  }
}

TEST(MatmulSoftmax, RefusesBadArguments) {
  Case c;
  const Array a = c.in_out("a", f16, {2, 4, 4});
  const Array out = c.output("out", f16, {2, 4, 4});
  c.expect_refusal("matmul_softmax: b ", multiplying(a, a.slice(1, 0, 3), out));
  c.expect_refusal("matmul_softmax: b ", multiplying(a, c.input("b", f16, {3, 4, 4}), out));
  c.expect_refusal<TypeError>("matmul_softmax: b ", multiplying(a, c.input("b", bf16, {4, 4}), out));
  c.expect_refusal("matmul_softmax: out ", multiplying(a, a, a));
  c.expect_refusal("matmul_softmax: mask ",
                   multiplying(a, a, out, {.mask = c.input("mask", boolean, {3}).in()}));
  c.expect_refusal("matmul_softmax: lengths ",
                   multiplying(a, a, out, {.lengths = c.input("lengths", i32, {2}).in()}));
}

}  // namespace
}  // namespace eaves::test
