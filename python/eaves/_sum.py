"""Sums of any floats, fp8 included."""

from eaves._dispatch import run
from eaves._table import Array, DType, Result, broadcast, operation, sum_type


@operation(lambda a: Result(broadcast(a.a.shape, a.b.shape), a.a.dtype))
def add(a: Array, b: Array, *, out: Array | None = None) -> Array:
    """`a + b` for arrays of one type that broadcast against each other. `out` may be a or b."""
    return run("add", a, b, out)


@operation(lambda a: Result(a.x.shape[-1:], a.dtype or sum_type(a.x)))
def column_sum(x: Array, *, dtype: DType = None, accumulate: bool = False, out: Array | None = None) -> Array:
    """Sums x over every axis but the last, as a bias gradient does.

    The result has x's type (float32 for fp8) unless `dtype` or `out` says otherwise.
    `accumulate` adds to `out`.
    """
    return run("column_sum", x, dtype, accumulate, out)
