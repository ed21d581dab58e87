"""The gradient of each differentiable operation.

A formula takes the call's arguments and `result`, the names whose gradient is wanted, and the incoming
gradients. Autograd casts what it returns to the argument's type, and sums over axes that were broadcast.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eaves._table import Arguments, compute_type, ops

Found = dict[str, Any]
Formula = Callable[..., Found]
Notes = dict[str, Callable[[Arguments], Any]]


@dataclass
class Outline:
    """What a formula sees of a tensor that was not kept for it."""

    shape: torch.Size
    dtype: torch.dtype
    saved: int | None


@dataclass
class Gradient:
    formula: Formula
    keeps: dict[str, list[str]]
    notes: Notes


GRADIENTS: dict[str, Gradient] = {}


def gradient(name: str, notes: Notes | None = None, /, **keeps: str) -> Callable[[Formula], Formula]:
    """Each keyword is an argument that a gradient flows to, and lists the tensors to keep for it.

    `notes` work out more such tensors at the time of the call, where that saves keeping a larger one.
    """

    def add(formula: Formula) -> Formula:
        kept = {argument: names.split() for argument, names in keeps.items()}
        GRADIENTS[name] = Gradient(formula, kept, notes or {})
        return formula

    return add


def wide(x: Tensor) -> Tensor:
    return x.to(getattr(torch, compute_type(x)))


def surely_equal(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """False where the answer depends on data, which a compiled graph cannot ask."""
    if all(isinstance(size, int) for size in (*a, *b)):
        return a == b
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq  # slow to import

    return statically_known_true(sym_eq(a, b))


def summed_to(shape: torch.Size, g: Tensor) -> Tensor:
    """Undoes a broadcast. Tensor.sum_to_size would ask about sizes that depend on data."""
    if surely_equal(shape, g.shape):
        return g
    if surely_equal(shape, g.shape[-1:]):
        return ops.column_sum(g)
    sizes = [1] * (g.ndim - len(shape)) + list(shape)
    axes = [axis for axis, size in enumerate(sizes) if surely_equal((size,), (1,))]
    return wide(g).sum(axes).reshape(shape) if axes else g


def only(wanted: set[str], **formulas: Callable[[], Any]) -> Found:
    return {name: formulas[name]() for name in wanted}


def plain(scalar: Any) -> Any:
    return scalar.reshape(()) if isinstance(scalar, Tensor) else scalar


@gradient(
    "copy",
    {"capped": lambda a: None if a.softcap is None else [a.x, a.alpha, a.bias]},
    x="alpha capped",
    alpha="x capped",
    bias="capped",
)
def copy(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    compute = getattr(torch, compute_type(g if a.x.dtype.itemsize < 8 else a.x))
    if a.softcap is not None:  # 1 - tanh^2 would cancel far from zero
        x, alpha, bias = a.capped
        doubled = ops.copy(x, dtype=compute, alpha=alpha, bias=bias) * (2 / a.softcap)
        g = g.to(compute) * (4 * doubled.sigmoid() * (-doubled).sigmoid())

    def reaching(shape: torch.Size, terms: Tensor) -> Tensor:
        ones = [1] * (len(shape) - g.ndim)  # one element may have any rank
        return summed_to(shape, terms.expand([*ones, *terms.shape]))

    return only(
        wanted,
        x=lambda: g if a.alpha is None else ops.copy(g, dtype=a.x.dtype, alpha=a.alpha),
        alpha=lambda: reaching(a.alpha.shape, g.to(compute) * a.x.to(compute)),
        bias=lambda: reaching(a.bias.shape, g.to(compute)),
    )


@gradient("permute", x="")
def permute(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    axes = [axis % g.ndim for axis in a.axes]
    return {"x": ops.permute(g, [axes.index(axis) for axis in range(g.ndim)])}


@gradient("permute_matrix", x="")
def permute_matrix(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    return {"x": ops.permute_matrix(g, a.layout, a.sizes, inverse=not a.inverse)}


@gradient("concat", arrays="")
def concat(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    if isinstance(a.arrays, list):
        return {"arrays": g.split([piece.shape[a.axis] for piece in a.arrays], a.axis)}
    axis = a.axis % g.ndim
    pieces, *shape = a.arrays.shape
    return {"arrays": g.reshape(*shape[:axis], pieces, *shape[axis:]).movedim(axis, 0)}


@gradient("top_k", {"indices": lambda a: a.result[1]}, x="indices")
def top_k(a: Arguments, wanted: set[str], g: Tensor, _: Tensor) -> Found:
    return {"x": g.new_zeros(a.x.shape).scatter(-1, a.indices, g)}


@gradient("add", a="", b="")
def add(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    return {name: summed_to(getattr(a, name).shape, g) for name in wanted}


@gradient("column_sum", x="")
def column_sum(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    return {"x": g.to(a.x.dtype).expand(a.x.shape)}


def through_softmax(y: Tensor, g: Tensor, axis: int, scale: float) -> Tensor:
    if torch.is_grad_enabled():  # the kernel has no gradient
        return scale * wide(y) * (wide(g) - (wide(y) * wide(g)).sum(axis, keepdim=True))
    return ops.softmax_backward(y, g, axis, scale=scale)


def from_scores(a: Arguments, wanted: set[str], scores: Tensor) -> Found:
    return only(wanted, x=lambda: scores * a.scale, mask=lambda: scores)


@gradient("softmax", x="result", mask="result")
def softmax(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    if wanted == {"x"} and a.x.dtype == g.dtype:
        return {"x": through_softmax(a.result, g, a.axis, a.scale)}
    compute = torch.promote_types(wide(g).dtype, a.x.dtype)  # the result's type may lack the range
    return from_scores(a, wanted, through_softmax(a.result.to(compute), g.to(compute), a.axis, 1.0))


def hidden_scores(a: Arguments) -> Tensor:
    """Where a score is -inf. A result of -inf does not tell, since it may be a finite one that overflowed."""
    hidden = a.x.isinf()
    if a.mask is not None:
        hidden = hidden | (~a.mask if a.mask.dtype == torch.bool else a.mask == -math.inf)
    rows, columns = [1, 1, *a.x.shape][-2:]
    if a.causal and a.x.ndim > 1:
        hidden = hidden | hidden.new_ones(rows, columns).triu(columns - rows + 1)
    if a.lengths is not None:
        hidden = hidden | (torch.arange(columns, device=a.x.device) >= a.lengths[..., None])
    return hidden


@gradient("log_softmax", {"hidden": hidden_scores}, x="result hidden", mask="result hidden")
def log_softmax(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    visible = wide(g).masked_fill(a.hidden, 0)
    return from_scores(a, wanted, visible - wide(a.result).exp() * visible.sum(a.axis, keepdim=True))


@gradient("logsumexp", x="x mask lengths", mask="x mask lengths")
def logsumexp(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    hiding = {"mask": a.mask, "causal": a.causal, "lengths": a.lengths}
    y = ops.softmax(a.x, a.axis, scale=a.scale, dtype=torch.promote_types(wide(g).dtype, a.x.dtype), **hiding)
    return from_scores(a, wanted, y * (g.unsqueeze(a.axis) if y.ndim else g))


@gradient("matmul_softmax", a="result b", b="result a", mask="result")
def matmul_softmax(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    scores, batch = through_softmax(a.result, g, -1, 1.0).to(a.a.dtype), g.shape[:-2]

    def scaled_product(*factors: Tensor) -> Tensor:
        """The scale goes on the sum before that is rounded: neither factor times it need fit in float16."""
        left, right = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in factors)
        product = torch.baddbmm(left.new_zeros(()), left, right, beta=0, alpha=a.scale)
        return product.view(*batch, *product.shape[1:])

    return only(
        wanted,
        a=lambda: scaled_product(scores, a.b.mT),
        b=lambda: scaled_product(a.a.mT, scores),
        mask=lambda: through_softmax(wide(a.result), wide(g), -1, 1.0),
    )


@gradient("merge_attention", values="lse", lse="values lse")
def merge_attention(a: Arguments, wanted: set[str], g: Tensor, g_lse: Tensor) -> Found:
    def stacked(parts: Tensor | list[Tensor]) -> Tensor:
        return wide(parts) if isinstance(parts, Tensor) else torch.stack([wide(part) for part in parts])

    # The base is 2 or e. A compiled graph can work out this line through both, but not a logarithm.
    log_base = math.log(2) + (a.base - 2) * ((1 - math.log(2)) / (math.e - 2))
    lse = stacked(a.lse)
    filled = ~lse.isinf()
    weights = ops.softmax(lse, 0, scale=log_base, mask=filled)

    def to_lse() -> Tensor:
        pull = (stacked(a.values).where(filled[..., None], 0) * wide(g)).sum(-1)
        return weights * (log_base * (pull - (weights * pull).sum(0)) + g_lse)

    return only(wanted, values=lambda: weights[..., None] * wide(g), lse=to_lse)


@gradient("gemv", a="x alpha row_scale", x="a alpha row_scale", alpha="a x row_scale", row_scale="a x alpha")
def gemv(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    g = g.double() if a.a.dtype == torch.float64 else wide(g)

    def rows() -> Tensor:
        return g * plain(a.alpha) if a.row_scale is None else g * plain(a.alpha) * a.row_scale

    return only(
        wanted,
        a=lambda: torch.outer(rows(), wide(a.x)),
        x=lambda: ops.gemv((a.a.double() if g.dtype == torch.float64 else a.a).mT, rows()),
        alpha=lambda: (
            (g * ops.gemv(a.a, a.x, row_scale=a.row_scale, dtype=g.dtype)).sum().reshape(a.alpha.shape)
        ),
        row_scale=lambda: g * ops.gemv(a.a, a.x, alpha=a.alpha, dtype=g.dtype),
    )


@gradient("linear", x="weight codes scales zeros factor", weight="x", bias="")
def linear(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    """Both products are as large as the weight, whatever the rows, and so go through PyTorch's."""
    dtype = torch.promote_types(g.dtype if g.dtype.itemsize > 1 else torch.float32, a.x.dtype)
    g = g.to(dtype)

    def to_x() -> Tensor:
        if a.codes is None:
            return g @ a.weight.to(dtype)
        ranged = torch.float32 if dtype == torch.float16 else dtype  # float16 may not hold the weight
        return g.to(ranged) @ ops.dequantize(
            a.codes, a.scales, a.code, a.block, a.zeros, a.factor, ranged, None
        )

    def rows(array: Tensor) -> Tensor:
        return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])

    return only(
        wanted,
        x=to_x,
        weight=lambda: rows(g).mT @ rows(a.x).to(dtype),
        bias=lambda: ops.column_sum(wide(rows(g))),
    )


