"""Every operator under torch.vmap: one call for each member of the batch."""

from typing import Any

import torch
from torch import Tensor


def member(value: Any, axis: Any, index: int) -> Any:
    if isinstance(axis, list):
        return [member(item, its_axis, index) for item, its_axis in zip(value, axis, strict=True)]
    if axis is None:
        return value
    stack = value.movedim(axis, 0)
    if stack.shape[0] == 0:  # a stand-in gives an empty batch its shape, and its way back for autograd
        stack = torch.cat([stack, stack.new_zeros(1, *stack.shape[1:])])
    return stack[index]


def each_member(operator: Any, info: Any, axes: tuple[Any, ...], *flat: Any) -> tuple[Any, Any]:
    """The batched results, and the axis of the batch in each."""
    for field, value, axis in zip(operator._schema.arguments, flat, axes, strict=True):
        if field.is_write and value is not None and axis is None:
            raise ValueError(
                f"{operator._opname}: {field.name} must be batched, since every member of a vmap writes "
                "to it, got a tensor that is not"
            )
    results = [operator(*member(flat, list(axes), index)) for index in range(max(info.batch_size, 1))]

    def stacked(parts: Any) -> Tensor | None:
        return None if parts[0] is None else torch.stack(parts)[: info.batch_size]

    if isinstance(results[0], tuple):
        batched = tuple(stacked(parts) for parts in zip(*results, strict=True))
        return batched, tuple(None if result is None else 0 for result in batched)
    return stacked(results), None if results[0] is None else 0
