"""An operation of the table in the terms of PyTorch's operator schemas."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eaves._table import Operation, Result

INTEGERS = (numbers.Integral, torch.SymInt)
NUMBERS = (numbers.Real, torch.SymInt, torch.SymFloat)

# By kind of parameter: what it may hold, how to say so, and its fields in a schema.
KINDS: dict[str, tuple[tuple[type, ...], str, str]] = {
    "array": ((Tensor,), "a PyTorch tensor", "Tensor{optional} {name}"),
    "arrays": ((Tensor, list, tuple), "PyTorch tensors", "Tensor[] {name}, bool {name}_stacked"),
    "scalar": ((Tensor, *NUMBERS), "a number or a tensor", "Tensor? {name}, Scalar? {name}_number"),
    "float": (NUMBERS, "a number", "Scalar{optional} {name}"),
    "int": (INTEGERS, "an integer", "SymInt{optional} {name}"),
    "ints": ((list, tuple), "a sequence of integers", "SymInt[] {name}"),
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


def plain(value: Any) -> Any:
    """A NumPy scalar as Python's own. torch.compile shows one as an array of no axes."""
    if torch.compiler.is_dynamo_compiling():
        return torch.as_tensor(value).item() if isinstance(value, np.ndarray) and value.ndim == 0 else value
    return value.item() if isinstance(value, np.generic) else value


class Signature:
    """Translates between an operation's Python arguments and its operators' flat ones.

    Both operators take the parameters that are read. The writing one then takes `targets`, and `places` as
    views.py describes them.
    """

    def __init__(self, operation: Operation) -> None:
        self.operation, self.name, self.count = operation, operation.name, operation.count
        self.read = tuple(parameter for parameter in operation.parameters if not parameter.written)
        self.written = tuple(parameter.name for parameter in operation.parameters if parameter.written)
        self.outs = tuple(
            f"out[{i}]" if self.count > 1 else "out" for i in range(self.count * operation.takes_out)
        )
        self.targets = self.written + self.outs

    def refusal(self, argument: str, expected: str, got: Any) -> TypeError:
        shown = repr(got) if isinstance(got, str) else type(got).__name__
        return TypeError(f"{self.name}: {argument} must be {expected}, got {shown}")

    def checked(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """The arguments by name, with `out` split into `outs`."""
        named = {}
        for parameter, value in zip(self.operation.parameters, arguments, strict=False):
            name, kind = parameter.name, parameter.kind
            if kind == "dtype" and isinstance(value, str):
                value = getattr(torch, value, value)
            elif kind in ("ints", "arrays") and not isinstance(value, (list, tuple, Tensor)):
                value = list(value) if isinstance(value, Collection) else [value]
            if kind == "ints" and not isinstance(value, Tensor):
                value = [plain(item) for item in value]
            elif kind != "array" and value is not None and type(value) not in (float, int, bool):
                value = plain(value)
            types, expected, _ = KINDS[kind]
            if not (parameter.optional and value is None) and not isinstance(value, types or parameter.type):
                raise self.refusal(name, expected if types else expected.format(parameter.type.__name__), value)
            if kind == "arrays" and isinstance(value, (list, tuple)) and len(tensors_in(value)) != len(value):
                raise self.refusal(name, "only PyTorch tensors", value)
            named[name] = value
        if self.outs:
            out = (None,) * self.count if arguments[-1] is None and self.count > 1 else arguments[-1]
            parts = out if self.count > 1 and isinstance(out, tuple) else [out]
            if len(parts) != self.count or not all(part is None or isinstance(part, Tensor) for part in parts):
                expected = f"a tuple of {self.count} tensors" if self.count > 1 else "a PyTorch tensor"
                raise self.refusal("out", expected, out)
            named |= dict(zip(self.outs, parts, strict=True))
        return named

    def in_order(self, named: dict[str, Any]) -> tuple[Any, ...]:
        """Undoes `checked`."""
        out = [self.packed([named[name] for name in self.outs])] if self.outs else []
        return *(named[parameter.name] for parameter in self.operation.parameters), *out

    def on_one_device(self, named: dict[str, Any]) -> Tensor:
        """The first tensor, once the others are known to be on its device."""
        (_, first), *others = [(name, tensor) for name, value in named.items() for tensor in tensors_in(value)]
        for name, tensor in others:
            if tensor.device != first.device:
                raise ValueError(
                    f"{self.name}: {name} must be on device {first.device} with the other arrays, "
                    f"got {tensor.device}"
                )
        return first

    def results(self, named: dict[str, Any], beside: Tensor) -> list[Any]:
        """A new tensor for each result, or None for one that this call does not have."""
        return [result and allocated(result, beside) for result in self.operation.results(Named(named))]

    def packed(self, results: Any) -> Any:
        """One value for each result, as the operation returns them and as its `out` takes them."""
        return tuple(results) if self.count > 1 else results[0] if self.count else None

    def schema(self, writing: bool) -> str:
        fields = [KINDS[p.kind][2].format(name=p.name, optional="?" * p.optional) for p in self.read]
        if writing:
            names = [name.replace("[", "").replace("]", "") for name in self.targets]
            fields += [f"Tensor({name}!)? {name}" for name in names] + ["SymInt[] places"]
        return f"({', '.join(fields)}) -> ({', '.join(['Tensor'] * (0 if writing else self.count))})"

    def split(self, flat: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Any]:
        """A writing operator's arguments as those that are read, the targets, and the places."""
        first = -len(self.targets) - 1
        return flat[:first], flat[first:-1], flat[-1]

    def flatten(self, named: dict[str, Any], writing: bool) -> list[Any]:
        flat: list[Any] = []
        for parameter in self.read:
            value = named[parameter.name]
            if parameter.kind == "arrays":
                flat += [[value], True] if isinstance(value, Tensor) else [list(value), False]
            elif parameter.kind == "scalar":
                flat += [value, None] if isinstance(value, Tensor) else [None, value]
            else:
                flat.append(value._encoded if parameter.kind == "constant" else value)
        return [*flat, *(named[name] for name in self.targets), []] if writing else flat

    def unflatten(self, flat: Sequence[Any], writing: bool) -> dict[str, Any]:
        """Undoes `flatten`."""
        named, rest = {}, iter(flat)
        for parameter in self.read:
            value = next(rest)
            if parameter.kind == "arrays":
                value = value[0] if next(rest) else value
            elif parameter.kind == "scalar":
                number = next(rest)
                value = number if value is None else value
            named[parameter.name] = parameter.type._decode(value) if parameter.kind == "constant" else value
        return named | {name: next(rest) if writing else None for name in self.targets}
