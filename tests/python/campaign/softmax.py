"""Random softmaxes: whole, in tiles, of a product, and merged."""

import itertools
import math

import torch

import reference
from campaign.chance import BF16, F16, F32, F64, NOT_FINITE, Call, compute_type, draws, largest, tamed
from cases import FLOATS

HIDDEN = (-math.inf,)


def hiding(c, shape, dtype, compute, last=True):
    mask_shape = c.broadcastable(shape)
    mask = c.pick(
        c.integers(mask_shape, 0, c.pick(2, 9)) > 0, c.floats(mask_shape, c.pick(dtype, compute), HIDDEN)
    )
    options = c.some(scale=c.number(), mask=mask)
    if last:
        options |= c.some(lengths=c.integers(c.broadcastable(shape[:-1], False), -1, shape[-1] + 3))
    return options | (c.some(causal=True) if last and len(shape) > 1 else {})


def spread_mask(options, shape):
    """Its sum with each score is rounded apart, so each copy of an element must be disturbed apart."""
    return {"mask": options["mask"].expand(shape)} if "mask" in options else {}


@draws("softmax", "log_softmax", "logsumexp")
def softmax(c, name):
    shape, data = c.shape(1, 2, 2, 3, 4), c.choice(FLOATS)
    axis = c.pick(-1, -1, c.randrange(-len(shape), len(shape)))
    dtype, options = c.result_type(compute_type(data) if name == "logsumexp" else data, FLOATS)
    if hides := not c.one_in(3):
        options |= hiding(c, shape, data, compute_type(data, dtype), axis in (-1, len(shape) - 1))
    x = c.floats(shape, data, NOT_FINITE + HIDDEN, whole_range=not hides)
    x = tamed(x, abs(options.get("scale", 1))) if "mask" in options else x
    reuses = {} if name == "logsumexp" else {0: "x"}
    floors = {} if name == "softmax" else {0: 1}
    return Call(dict(x=x, axis=axis, **options), [dtype], "", reuses, floors, spread_mask(options, shape))


@draws("softmax_backward")
def softmax_backward(c):
    shape, dtype = c.shape(1, 2, 2, 3, 4), c.choice(FLOATS)
    axis = c.randrange(-len(shape), len(shape))
    y = c.floats(shape, F32).softmax(axis).to(dtype)
    arguments = dict(y=y, dy=c.floats(shape, dtype), axis=axis, **c.some(scale=c.number()))
    return Call(arguments, [dtype], reuses={0: "y dy"})


@draws("softmax_partials")
def softmax_partials(c):
    *batch, columns = c.shape(2, 3, 4)
    x = c.floats([*batch, max(columns, 1)], c.choice(FLOATS), HIDDEN)
    options = c.some(tile=c.size(2 * columns, 1), scale=c.number(positive=True))
    return Call(dict(x=x, **options), [compute_type(x.dtype)] * 2)


def statistics_types(c):
    return (F64, F64) if c.one_in(4) else (c.pick(F16, BF16, F32), c.pick(F16, BF16, F32))


def partials(c, shape):
    peak_type, total_type = statistics_types(c)
    peak = c.floats(shape, peak_type, HIDDEN)
    total = (c.integers(shape, 8, 1024) / 8).where(peak != -math.inf, math.nan)
    return dict(peak=peak, total=total.to(total_type))


@draws("softmax_finalize")
def softmax_finalize(c):
    *batch, tiles, rows = c.shape(2, 3, 4)
    arguments = partials(c, [*batch, max(tiles, 1), rows])
    return Call(arguments, [compute_type(arguments["peak"].dtype)] * 2)


@draws("softmax_apply")
def softmax_apply(c):
    types, options = statistics_types(c), c.some(scale=c.pick(0.125, 3.0, 20.0))
    *batch, columns = c.shape(1, 2, 3, 4)
    x = c.floats([*batch, max(columns, 1)], F64 if F64 in types else c.pick(F16, BF16, F32), HIDDEN)
    x = x.where(x.isinf(), x.clamp(-4, 4))  # or a peak of 16 bits could be so far off that exp overflows
    peak, inverse = reference.softmax_finalize(*reference.softmax_partials(x[None].double(), **options))
    dtype, asked = c.result_type(x.dtype, FLOATS)
    arguments = dict(x=x, peak=peak[0].to(types[0]), inverse=inverse[0].to(types[1]), **options, **asked)
    return Call(arguments, [dtype], reuses={0: "x"})


@draws("softmax_finalize_grouped")
def softmax_finalize_grouped(c):
    count, options = c.size(20), c.some(tile=c.size(300, 1))
    tile = options.get("tile", 128)
    shapes = [c.shape(2, within=c.elements / 20) for _ in range(count)]
    sizes = [[rows, max(0, tiles * tile - c.randrange(tile))] for tiles, rows in shapes]
    starts = [0, *itertools.accumulate(math.prod(shape) + c.pick(0, 3) for shape in shapes)]
    arguments, shift = partials(c, starts[-1:]), c.randrange(5)
    arguments["total"] = torch.cat([arguments["total"].new_ones(shift), arguments["total"]])
    index, order = c.pick(torch.int32, torch.int64), c.sample(range(count), count)
    offsets = torch.tensor(starts, dtype=index)[order]
    arguments |= dict(sizes=torch.tensor(sizes, dtype=index).view(count, 2)[order], **options)
    return Call(arguments | dict(peak_offsets=offsets, total_offsets=offsets + shift), [], written="peak total")


@draws("matmul_softmax")
def matmul_softmax(c):
    (*batch, m, n), k, dtype = c.shape(2, 3, 4), c.pick(64, 128, c.size(300)), c.choice(FLOATS)
    m, n = (min(size, 4 * c.elements // (max(k, 16) * max(math.prod(batch), 1)) + 1) for size in (m, n))
    a, b = c.floats([*batch, m, k], dtype), c.floats([*c.broadcastable(batch), k, n], dtype)
    b = b.mT.contiguous().mT if c.one_in(2) else b
    options = hiding(c, [*batch, m, n], dtype, compute_type(dtype))
    a = tamed(a, largest(b.flatten()) * k * abs(options.get("scale", 1)))
    return Call(dict(a=a, b=b, **options), [dtype], restated=spread_mask(options, [*batch, m, n]))


@draws("merge_attention")
def merge_attention(c):
    (parts, *shape), dtype = c.shape(2, 3, 4), c.choice(FLOATS)
    listed = c.one_in(2)
    parts = max(1, min(parts, 70 if listed else 1000))
    lse = c.floats([parts, *shape[:-1]], compute_type(dtype), (math.inf, -math.inf))
    values = c.floats([parts, *shape], dtype).where(~lse.isinf()[..., None], math.nan)
    if listed:
        values, lse = [part.float() if dtype != F64 and c.one_in(9) else part for part in values], list(lse)
        dtype = F32 if any(part.dtype == F32 for part in values) else dtype
    return Call(dict(values=values, lse=lse, **c.some(base=2)), [dtype, compute_type(dtype)], floors={1: 1})
