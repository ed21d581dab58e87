"""GPTQ and AWQ, which store the transpose of the weight. The codes are reordered two to a byte."""

import re
from collections.abc import Mapping
from typing import Any

from eaves._checkpoint.layer import Layer, Parts, nibbles, paired, viewed
from eaves._move import copy, permute


def in_groups(layer: Layer, config: Mapping[str, Any], rows: int, columns: int) -> tuple[Any, Any, Any]:
    """The block, the scales by row, and the zeros as stored."""
    block = layer.group(config.get("group_size", 128), columns)
    groups = -(-columns // block[1])
    scales = layer.tensor(".scales", "float16", "bfloat16", "float32", shape=(groups, rows))
    return block, copy(scales.T), layer.tensor(".qzeros", "int32", shape=(groups, -(-rows // 8)))


def unless_usual(zeros: Any) -> Any:
    """Symmetric files hold zeros too, which need not be read at every call."""
    return None if (zeros == 8).all() else zeros


def with_overrides(layer: Layer, config: Mapping[str, Any]) -> Mapping[str, Any]:
    """GPTQModel's `dynamic`: the first matching pattern changes the options, or with "-:" skips the layer."""
    overrides = layer.mapping("dynamic", config.get("dynamic") or {})
    for pattern in layer.texts("the keys of dynamic", list(overrides)):
        if layer.matches("dynamic", re.sub("^[+-]:", "", pattern)):
            if pattern.startswith("-:"):
                raise layer.refusal("the config's dynamic leaves the layer out, and so it is not quantized")
            return {**config, **layer.mapping("each of dynamic", overrides[pattern])}
    return config


def read_gptq(layer: Layer, config: Mapping[str, Any]) -> Parts:
    config = with_overrides(layer, config)
    layer.forbid(config, "adapter", "rotation")
    layer.require("bits", config.get("bits"), 4)
    layer.require("is_marlin_format", config.get("is_marlin_format"), None, False)
    version = config.get("checkpoint_format") or config.get("format") or "gptq"
    layer.require("checkpoint_format", version, "gptq", "gptq_v2")
    words = layer.matrices(".qweight", "int32", ranks=[2])
    rows, columns = words.shape[1], 8 * words.shape[0]
    block, scales, zeros = in_groups(layer, config, rows, columns)
    if layer.has(".g_idx") or config.get("desc_act"):
        layer.require_groups_in_order(".g_idx", columns, block[1])
    zeros = (nibbles(zeros)[:, :rows] + int(version == "gptq")) & 15
    return Parts(viewed(copy(words.T)), scales, "uint4", block, unless_usual(copy(zeros.T)))


def awq_rows(by_nibble: Any) -> Any:
    """(N, M) in the order of AWQ's nibbles, which in a word hold rows 0, 2, 4, 6, 1, 3, 5, 7, as (M, N)."""
    count = by_nibble.shape[0]
    return permute(by_nibble.reshape(count, -1, 2, 4), (1, 3, 2, 0)).reshape(-1, count)


def read_awq(layer: Layer, config: Mapping[str, Any]) -> Parts:
    layer.require("bits", config.get("bits", config.get("w_bit")), 4)
    version = config.get("version") or config.get("format") or "gemm"
    layer.require("version", version.lower() if isinstance(version, str) else version, "gemm")
    words = layer.matrices(".qweight", "int32", ranks=[2])
    columns, rows = words.shape[0], 8 * words.shape[1]
    if columns % 2 != 0:
        raise layer.refusal(f"qweight must have an even number of rows, got {columns}")
    block, scales, zeros = in_groups(
        layer, {"group_size": config.get("q_group_size", 128), **config}, rows, columns
    )
    even, odd = viewed(words)[0::2], viewed(words)[1::2]
    codes = awq_rows(paired((even & 15) | (odd << 4), (even >> 4) | (odd & 0xF0)))
    return Parts(codes, scales, "uint4", block, unless_usual(awq_rows(nibbles(zeros))))
