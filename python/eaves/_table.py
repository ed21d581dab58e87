"""The table of operations, from which a framework's operators follow. It knows no framework itself.

An operation is declared by `@operation(rule)` on its public function. The signature gives the parameters, and
the rule gives each result's shape and type. A rule repeats what the C++ binding works out, because it must also
work on symbolic sizes, so it never branches on one. It checks nothing: the kernel refuses bad input.
"""

import itertools
from collections.abc import Callable, Sequence
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, Union, get_args, get_origin, get_type_hints

Array = TypeVar("Array")
"""A torch.Tensor, a numpy.ndarray or a cupy.ndarray."""

DType: TypeAlias = Any
"""The array library's own type, or a name such as "bfloat16"."""

Arguments: TypeAlias = Any
"""A call's arguments as attributes. Of an array, a rule reads only `shape` and `dtype`."""

Rule: TypeAlias = Callable[[Arguments], Any]
Function = TypeVar("Function", bound=Callable[..., Any])


class Result(NamedTuple):
    shape: Sequence[Any]  # a pair of sizes stands for what they broadcast to
    dtype: DType
    column_major: bool = False


def like(x: Any, dtype: DType = None) -> Result:
    return Result(x.shape, dtype or x.dtype)


def compute_type(x: Any) -> DType:
    return "float64" if x.dtype.itemsize == 8 else "float32"


def sum_type(x: Any) -> DType:
    return "float32" if x.dtype.itemsize == 1 else x.dtype


def without(shape: Sequence[int], axis: int) -> list[int]:
    rest = list(shape) or [1]  # a 0-d array is one row of one element
    rest.pop(axis)
    return rest


def broadcast(a: Sequence[int], b: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]


def kind_of(types: list[Any]) -> str:
    """A "constant" is an immutable object whose `_encoded` is text that its class's `_decode` reads back."""
    if items := [get_args(member)[0] for member in types if get_origin(member) is Sequence]:
        return "arrays" if Array in items else "ints"
    if Array in types:
        return "scalar" if float in types or int in types else "array"
    return {bool: "bool", int: "int", float: "float", str: "str", DType: "dtype"}.get(types[0], "constant")


class Parameter:
    def __init__(self, name: str, annotation: Any, written: bool) -> None:
        members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
        types: Any = [str if get_origin(member) is Literal else member for member in members]
        self.name, self.type, self.kind, self.written = name, types[0], kind_of(types), written
        self.optional = NoneType in types or self.kind == "dtype"


class Operation:
    def __init__(self, function: Callable[..., Any], rule: Any, writes: Sequence[str]) -> None:
        hints = get_type_hints(function)
        returned = hints.pop("return")
        self.name, self.rule, self.takes_out = function.__name__, rule, hints.pop("out", None) is not None
        self.count = 0 if rule is None else len(get_args(returned)) if get_origin(returned) is tuple else 1
        self.parameters = tuple(Parameter(name, hint, name in writes) for name, hint in hints.items())

    def results(self, arguments: Arguments) -> list[Result | None]:
        return list(self.rule(arguments)) if self.count > 1 else [self.rule(arguments)] if self.count else []


OPERATIONS: dict[str, Operation] = {}
ops = SimpleNamespace()  # the declared functions, for code that they import and that so cannot import them


def operation(rule: Rule | None = None, writes: str = "") -> Callable[[Function], Function]:
    """Declares a function that passes all its arguments, in order, to `run`. The function is left as it is.

    `rule` gives a Result or, where the function returns a tuple, a Result or None for each item.
    `writes` names the parameters that are changed in place, apart from `out`.
    """

    def declare(function: Function) -> Function:
        OPERATIONS[function.__name__] = Operation(function, rule, writes.split())
        setattr(ops, function.__name__, function)
        return function

    return declare
