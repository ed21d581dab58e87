"""The operations as PyTorch operators, for autograd, torch.compile and tensor subclasses.

Plain eager calls never come here. Importing this package registers, in the namespace `eaves`, a functional
operator `NAME` and a writing operator `NAME_out` for each operation; one with no result has only `NAME`.
"""

from typing import Any

import torch
from torch.autograd import forward_ad

from eaves._torch.gradients import GRADIENTS
from eaves._torch.operators import FUNCTIONAL, WRITING
from eaves._torch.signatures import SIGNATURES, Arguments, Signature, tensors_in


def dispatch(name: str, arguments: tuple[Any, ...]) -> Any:
    """Calls an operation's operator. torch.compile traces through this function."""
    signature = SIGNATURES[name]
    named = signature.checked(arguments)
    outs = signature.outs(arguments)
    writes = any(out is not None for out in outs) or any(named[p] is not None for p in signature.written)
    refuse_lost_gradients(signature, named, outs, writes)
    if writes:
        if any(out is None for out in outs):
            fresh = signature.results(Arguments(named))
            outs = [new if out is None else out for out, new in zip(outs, fresh, strict=True)]
        WRITING[name](*signature.flatten(named, writing=True), *outs)
    else:
        results = FUNCTIONAL[name](*signature.flatten(named, writing=False))
        outs = list(results) if signature.count > 1 else [results]
    if signature.count == 0:
        return named[signature.written[0]] if name in ("axpy", "scal") else None
    if signature.count == 1:
        return outs[0]
    return outs[0], None if "k" in named and named["k"] is None else outs[1]


def refuse_lost_gradients(signature: Signature, named: dict[str, Any], outs: list[Any], writes: bool) -> None:
    name = signature.name
    flowing = GRADIENTS[name].keeps if name in GRADIENTS and not writes else {}
    for argument, value in [*named.items(), ("out", outs)]:
        for tensor in tensors_in(value):
            if tensor.requires_grad and torch.is_grad_enabled() and argument not in flowing:
                where = "a call that writes in place" if writes else "this argument"
                raise RuntimeError(
                    f"{name}: {argument} must be a tensor that needs no gradient, since none flows through "
                    f"{where}, got one that does; detach it or use torch.no_grad()"
                )
            if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
                raise RuntimeError(f"{name}: {argument}: forward-mode gradients are not supported")
