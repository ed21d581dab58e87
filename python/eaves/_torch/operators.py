"""Registers each signature's operators: kernel, fake kernel and gradient."""

from typing import Any

import torch
from torch import Tensor

from eaves._native import operations
from eaves._torch.gradients import GRADIENTS, Gradient, Outline
from eaves._torch.signatures import KINDS, SIGNATURES, Arguments, Signature, tensors_in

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

    return define(signature.name, signature.schema(writing=False), kernel, fake)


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


def define_gradient(operator: Any, signature: Signature, gradient: Gradient) -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        named = signature.unflatten(iter(inputs), writing=False)
        ctx.wanted = {name for name in gradient.keeps if any(t.requires_grad for t in tensors_in(named[name]))}
        kept = {name for wanted in ctx.wanted for name in gradient.keeps[wanted]}
        saved: list[Tensor] = []

        def outline(value: Any, keep: bool) -> Any:
            if isinstance(value, list):
                return [outline(item, keep) for item in value]
            if not isinstance(value, Tensor):
                return value
            saved.extend([value] * keep)
            return Outline(value.shape, value.dtype, len(saved) - 1 if keep else None)

        named["result"] = list(output) if signature.count > 1 else output
        ctx.outlines = {name: outline(value, name in kept) for name, value in named.items()}
        ctx.save_for_backward(*saved)

    def backward(ctx: Any, *incoming: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors

        def restore(value: Any) -> Any:
            if isinstance(value, list):
                return [restore(item) for item in value]
            return saved[value.saved] if isinstance(value, Outline) and value.saved is not None else value

        arguments = Arguments({name: restore(value) for name, value in ctx.outlines.items()})
        found = gradient.formula(arguments, ctx.wanted, *incoming)
        flat: list[Any] = []
        for name, kind, _ in signature.passed(writing=False):
            value, given = found[name] if name in ctx.wanted else None, ctx.outlines[name]
            if kind == "arrays" and not isinstance(given, list):
                value = [value]
            elif kind == "arrays":
                value = [None] * len(given) if value is None else list(value)
            flat += [value] + [None] * (len(KINDS[kind][2]) - 1)
        return tuple(flat)

    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=LIBRARY)


def register(signature: Signature) -> None:
    name = signature.name
    if not any(kind == "written" and not optional for _, kind, optional in signature.parameters):
        FUNCTIONAL[name] = define_functional(signature)
    if signature.takes_out or signature.written:
        WRITING[name] = define_writing(signature)
    if name in GRADIENTS:
        define_gradient(FUNCTIONAL[name], signature, GRADIENTS[name])


for declared in SIGNATURES.values():
    register(declared)
