"""Registers each signature's operators: kernel, fake kernel and gradient."""

from typing import Any

import torch

from eaves._native import operations
from eaves._torch.autograd import recorded, wanted_gradients
from eaves._torch.signatures import SIGNATURES, Arguments, Signature

LIBRARY = torch.library.Library("eaves", "DEF")
FUNCTIONAL: dict[str, Any] = {}
WRITING: dict[str, Any] = {}


def define(name: str, schema: str, kernel: Any, fake: Any) -> Any:
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"eaves::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.eaves, name).default


def define_functional(signature: Signature) -> Any:
    native, no_out = operations[signature.name], (None,) * signature.takes_out

    def kernel(*flat: Any) -> Any:
        result = native((*signature.unflatten(iter(flat), writing=False).values(), *no_out), False)
        return (result[0], result[0].new_empty(0)) if signature.count > 1 and result[1] is None else result

    def fake(*flat: Any) -> Any:
        results = signature.results(Arguments(signature.unflatten(iter(flat), writing=False)))
        return tuple(results) if signature.count > 1 else results[0]

    def with_autograd(*flat: Any) -> Any:
        named = signature.unflatten(iter(flat), writing=False)
        wanted = wanted_gradients(signature.name, named, writes=False)
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
            result = operator(*flat)
        return recorded(signature.name, named, wanted, result) if wanted else result

    operator = define(signature.name, signature.schema(writing=False), kernel, fake)
    LIBRARY.impl(signature.name, with_autograd, "Autograd")
    return operator


def define_writing(signature: Signature) -> Any:
    native = operations[signature.name]

    def kernel(*flat: Any) -> None:
        rest = iter(flat)
        named = signature.unflatten(rest, writing=True)
        outs = list(rest)
        if len(outs) > 1:
            outs = [(outs[0], None if named.get("k", True) is None and outs[1].shape == (0,) else outs[1])]
        native((*named.values(), *outs), False)

    name = signature.name + "_out" * signature.takes_out
    return define(name, signature.schema(writing=True), kernel, lambda *_: None)


def register(signature: Signature) -> None:
    name = signature.name
    if not any(kind == "written" and not optional for _, kind, optional in signature.parameters):
        FUNCTIONAL[name] = define_functional(signature)
    if signature.takes_out or signature.written:
        WRITING[name] = define_writing(signature)


for declared in SIGNATURES.values():
    register(declared)
