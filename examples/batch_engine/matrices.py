"""Brings matrices, plain or quantised, to the device, and joins those that read the same input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

import eaves
from eaves import Quantized
from model_folder import Matrix, Weights

FORMATS: dict[str, tuple[str, int | None, str]] = {
    "fp8": ("float8_e4m3fn", None, "float32"),
    "int8": ("int8", None, "float32"),
    "uint4": ("uint4", 128, "bfloat16"),
    "e2m1": ("e2m1", 32, "bfloat16"),
}
"""For quantising on loading: the code, the columns that share a scale (None: all), and the scales' type."""


def combined(
    parts: Sequence[Quantized], combine: Callable[[list[Tensor]], Tensor], factor: float | Tensor
) -> Quantized:
    first = parts[0]
    zeros = None if first.zeros is None else combine([part.zeros for part in parts])
    codes, scales = combine([part.codes for part in parts]), combine([part.scales for part in parts])
    return Quantized(codes, scales, first.code, first.block, zeros, factor)


def form_of(matrix: Matrix) -> object:
    if isinstance(matrix, Tensor):
        return matrix.dtype
    return matrix.code, tuple(matrix.block), matrix.scales.dtype, matrix.zeros is None


def joined(parts: Sequence[Matrix]) -> Sequence[Matrix]:
    """One matrix with the rows of all, for one launch to stream. Or the parts, if their scales forbid it."""
    first = parts[0]
    if len(parts) == 1 or len(set(map(form_of, parts))) > 1:
        return parts
    if isinstance(first, Tensor):
        return [eaves.concat(parts, -2)]
    parts = cast(Sequence[Quantized], parts)
    factors = [torch.as_tensor(part.factor, dtype=torch.float64).tolist() for part in parts]
    if any(part.shape[-2] % first.block[0] for part in parts[:-1]) or factors != factors[:1] * len(parts):
        return parts
    return [combined(parts, lambda arrays: eaves.concat(arrays, -2), first.factor)]


def stacked(matrices: list[Matrix], name: str) -> Matrix:
    if len(set(map(form_of, matrices))) > 1:
        raise ValueError(f"the experts of {name} must all be saved in one format")
    if isinstance(matrices[0], Tensor):
        return torch.stack(cast(list[Tensor], matrices))
    experts = cast(list[Quantized], matrices)
    factors = torch.tensor([float(expert.factor) for expert in experts], device=experts[0].codes.device)
    return combined(experts, torch.stack, factors)


def every_other_row(matrix: Matrix, first: int) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[..., first::2, :]
    return combined([matrix], lambda arrays: arrays[0][..., first::2, :], matrix.factor)


@dataclass
class Loader:
    weights: Weights
    format: str | None = None
    """One of FORMATS, for the matrices that were saved plain."""

    def placed(self, matrix: Matrix) -> Matrix:
        """A copy that is ready to run."""
        device = self.weights.device

        def moved(array: Tensor, dtype: torch.dtype | None = None) -> Tensor:
            return torch.empty(array.shape, dtype=dtype or array.dtype, device=device).copy_(array)

        if not isinstance(matrix, Tensor):
            factor = moved(matrix.factor) if isinstance(matrix.factor, Tensor) else matrix.factor
            return combined([matrix], lambda arrays: moved(arrays[0]), factor)
        if self.format is None:
            return moved(matrix, self.weights.dtype)
        code, columns, scale_dtype = FORMATS[self.format]
        exact = matrix.to(device, matrix.dtype if matrix.itemsize > 1 else self.weights.dtype)
        return eaves.quantize(exact, code, (1, columns or matrix.shape[-1]), scale_dtype=scale_dtype)

    def all_placed(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        """Plain ones go straight to their rows of one matrix: freed copies would leave holes in the heap."""
        plain = [matrix for matrix in matrices if isinstance(matrix, Tensor)]
        if self.format is not None or len(plain) < len(matrices):
            return list(map(self.placed, matrices))
        rows, weights = list(map(len, plain)), self.weights
        whole = torch.empty(sum(rows), plain[0].shape[1], dtype=weights.dtype, device=weights.device)
        for part, matrix in zip(whole.split(rows), plain, strict=True):
            part.copy_(matrix)
        return [whole]

    def plain(self, layer: str, *shape: int | None) -> Tensor:
        """A copy in floats, whatever the format."""
        matrix = Loader(self.weights).placed(self.weights.matrix(layer, *shape))
        return matrix if isinstance(matrix, Tensor) else eaves.dequantize(matrix, self.weights.dtype)

    def table(self, layer: str) -> Tensor:
        """A matrix that is only looked into. On the CPU it stays in its file, so unused rows take no memory."""
        matrix, weights = self.weights.matrix(layer, None, None), self.weights
        if isinstance(matrix, Tensor) and weights.device == "cpu" and matrix.dtype == weights.dtype:
            return matrix.clone() if matrix.data_ptr() % matrix.itemsize else matrix
        return self.plain(layer, None, None)

    def linear(self, rows: dict[str, int | None], columns: int, biased: bool = False) -> "Linear":
        """Joins layers, which are given by name with their numbers of rows."""
        parts = self.all_placed([self.weights.matrix(layer, count, columns) for layer, count in rows.items()])
        if not biased:
            return Linear(parts)
        return Linear(
            parts, eaves.concat([self.weights.array(f"{layer}.bias", count) for layer, count in rows.items()])
        )


class Linear:
    """Products of one input, side by side. The matrices may have a leading axis of experts."""

    def __init__(self, parts: Sequence[Matrix], bias: Tensor | None = None) -> None:
        self.parts = joined(parts)
        widths = [part.shape[-2] for part in self.parts]
        self.biases = [None] * len(self.parts) if bias is None else list(bias.split(widths, -1))

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
        return self.side_by_side(eaves.linear, x, out=out, dtype=dtype)

    def of_experts(self, x: Tensor, experts: Tensor, mix: Tensor | None = None) -> Tensor:
        return self.side_by_side(eaves.expert_linear, x, experts, mix=mix)

    def side_by_side(
        self,
        product: Callable[..., Tensor],
        x: Tensor,
        *experts: Tensor,
        out: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        if len(self.parts) == 1:
            return product(x, self.parts[0], *experts, self.biases[0], out=out, **options)
        pairs = zip(self.parts, self.biases, strict=True)
        return eaves.concat([product(x, part, *experts, bias, **options) for part, bias in pairs], -1, out=out)
