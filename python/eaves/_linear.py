"""Products with few rows, and weights of 4 and 8 bits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from eaves import _checkpoint, _linear_table
from eaves._linear_table import STORAGE, restored_shape
from eaves._table import Array, DType


def is_integer(size: Any) -> bool:
    return isinstance(size, int) or hasattr(size, "__index__")  # torch.compile can answer only the first


def checked_format(operation: str, code: Any, block: Any) -> tuple[str, tuple[int, int]]:
    if not isinstance(code, str):
        raise TypeError(f"{operation}: code must be a string, got {type(code).__name__}")
    if code not in STORAGE:
        raise ValueError(f"{operation}: code must be float8_e4m3fn, int8, uint4 or e2m1, got {code!r}")
    if not isinstance(block, (tuple, list)) or not all(is_integer(size) for size in block):
        raise TypeError(f"{operation}: block must be two integers, (rows, columns), got {block!r}")
    if len(block) != 2 or block[0] < 1 or block[1] < 1:
        raise ValueError(f"{operation}: block must have two sizes of at least 1, got {block!r}")
    return code, (block[0], block[1])


class Quantized:
    """Describes a weight of (..., M, K), whose element is `factor * scale * (code - zero)`.

    Nothing is copied, so writing to the arrays changes the weight. An operation checks that they fit together.

    Args:
        codes: (..., M, K) of the type that `code` names. For 4 bits, uint8 of (..., M, K / 2), with the even
            column in the low bits.
        scales: One for each block: float16, bfloat16, float32 or float8_e4m3fn; or uint8, meaning
            2 ** (s - 127).
        code: "float8_e4m3fn", "int8", "uint4" or "e2m1".
        block: The (rows, columns) that share a scale. The last blocks may be partial.
        zeros: For "uint4", whose zero is otherwise 8: uint8, of the scales' shape.
        factor: A number, or a float32 array over the leading axes.
    """

    def __init__(
        self, codes: Any, scales: Any, code: str, block: Sequence[int], zeros: Any = None, factor: Any = 1.0
    ) -> None:
        self.codes, self.scales, self.zeros, self.factor = codes, scales, zeros, factor
        self.code, self.block = checked_format("Quantized", code, block)

    @property
    def shape(self) -> tuple[int, ...]:
        """(..., M, K), however many codes lie in a byte."""
        return tuple(restored_shape(self.codes, self.code))

    def __repr__(self) -> str:
        return f"Quantized(shape={self.shape}, code={self.code!r}, block={self.block})"

    @classmethod
    def from_checkpoint(cls, tensors: Mapping[str, Any], name: str, config: Mapping[str, Any]) -> Quantized:
        """A layer's weight from a compressed-tensors, fp8, GPTQ, AWQ, MXFP4 or ModelOpt checkpoint.

        Where the bytes already lie as `codes` should, they are not copied. It may wait for the GPU.

        Args:
            tensors: Arrays by name, such as a loaded safetensors file.
            name: The layer's, such as "model.layers.0.mlp.up_proj".
            config: The checkpoint's `quantization_config`.
        """
        return cls(*_checkpoint.read(tensors, name, config))


def parts(weight: Quantized) -> tuple[Any, Any, str, Sequence[int], Any, Any]:
    return weight.codes, weight.scales, weight.code, weight.block, weight.zeros, weight.factor


def spread(weight: Any) -> tuple[Any, Any, Any, str, Sequence[int], Any, Any]:
    return (None, *parts(weight)) if isinstance(weight, Quantized) else (weight, None, None, "", (), None, 1.0)


def linear(
    x: Array,
    weight: Array | Quantized,
    bias: Array | None = None,
    *,
    dtype: DType = None,
    out: Array | None = None,
) -> Array:
    """`x @ weight.T + bias` for x of (..., K) and a weight of (M, K), which up to 64 rows is read once.

    The weight has x's type, or 16 bits when x is float32, or is Quantized.
    """
    return _linear_table.linear(x, *spread(weight), bias, dtype, out)


def expert_linear(
    x: Array,
    weight: Array | Quantized,
    experts: Array,
    bias: Array | None = None,
    *,
    mix: Array | None = None,
    dtype: DType = None,
    out: Array | None = None,
) -> Array:
    """`linear` with each token's chosen experts: weight is (E, M, K), bias (E, M) and the result (T, C, M).

    Args:
        x: (T, K), or (T, C, K) with a row for each choice.
        experts: (T, C). A negative choice is padding, and gives zeros.
        mix: (T, C). With it the result is (T, M), the sum of `mix` times each choice's row.
    """
    return _linear_table.expert_linear(x, *spread(weight), experts, bias, mix, dtype, out)


def quantize(
    x: Array, code: str, block: Sequence[int], *, scale_dtype: DType = "float32", factor: float | Array = 1.0
) -> Quantized:
    """The nearest codes to x, of (..., M, K), with each block's largest magnitude scaled to the top."""
    code, block = checked_format("quantize", code, block)
    codes, scales = _linear_table.quantize(x, code, block, scale_dtype, factor)
    return Quantized(codes, scales, code, block, None, factor)


def dequantize(weight: Quantized, dtype: DType = "float32", *, out: Array | None = None) -> Array:
    """The weight as floats. `out` may have any float type, unless `dtype` is changed too."""
    if not isinstance(weight, Quantized):
        raise TypeError(f"dequantize: weight must be a Quantized, got {type(weight).__name__}")
    by_default = isinstance(dtype, str) and dtype == "float32"
    return _linear_table.dequantize(*parts(weight), None if by_default else dtype, out)
