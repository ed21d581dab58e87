"""One layer of a checkpoint, in any array library, with the checks that all formats share."""

import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from eaves._move import concat

FLOATS = ("float16", "bfloat16", "float32", "float8_e4m3fn")
EXPONENTS = ("uint8", "float8_e8m0fnu")


class Parts(NamedTuple):
    """The arguments of Quantized."""

    codes: Any
    scales: Any
    code: str
    block: tuple[int, int]
    zeros: Any = None
    factor: Any = 1.0


def is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**63


def type_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.")


def viewed(array: Any, name: str = "uint8") -> Any:
    """The same bytes as another type, one byte wide."""
    if not str(array.dtype).startswith("torch."):
        return array[..., None].view(name).reshape(*array.shape[:-1], -1)
    import torch

    return array[..., None].view(getattr(torch, name)).reshape(*array.shape[:-1], -1)


def paired(first: Any, second: Any) -> Any:
    """Stacks along a new last axis."""
    return concat([first[..., None], second[..., None]], -1)


def nibbles(words: Any) -> Any:
    """A byte for each four bits along the last axis, the lowest first."""
    packed = viewed(words)
    return paired(packed & 15, packed >> 4).reshape(*packed.shape[:-1], -1)


class Layer:
    def __init__(self, tensors: Mapping[str, Any], name: str) -> None:
        self.tensors, self.name = tensors, name

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"from_checkpoint: {self.name}: {problem}")

    def bad_value(self, field: str, expected: str, value: Any) -> ValueError:
        return self.refusal(f"{field} must be {expected}, got {reprlib.repr(value)}")

    def require(self, field: str, value: Any, *allowed: Any) -> Any:
        """Gives the choice itself, for a value such as 4.0 or an Enum that only equals it."""
        if value not in allowed:
            raise self.bad_value(field, " or ".join(repr(it) for it in allowed if it is not None), value)
        return allowed[allowed.index(value)]

    def forbid(self, config: Mapping[str, Any], *fields: str) -> None:
        for field in fields:
            if config.get(field):
                raise self.refusal(f"{field} must be unset, since the weight alone would not be the layer")

    def mapping(self, field: str, value: Any) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            raise self.bad_value(field, "a dict", value)
        return value

    def texts(self, field: str, values: Any) -> Sequence[str]:
        if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
            raise self.bad_value(field, "a list of strings", values)
        return values

    def block(self, field: str, sizes: Any) -> tuple[int, int]:
        is_pair = isinstance(sizes, list | tuple) and len(sizes) == 2
        if not is_pair or not all(map(is_size, sizes)):
            raise self.bad_value(field, "two positive sizes", sizes)
        return sizes[0], sizes[1]

    def group(self, size: Any, columns: int) -> tuple[int, int]:
        if size != -1 and not is_size(size):
            raise self.bad_value("group_size", "a positive size or -1", size)
        return 1, columns if size == -1 else size

    def matches(self, field: str, pattern: str) -> bool:
        try:
            return re.match(pattern, self.name) is not None
        except (re.error, OverflowError) as error:
            raise self.bad_value(f"each of {field}", f"a regular expression ({error})", pattern) from None

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self.tensors

    def tensor(self, suffix: str, *types: str, shape: Sequence[int] | None = None) -> Any:
        key = self.name + suffix
        if key not in self.tensors:
            raise self.refusal(f"the tensor {key} is missing")
        array = self.tensors[key]
        if not hasattr(array, "dtype") or not hasattr(array, "shape"):
            raise TypeError(f"from_checkpoint: {key} must be an array, got {type(array).__name__}")
        self.require(f"the type of {key}", type_name(array), *types)
        if shape is not None and tuple(array.shape) != tuple(shape):
            raise self.refusal(f"{key} must have shape {tuple(shape)}, got {tuple(array.shape)}")
        return array

    def matrices(self, suffix: str, *types: str, ranks: Sequence[int] = (2, 3)) -> Any:
        array = self.tensor(suffix, *types)
        self.require(f"the number of axes of {self.name}{suffix}", array.ndim, *ranks)
        if 0 in array.shape:
            raise self.refusal(f"{self.name}{suffix} must not be empty, got shape {tuple(array.shape)}")
        return array

    def per_block(self, suffix: str, types: Sequence[str], shape: Sequence[int], block: tuple[int, int]) -> Any:
        """An array with an element for each block of a weight of this shape. A file may drop axes of one."""
        wanted = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
        array = self.tensor(suffix, *types)
        if array.ndim < len(wanted) and [n for n in array.shape if n != 1] == [n for n in wanted if n != 1]:
            return array.reshape(wanted)
        return self.tensor(suffix, *types, shape=wanted)

    def scales(self, suffix: str, types: Sequence[str], shape: Sequence[int], block: tuple[int, int]) -> Any:
        array = self.per_block(suffix, types, shape, block)
        return viewed(array) if type_name(array) == "float8_e8m0fnu" else array

    def factor(self, suffix: str, leading: Sequence[int], least: float = 0) -> Any:
        """A number, or an array with one for each matrix."""
        array = self.tensor(suffix, "float32")
        if math.prod(array.shape) != 1:
            array = self.per_block(suffix, ["float32"], (*leading, 1, 1), (1, 1))[..., 0, 0]
        numbers = array.reshape(-1).tolist()
        if not all(least <= number < math.inf for number in numbers):
            raise self.bad_value(self.name + suffix, f"finite and at least {least:g}", numbers)
        return numbers[0] if len(numbers) == 1 else array

    def require_groups_in_order(self, suffix: str, columns: int, width: int) -> None:
        groups = self.tensor(suffix, "int32", "int64", shape=[columns]).tolist()
        if any(group != column // width for column, group in enumerate(groups)):
            raise self.refusal(f"{self.name}{suffix} must be in order, since x would have to be reordered too")
