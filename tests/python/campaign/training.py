"""Random norms, gates and losses, with their backward forms."""

import math

import torch

import reference
from campaign.chance import BF16, F16, F32, NOT_FINITE, Call, compute_type, draws, largest
from cases import FLOATS


def parameter(c, x):
    return c.floats(x.shape[-1:], c.pick(x.dtype, compute_type(x.dtype), *[F16, BF16] * (x.dtype == F32)))


def norm_arguments(c, name, whole_range):
    x = c.floats(c.shape(1, 2, 2, 3, 4), c.choice(FLOATS), whole_range=whole_range)
    arguments = dict(x=x, weight=None if c.one_in(4) else parameter(c, x))
    if name.startswith("rms") and arguments["weight"] is not None:
        arguments |= c.some(weight_offset=c.number())
    return arguments | c.some(eps=c.pick(2.0**-40, 2.0**-20, 0.5))


def shifted(x, name):
    """Layer norm does not see a row's level, so that a large mean excuses no error."""
    x = x.double()
    return x - x.nanmedian(-1, keepdim=True).values if name.startswith("layer") and x.numel() else x


def weight_size(arguments):
    weight = arguments["weight"]
    return 1 if weight is None else (weight.double() + arguments.get("weight_offset", 0)).abs()


@draws("rms_norm", "layer_norm")
def norm(c, name):
    adds = c.one_in(3)
    arguments = norm_arguments(c, name, whole_range=not adds)
    x, floors = arguments["x"], {}
    if name == "layer_norm":
        arguments |= c.some(bias=parameter(c, x))
        floors[0] = weight_size(arguments)
    if not adds:
        return Call(arguments, [x.dtype], reuses={0: "x"}, floors=floors, restated={"x": shifted(x, name)})
    residual = c.floats(x.shape, c.pick(x.dtype, compute_type(x.dtype))).clamp(-3e4, 3e4)
    arguments |= dict(x=(x := x.clamp(-3e4, 3e4)), residual=residual)
    stored = {"x": torch.zeros(x.shape), "residual": (x.double() + residual.double()).to(residual.dtype)}
    return Call(arguments, [x.dtype], "residual", {0: "x"}, floors, stored)


@draws("rms_norm_backward", "layer_norm_backward")
def norm_backward(c, name):
    arguments = norm_arguments(c, name, whole_range=False)
    x, weight = shifted(arguments["x"], name), arguments["weight"]
    dy = arguments["dy"] = c.floats(x.shape, arguments["x"].dtype)
    centred = x - x.mean(-1, keepdim=True) if name.startswith("layer") else x
    spread = (centred.square().mean(-1, keepdim=True) + arguments.get("eps", 1e-6)).sqrt()
    floors = {0: largest(dy.double() * weight_size(arguments)) / spread}
    if name.startswith("layer"):
        floors[1] = reference.column_sum(dy.double().square()).sqrt()
    sums = [] if weight is None else [weight.dtype] * (1 + name.startswith("layer"))
    return Call(arguments, [dy.dtype, *sums], reuses={0: "dy"}, floors=floors, restated={"x": x})


@draws("swiglu", "geglu", "swiglu_backward", "geglu_backward")
def gate(c, name):
    shape, dtype, backward = c.shape(0, 1, 2, 2, 3, 4), c.choice(FLOATS), name.endswith("backward")
    arrays = {argument: c.floats(shape, dtype) for argument in ["dy"] * backward + ["gate", "up"]}
    if name.startswith("swiglu"):
        options = c.some(slope=c.number(), limit=c.number(positive=True), up_offset=c.number())
    else:
        options = c.some(approximate=c.pick("tanh", "tanh", "none"))
    return Call(arrays | options, [dtype] * (1 + backward), reuses=dict.fromkeys((0, 1), " ".join(arrays)))


@draws("cross_entropy")
def cross_entropy(c):
    (*batch, classes), dtype = c.shape(1, 2, 2, 3), c.choice(FLOATS)
    classes, compute = max(classes, 1), compute_type(dtype)
    options = c.some(
        ignore_index=c.pick(0, -1, classes), label_smoothing=c.pick(0.125, 1.0), softcap=c.number(positive=True)
    )
    logits = c.floats([*batch, classes], dtype, (*NOT_FINITE, -math.inf)).contiguous()
    targets = c.integers(batch, 0, classes).where(
        c.integers(batch, 0, 5) > 0, options.get("ignore_index", -100)
    )
    arguments = dict(logits=logits, targets=targets, **options)
    # Smoothing takes the mean logit from the peak, and so may lose a few of its last places.
    floors = {0: 1 + options.get("label_smoothing", 0) * largest(logits)[..., 0] / 64}
    if c.one_in(3):
        return Call(arguments, [compute], floors=floors)
    arguments |= dict(gradient=c.pick(logits, c.bits(logits.shape, dtype)), **c.some(alpha=c.scalar(compute)))
    shares = reference.copy(logits.double(), softcap=options.get("softcap")).softmax(-1)
    terms = shares + (torch.arange(classes) == targets[..., None]) + options.get("label_smoothing", 0) / classes
    return Call(
        arguments, [compute], "gradient", floors=floors | {"gradient": terms * abs(arguments.get("alpha", 1))}
    )
