"""An operation of the table in the terms of PyTorch's operator schemas."""

import numbers
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from eaves._table import Operation, Parameter, Result

INTEGERS = (numbers.Integral, torch.SymInt)
NUMBERS = (numbers.Real, torch.SymInt, torch.SymFloat)

# By kind of parameter: what it may hold, how to say so, and its fields in a schema.
KINDS: dict[str, tuple[tuple[type, ...], str, str]] = {
    "array": ((Tensor,), "a PyTorch tensor", "Tensor{marks} {name}"),
    "arrays": ((Tensor, list, tuple), "PyTorch tensors", "Tensor[] {name}, bool {name}_stacked"),
    "scalar": ((Tensor, *NUMBERS), "a number or a tensor", "Tensor? {name}, float? {name}_number"),
    "float": (NUMBERS, "a number", "float{marks} {name}"),
    "int": (INTEGERS, "an integer", "int{marks} {name}"),
    "ints": ((list, tuple), "a sequence of integers", "int[] {name}"),
    "bool": (INTEGERS, "True or False", "bool {name}"),
    "str": ((str,), "a string", "str {name}"),
    "dtype": ((torch.dtype,), "a type of a PyTorch tensor, or its name", "ScalarType? {name}"),
    "constant": ((), "a {}", "str {name}"),
}


class Named:
    """A call's arguments as attributes. torch.compile cannot trace types.SimpleNamespace."""

    def __init__(self, named: dict[str, Any]) -> None:
        for name, value in named.items():
            setattr(self, name, value)


def tensors_in(value: Any) -> list[Tensor]:
    items = value if isinstance(value, (list, tuple)) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def allocated(result: Result, beside: Tensor) -> Tensor:
    shape = [torch.broadcast_shapes(s[:1], s[1:])[0] if isinstance(s, tuple) else s for s in result.shape]
    dtype = getattr(torch, result.dtype) if isinstance(result.dtype, str) else result.dtype
    if not result.column_major:
        return beside.new_empty(shape, dtype=dtype)
    stored = beside.new_empty([*shape[:-2], shape[-1], shape[-2]])
    return beside.new_empty_strided(shape, stored.mT.stride(), dtype=dtype)


class Signature:
    """Translates between an operation's Python arguments and its operators' flat ones."""

    def __init__(self, operation: Operation) -> None:
        self.operation, self.name, self.count = operation, operation.name, operation.count

    def refusal(self, argument: str, expected: str, got: Any) -> TypeError:
        return TypeError(f"{self.name}: {argument} must be {expected}, got {type(got).__name__}")

    def checked(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """The arguments by name, apart from `out`."""
        named = {}
        for parameter, value in zip(self.operation.parameters, arguments, strict=False):
            name, kind = parameter.name, parameter.kind
            if kind == "dtype" and isinstance(value, str):
                value = getattr(torch, value, value)
            elif kind in ("ints", "arrays") and not isinstance(value, (list, tuple, Tensor)):
                value = list(value) if isinstance(value, Collection) else [value]
            elif kind == "bool" and type(value).__module__ == "numpy":
                value = bool(value)
            types, expected, _ = KINDS[kind]
            if not (parameter.optional and value is None) and not isinstance(value, types or parameter.type):
                raise self.refusal(name, expected if types else expected.format(parameter.type.__name__), value)
            if kind == "arrays" and isinstance(value, (list, tuple)) and len(tensors_in(value)) != len(value):
                raise self.refusal(name, "only PyTorch tensors", value)
            named[name] = value
        return named

    def outs(self, arguments: tuple[Any, ...]) -> list[Any]:
        """For each result, the caller's tensor or None."""
        out = arguments[-1] if self.operation.takes_out else None
        if out is None:
            return [None] * self.count
        outs = list(out) if self.count > 1 and isinstance(out, tuple) else [out]
        if len(outs) != self.count or not all(part is None or isinstance(part, Tensor) for part in outs):
            expected = f"a tuple of {self.count} tensors" if self.count > 1 else "a PyTorch tensor"
            raise self.refusal("out", expected, out)
        return outs

    def results(self, named: dict[str, Any]) -> list[Any]:
        """A new tensor for each result, or None for one that this call does not have."""
        beside = [tensor for value in named.values() for tensor in tensors_in(value)]
        return [result and allocated(result, beside[0]) for result in self.operation.results(Named(named))]

    def packed(self, results: Any) -> Any:
        """One value for each result, as the operation returns them and as its `out` takes them."""
        return tuple(results) if self.count > 1 else results[0] if self.count else None

    def passed(self, writing: bool) -> list[Parameter]:
        return [parameter for parameter in self.operation.parameters if writing or not parameter.written]

    def schema(self, writing: bool) -> str:
        fields = [
            KINDS[p.kind][2].format(name=p.name, marks=f"({p.name}!)" * p.written + "?" * p.optional)
            for p in self.passed(writing)
        ]
        if writing:
            fields += [f"Tensor(out{i}!)? out{i}" for i in range(self.count)]
        return f"({', '.join(fields)}) -> ({', '.join(['Tensor'] * (0 if writing else self.count))})"

    def flatten(self, named: dict[str, Any], writing: bool) -> list[Any]:
        flat: list[Any] = []
        for parameter in self.passed(writing):
            value = named[parameter.name]
            if parameter.kind == "arrays":
                flat += [[value], True] if isinstance(value, Tensor) else [list(value), False]
            elif parameter.kind == "scalar":
                flat += [value, None] if isinstance(value, Tensor) else [None, value]
            else:
                flat.append(value._encoded if parameter.kind == "constant" else value)
        return flat

    def unflatten(self, flat: Iterator[Any], writing: bool) -> dict[str, Any]:
        """Undoes `flatten`, and leaves in `flat` what follows."""
        named: dict[str, Any] = {parameter.name: None for parameter in self.operation.parameters}
        for parameter in self.passed(writing):
            value = next(flat)
            if parameter.kind == "arrays":
                value = value[0] if next(flat) else value
            elif parameter.kind == "scalar":
                number = next(flat)
                value = number if value is None else value
            named[parameter.name] = parameter.type._decode(value) if parameter.kind == "constant" else value
        return named
