#include "eaves/decoder.h"

#include "operation.h"

namespace eaves::python {
namespace {

nb::object decode_attention(Call& call, Argument q, Argument k_cache, Argument v_cache, Argument lengths,
                            Argument page_table, Argument window, Argument scale, Argument k_scale,
                            Argument v_scale, Argument query_offsets, Argument softcap, Argument sinks,
                            Argument out) {
  const Input queries = call.input("q", q);
  const Input keys = call.input("k_cache", k_cache);
  const Input values = call.input("v_cache", v_cache);
  const Input cached = call.input("lengths", lengths);
  DecodeAttentionOptions options{.page_table = call.optional_input("page_table", page_table),
                                 .k_scale = call.optional_scalar("k_scale", k_scale),
                                 .v_scale = call.optional_scalar("v_scale", v_scale),
                                 .query_offsets = call.optional_input("query_offsets", query_offsets),
                                 .sinks = call.optional_input("sinks", sinks)};
  if (!window.is_none()) options.window = call.integer("window", window);
  if (!scale.is_none()) options.scale = call.number("scale", scale);
  if (!softcap.is_none()) options.softcap = call.number("softcap", softcap);
  const std::int64_t batch = extent(queries.shape(), 0);
  const std::int64_t heads = extent(queries.shape(), 1);
  const auto [first, second] = call.parts<2>(out);
  const Output value =
      call.output("out[0]", first, {.like = queries, .shape = {batch, heads, extent(values.shape(), -1)}});
  const Output lse =
      call.output("out[1]", second, {.like = queries, .shape = {batch, heads}, .type = compute_type(queries)});
  call.run([&](const Context& context) {
    eaves::decode_attention(queries, keys, values, cached, value, lse, options, context);
  });
  return nb::make_tuple(value.object, lse.object);
}

}  // namespace

void bind_decoder(nb::module_& module) { define<decode_attention>(module, "decode_attention"); }

}  // namespace eaves::python
