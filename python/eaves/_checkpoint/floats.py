"""fp8, gpt-oss's MXFP4 and ModelOpt's NVFP4, whose bytes all lie as a Quantized takes them."""

import math
from collections.abc import Mapping
from typing import Any

from eaves._checkpoint.layer import EXPONENTS, FLOATS, Layer, Parts, viewed


def read_fp8(layer: Layer, config: Mapping[str, Any]) -> Parts:
    stem = "" if layer.has("") else ".weight"  # a stack of experts is a parameter, not a module
    codes = layer.matrices(stem, "float8_e4m3fn")
    inverse = layer.has(f"{stem}_scale_inv") or not layer.has(f"{stem}_scale")
    suffix = f"{stem}_scale_inv" if inverse else f"{stem}_scale"  # despite the name, both multiply
    sizes = config.get("weight_block_size")
    if sizes is None or math.prod(layer.tensor(suffix, *FLOATS, *EXPONENTS).shape) == math.prod(
        codes.shape[:-2]
    ):
        sizes = tuple(codes.shape[-2:])
    block = layer.block("weight_block_size", sizes)
    return Parts(codes, layer.scales(suffix, FLOATS + EXPONENTS, codes.shape, block), "float8_e4m3fn", block)


def read_mxfp4(layer: Layer, config: Mapping[str, Any]) -> Parts:
    blocks = layer.matrices("_blocks", "uint8", ranks=(3, 4))
    layer.require(f"the last size of {layer.name}_blocks", blocks.shape[-1], 16)
    scales = viewed(layer.tensor("_scales", *EXPONENTS, shape=blocks.shape[:-1]))
    return Parts(blocks.reshape(*blocks.shape[:-2], -1), scales, "e2m1", (1, 32))


def read_modelopt(layer: Layer, config: Mapping[str, Any]) -> Parts:
    options = layer.mapping("quantization", config.get("quantization", config))  # as in hf_quant_config.json
    if options.get("quant_algo") == "MIXED_PRECISION":
        layers = layer.mapping("quantized_layers", options.get("quantized_layers"))
        options = layer.mapping("the layer's entry in quantized_layers", layers.get(layer.name))
    if layer.require("quant_algo", options.get("quant_algo"), "NVFP4", "W4A16_NVFP4", "FP8") == "FP8":
        return read_fp8(layer, {})
    codes = layer.matrices(".weight", "uint8")
    shape = [*codes.shape[:-1], 2 * codes.shape[-1]]
    block = layer.group(options.get("group_size") or 16, shape[-1])
    scales = layer.per_block(".weight_scale", ["float8_e4m3fn"], shape, block)
    return Parts(codes, scales, "e2m1", block, None, layer.factor(".weight_scale_2", shape[:-2]))
