"""Puts a finished call into autograd's graph, and refuses one whose gradient would be lost.

torch.library.register_autograd would do the first, at several times the cost of a call.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from eaves._torch.gradients import GRADIENTS, Outline
from eaves._torch.signatures import Named, tensors_in


def wanted_gradients(name: str, named: dict[str, Any], writes: bool) -> list[str]:
    """The arguments that need a gradient."""
    if forward_ad._current_level >= 0:
        for argument, value in named.items():
            if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors_in(value)):
                raise RuntimeError(f"{name}: {argument} must have no forward-mode gradient, got a dual tensor")
    if not torch.is_grad_enabled():
        return []
    wanted = [argument for argument, value in named.items() if needs_gradient(value)]
    for argument in wanted:
        if writes or name not in GRADIENTS or argument not in GRADIENTS[name].keeps:
            where = "a call that writes in place" if writes else "this argument"
            raise RuntimeError(
                f"{name}: {argument} must be a tensor that needs no gradient, since none flows through "
                f"{where}, got one that does; detach it or use torch.no_grad()"
            )
    return wanted


def needs_gradient(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(tensor.requires_grad for tensor in tensors_in(value))
    return isinstance(value, Tensor) and value.requires_grad


def recorded(name: str, named: dict[str, Any], wanted: list[str], result: Any) -> Any:
    """`result`, which was computed with gradients off, now leading back to the wanted arguments."""
    sources = [tensor for argument in wanted for tensor in tensors_in(named[argument])]
    named = named | {"result": result}
    notes = {note: take(Named(named)) for note, take in GRADIENTS[name].notes.items()}
    return Eaves.apply(name, named | notes, wanted, *sources)


class Eaves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, named: dict[str, Any], wanted: list[str], *sources: Tensor) -> Any:
        kept = {needed for argument in wanted for needed in GRADIENTS[name].keeps[argument]}
        saved: list[Tensor] = []

        def outline(value: Any, keep: bool) -> Any:
            if isinstance(value, (list, tuple)):
                return [outline(item, keep) for item in value]
            if not isinstance(value, Tensor):
                return value
            saved.extend([value] * keep)
            return Outline(value.shape, value.dtype, len(saved) - 1 if keep else None)

        ctx.operation, ctx.wanted = name, wanted
        ctx.outlines = {argument: outline(value, argument in kept) for argument, value in named.items()}
        ctx.save_for_backward(*saved)
        return named["result"]

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors

        def restore(value: Any) -> Any:
            if isinstance(value, list):
                return [restore(item) for item in value]
            return saved[value.saved] if isinstance(value, Outline) and value.saved is not None else value

        arguments = Named({argument: restore(value) for argument, value in ctx.outlines.items()})
        found = GRADIENTS[ctx.operation].formula(arguments, set(ctx.wanted), *incoming)
        outgoing: list[Tensor] = []
        for argument in ctx.wanted:
            outgoing.extend(found[argument] if isinstance(ctx.outlines[argument], list) else [found[argument]])
        return None, None, None, *outgoing
