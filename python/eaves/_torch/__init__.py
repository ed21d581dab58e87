"""The operations as PyTorch operators, for autograd, torch.compile and tensor subclasses.

Plain eager calls never come here. Importing this package registers, in the namespace `eaves`, a functional
operator `NAME` and a writing operator `NAME_out` for each operation; one with no result has only `NAME`.
"""

from typing import Any

import torch

from eaves._native import operations
from eaves._torch.autograd import recorded, wanted_gradients
from eaves._torch.operators import FUNCTIONAL, WRITING
from eaves._torch.signatures import SIGNATURES, Arguments


def dispatch(name: str, arguments: tuple[Any, ...]) -> Any:
    """Calls an operation's operator. torch.compile traces through this function."""
    signature = SIGNATURES[name]
    named = signature.checked(arguments)
    outs = signature.outs(arguments)
    writes = any(out is not None for out in outs) or any(named[p] is not None for p in signature.written)
    wanted = wanted_gradients(name, named | {"out": outs} if writes else named, writes)
    if wanted and not torch.compiler.is_dynamo_compiling():
        with torch.no_grad():
            result = operations[name](arguments, True)
        if result is not NotImplemented:  # plain tensors need autograd, but not the dispatcher
            return recorded(name, named, wanted, result)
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
