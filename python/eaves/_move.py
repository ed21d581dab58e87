"""Moving data: elements of any type of 1, 2, 4, 8 or 16 bytes, bit for bit."""

from collections.abc import Sequence

from eaves._dispatch import run
from eaves._table import Arguments, Array, DType, Result, like, operation


@operation(lambda a: like(a.x, a.dtype))
def copy(
    x: Array,
    *,
    dtype: DType = None,
    alpha: float | Array | None = None,
    bias: float | Array | None = None,
    softcap: float | None = None,
    out: Array | None = None,
) -> Array:
    """Copies x. With another type or any option, gives `alpha * x + bias` as floats, rounded once.

    x is then a float, uint8 or int8. `alpha` and `bias` are numbers, or arrays of the compute type that
    broadcast to x. `softcap` c turns each result y into `c * tanh(y / c)`. A store to fp8 saturates.
    """
    return run("copy", x, dtype, alpha, bias, softcap, out)


@operation(lambda a: Result([a.x.shape[axis] for axis in a.axes], a.x.dtype))
def permute(x: Array, axes: Sequence[int], *, out: Array | None = None) -> Array:
    """`numpy.transpose(x, axes)` as a C-contiguous array."""
    return run("permute", x, axes, out)


def permuted_matrix(a: Arguments) -> Result:
    shape = list(a.x.shape)
    if a.layout.startswith("bmm"):
        (down, up), factor = (0, -1 if a.layout.endswith("_row") else -2), a.sizes[0]
        down, up = (up, down) if a.inverse else (down, up)
        shape[down], shape[up] = shape[down] // factor, shape[up] * factor
    else:
        first, second = (a.sizes[1], a.sizes[0]) if a.inverse else (a.sizes[0], a.sizes[1])
        shape[-2], shape[-1] = shape[-2] // first * second, shape[-1] // second * first
    return Result(shape, a.x.dtype, column_major=a.layout.endswith("_column"))


@operation(permuted_matrix)
def permute_matrix(
    x: Array, layout: str, sizes: Sequence[int], *, inverse: bool = False, out: Array | None = None
) -> Array:
    """Rearranges matrices into one of CUTLASS's GEMM layouts; `inverse=True` undoes the same call.

    `layout` is "0213_row" or "0213_column" (two sizes), "20314_row" or "02413_column" (three), or
    "bmm0213_row" or "bmm0321_column" (one). The `_column` layouts give column-major matrices.
    """
    return run("permute_matrix", x, layout, sizes, inverse, out)


@operation(lambda a: Result([*a.indices.shape, *a.x.shape[1:]], a.x.dtype))
def take(x: Array, indices: Array, *, out: Array | None = None) -> Array:
    """`x[indices]` along axis 0. An index out of range is a ValueError on the CPU, and gives zeros on a GPU."""
    return run("take", x, indices, out)


def joined(a: Arguments) -> Result:
    if not isinstance(a.arrays, Sequence):
        pieces, *shape = a.arrays.shape
        shape[a.axis] = pieces * shape[a.axis]
        return Result(shape, a.arrays.dtype)
    shape = list(a.arrays[0].shape)
    shape[a.axis] = sum(piece.shape[a.axis] for piece in a.arrays)
    return Result(shape, a.arrays[0].dtype)


@operation(joined)
def concat(arrays: Sequence[Array], axis: int = 0, *, out: Array | None = None) -> Array:
    """Joins any number of arrays of one type, empty ones too, along `axis`."""
    return run("concat", arrays, axis, out)
