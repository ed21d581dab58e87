"""Operations over arrays that are sharded across the ranks of a `torch.distributed` process group.

Every rank of `group` (by default the world) calls the same function on its own shard, a PyTorch tensor.
Shards may be uneven or empty. A function makes one collective call, which gathers each rank's partial
result; every rank then combines them in rank order, and so gets the same bits. No gradient flows.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from eaves import _blas, _move, _softmax, _sum
from eaves._table import DType

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

__all__ = ["column_sum", "dot", "logsumexp", "merge_attention", "nrm2", "softmax"]


def softmax(
    x: Tensor, axis: int = -1, *, scale: float = 1.0, dtype: DType = None, group: ProcessGroup | None = None
) -> Tensor:
    """This rank's shard of the softmax of `scale * x`, where `axis` is the sharded one."""
    _admit("softmax", x=x)
    rows = _rows("softmax", x, axis)
    dtype = _softmax.softmax(x.new_empty(0), dtype=dtype).dtype  # refuses a bad one before the collective
    peak, total = _gathered_partials(rows, scale, group)
    peak, inverse = _softmax.softmax_finalize(peak, total)
    result = x.new_empty(x.shape, dtype=dtype)
    _softmax.softmax_apply(rows, peak, inverse, scale=scale, out=_rows("softmax", result, axis))
    return result


def logsumexp(x: Tensor, axis: int = -1, *, scale: float = 1.0, group: ProcessGroup | None = None) -> Tensor:
    """The logsumexp of `scale * x` over the sharded `axis`, which is dropped, in the compute type."""
    _admit("logsumexp", x=x)
    return _softmax.logsumexp(_gathered(_softmax.logsumexp(x, axis, scale=scale), group), 0)


def merge_attention(
    value: Tensor, lse: Tensor, *, base: float = math.e, group: ProcessGroup | None = None
) -> tuple[Tensor, Tensor]:
    """Joins each rank's attention over its own keys: `value` is (..., D) and `lse` is (...)."""
    _admit("merge_attention", value=value, lse=lse)
    if value.ndim == 0 or value.shape[:-1] != lse.shape:
        raise ValueError(
            f"distributed.merge_attention: lse must have the shape of value {tuple(value.shape)} "
            f"without its last axis, got {tuple(lse.shape)}"
        )
    # Both travel in one buffer of bytes, each from a multiple of 16.
    start = _rounded_up(value.nbytes)
    packet = value.new_empty(start + _rounded_up(lse.nbytes), dtype=_named("uint8"))

    def unpacked(data: Tensor) -> list[Tensor]:
        fields = ((value, 0), (lse, start))
        return [data[..., at : at + x.nbytes].view(x.dtype).view(data.shape[:-1] + x.shape) for x, at in fields]

    for source, field in zip((value, lse), unpacked(packet), strict=True):
        _move.copy(source, out=field)
    values, sums = unpacked(_gathered(packet, group))
    return _softmax.merge_attention(values, sums, base=base)


def dot(x: Tensor, y: Tensor, *, group: ProcessGroup | None = None) -> Tensor:
    """The dot product of two vectors that are sharded alike, as a 0-d tensor of the compute type."""
    _admit("dot", x=x, y=y)
    return _sum.column_sum(_gathered(_blas.dot(x, y), group)[:, None])[0]


def nrm2(x: Tensor, *, group: ProcessGroup | None = None) -> Tensor:
    """The Euclidean norm of a sharded vector, as a 0-d tensor of the compute type."""
    _admit("nrm2", x=x)
    return _blas.nrm2(_gathered(_blas.nrm2(x), group))


def column_sum(x: Tensor, *, dtype: DType = None, group: ProcessGroup | None = None) -> Tensor:
    """The sum over every axis but the last of an array whose rows are sharded, rounded once."""
    _admit("column_sum", x=x)
    partial = _sum.column_sum(x, dtype="float64" if x.element_size() == 8 else "float32")
    return _sum.column_sum(
        _gathered(partial, group), dtype=dtype or ("float32" if x.element_size() == 1 else x.dtype)
    )


def _admit(operation: str, **tensors: Tensor) -> None:
    import torch

    for name, tensor in tensors.items():
        prefix = f"distributed.{operation}: {name} must be"
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{prefix} a PyTorch tensor, got {type(tensor).__name__}")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{prefix} a tensor that needs no gradient, got one that does")


def _named(dtype: str) -> Any:
    import torch

    return getattr(torch, dtype)


def _rounded_up(size: int) -> int:
    return max(16, -(-size // 16) * 16)


def _rows(operation: str, x: Tensor, axis: int) -> Tensor:
    """A view of x as (..., M, N), with `axis` last."""
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"distributed.{operation}: axis must be one of {x.ndim} axes, got {axis}")
    return x[None] if x.ndim == 1 else x.movedim(axis, -1)


def _gathered_partials(rows: Tensor, scale: float, group: ProcessGroup | None) -> tuple[Tensor, ...]:
    """Every rank's shard as one tile: (peak, total), each (..., ranks, M)."""
    compute = _named("float64" if rows.element_size() == 8 else "float32")
    own = rows.new_empty((2, *rows.shape[:-2], 1, rows.shape[-2]), dtype=compute)
    if rows.shape[-1] == 0:
        own[0], own[1] = -math.inf, 0
    else:
        _softmax.softmax_partials(rows, rows.shape[-1], scale=scale, out=(own[0], own[1]))
    return _gathered(own.squeeze(-2), group).movedim(0, -2).unbind(0)


def _gathered(partial: Tensor, group: ProcessGroup | None) -> Tensor:
    """Every rank's `partial`, stacked in rank order."""
    import torch.distributed

    everyone = partial.new_empty((torch.distributed.get_world_size(group), *partial.shape))
    torch.distributed.all_gather_into_tensor(everyone.view(-1), partial.reshape(-1), group=group)
    return everyone
