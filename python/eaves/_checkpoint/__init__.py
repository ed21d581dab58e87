"""Reads a layer of a quantized checkpoint as the arguments of Quantized."""

from collections.abc import Mapping
from typing import Any

from eaves._checkpoint.compressed_tensors import read as read_compressed_tensors
from eaves._checkpoint.floats import read_fp8, read_modelopt, read_mxfp4
from eaves._checkpoint.layer import Layer, Parts
from eaves._checkpoint.transposed import read_awq, read_gptq

READERS = {
    "compressed-tensors": read_compressed_tensors,
    "fp8": read_fp8,
    "gptq": read_gptq,
    "awq": read_awq,
    "mxfp4": read_mxfp4,
    "modelopt": read_modelopt,
}


def read(tensors: Mapping[str, Any], name: str, config: Mapping[str, Any]) -> Parts:
    for argument, value, kind in (
        ("tensors", tensors, Mapping),
        ("name", name, str),
        ("config", config, Mapping),
    ):
        if not isinstance(value, kind):
            raise TypeError(
                f"from_checkpoint: {argument} must be a {kind.__name__}, got {type(value).__name__}"
            )
    layer = Layer(tensors, name)
    method = config.get("quant_method") or layer.mapping("producer", config.get("producer") or {}).get("name")
    reader = READERS[layer.require("quant_method", method, *READERS)]
    if layer.has(".pre_quant_scale") or layer.has(".input_quantizer._pre_quant_scale"):
        raise layer.refusal("there must be no pre_quant_scale, since x would have to be scaled too")
    return reader(layer, config)
