"""The formats of the compressed-tensors package, which llm-compressor writes."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from eaves._checkpoint.layer import EXPONENTS, FLOATS, Layer, Parts, nibbles, type_name, viewed
from eaves._move import copy

FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)


def names_it(layer: Layer, field: str, target: str) -> bool:
    if not target.startswith("re:"):
        return target == layer.name
    return layer.matches(field, target.removeprefix("re:"))


def group_of(layer: Layer, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """As the package chooses: by the layer's name, then by a pattern, and then by its class."""
    if any(names_it(layer, "ignore", target) for target in layer.texts("ignore", config.get("ignore") or [])):
        raise layer.refusal("the layer is in the config's ignore list, and so is not quantized")
    groups = {
        target: group
        for group in layer.mapping("config_groups", config.get("config_groups")).values()
        for target in layer.texts("targets", layer.mapping("each of config_groups", group).get("targets") or [])
    }
    named = sorted(
        (target for target in groups if names_it(layer, "targets", target)), key=lambda t: (t != layer.name, t)
    )
    is_embedding = re.search(r"(embed[^.]*|wte)$", layer.name) is not None
    for target in [*named, *["Embedding"] * is_embedding, "Linear"]:
        if target in groups:
            return layer.mapping("each of config_groups", groups[target])
    raise layer.refusal("the targets of config_groups must include the layer")


def block_of(layer: Layer, weights: Mapping[str, Any], shape: Sequence[int]) -> tuple[int, int]:
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "group")
    layer.require("strategy", strategy, "tensor", "channel", "group", "tensor_group", "block")
    if strategy == "tensor":
        return shape[-2], shape[-1]
    if strategy == "block":
        return layer.block("block_structure", weights.get("block_structure"))
    return layer.group(-1 if strategy == "channel" else size, shape[-1])


def packed_integers(layer: Layer, bits: int) -> tuple[Any, list[int]]:
    """Rows are padded to whole words. Each code is stored with half its range added."""
    sizes = layer.tensor(".weight_shape", "int32", "int64")
    layer.require("the number of sizes in weight_shape", math.prod(sizes.shape), 2, 3)
    shape = sizes.reshape(-1).tolist()
    if shape[-1] * bits % 8 != 0:
        raise layer.refusal(f"weight_shape must have an even number of columns, got {shape}")
    layer.matrices(".weight_packed", "int32")
    words = layer.tensor(".weight_packed", "int32", shape=[*shape[:-1], -(-shape[-1] * bits // 32)])
    codes = viewed(words)[..., : shape[-1] * bits // 8]
    return codes if bits == 4 else viewed(codes ^ 128, "int8"), shape


def zeros_of(layer: Layer, shape: Sequence[int], block: tuple[int, int]) -> Any:
    """Packed down the rows, or else signed."""
    if type_name(layer.tensor(".weight_zero_point", "int32", "int8")) == "int8":
        return viewed(layer.per_block(".weight_zero_point", ["int8"], shape, block) + 8)
    words = layer.per_block(".weight_zero_point", ["int32"], shape, (8 * block[0], block[1]))
    return copy(nibbles(words.swapaxes(-1, -2))[..., : -(-shape[-2] // block[0])].swapaxes(-1, -2))


def shifts_codes(layer: Layer, shape: Sequence[int], block: tuple[int, int]) -> bool:
    """Some releases save zero points for symmetric weights too, of the codes' type or packed."""
    types = ("int8", *FLOATS)
    if type_name(layer.tensor(".weight_zero_point", "int32", *types)) == "int32":
        return bool((zeros_of(layer, shape, block) != 8).any())
    return bool(viewed(layer.per_block(".weight_zero_point", types, shape, block)).any())


def read(layer: Layer, config: Mapping[str, Any]) -> Parts:
    layer.forbid(config, "transform_config")
    sparsity = layer.mapping("sparsity_config", config.get("sparsity_config") or {})
    layer.require("the format of sparsity_config", sparsity.get("format"), None, "dense")
    group = group_of(layer, config)
    form = layer.require("format", group.get("format") or config.get("format"), *FORMATS)
    weights = layer.mapping("the weights of the layer's group", group.get("weights"))
    bits = layer.require("num_bits", weights.get("num_bits", 8), 4, 8)
    kind = layer.require("type", weights.get("type", "int"), "int", "float")

    if kind == "int" and (form == "pack-quantized" or layer.has(".weight_packed")):
        code = "uint4" if bits == 4 else "int8"
        codes, shape = packed_integers(layer, bits)
    elif kind == "float" and bits == 4:
        code, codes = "e2m1", layer.matrices(".weight_packed", "uint8")
        shape = [*codes.shape[:-1], 2 * codes.shape[-1]]
    else:
        code = "int8" if kind == "int" else "float8_e4m3fn"
        codes = layer.matrices(".weight", code)
        shape = list(codes.shape)
    block = block_of(layer, weights, shape)
    # Only the MX formats have exponents for scales. Other bytes may be floats that lost their type.
    is_mx = kind == "float" and block == (1, 32) and not layer.has(".weight_global_scale")
    scales = layer.scales(".weight_scale", FLOATS + EXPONENTS if is_mx else FLOATS, shape, block)
    if layer.has(".weight_g_idx") or weights.get("actorder") in ("group", "dynamic", True):
        layer.require_groups_in_order(".weight_g_idx", shape[-1], block[1])

    zeros, factor = None, 1.0
    if not layer.require("symmetric", weights.get("symmetric", True), True, False):
        if code != "uint4":
            raise layer.refusal(f"symmetric must be true, since {code} can have no zero points")
        zeros = zeros_of(layer, shape, block)
    elif layer.has(".weight_zero_point") and shifts_codes(layer, shape, block):
        raise layer.refusal("weight_zero_point must hold only zeros, since the config says symmetric")
    if layer.has(".weight_global_scale") or (code == "e2m1" and type_name(scales) != "uint8"):
        factor = 1 / layer.factor(".weight_global_scale", shape[:-2], least=2.0**-126)
    return Parts(codes, scales, code, block, zeros, factor)
