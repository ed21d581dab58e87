#include "eaves/linear.h"

#include "eaves/error.h"
#include "operation.h"

namespace eaves::python {
namespace {

struct CodeName {
  std::string_view name;
  Code code;
  /// The type of the array of codes, and how many lie in a byte.
  const char* storage;
  int per_byte;
};

constexpr std::array<CodeName, 4> kCodes{{{"float8_e4m3fn", Code::e4m3, "float8_e4m3fn", 1},
                                          {"int8", Code::int8, "int8", 1},
                                          {"uint4", Code::uint4, "uint8", 2},
                                          {"e2m1", Code::e2m1, "uint8", 2}}};

const CodeName& code_of(const Call& call, Argument code) {
  const auto* found = std::ranges::find(kCodes, call.text("code", code), &CodeName::name);
  if (found == kCodes.end()) call.bad_value("code", "float8_e4m3fn, int8, uint4 or e2m1", code);
  return *found;
}

Block block_of(Call& call, Argument block) {
  const Dims sizes = call.integers("block", block);
  if (sizes.size() != 2) call.bad_value("block", "(rows, columns)", block);
  return {sizes[0], sizes[1]};
}

Coefficient factor_of(Call& call, Argument factor) {
  if (Library::of(factor) == nullptr) return call.number("factor", factor);
  return {call.input("factor", factor)};
}

/// The attributes of a Python Quantized.
struct Parts {
  Argument codes, scales, code, block, zeros, factor;
};

Quantized quantized(Call& call, const View& codes, const Parts& parts) {
  return {.codes = codes,
          .scales = call.input("scales", parts.scales),
          .code = code_of(call, parts.code).code,
          .block = block_of(call, parts.block),
          .zeros = call.optional_input("zeros", parts.zeros),
          .factor = factor_of(call, parts.factor)};
}

class AnyWeight {
 public:
  AnyWeight(Call& call, Argument floats, const Parts& parts)
      : values_(parts.codes.is_none() ? call.input("weight", floats) : call.input("codes", parts.codes)) {
    if (!parts.codes.is_none()) small_ = quantized(call, values_, parts);
  }

  [[nodiscard]] std::int64_t rows() const { return extent(values_.shape(), -2); }
  template <class Body>
  void visit(const Body& body) const {
    small_ ? body(*small_) : body(values_);
  }

 private:
  View values_;
  std::optional<Quantized> small_;
};

nb::object linear(Call& call, Argument x, Argument weight, Argument codes, Argument scales, Argument code,
                  Argument block, Argument zeros, Argument factor, Argument bias, Argument dtype,
                  Argument out) {
  const Input rows = call.input("x", x);
  const AnyWeight matrix(call, weight, {codes, scales, code, block, zeros, factor});
  const LinearOptions options{.bias = call.optional_input("bias", bias)};
  Dims shape = without(rows.shape(), -1);
  shape.push_back(matrix.rows());
  const Output target = call.output("out", out, {.like = rows, .shape = shape, .dtype = dtype});
  call.run([&](const Context& context) {
    matrix.visit([&](const auto& any) { eaves::linear(rows, any, target, options, context); });
  });
  return target.object;
}

nb::object expert_linear(Call& call, Argument x, Argument weight, Argument codes, Argument scales,
                         Argument code, Argument block, Argument zeros, Argument factor, Argument experts,
                         Argument bias, Argument mix, Argument dtype, Argument out) {
  const Input rows = call.input("x", x);
  const AnyWeight matrices(call, weight, {codes, scales, code, block, zeros, factor});
  const Input choices = call.input("experts", experts);
  const ExpertLinearOptions options{.bias = call.optional_input("bias", bias),
                                    .mix = call.optional_input("mix", mix)};
  Dims shape{extent(choices.shape(), 0)};
  if (!options.mix) shape.push_back(extent(choices.shape(), 1));
  shape.push_back(matrices.rows());
  const Output target = call.output("out", out, {.like = rows, .shape = shape, .dtype = dtype});
  call.run([&](const Context& context) {
    matrices.visit(
        [&](const auto& any) { eaves::expert_linear(rows, any, choices, target, options, context); });
  });
  return target.object;
}

nb::object quantize(Call& call, Argument x, Argument code, Argument block, Argument scale_dtype,
                    Argument factor) {
  const Input source = call.input("x", x);
  const CodeName& kind = code_of(call, code);
  const Block sizes = block_of(call, block);
  const QuantizeOptions options{.factor = factor_of(call, factor)};
  Dims stored = source.shape();
  Dims blocks = source.shape();
  if (const int last = source.rank() - 1; last >= 1) {
    const auto count = [](std::int64_t size, std::int64_t step) {
      return size > 0 && step > 0 ? (size - 1) / step + 1 : 0;
    };
    stored[last] /= kind.per_byte;
    blocks[last - 1] = count(blocks[last - 1], sizes.rows);
    blocks[last] = count(blocks[last], sizes.columns);
  }
  constexpr std::string_view kScaleTypes = "float16, bfloat16, float32, float8_e4m3fn or uint8";
  const auto refuse_scale_type = [&] {
    throw TypeError("quantize: scale_dtype must be " + std::string(kScaleTypes) + ", got " +
                    printed(scale_dtype));
  };
  if (scale_dtype.is_none() || !Library::of(x)->dtype(scale_dtype).is_valid()) refuse_scale_type();
  const Output scales =
      call.output("scales", nb::none(), {.like = source, .shape = blocks, .dtype = scale_dtype});
  using enum DType;
  if (std::ranges::count(std::array{f16, bf16, f32, e4m3, u8}, scales.dtype()) == 0) refuse_scale_type();
  const nb::str storage(kind.storage);
  const Output codes = call.output("codes", nb::none(), {.like = source, .shape = stored, .dtype = storage});
  call.run([&](const Context& context) {
    eaves::quantize(source, kind.code, sizes, codes, scales, options, context);
  });
  return nb::make_tuple(codes.object, scales.object);
}

nb::object dequantize(Call& call, Argument codes, Argument scales, Argument code, Argument block,
                      Argument zeros, Argument factor, Argument dtype, Argument out) {
  const Input stored = call.input("codes", codes);
  const Quantized weight = quantized(call, stored, {codes, scales, code, block, zeros, factor});
  Dims shape = stored.shape();
  if (stored.rank() > 0) shape[stored.rank() - 1] *= code_of(call, code).per_byte;
  const Output target =
      call.output("out", out, {.like = stored, .shape = shape, .type = DType::f32, .dtype = dtype});
  call.run([&](const Context& context) { eaves::dequantize(weight, target, context); });
  return target.object;
}

}  // namespace

void bind_linear(nb::module_& module) {
  define<linear>(module, "linear");
  define<expert_linear>(module, "expert_linear");
  define<quantize>(module, "quantize");
  define<dequantize>(module, "dequantize");
}

}  // namespace eaves::python
