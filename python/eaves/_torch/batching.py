"""Every operator under torch.vmap: one call for each member of the batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from eaves._torch.signatures import Signature


def member(value: Any, axis: Any, index: int) -> Any:
    if isinstance(axis, list):
        return [member(item, its_axis, index) for item, its_axis in zip(value, axis, strict=True)]
    if axis is None:
        return value
    stack = value.movedim(axis, 0)
    if stack.shape[0] == 0:  # a stand-in gives an empty batch its shape, and its way back for autograd
        stack = torch.cat([stack, stack.new_zeros(1, *stack.shape[1:])])
    return stack[index]


def require_batched(signature: Signature, targets: Sequence[Any], axes: Sequence[Any]) -> None:
    for name, target, axis in zip(signature.targets, targets, axes, strict=True):
        if target is not None and axis is None:
            raise ValueError(
                f"{signature.name}: {name} must be batched, since every member of a vmap writes to it, "
                "got a tensor that is not"
            )


def each_member(operator: Any, count: int, axes: Sequence[Any], flat: Sequence[Any]) -> tuple[Any, Any]:
    """The batched results, and the axis of the batch in each."""
    results = [operator(*member(flat, list(axes), index)) for index in range(max(count, 1))]

    def stacked(parts: Any) -> Tensor | None:
        return None if parts[0] is None else torch.stack(parts)[:count]

    if isinstance(results[0], tuple):
        batched = tuple(stacked(parts) for parts in zip(*results, strict=True))
        return batched, tuple(None if result is None else 0 for result in batched)
    return stacked(results), None if results[0] is None else 0
