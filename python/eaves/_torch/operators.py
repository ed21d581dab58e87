"""Registers each operation's operators: kernel, fake kernel, gradient, batching and writes to views."""

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

from eaves._native import operations
from eaves._table import OPERATIONS
from eaves._torch.autograd import recorded, wanted_gradients
from eaves._torch.batching import each_member, require_batched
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
            read, bases, places = signature.split(flat)
            flat = (*read, *placed(bases, places))
        result = native(signature.in_order(signature.unflatten(flat, writing)), False)
        return None if writing else result

    def fake(*flat: Any) -> Any:
        named = signature.unflatten(flat, writing)
        first = signature.on_one_device(named)
        return None if writing else signature.packed(signature.results(named, first))

    def with_autograd(*flat: Any) -> Any:
        named = signature.unflatten(flat, writing=False)
        wanted = wanted_gradients(signature.name, named, writes=False)
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
            result = operator(*flat)
        return recorded(signature.name, named, wanted, result) if wanted else result

    def functionalized(mode: Any, _: Any, types: Any, flat: tuple[Any, ...], options: Any) -> Any:
        read, written, places = signature.split(flat)
        if places:
            return mode.__torch_dispatch__(operator, types, flat, options)
        with mode:
            return write_through_bases(written, lambda bases, places: operator(*read, *bases, places))

    def batched(info: Any, axes: tuple[Any, ...], *flat: Any) -> Any:
        if writing:
            require_batched(signature, signature.split(flat)[1], signature.split(axes)[1])
            # A batched tensor does not tell `dispatch` that it needs a gradient.
            wanted_gradients(signature.name, signature.unflatten(flat, writing), writes=True)
        return each_member(operator, info.batch_size, axes, flat)

    name = signature.name + "_out" * (writing and signature.operation.takes_out)
    tags = (torch.Tag.pt2_compliant_tag, *[torch.Tag.needs_exact_strides] * writing)
    LIBRARY.define(name + signature.schema(writing), tags=tags)
    operator = getattr(torch.ops.eaves, name).default
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    torch.library.register_vmap(operator, batched, lib=LIBRARY)
    if writing:
        torch.library.register_torch_dispatch(operator, FunctionalTensorMode, functionalized, lib=LIBRARY)
    else:
        LIBRARY.impl(name, with_autograd, "Autograd")
    return operator


for name, signature in SIGNATURES.items():
    if all(parameter.optional for parameter in signature.operation.parameters if parameter.written):
        FUNCTIONAL[name] = define(signature, writing=False)
    if signature.targets:
        WRITING[name] = define(signature, writing=True)
