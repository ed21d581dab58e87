"""The gradients of the norms, the gates and the loss.

They come from the backward kernels. Those have no gradient themselves, so a backward pass that autograd follows
in its turn takes PyTorch's formulas.
"""

import math

import torch
from torch import Tensor

from eaves._table import Arguments, ops
from eaves._torch.gradients import Found, gradient, wide


def norm_formulas(a: Arguments, g: Tensor, centred: bool, offset: float = 0.0) -> Found:
    # In units of each row's peak no square leaves the range. The result does not depend on the unit.
    x, floor = wide(a.x), a.eps**0.5
    pull = wide(g) if a.weight is None else wide(g) * (wide(a.weight) + offset)
    if centred:
        x = x - x.detach().mean(-1, keepdim=True)
        x, pull = x - x.mean(-1, keepdim=True), pull - pull.mean(-1, keepdim=True)
    peak = torch.nn.functional.pad(x.detach().abs(), (0, 1), value=floor).amax(-1, keepdim=True)
    x = x / peak
    inverse = (x.square().mean(-1, keepdim=True) + (floor / peak).square()).rsqrt()
    unit = x * inverse
    dx = (pull - unit * (pull * unit).mean(-1, keepdim=True)) / (peak / inverse)
    return {"x": dx, "weight": ops.column_sum(wide(g) * unit)}


@gradient("rms_norm", x="x weight", weight="x weight")
def rms_norm(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    if torch.is_grad_enabled():
        return norm_formulas(a, g, False, a.weight_offset)
    dx, dweight = ops.rms_norm_backward(g, a.x, a.weight, eps=a.eps, weight_offset=a.weight_offset)
    return {"x": dx, "weight": dweight}


@gradient("layer_norm", x="x weight", weight="x weight", bias="")
def layer_norm(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    found: Found = {}
    if wanted != {"bias"} and torch.is_grad_enabled():
        found = norm_formulas(a, g, True)
    elif wanted != {"bias"}:
        found["x"], found["weight"], found["bias"] = ops.layer_norm_backward(g, a.x, a.weight, eps=a.eps)
    if "bias" in wanted and (found.get("bias") is None or found["bias"].dtype != a.bias.dtype):
        found["bias"] = ops.column_sum(g, dtype=a.bias.dtype)
    return found


def through_logistic(gate: Tensor, z: Tensor, slope_of_z: Tensor | float) -> tuple[Tensor, Tensor]:
    """gate * sigmoid(z), and its slope."""
    opening = z.sigmoid()
    return gate * opening, opening + gate * opening * (-z).sigmoid() * slope_of_z


@gradient("swiglu", gate="gate up", up="gate up")
def swiglu(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    if not torch.is_grad_enabled():
        dgate, dup = ops.swiglu_backward(g, a.gate, a.up, slope=a.slope, limit=a.limit, up_offset=a.up_offset)
        return {"gate": dgate, "up": dup}
    limit = math.inf if a.limit is None else a.limit
    gate, up = wide(a.gate).clamp(max=limit), wide(a.up).clamp(-limit, limit)
    value, slope = through_logistic(gate, a.slope * gate, a.slope)
    return {
        "gate": (wide(g) * slope * (up + a.up_offset)).masked_fill(wide(a.gate) > limit, 0),
        "up": (wide(g) * value).masked_fill(wide(a.up).abs() > limit, 0),
    }


@gradient("geglu", gate="gate up", up="gate up")
def geglu(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    if not torch.is_grad_enabled():
        dgate, dup = ops.geglu_backward(g, a.gate, a.up, approximate=a.approximate)
        return {"gate": dgate, "up": dup}
    gate, peak = wide(a.gate), (2 * math.pi) ** -0.5
    square = gate.clamp(-100, 100).square()  # beyond this nothing changes, and the square could overflow
    if a.approximate == "tanh":
        bend = 4 * peak * 0.044715 * square
        value, slope = through_logistic(gate, gate * (4 * peak + bend), 4 * peak + 3 * bend)
    else:
        opening = (gate * -(0.5**0.5)).erfc() / 2
        value, slope = gate * opening, opening + gate * peak * (square / -2).exp()
    return {"gate": wide(g) * slope * wide(a.up), "up": wide(g) * value}


@gradient("cross_entropy", logits="logits targets")
def cross_entropy(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    if not torch.is_grad_enabled():
        options = a.ignore_index, a.label_smoothing, a.softcap
        return {"logits": ops.cross_entropy_backward(g, a.logits, a.targets, *options)}
    targets, classes = a.targets[..., None], a.logits.shape[-1]
    ignored = targets == a.ignore_index
    logits = wide(a.logits).masked_fill(ignored, 0)
    scores = logits if a.softcap is None else a.softcap * (logits / a.softcap).tanh()
    hit = (torch.arange(classes, device=logits.device) == targets).to(logits.dtype)
    found = scores.softmax(-1) - a.label_smoothing / max(classes, 1) - (1 - a.label_smoothing) * hit
    if a.softcap is not None:
        found = found * (4 * (logits * (2 / a.softcap)).sigmoid() * (logits * (-2 / a.softcap)).sigmoid())
    stray = (targets < 0) | (targets >= classes)
    return {"logits": (found * g[..., None]).masked_fill(stray, math.nan).masked_fill(ignored, 0)}
