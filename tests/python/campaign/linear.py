"""Random products with few rows, and weights of 4 and 8 bits."""

import math

import torch

import eaves
import reference
from campaign.chance import BF16, F16, F32, F64, NOT_FINITE, Call, compute_type, draws, name_of
from cases import E4M3, FLOATS

STORAGE = {"float8_e4m3fn": E4M3, "int8": torch.int8, "uint4": torch.uint8, "e2m1": torch.uint8}
SCALE_TYPES = [F16, BF16, F32, E4M3, torch.uint8]


def matrix_shape(c, within, least=0):
    """An even number of columns, and often whole packs of them, which the fast paths need."""
    rows, columns = c.shape(2, within=within, least=least)
    step = c.pick(2, 32, 128)
    return [min(rows, int(4 * within) // step + 1), -(-columns // step) * step]


def any_block(c, rows, columns):
    fast = (1, 16), (1, 32), (1, 64), (1, 128), (128, 128), (1, max(columns, 1)), (rows + 1, columns + 1)
    return c.pick(*fast, *[(c.size(rows, 1), c.size(columns, 1))] * 2)


def any_factor(c, leading):
    factors = c.integers(leading, 1, 2**12) / 2**8
    return c.pick(1.0, c.number(positive=True), factors)


def small_weight(c, *shape):
    *leading, rows, columns = shape
    code, block, scale_type = c.choice(list(STORAGE)), any_block(c, rows, columns), c.choice(SCALE_TYPES)
    stored = [*leading, rows, columns // 2 if STORAGE[code] == torch.uint8 else columns]
    codes = c.floats(stored, E4M3) if code == "float8_e4m3fn" else c.bits(stored, STORAGE[code])
    blocks = [*leading, -(-rows // block[0]), -(-columns // block[1])]
    if scale_type == torch.uint8:
        scales = c.integers(blocks, 110, 140, scale_type).where(c.integers(blocks, 0, 2000) > 0, 255)
    else:
        scales = c.floats(blocks, scale_type)
    zeros = c.integers(blocks, 0, 16, torch.uint8) if code == "uint4" and c.one_in(2) else None
    return eaves.Quantized(codes, scales, code, block, zeros, any_factor(c, leading))


def any_weight(c, data, *shape):
    if data != F64 and not c.one_in(3):
        return small_weight(c, *shape)
    *leading, columns = shape
    return c.floats([*leading, columns + c.one_in(4)], c.pick(F16, BF16, F32) if data == F32 else data)


@draws("linear")
def linear(c):
    data = c.pick(*FLOATS, F16, BF16)
    weight = any_weight(c, data, *matrix_shape(c, c.elements))
    rows, columns = weight.shape
    x = c.floats(
        [*c.shape(0, 1, 1, 2, within=min(150, 4 * c.elements / (max(rows, columns) + 1))), columns], data
    )
    dtype, options = c.result_type(data)
    options |= c.some(bias=c.floats([rows], c.pick(data, compute_type(data))))
    return Call(dict(x=x, weight=weight, **options), [dtype])


@draws("expert_linear")
def expert_linear(c):
    data, count = c.pick(*FLOATS, F16, BF16), c.size(12, 1)
    weight = any_weight(c, data, count, *matrix_shape(c, c.elements / count))
    _, rows, columns = weight.shape
    experts = c.integers(
        [c.size(min(80, c.elements / (max(rows, columns) + 1))), c.size(5)], -c.one_in(2), count
    )
    if c.one_in(2):
        x = c.floats([len(experts), columns], data)
    else:
        x = c.floats([*experts.shape, columns], data).where(experts[..., None] >= 0, math.nan)
    dtype, options = c.result_type(data)
    options |= c.some(
        bias=c.floats([count, rows], c.pick(data, compute_type(data))),
        mix=c.floats(experts.shape, c.pick(data, compute_type(data))).where(experts >= 0, math.nan),
    )
    return Call(dict(x=x, weight=weight, experts=experts, **options), [dtype])


@draws("dequantize")
def dequantize(c):
    leading = c.shape(0, 0, 1, 2, within=6)
    dtype, options = c.result_type(F32)
    return Call(dict(weight=small_weight(c, *leading, *matrix_shape(c, c.elements / 3)), **options), [dtype])


@draws("quantize")
def quantize(c):
    leading, (rows, columns) = c.shape(0, 0, 1, 2, within=6), matrix_shape(c, c.elements / 3, least=1)
    code, scale_type = c.choice(list(STORAGE)), c.choice(SCALE_TYPES)
    columns += STORAGE[code] != torch.uint8 and c.one_in(3)
    x = c.floats([*leading, rows, columns], c.choice(FLOATS), NOT_FINITE, whole_range=True)
    block, factor = any_block(c, rows, columns), any_factor(c, leading)

    def verify(found, expected):
        """Codes are compared by what they stand for, so any will do under a scale of NaN."""
        got, want = (
            eaves.Quantized(
                *(part.double() if part.is_floating_point() else part for part in (each[0], each[1])),
                code,
                block,
            )
            for each in (found, expected)
        )
        scales = reference.scales_of(got)
        torch.testing.assert_close(scales, want.scales, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(*map(reference.dequantize, (got, want)), rtol=0, atol=0, equal_nan=True)

    arguments = dict(x=x, code=code, block=block, scale_dtype=name_of(scale_type), factor=factor)
    return Call(
        arguments, [STORAGE[code], scale_type, *[F32] * isinstance(factor, torch.Tensor)], verify=verify
    )
