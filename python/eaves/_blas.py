"""BLAS levels 1 and 2 for any float. Increments and transposition are views, such as `x[::-2]` and `a.T`.

`alpha` and `beta` are numbers, or one-element arrays of the compute type that are read when the kernel runs.
"""

from eaves._dispatch import run
from eaves._table import Array, DType, Result, compute_type, operation, sum_type


@operation(lambda a: Result(a.a.shape[:1], a.dtype or sum_type(a.x)))
def gemv(
    a: Array,
    x: Array,
    *,
    alpha: float | Array = 1.0,
    beta: float | Array = 0.0,
    row_scale: Array | None = None,
    dtype: DType = None,
    out: Array | None = None,
) -> Array:
    """`alpha * row_scale * (a @ x) + beta * out`.

    x has a's type, or a wider one up to float32 when a is narrow. The result has x's type (float32 for fp8)
    unless `dtype` or `out` says otherwise. `row_scale` is (M,) in the compute type.
    """
    return run("gemv", a, x, alpha, beta, row_scale, dtype, out)


@operation(lambda a: Result((), compute_type(a.x)))
def dot(x: Array, y: Array, *, out: Array | None = None) -> Array:
    """The sum of `x * y`, as a 0-d array of the compute type on the data's device."""
    return run("dot", x, y, out)


@operation(lambda a: Result((), compute_type(a.x)))
def nrm2(x: Array, *, out: Array | None = None) -> Array:
    """The Euclidean norm as a 0-d array of the compute type, with no overflow or underflow on the way."""
    return run("nrm2", x, out)


@operation(writes="y")
def axpy(alpha: float | Array, x: Array, y: Array) -> Array:
    """`y += alpha * x`, in place; returns y. With alpha 0, x is not read."""
    run("axpy", alpha, x, y)
    return y


@operation(writes="x")
def scal(alpha: float | Array, x: Array) -> Array:
    """`x *= alpha`, in place; returns x. NaN stays NaN, with alpha 0 too."""
    run("scal", alpha, x)
    return x
