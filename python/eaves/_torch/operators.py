"""Registers each operation's operators: kernel, fake kernel and gradient."""

from typing import Any

import torch

from eaves._native import operations
from eaves._table import OPERATIONS
from eaves._torch.autograd import recorded, wanted_gradients
from eaves._torch.signatures import Signature

LIBRARY = torch.library.Library("eaves", "DEF")
SIGNATURES = {name: Signature(operation) for name, operation in OPERATIONS.items()}
FUNCTIONAL: dict[str, Any] = {}
WRITING: dict[str, Any] = {}


def define(signature: Signature, writing: bool, fake: Any) -> Any:
    native, takes_out = operations[signature.name], signature.operation.takes_out

    def kernel(*flat: Any) -> Any:
        rest = iter(flat)
        arguments = signature.unflatten(rest, writing).values()
        out = signature.packed(list(rest)) if writing else None
        result = native((*arguments, *[out] * takes_out), False)
        return None if writing else result

    name = signature.name + "_out" * (writing and takes_out)
    LIBRARY.define(name + signature.schema(writing), tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"eaves::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.eaves, name).default


def define_functional(signature: Signature) -> Any:
    def fake(*flat: Any) -> Any:
        return signature.packed(signature.results(signature.unflatten(iter(flat), writing=False)))

    def with_autograd(*flat: Any) -> Any:
        named = signature.unflatten(iter(flat), writing=False)
        wanted = wanted_gradients(signature.name, named, writes=False)
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
            result = operator(*flat)
        return recorded(signature.name, named, wanted, result) if wanted else result

    operator = define(signature, writing=False, fake=fake)
    LIBRARY.impl(signature.name, with_autograd, "Autograd")
    return operator


for name, signature in SIGNATURES.items():
    written = [parameter for parameter in signature.operation.parameters if parameter.written]
    if all(parameter.optional for parameter in written):
        FUNCTIONAL[name] = define_functional(signature)
    if written or signature.operation.takes_out:
        WRITING[name] = define(signature, writing=True, fake=lambda *_: None)
