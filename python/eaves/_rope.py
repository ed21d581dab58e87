"""Rotary position embedding, and writing keys and values to a cache."""

from typing import Any, Literal, TypeAlias

from eaves._dispatch import run
from eaves._frequencies import RopeFrequencies
from eaves._table import Arguments, Array, Result, like, operation

Layout: TypeAlias = Literal["bhsd", "bshd", "thd"]


def rotated(a: Arguments) -> list[Result | None]:
    return [like(a.q), None if a.k is None else like(a.k)]


@operation(rotated)
def rope(
    q: Array,
    k: Array | None,
    cos: Array,
    sin: Array,
    *,
    layout: Layout,
    positions: Array | None = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    backward: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Any]:
    """Rotates q, and k unless it is None, in one launch. Returns (q, k); `out=(q, k)` works in place.

    Args:
        cos, sin: (S, R/2) or (1 or B, S, R/2); with `positions`, (P, R/2).
        layout: The axes of q and k; "thd" is for packed tokens.
        positions: The rows of the tables to use, as (S,) or (1 or B, S).
        rotary_dim: R, the number of leading features that rotate; by default all.
        interleaved: Pairs neighbours, rather than feature i with i + R/2.
        backward: Negates sin, which gives the gradient.
    """
    return run("rope", q, k, cos, sin, layout, positions, rotary_dim, interleaved, backward, out)


@operation(rotated)
def rope_at(
    q: Array,
    k: Array | None,
    frequencies: RopeFrequencies,
    positions: Array,
    *,
    layout: Layout,
    interleaved: bool = False,
    backward: bool = False,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Any]:
    """`rope` with no tables: the angles are formed in the kernel, and are exact at every position.

    If the frequencies have sections, `positions` has a leading axis of 3.
    """
    return run("rope_at", q, k, frequencies, positions, layout, interleaved, backward, out)


@operation(writes="k_cache v_cache")
def append_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
) -> None:
    """Stores token t of k and v, (T, H, D), in caches of (pages, page_size, H, D).

    `slots[t]` is page * page_size + offset; a negative slot is skipped. An fp8 cache stores value / scale.
    """
    run("append_kv", k, v, k_cache, v_cache, slots, k_scale, v_scale)


@operation(lambda a: like(a.q), writes="k_cache v_cache")
def rope_append(
    q: Array,
    k: Array,
    v: Array,
    frequencies: RopeFrequencies,
    positions: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    interleaved: bool = False,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    out: Array | None = None,
) -> Array:
    """`rope_at` and `append_kv` in one launch. Returns the rotated q; k goes straight into its cache."""
    return run(
        "rope_append",
        q,
        k,
        v,
        frequencies,
        positions,
        k_cache,
        v_cache,
        slots,
        interleaved,
        k_scale,
        v_scale,
        out,
    )
