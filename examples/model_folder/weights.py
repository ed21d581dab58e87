"""A model's weights by name, plain or quantised, each checked against the shape that it must have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import eaves
from model_folder.files import JsonFile
from model_folder.tensors import Tensors

Matrix = Tensor | eaves.Quantized

MARKS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_scale_inv", "_blocks")
"""A quantised layer has one of these after its name. A checkpoint may leave any layer plain."""


@dataclass
class Weights:
    """An expected size of None stands for any."""

    tensors: Mapping[str, Tensor]
    quantization: dict[str, Any] | None = None
    device: str = "cpu"
    dtype: torch.dtype = torch.bfloat16

    def array(self, name: str, *expected: int | None) -> Tensor:
        """A new copy, on the device and in the type to run with."""
        return self.saved(name, *expected).to(self.device, self.dtype, copy=True)

    def matrix(self, layer: str, *expected: int | None) -> Matrix:
        """As it was saved, and perhaps still in its file."""
        if not self.is_quantized(layer):
            return self.saved(f"{layer}.weight", *expected)
        try:
            weight = eaves.Quantized.from_checkpoint(self.tensors, layer, self.quantization or {})
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{layer} cannot be read by the quantization_config in config.json: {error}"
            ) from None
        self.require_shape(
            next(layer + mark for mark in MARKS if layer + mark in self.tensors), weight.shape, expected
        )
        return weight

    def saved(self, name: str, *expected: int | None) -> Tensor:
        tensor = self.tensors[self.find(name)]
        scaled = any(f"{name}_scale{end}" in self.tensors for end in ("", "_inv"))
        # Beside a scale or a quantization_config, bytes are codes, and mean nothing without both.
        if not tensor.is_floating_point() or (
            tensor.itemsize == 1 and (scaled or self.quantization is not None)
        ):
            raise ValueError(
                f"{name} in {self.source(name)} must hold floats, or have both scales and a "
                f"quantization_config, got {tensor.dtype}"
            )
        self.require_shape(name, tensor.shape, expected)
        return tensor

    def find(self, name: str) -> str:
        if name not in self.tensors:
            raise ValueError(f"{name} is missing from {self.source(name)}")
        return name

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self.tensors or self.is_quantized(layer)

    def is_quantized(self, layer: str) -> bool:
        return self.quantization is not None and any(layer + mark in self.tensors for mark in MARKS)

    def source(self, name: str) -> str:
        return self.tensors.source(name) if isinstance(self.tensors, Tensors) else "the tensors"

    def require_shape(self, name: str, shape: Sequence[int], expected: Sequence[int | None]) -> None:
        fits = [
            size == want or (want is None and size > 0) for size, want in zip(shape, expected, strict=False)
        ]
        if len(shape) != len(expected) or not all(fits):
            wanted = ", ".join("any" if size is None else str(size) for size in expected)
            raise ValueError(
                f"{name} in {self.source(name)} must have the shape [{wanted}] to fit config.json and the "
                f"other weights, got {list(shape)}"
            )


def read_weights(folder: Path, config: dict[str, Any], device: str, dtype: torch.dtype) -> Weights:
    """`config` is what read_config gave."""
    return Weights(
        Tensors(folder, JsonFile("config.json", config)), config.get("quantization_config"), device, dtype
    )
