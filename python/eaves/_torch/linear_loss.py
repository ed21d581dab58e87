"""The loss of a linear layer, in chunks of rows through PyTorch's matrix product."""

from types import NoneType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from eaves._table import ops
from eaves._torch.signatures import INTEGERS, NUMBERS, plain

LOGITS_BYTES = 256_000_000
TILE_ROWS = 64
# The gradient of a logit is at most 1, and most would vanish in float16 as they are.
FLOAT16_GAIN = 2.0**15
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    reduction: Literal["mean", "sum"] = "mean",
) -> Tensor:
    """The loss of the logits `hidden @ weight.T + bias`, of which at most 256 MB exist at a time.

    hidden is (..., K), weight (V, K), bias (V,) and targets (...). The mean is over the targets that are not
    `ignore_index`, and is 0 if there are none. The gradients are worked out in the same pass.
    """
    check(hidden, weight, bias, targets, reduction)
    dtype = product_type(hidden, weight, bias)
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    options = dtype, wanted, *checked_numbers(ignore_index, label_smoothing, softcap)
    total = SummedLoss.apply(hidden, weight, bias, targets, options)
    return total if reduction == "sum" else total / (targets != ignore_index).sum().clamp(min=1)


def complaint(name: str, expected: str, got: Any) -> str:
    return f"linear_cross_entropy: {name} must {expected}, got {got}"


def check(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, reduction: str) -> None:
    given = {"hidden": hidden, "weight": weight, "targets": targets} | ({} if bias is None else {"bias": bias})
    for name, x in given.items():
        if not isinstance(x, Tensor):
            raise TypeError(complaint(name, "be a PyTorch tensor", type(x).__name__))
        if x.dtype not in ((torch.int32, torch.int64) if name == "targets" else FLOATS):
            raise TypeError(
                complaint(name, "hold int32 or int64" if name == "targets" else "hold floats", x.dtype)
            )
        if x.device != hidden.device:
            raise ValueError(complaint(name, f"be on device {hidden.device} with the other arrays", x.device))
    if weight.ndim != 2:
        raise ValueError(complaint("weight", "have 2 axes", f"shape {tuple(weight.shape)}"))
    shapes = {
        "hidden": (*hidden.shape[:-1], weight.shape[1]),
        "targets": hidden.shape[:-1],
        "bias": weight.shape[:1],
    }
    for name, shape in shapes.items():
        if name in given and given[name].shape != shape:
            raise ValueError(complaint(name, f"have shape {tuple(shape)}", f"shape {tuple(given[name].shape)}"))
    if reduction not in ("mean", "sum"):
        raise ValueError(complaint("reduction", "be 'mean' or 'sum'", repr(reduction)))


def checked_numbers(*given: Any) -> list[Any]:
    """Their ranges are for cross_entropy to check."""
    values = [plain(value) for value in given]
    kinds = {"ignore_index": INTEGERS, "label_smoothing": NUMBERS, "softcap": (*NUMBERS, NoneType)}
    for (name, types), value in zip(kinds.items(), values, strict=True):
        if not isinstance(value, types):
            expected = "be an integer" if name == "ignore_index" else "be a number"
            raise TypeError(complaint(name, expected, type(value).__name__))
    return values


