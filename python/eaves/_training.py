"""The norms, gates and loss of a training step, with their backward forms."""

from typing import Literal

from eaves._dispatch import run
from eaves._table import Arguments, Array, Result, compute_type, like, operation


@operation(lambda a: like(a.x), writes="residual")
def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    residual: Array | None = None,
    out: Array | None = None,
) -> Array:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` along the last axis.

    With `residual`, x is first added into it in place, and what it then stores is normalised.
    """
    return run("layer_norm", x, weight, bias, eps, residual, out)


def like_weight(a: Arguments) -> Result | None:
    return None if a.weight is None else like(a.weight)


@operation(lambda a: [like(a.x), like_weight(a)])
def rms_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array | None]:
    """(dx, dweight) of `rms_norm`, given the gradient of its result. dx may be dy; dweight needs a weight."""
    return run("rms_norm_backward", dy, x, weight, eps, weight_offset, out)


@operation(lambda a: [like(a.x), like_weight(a), like_weight(a)])
def layer_norm_backward(
    dy: Array,
    x: Array,
    weight: Array | None,
    *,
    eps: float = 1e-5,
    out: tuple[Array | None, Array | None, Array | None] | None = None,
) -> tuple[Array, Array | None, Array | None]:
    """(dx, dweight, dbias) of `layer_norm`. dx may be dy; the other two are None without a weight."""
    return run("layer_norm_backward", dy, x, weight, eps, out)


@operation(lambda a: like(a.gate))
def geglu(
    gate: Array, up: Array, *, approximate: Literal["none", "tanh"] = "none", out: Array | None = None
) -> Array:
    """`gelu(gate) * up`. `out` may be gate or up."""
    return run("geglu", gate, up, approximate, out)


@operation(lambda a: [like(a.dy)] * 2)
def swiglu_backward(
    dy: Array,
    gate: Array,
    up: Array,
    *,
    slope: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """(dgate, dup) of `swiglu`, given the gradient of its result. Each may be one of the inputs."""
    return run("swiglu_backward", dy, gate, up, slope, limit, up_offset, out)


@operation(lambda a: [like(a.dy)] * 2)
def geglu_backward(
    dy: Array,
    gate: Array,
    up: Array,
    *,
    approximate: Literal["none", "tanh"] = "none",
    out: tuple[Array | None, Array | None] | None = None,
) -> tuple[Array, Array]:
    """(dgate, dup) of `geglu`, given the gradient of its result. Each may be one of the inputs."""
    return run("geglu_backward", dy, gate, up, approximate, out)


@operation(lambda a: Result(a.logits.shape[:-1], compute_type(a.logits)), writes="gradient")
def cross_entropy(
    logits: Array,
    targets: Array,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    gradient: Array | None = None,
    alpha: float | Array = 1.0,
    out: Array | None = None,
) -> Array:
    """Each row's loss, `-log_softmax(logits)[target]` along the last axis, in the compute type.

    Args:
        ignore_index: A row with this target has loss 0 and gradient 0.
        softcap: First turns each logit x into `softcap * tanh(x / softcap)`.
        gradient: Receives `alpha` times d loss / d logits in the same pass. It may be the logits.
    """
    return run("cross_entropy", logits, targets, ignore_index, label_smoothing, softcap, gradient, alpha, out)


@operation(lambda a: like(a.logits))
def cross_entropy_backward(
    dy: Array, logits: Array, targets: Array, ignore_index: int, label_smoothing: float, softcap: float | None
) -> Array:
    """For autograd alone: each row's gradient times its dy, rounded once."""
    return run("cross_entropy_backward", dy, logits, targets, ignore_index, label_smoothing, softcap)
