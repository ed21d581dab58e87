"""The rest of a language model's decode step."""

from eaves._dispatch import run
from eaves._table import Arguments, Array, Result, compute_type, like, operation


@operation(lambda a: like(a.x), writes="residual")
def rms_norm(
    x: Array,
    weight: Array | None,
    *,
    eps: float = 1e-6,
    residual: Array | None = None,
    weight_offset: float = 0.0,
    out: Array | None = None,
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * (weight + weight_offset)` along the last axis.

    With `residual`, x is first added into it in place, and what it then stores is normalised.
    """
    return run("rms_norm", x, weight, eps, residual, weight_offset, out)


@operation(lambda a: like(a.gate))
def swiglu(
    gate: Array,
    up: Array,
    *,
    slope: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    out: Array | None = None,
) -> Array:
    """`g * sigmoid(slope * g) * (u + up_offset)`, by default `silu(gate) * up`. `out` may be gate or up.

    With `limit`, g is min(gate, limit), and u is up clamped to [-limit, limit].
    """
    return run("swiglu", gate, up, slope, limit, up_offset, out)


def attended(a: Arguments) -> list[Result]:
    heads = a.q.shape[:2]
    return [Result([*heads, a.v_cache.shape[-1]], a.q.dtype), Result(heads, compute_type(a.q))]


@operation(attended)
def decode_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    lengths: Array,
    *,
    page_table: Array | None = None,
    window: int | None = None,
    scale: float | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    query_offsets: Array | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """Attends one query per sequence, (B, Hq, D), to its first `lengths[b]` cached tokens.

    Returns (value, lse); the lse is (B, Hq), ready for `merge_attention`.

    Args:
        k_cache, v_cache: (pages, page_size, H, D), where H divides Hq.
        page_table: (B, pages per sequence). Without it, sequence b owns page b.
        window: Attends only to so many of the latest tokens.
        scale: By default D ** -0.5.
        k_scale, v_scale: What an fp8 cache was divided by.
        query_offsets: (B + 1,). q is then (T, Hq, D), and its rows from `query_offsets[b]` to the next offset
            are the newest tokens of sequence b. Each sees the cache up to itself.
        softcap: c turns a scaled score s into `c * tanh(s / c)`.
        sinks: (Hq,). One more score for each head, with a value of zeros.
    """
    options = page_table, window, scale, k_scale, v_scale, query_offsets, softcap, sinks
    return run("decode_attention", q, k_cache, v_cache, lengths, *options, out)
