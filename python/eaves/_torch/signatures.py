"""Each operation's parameters and the shapes of its results, in the terms of PyTorch's operator schemas.

The shape rules repeat those of the C++ binding because they must also work on symbolic sizes. They check
nothing: bad input is refused when the kernel runs.
"""

import numbers
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from eaves._frequencies import RopeFrequencies, decode


class Arguments:
    """A call's arguments as attributes. torch.compile cannot trace types.SimpleNamespace."""

    def __init__(self, named: dict[str, Any]) -> None:
        for name, value in named.items():
            setattr(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


Rule = Callable[[Arguments], list[Tensor]]

INTEGERS = (numbers.Integral, torch.SymInt)
NUMBERS = (numbers.Real, torch.SymInt, torch.SymFloat)

# By kind of parameter: what it may hold, how to say so, and its fields in a schema. "?" also allows None.
KINDS: dict[str, tuple[tuple[type, ...], str, tuple[str, ...]]] = {
    "array": ((Tensor,), "a PyTorch tensor", ("Tensor{optional} {name}",)),
    "written": ((Tensor,), "a PyTorch tensor", ("Tensor({name}!){optional} {name}",)),
    "arrays": ((Tensor, list, tuple), "PyTorch tensors", ("Tensor[] {name}", "bool {name}_stacked")),
    "scalar": ((Tensor, *NUMBERS), "a number or a tensor", ("Tensor? {name}", "float? {name}_number")),
    "float": (NUMBERS, "a number", ("float{optional} {name}",)),
    "int": (INTEGERS, "an integer", ("int{optional} {name}",)),
    "ints": ((list, tuple), "a sequence of integers", ("int[] {name}",)),
    "bool": (INTEGERS, "True or False", ("bool {name}",)),
    "str": ((str,), "a string", ("str {name}",)),
    "dtype": ((torch.dtype,), "a type of a PyTorch tensor, or its name", ("ScalarType? {name}",)),
    "frequencies": ((RopeFrequencies,), "a RopeFrequencies", ("str {name}",)),
}


def tensors_in(value: Any) -> list[Tensor]:
    return [
        item for item in (value if isinstance(value, (list, tuple)) else [value]) if isinstance(item, Tensor)
    ]


class Signature:
    """Translates between an operation's Python arguments and its operators' flat ones."""

    def __init__(self, name: str, parameters: str, count: int, results: Rule) -> None:
        self.name, self.count, self.results = name, count, results
        declared = [parameter.split() for parameter in parameters.split(",")]
        self.parameters = tuple((p, kind.rstrip("?"), kind.endswith("?")) for kind, p in declared)
        self.written = tuple(p for p, kind, _ in self.parameters if kind == "written")
        self.takes_out = count > 0 and name != "rope_table"

    def refusal(self, argument: str, expected: str, got: Any) -> TypeError:
        return TypeError(f"{self.name}: {argument} must be {expected}, got {type(got).__name__}")

    def checked(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """The arguments by name, apart from `out`."""
        named = {}
        for (name, kind, optional), value in zip(self.parameters, arguments, strict=False):
            if kind == "dtype" and isinstance(value, str):
                value = getattr(torch, value, value)
            elif kind in ("ints", "arrays") and not isinstance(value, (list, tuple, Tensor)):
                value = list(value) if isinstance(value, Collection) else [value]
            elif kind == "bool" and type(value).__module__ == "numpy":
                value = bool(value)
            types, expected, _ = KINDS[kind]
            if not (optional and value is None) and not isinstance(value, types):
                raise self.refusal(name, expected, value)
            if kind == "arrays" and isinstance(value, (list, tuple)) and len(tensors_in(value)) != len(value):
                raise self.refusal(name, "only PyTorch tensors", value)
            named[name] = value
        return named

    def outs(self, arguments: tuple[Any, ...]) -> list[Any]:
        """For each result, the caller's tensor or None."""
        out = arguments[-1] if self.takes_out else None
        if out is None:
            return [None] * self.count
        outs = list(out) if self.count > 1 and isinstance(out, tuple) else [out]
        if len(outs) != self.count or not all(part is None or isinstance(part, Tensor) for part in outs):
            raise self.refusal("out", "a tuple of two tensors" if self.count > 1 else "a PyTorch tensor", out)
        return outs

    def passed(self, writing: bool) -> list[tuple[str, str, bool]]:
        return [parameter for parameter in self.parameters if writing or parameter[1] != "written"]

    def schema(self, writing: bool) -> str:
        fields = [
            field.format(name=name, optional="?" * optional)
            for name, kind, optional in self.passed(writing)
            for field in KINDS[kind][2]
        ]
        if writing:
            fields += [f"Tensor(out{i}!) out{i}" for i in range(self.count)]
        return f"({', '.join(fields)}) -> " + (
            "()" if writing else "(Tensor, Tensor)" if self.count > 1 else "Tensor"
        )

    def flatten(self, named: dict[str, Any], writing: bool) -> list[Any]:
        flat: list[Any] = []
        for name, kind, _ in self.passed(writing):
            value = named[name]
            if kind == "arrays":
                flat += [[value], True] if isinstance(value, Tensor) else [list(value), False]
            elif kind == "scalar":
                flat += [value, None] if isinstance(value, Tensor) else [None, value]
            else:
                flat.append(value._encoded if kind == "frequencies" else value)
        return flat

    def unflatten(self, flat: Iterator[Any], writing: bool) -> dict[str, Any]:
        """Undoes `flatten`, and leaves in `flat` what follows."""
        named: dict[str, Any] = dict.fromkeys(name for name, _, _ in self.parameters)
        for name, kind, _ in self.passed(writing):
            value = next(flat)
            if kind == "arrays":
                value = value[0] if next(flat) else value
            elif kind == "scalar":
                number = next(flat)
                value = number if value is None else value
            named[name] = decode(value) if kind == "frequencies" else value
        return named


def compute_type(x: Any) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def sum_type(x: Tensor) -> torch.dtype:
    return torch.float32 if x.element_size() == 1 else x.dtype


def like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def without(shape: Sequence[int], axis: int) -> list[int]:
    rest = list(shape) or [1]  # a 0-d array is one row of one element
    rest.pop(axis)
    return rest


def statistics(x: Tensor, shape: Sequence[int]) -> list[Tensor]:
    return [x.new_empty(shape, dtype=compute_type(x)) for _ in range(2)]


def permuted_matrix(a: Arguments) -> list[Tensor]:
    shape = list(a.x.shape)
    if a.layout.startswith("bmm"):
        (down, up), factor = (0, -1 if a.layout.endswith("_row") else -2), a.sizes[0]
        down, up = (up, down) if a.inverse else (down, up)
        shape[down], shape[up] = shape[down] // factor, shape[up] * factor
    else:
        first, second = (a.sizes[1], a.sizes[0]) if a.inverse else (a.sizes[0], a.sizes[1])
        shape[-2], shape[-1] = shape[-2] // first * second, shape[-1] // second * first
    if a.layout.endswith("_row"):
        return [a.x.new_empty(shape)]
    stored = a.x.new_empty([*shape[:-2], shape[-1], shape[-2]])
    return [a.x.new_empty_strided(shape, stored.mT.stride())]


def joined(a: Arguments) -> list[Tensor]:
    shape = list(a.arrays[0].shape)
    shape[a.axis] = sum(piece.shape[a.axis] for piece in a.arrays)
    return [a.arrays[0].new_empty(shape)]


def scores(a: Arguments) -> list[Tensor]:
    batch = torch.broadcast_shapes(a.a.shape[:-2], a.b.shape[:-2])
    return [a.a.new_empty([*batch, a.a.shape[-2], a.b.shape[-1]])]


def merged(a: Arguments) -> list[Tensor]:
    parts = tensors_in(a.values)
    shape = parts[0].shape[1:] if isinstance(a.values, Tensor) else parts[0].shape
    dtype = parts[0].dtype
    for part in parts:
        dtype = torch.promote_types(dtype, part.dtype)
    return [
        parts[0].new_empty(shape, dtype=dtype),
        parts[0].new_empty(shape[:-1], dtype=compute_type(parts[0])),
    ]


def rotated(a: Arguments) -> list[Tensor]:
    """An operator cannot return None, so an empty tensor stands for an absent k."""
    return [like(a.q), a.q.new_empty(0) if a.k is None else like(a.k)]


def tables(a: Arguments) -> list[Tensor]:
    shape = [*a.positions.shape[1 if a.frequencies.sections else 0 :], a.frequencies.rotary_dim // 2]
    return [a.positions.new_empty(shape, dtype=a.dtype or torch.float32) for _ in range(2)]


def attended(a: Arguments) -> list[Tensor]:
    heads = a.q.shape[:2]
    return [a.q.new_empty([*heads, a.v_cache.shape[-1]]), a.q.new_empty(heads, dtype=compute_type(a.q))]


SIGNATURES: dict[str, Signature] = {}


def declare(name: str, parameters: str, results: Rule | None = None, count: int = 1) -> None:
    SIGNATURES[name] = Signature(name, parameters, count if results else 0, results or (lambda _: []))


HIDING = "float scale, array? mask, bool causal, array? lengths"
SOFTMAX = f"array x, int axis, {HIDING}, dtype? dtype"
CACHES = "written k_cache, written v_cache, array slots"
SCALES = "scalar? k_scale, scalar? v_scale"
ANGLES = "frequencies frequencies, array positions"

declare("copy", "array x, dtype? dtype, scalar? alpha", lambda a: [like(a.x, a.dtype)])
declare("permute", "array x, ints axes", lambda a: [a.x.new_empty([a.x.shape[axis] for axis in a.axes])])
declare("permute_matrix", "array x, str layout, ints sizes, bool inverse", permuted_matrix)
declare("concat", "arrays arrays, int axis", joined)
declare("add", "array a, array b", lambda a: [a.a.new_empty(torch.broadcast_shapes(a.a.shape, a.b.shape))])
declare(
    "column_sum",
    "array x, dtype? dtype, bool accumulate",
    lambda a: [a.x.new_empty(a.x.shape[-1:], dtype=a.dtype or sum_type(a.x))],
)

declare("softmax", SOFTMAX, lambda a: [like(a.x, a.dtype)])
declare("log_softmax", SOFTMAX, lambda a: [like(a.x, a.dtype)])
declare(
    "logsumexp",
    SOFTMAX,
    lambda a: [a.x.new_empty(without(a.x.shape, a.axis), dtype=a.dtype or compute_type(a.x))],
)
declare("softmax_backward", "array y, array dy, int axis, float scale", lambda a: [like(a.y)])
declare(
    "softmax_partials",
    "array x, int tile, float scale",
    lambda a: statistics(a.x, [*a.x.shape[:-2], (a.x.shape[-1] + a.tile - 1) // a.tile, a.x.shape[-2]]),
    count=2,
)
declare(
    "softmax_finalize",
    "array peak, array total",
    lambda a: statistics(a.peak, without(a.peak.shape, -2)),
    count=2,
)
declare(
    "softmax_apply",
    "array x, array peak, array inverse, float scale, dtype? dtype",
    lambda a: [like(a.x, a.dtype)],
)
declare(
    "softmax_finalize_grouped",
    "written peak, written total, array sizes, array peak_offsets, array total_offsets, int tile",
)
declare("matmul_softmax", f"array a, array b, {HIDING}", scores)
declare("merge_attention", "arrays values, arrays lse, float base", merged, count=2)

declare(
    "rope",
    "array q, array? k, array cos, array sin, str layout, array? positions, int? rotary_dim, "
    "bool interleaved, bool backward",
    rotated,
    count=2,
)
declare(
    "rope_at", f"array q, array? k, {ANGLES}, str layout, bool interleaved, bool backward", rotated, count=2
)
declare("rope_table", f"{ANGLES}, dtype? dtype", tables, count=2)
declare("append_kv", f"array k, array v, {CACHES}, {SCALES}")
declare(
    "rope_append",
    f"array q, array k, array v, {ANGLES}, {CACHES}, bool interleaved, {SCALES}",
    lambda a: [like(a.q)],
)

declare(
    "gemv",
    "array a, array x, scalar alpha, scalar beta, array? row_scale, dtype? dtype",
    lambda a: [a.x.new_empty(a.a.shape[:1], dtype=a.dtype or sum_type(a.x))],
)
declare("dot", "array x, array y", lambda a: [a.x.new_empty((), dtype=compute_type(a.x))])
declare("nrm2", "array x", lambda a: [a.x.new_empty((), dtype=compute_type(a.x))])
declare("axpy", "scalar alpha, array x, written y")
declare("scal", "scalar alpha, written x")

declare("rms_norm", "array x, array weight, float eps, written? residual", lambda a: [like(a.x)])
declare("swiglu", "array gate, array up", lambda a: [like(a.gate)])
declare(
    "decode_attention",
    "array q, array k_cache, array v_cache, array lengths, array? page_table, int? window, "
    f"float? scale, {SCALES}",
    attended,
    count=2,
)
