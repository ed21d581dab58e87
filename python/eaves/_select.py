"""Choosing along the last axis: by value, the larger first and NaN above all, and then the lower index."""

from eaves._dispatch import run
from eaves._table import Arguments, Array, Result, operation


def ranked(a: Arguments) -> list[Result]:
    shape = [*a.x.shape[:-1], a.k]
    return [Result(shape, a.x.dtype), Result(shape, "int64")]


@operation(ranked)
def top_k(x: Array, k: int, *, out: tuple[Array | None, Array | None] | None = None) -> tuple[Array, Array]:
    """The first k of each row in rank order, as (values, int64 indices). k is at most 2048."""
    return run("top_k", x, k, out)


@operation(lambda a: Result(a.logits.shape[:-1], "int64"))
def sample(
    logits: Array,
    uniform: Array,
    *,
    temperature: float | Array = 1.0,
    top_k: int | Array = 0,
    top_p: float | Array = 1.0,
    min_p: float | Array = 0.0,
    out: Array | None = None,
) -> Array:
    """Draws an int64 token from each row, or gives -1 for a row with a NaN or with only -inf.

    The token is the first kept one, in index order, at which the running share of the kept probability exceeds
    the row's `uniform`. The options apply in this order, and each may be an array with one element a row.

    Args:
        uniform: float32 or float64, in [0, 1).
        temperature: Divides the logits. 0 gives the first in rank.
        top_k: Keeps the first so many; 0 keeps all.
        top_p: Keeps the fewest that hold this share of the probability.
        min_p: Keeps those with at least this share of the largest probability.
    """
    return run("sample", logits, uniform, temperature, top_k, top_p, min_p, out)