@gradient("dot", x="y", y="x")
def dot(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    return only(wanted, x=lambda: ops.copy(a.y, alpha=g), y=lambda: ops.copy(a.x, alpha=g))


@gradient("nrm2", x="x result")
def nrm2(a: Arguments, wanted: set[str], g: Tensor) -> Found:
    x = wide(a.x) * torch.where(a.result.isinf(), 2.0**-32, 1.0)  # the norm may overflow, but x / norm cannot
    norm = ops.nrm2(x)
    return {"x": x / norm.where(norm != 0, 1) * g}


def turned_back(rotate: Any, a: Arguments, g_q: Tensor, g_k: Tensor, *angles: Any, **options: Any) -> Found:
    options.update(layout=a.layout, interleaved=a.interleaved, backward=not a.backward)
    q, k = rotate(g_q, None if a.k is None else g_k, *angles, **options)
    return {"q": q, "k": k}


@gradient("rope", q="cos sin positions", k="cos sin positions")
def rope(a: Arguments, wanted: set[str], g_q: Tensor, g_k: Tensor) -> Found:
    return turned_back(ops.rope, a, g_q, g_k, a.cos, a.sin, positions=a.positions, rotary_dim=a.rotary_dim)


@gradient("rope_at", q="positions", k="positions")
def rope_at(a: Arguments, wanted: set[str], g_q: Tensor, g_k: Tensor) -> Found:
    return turned_back(ops.rope_at, a, g_q, g_k, a.frequencies, a.positions)
