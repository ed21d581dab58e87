"""The operations of `_linear` as the table takes them, with a Quantized spread into its attributes."""

from collections.abc import Sequence
from typing import Any

from eaves._dispatch import run
from eaves._table import Arguments, Array, DType, Result, operation

# By code: the type of its array, and how many codes lie in a byte.
STORAGE = {
    "float8_e4m3fn": ("float8_e4m3fn", 1),
    "int8": ("int8", 1),
    "uint4": ("uint8", 2),
    "e2m1": ("uint8", 2),
}


def outputs(a: Arguments) -> Sequence[int]:
    return list((a.codes if a.weight is None else a.weight).shape[-2:-1])


@operation(lambda a: Result([*a.x.shape[:-1], *outputs(a)], a.dtype or a.x.dtype))
def linear(
    x: Array,
    weight: Array | None,
    codes: Array | None,
    scales: Array | None,
    code: str,
    block: Sequence[int],
    zeros: Array | None,
    factor: float | Array,
    bias: Array | None,
    dtype: DType,
    out: Array | None,
) -> Array:
    return run("linear", x, weight, codes, scales, code, block, zeros, factor, bias, dtype, out)


@operation(lambda a: Result([*a.experts.shape[: 2 if a.mix is None else 1], *outputs(a)], a.dtype or a.x.dtype))
def expert_linear(
    x: Array,
    weight: Array | None,
    codes: Array | None,
    scales: Array | None,
    code: str,
    block: Sequence[int],
    zeros: Array | None,
    factor: float | Array,
    experts: Array,
    bias: Array | None,
    mix: Array | None,
    dtype: DType,
    out: Array | None,
) -> Array:
    return run(
        "expert_linear", x, weight, codes, scales, code, block, zeros, factor, experts, bias, mix, dtype, out
    )


def quantized(a: Arguments) -> list[Result]:
    *leading, rows, columns = a.x.shape if len(a.x.shape) >= 2 else (0, 0)
    storage, per_byte = STORAGE[a.code]
    blocks = [(size + step - 1) // step for size, step in zip((rows, columns), a.block, strict=True)]
    return [Result([*leading, rows, columns // per_byte], storage), Result([*leading, *blocks], a.scale_dtype)]


@operation(quantized)
def quantize(
    x: Array, code: str, block: Sequence[int], scale_dtype: DType, factor: float | Array
) -> tuple[Array, Array]:
    return run("quantize", x, code, block, scale_dtype, factor)


def restored_shape(codes: Any, code: str) -> list[int]:
    shape = list(codes.shape)
    return shape[:-1] + [size * STORAGE[code][1] for size in shape[-1:]]


@operation(lambda a: Result(restored_shape(a.codes, a.code), a.dtype or "float32"))
def dequantize(
    codes: Array,
    scales: Array,
    code: str,
    block: Sequence[int],
    zeros: Array | None,
    factor: float | Array,
    dtype: DType,
    out: Array | None,
) -> Array:
    return run("dequantize", codes, scales, code, block, zeros, factor, dtype, out)
