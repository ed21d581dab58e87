"""Softmax: whole, split into tiles, fused with a matrix product, and merged across key ranges."""

import math
from collections.abc import Sequence

from eaves._dispatch import run
from eaves._table import Arguments, Array, DType, Result, broadcast, compute_type, like, operation, without


@operation(lambda a: like(a.x, a.dtype))
def softmax(
    x: Array,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: Array | None = None,
    causal: bool = False,
    lengths: Array | None = None,
    dtype: DType = None,
    out: Array | None = None,
) -> Array:
    """The softmax of `scale * x` along `axis`. A row with nothing visible gives zeros.

    Args:
        mask: Broadcasts to x. A float mask is added to the scores; a bool mask keeps them where true.
        causal: Hides column j from row i where j > i + columns - rows, so that the last row sees all.
        lengths: Integers of rank `x.ndim - 1`. Hides each row's columns from its length on.
    """
    return run("softmax", x, axis, scale, mask, causal, lengths, dtype, out)


@operation(lambda a: like(a.x, a.dtype))
def log_softmax(
    x: Array,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: Array | None = None,
    causal: bool = False,
    lengths: Array | None = None,
    dtype: DType = None,
    out: Array | None = None,
) -> Array:
    """The logarithm of `softmax`, with the same arguments. Hidden scores give -inf."""
    return run("log_softmax", x, axis, scale, mask, causal, lengths, dtype, out)


@operation(lambda a: Result(without(a.x.shape, a.axis), a.dtype or compute_type(a.x)))
def logsumexp(
    x: Array,
    axis: int = -1,
    *,
    scale: float = 1.0,
    mask: Array | None = None,
    causal: bool = False,
    lengths: Array | None = None,
    dtype: DType = None,
    out: Array | None = None,
) -> Array:
    """The logarithm of `softmax`'s denominator, in the compute type by default. `axis` is dropped."""
    return run("logsumexp", x, axis, scale, mask, causal, lengths, dtype, out)


@operation(lambda a: like(a.y))
def softmax_backward(
    y: Array, dy: Array, axis: int = -1, *, scale: float = 1.0, out: Array | None = None
) -> Array:
    """The gradient of `softmax` with result y: `scale * y * (dy - sum(y * dy))`. `out` may be y or dy."""
    return run("softmax_backward", y, dy, axis, scale, out)


def partials(a: Arguments) -> list[Result]:
    *batch, rows, columns = a.x.shape
    return [Result([*batch, (columns + a.tile - 1) // a.tile, rows], compute_type(a.x))] * 2


@operation(partials)
def softmax_partials(
    x: Array, tile: int = 128, *, scale: float = 1.0, out: tuple[Array | None, Array | None] | None = None
) -> tuple[Array, Array]:
    """For x of (..., M, N), each tile's largest score and its sum of exp(score - peak).

    Returns (peak, total), both (..., ceil(N / tile), M) in the compute type, as a CUTLASS epilogue leaves them.
    """
    return run("softmax_partials", x, tile, scale, out)


@operation(lambda a: [Result(without(a.peak.shape, -2), compute_type(a.peak))] * 2)
def softmax_finalize(
    peak: Array, total: Array, *, out: tuple[Array | None, Array | None] | None = None
) -> tuple[Array, Array]:
    """From partials of (..., T, M), each row's largest score and one over its whole sum.

    Returns (peak, inverse), both (..., M). `out` may be tile 0 of the inputs.
    """
    return run("softmax_finalize", peak, total, out)


@operation(lambda a: like(a.x, a.dtype))
def softmax_apply(
    x: Array, peak: Array, inverse: Array, *, scale: float = 1.0, dtype: DType = None, out: Array | None = None
) -> Array:
    """`exp(scale * x - peak) * inverse`, with each row's statistics from `softmax_finalize`."""
    return run("softmax_apply", x, peak, inverse, scale, dtype, out)


@operation(writes="peak total")
def softmax_finalize_grouped(
    peak: Array, total: Array, sizes: Array, peak_offsets: Array, total_offsets: Array, tile: int = 128
) -> None:
    """Finalizes G problems in one launch, each into its own tile 0.

    `peak` and `total` are flat. `sizes` is (G, 2), holding M and N; the offsets are (G,) and count elements.
    """
    run("softmax_finalize_grouped", peak, total, sizes, peak_offsets, total_offsets, tile)


def scores(a: Arguments) -> Result:
    return Result([*broadcast(a.a.shape[:-2], a.b.shape[:-2]), a.a.shape[-2], a.b.shape[-1]], a.a.dtype)


@operation(scores)
def matmul_softmax(
    a: Array,
    b: Array,
    *,
    scale: float = 1.0,
    mask: Array | None = None,
    causal: bool = False,
    lengths: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`softmax(a @ b)` for (..., M, K) and (..., K, N). The scores are never rounded to 16 bits."""
    return run("matmul_softmax", a, b, scale, mask, causal, lengths, out)


def merged(a: Arguments) -> list[Result]:
    listed = isinstance(a.values, Sequence)
    widest = sorted(a.values, key=lambda part: part.dtype.itemsize)[-1] if listed else a.values
    shape = widest.shape if listed else widest.shape[1:]
    return [Result(shape, widest.dtype), Result(shape[:-1], compute_type(widest))]


@operation(merged)
def merge_attention(
    values: Array | Sequence[Array],
    lse: Array | Sequence[Array],
    *,
    base: float = math.e,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """Joins attention over P separate key ranges, and returns (value, lse).

    `values` is (P, ..., D) and `lse` is (P, ...), or each is a list of P arrays. Logarithms are to `base`,
    e or 2. A part whose lse is infinite is empty.
    """
    return run("merge_attention", values, lse, base, out)
