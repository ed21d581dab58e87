"""The operations as PyTorch operators, for autograd, torch.compile and tensor subclasses.

Plain eager calls never come here. Importing this package registers, in the namespace `eaves`, a functional
operator `NAME` and a writing operator `NAME_out` for each operation; one with no result has only `NAME`.
"""

from typing import Any

import torch

from eaves._native import operations
from eaves._torch import layer_gradients  # noqa: F401 (it registers them)
from eaves._torch.autograd import recorded, wanted_gradients
from eaves._torch.operators import FUNCTIONAL, SIGNATURES, WRITING


def dispatch(name: str, arguments: tuple[Any, ...]) -> Any:
    """Calls an operation's operator. torch.compile traces through this function."""
    signature = SIGNATURES[name]
    named = signature.checked(arguments)
    targets = [named[target] for target in signature.targets if named[target] is not None]
    wanted = wanted_gradients(name, named, writes=len(targets) > 0)
    if wanted and not torch.compiler.is_dynamo_compiling() and not torch._C._are_functorch_transforms_active():
        with torch.no_grad():
            result = operations[name](arguments, True)
        if result is not NotImplemented:  # plain tensors need autograd, but not the dispatcher
            return recorded(name, named, wanted, result)
    if not targets:
        return FUNCTIONAL[name](*signature.flatten(named, writing=False))
    if any(named[out] is None for out in signature.outs):
        # Made beside a target, since under vmap that is sure to be batched.
        for out, new in zip(signature.outs, signature.results(named, targets[0]), strict=True):
            named[out] = new if named[out] is None else named[out]
    WRITING[name](*signature.flatten(named, writing=True))
    return signature.packed([named[out] for out in signature.outs])