def product_type(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The type that F.linear would multiply in."""
    device = hidden.device.type
    casts = device != "meta" and torch.is_autocast_enabled(device)

    def cast(x: Tensor) -> torch.dtype:
        return torch.get_autocast_dtype(device) if casts and x.dtype != torch.float64 else x.dtype

    for name, x in (("weight", weight), ("bias", bias)):
        if x is not None and cast(x) != cast(hidden):
            raise TypeError(complaint(name, f"have type {cast(hidden)}", x.dtype))
    return cast(hidden)


def add_product(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """total = beta * total + a @ b, where total has the compute type."""
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
    elif a.is_cuda:
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    else:  # on the CPU a product has its factors' type
        (total.add_ if beta else total.copy_)(a @ b)


def chunk_rows(rows: int, row_bytes: int) -> int:
    """Chunks of about one size, in whole tiles of a matrix product where there is room for those."""
    most = max(1, LOGITS_BYTES // max(row_bytes, 1))
    tile = TILE_ROWS if most >= 2 * TILE_ROWS else 1
    tiles = max(1, -(-rows // tile))
    chunks = -(-tiles // (most // tile))
    return -(-tiles // chunks) * tile


def gain_for(dtype: torch.dtype) -> float:
    return FLOAT16_GAIN if dtype == torch.float16 else 1.0


def empty_results(
    hidden: Tensor, weight: Tensor, bias: Any, targets: Any, dtype: torch.dtype, wanted: list[bool], *_: Any
) -> list[Tensor]:
    """Each row's loss, and the three gradients; one that is not wanted has no elements."""
    compute = torch.promote_types(dtype, torch.float32)
    shapes = [
        shape if wants else (0,)
        for shape, wants in zip((hidden.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    ]
    return [hidden.new_empty(shape, dtype=compute) for shape in (hidden.shape[:-1], *shapes)]


def in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    dtype: torch.dtype,
    wanted: list[bool],
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
) -> list[Tensor]:
    """The gradients are those of the summed loss, times gain_for(dtype)."""
    results = loss, dhidden, dweight, dbias = empty_results(hidden, weight, bias, targets, dtype, wanted)
    # The CPU could only round the products of float16 to float16, where the gain does not fit.
    held = torch.float32 if dtype == torch.float16 and not hidden.is_cuda else dtype
    rows, (classes, features) = targets.numel(), weight.shape
    hidden, weight = hidden.reshape(rows, features).to(dtype).to(held), weight.to(dtype).to(held)
    bias, targets = None if bias is None else bias.to(dtype).to(held), targets.reshape(rows)
    pitch = -(-classes // 64) * 64  # cuBLAS has its fast kernels only for aligned rows
    step = chunk_rows(rows, pitch * held.itemsize)
    buffer = hidden.new_empty(min(step, rows), pitch)
    dbias.zero_()
    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, max(rows, 1), step):
            part = slice(start, start + step)
            logits = buffer[: rows - start, :classes]
            if bias is None:
                torch.mm(hidden[part], weight.T, out=logits)
            else:
                torch.addmm(bias, hidden[part], weight.T, out=logits)
            ops.cross_entropy(
                logits,
                targets[part],
                ignore_index=ignore_index,
                label_smoothing=label_smoothing,
                softcap=softcap,
                gradient=logits if any(wanted) else None,
                alpha=gain_for(dtype) if any(wanted) else 1.0,
                out=loss.view(rows)[part],
            )
            if wanted[0]:
                add_product(dhidden.view(rows, features)[part], logits, weight, beta=0)
            if wanted[1]:
                add_product(dweight, logits.T, hidden[part], beta=int(start > 0))
            if wanted[2]:
                ops.column_sum(logits, accumulate=True, out=dbias)
    return list(results)


# An operator, so that torch.compile neither unrolls the chunks nor keeps several alive.
LIBRARY = torch.library.Library("eaves", "FRAGMENT")
LIBRARY.define(
    "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, ScalarType dtype, "
    "bool[] wanted, SymInt ignore_index, float label_smoothing, float? softcap) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)
LIBRARY.impl("linear_cross_entropy", torch.no_grad()(in_chunks), "CompositeExplicitAutograd")
torch.library.register_fake("eaves::linear_cross_entropy", empty_results, lib=LIBRARY)


class SummedLoss(torch.autograd.Function):
    """Keeps the gradients in the compute type, so that they are rounded only after the loss has been scaled."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: Any
    ) -> Tensor:
        loss, *gradients = torch.ops.eaves.linear_cross_entropy(hidden, weight, bias, targets, *options)
        dtype, wanted, *_ = options
        ctx.gain = gain_for(dtype)
        ctx.types = [
            x.dtype if x is not None and wants else None
            for x, wants in zip((hidden, weight, bias), wanted, strict=True)
        ]
        ctx.save_for_backward(*gradients)
        return loss.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        alpha = g / ctx.gain
        pairs = zip(ctx.saved_tensors, ctx.types, strict=True)
        return (
            *(None if dtype is None else ops.copy(x, alpha=alpha, dtype=dtype) for x, dtype in pairs),
            None,
            None,
        )
