"""Registers each operation's operators: kernel, fake kernel, gradient, batching and writes to views."""

import functools
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from eaves._native import operations
from eaves._table import OPERATIONS
from eaves._torch.autograd import recorded, wanted_gradients
from eaves._torch.batching import each_member
from eaves._torch.signatures import Signature
from eaves._torch.views import placed, write_through_bases

LIBRARY = torch.library.Library("eaves", "DEF")
SIGNATURES = {name: Signature(operation) for name, operation in OPERATIONS.items()}
FUNCTIONAL: dict[str, Any] = {}
WRITING: dict[str, Any] = {}


def define(signature: Signature, writing: bool) -> Any:
    native = operations[signature.name]

    def kernel(*flat: Any) -> Any:
        if writing and flat[-1]:
            *read, places = flat
            flat = (*read[: -len(signature.targets)], *placed(read[-len(signature.targets) :], places), [])
        result = native(signature.in_order(signature.unflatten(flat, writing)), False)
        return None if writing else result

    def fake(*flat: Any) -> Any:
        named = signature.unflatten(flat, writing)
        first = signature.on_one_device(named)
        return None if writing else signature.packed(signature.results(named, first))

    def with_autograd(*flat: Any) -> Any:
        named = signature.unflatten(flat, writing)
        wanted = wanted_gradients(signature.name, named, writing)
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
            result = operator(*flat)
        return recorded(signature.name, named, wanted, result) if wanted else result

    def functionalized(mode: Any, _: Any, types: Any, flat: tuple[Any, ...], options: Any) -> Any:
        *arguments, places = flat
        if places:
            return mode.__torch_dispatch__(operator, types, flat, options)
        read, written = arguments[: -len(signature.targets)], arguments[-len(signature.targets) :]
        with mode:
            return write_through_bases(written, lambda bases, places: operator(*read, *bases, places))

    name = signature.name + "_out" * (writing and signature.operation.takes_out)
    tags = (torch.Tag.pt2_compliant_tag, *[torch.Tag.needs_exact_strides] * writing)
    LIBRARY.define(name + signature.schema(writing), tags=tags)
    operator = getattr(torch.ops.eaves, name).default
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    LIBRARY.impl(name, with_autograd, "Autograd")
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    torch.library.register_vmap(operator, functools.partial(each_member, operator), lib=LIBRARY)
    if writing:
        torch.library.register_torch_dispatch(operator, FunctionalTensorMode, functionalized, lib=LIBRARY)
    return operator


for name, signature in SIGNATURES.items():
    if all(parameter.optional for parameter in signature.operation.parameters if parameter.written):
        FUNCTIONAL[name] = define(signature, writing=False)
    if signature.targets:
        WRITING[name] = define(signature, writing=True)
