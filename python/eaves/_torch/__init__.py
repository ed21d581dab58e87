"""The operations as PyTorch operators, for autograd, torch.compile and tensor subclasses.

Plain eager calls never come here. Importing this package registers, in the namespace `eaves`, a functional
operator `NAME` and a writing operator `NAME_out` for each operation; one with no result has only `NAME`.
"""

from typing import Any

import torch

from eaves._native import operations
from eaves._torch.autograd import recorded, wanted_gradients
from eaves._torch.operators import FUNCTIONAL, SIGNATURES, WRITING


def dispatch(name: str, arguments: tuple[Any, ...]) -> Any:
    """Calls an operation's operator. torch.compile traces through this function."""
    signature = SIGNATURES[name]
    named = signature.checked(arguments)
    outs = signature.outs(arguments)
    written = outs + [
        named[parameter.name] for parameter in signature.operation.parameters if parameter.written
    ]
    writes = any(tensor is not None for tensor in written)
    wanted = wanted_gradients(name, named | {"out": outs} if writes else named, writes)
    if wanted and not torch.compiler.is_dynamo_compiling():
        with torch.no_grad():
            result = operations[name](arguments, True)
        if result is not NotImplemented:  # plain tensors need autograd, but not the dispatcher
            return recorded(name, named, wanted, result)
    if not writes:
        return FUNCTIONAL[name](*signature.flatten(named, writing=False))
    if any(out is None for out in outs):
        outs = [new if out is None else out for out, new in zip(outs, signature.results(named), strict=True)]
    WRITING[name](*signature.flatten(named, writing=True), *outs)
    return signature.packed(outs)
