"""Moving data: elements of any type of 1, 2, 4, 8 or 16 bytes, bit for bit."""

from collections.abc import Sequence

from eaves._dispatch import Array, DType, run


def copy(
    x: Array, *, dtype: DType = None, alpha: float | Array | None = None, out: Array | None = None
) -> Array:
    """Copies x. With another float type or an alpha, gives `alpha * x`, rounded once.

    A store to fp8 saturates. `alpha` is a number, or a one-element array of the compute type.
    """
    return run("copy", x, dtype, alpha, out)


def permute(x: Array, axes: Sequence[int], *, out: Array | None = None) -> Array:
    """`numpy.transpose(x, axes)` as a C-contiguous array."""
    return run("permute", x, axes, out)


def permute_matrix(
    x: Array, layout: str, sizes: Sequence[int], *, inverse: bool = False, out: Array | None = None
) -> Array:
    """Rearranges matrices into one of CUTLASS's GEMM layouts; `inverse=True` undoes the same call.

    `layout` is "0213_row" or "0213_column" (two sizes), "20314_row" or "02413_column" (three), or
    "bmm0213_row" or "bmm0321_column" (one). The `_column` layouts give column-major matrices.
    """
    return run("permute_matrix", x, layout, sizes, inverse, out)


def concat(arrays: Sequence[Array], axis: int = 0, *, out: Array | None = None) -> Array:
    """Joins any number of arrays of one type, empty ones too, along `axis`."""
    return run("concat", arrays, axis, out)
