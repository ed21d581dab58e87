#include "eaves/blas.h"

#include "operation.h"

namespace eaves::python {
namespace {

nb::object gemv(Call& call, Argument a, Argument x, Argument alpha, Argument beta, Argument row_scale,
                Argument dtype, Argument out) {
  const Input matrix = call.input("a", a);
  const Input vector = call.input("x", x);
  const GemvOptions options{.alpha = call.scalar("alpha", alpha),
                            .beta = call.scalar("beta", beta),
                            .row_scale = call.optional_input("row_scale", row_scale)};
  if (out.is_none() && (options.beta.data() != nullptr || options.beta.value() != 0)) {
    call.bad_value("out", "an array, since beta is not the number 0", out);
  }
  const Output product = call.output(
      "out", out,
      {.like = vector, .shape = {extent(matrix.shape(), 0)}, .type = sum_type(vector), .dtype = dtype});
  call.run([&](const Context& context) { eaves::gemv(matrix, vector, product, options, context); });
  return product.object;
}

nb::object dot(Call& call, Argument x, Argument y, Argument out) {
  const Input left = call.input("x", x);
  const Input right = call.input("y", y);
  const Output sum = call.output("out", out, {.like = left, .shape = {}, .type = compute_type(left)});
  call.run([&](const Context& context) { eaves::dot(left, right, sum, context); });
  return sum.object;
}

nb::object nrm2(Call& call, Argument x, Argument out) {
  const Input vector = call.input("x", x);
  const Output norm = call.output("out", out, {.like = vector, .shape = {}, .type = compute_type(vector)});
  call.run([&](const Context& context) { eaves::nrm2(vector, norm, context); });
  return norm.object;
}

nb::object axpy(Call& call, Argument alpha, Argument x, Argument y) {
  const Input term = call.input("x", x);
  const Output sum = call.in_place("y", y);
  const Scalar factor = call.scalar("alpha", alpha);
  call.run([&](const Context& context) { eaves::axpy(factor, term, sum, context); });
  return sum.object;
}

nb::object scal(Call& call, Argument alpha, Argument x) {
  const Output vector = call.in_place("x", x);
  const Scalar factor = call.scalar("alpha", alpha);
  call.run([&](const Context& context) { eaves::scal(factor, vector, context); });
  return vector.object;
}

}  // namespace

void bind_blas(nb::module_& module) {
  define<gemv>(module, "gemv");
  define<dot>(module, "dot");
  define<nrm2>(module, "nrm2");
  define<axpy>(module, "axpy");
  define<scal>(module, "scal");
}

}  // namespace eaves::python
