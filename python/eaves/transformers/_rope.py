"""The rotary embedding, which attention modules reach through a global of their file.

That global must stay as it is for other models, so a patched module runs a copy of its `forward` that sees
other globals.
"""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

import eaves
from eaves.transformers._replacement import Replacement, can_skip, is_plain
from eaves.transformers._trial import SIZES, agree, random, stand_in

GLOBAL = "apply_rotary_pos_emb"


class Angles(Replacement):
    """Marks the tables of a module that holds each angle twice, since eaves reads only their first halves."""

    @classmethod
    def attempt(cls, module: Any) -> "Angles | None":
        if "Rotary" not in type(module).__name__:
            return None
        inputs = random(2, 3, 8), torch.tensor([[1, 2, 5], [40, 3, 700]])
        try:
            by_layer = "layer_type" in inspect.signature(module.forward).parameters
            extras = [[name] for name in sorted({*module.config.layer_types})] if by_layer else [[]]
            tables = [table for extra in extras for table in stand_in(module).forward(*inputs, *extra)]
            doubled = all(table.shape[:-1] == (2, 3) and torch.equal(*table.chunk(2, -1)) for table in tables)
        except Exception:  # code that cannot take these inputs is not the code that we know
            return None
        return cls(module) if doubled and tables else None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        tables = self.stock(*args, **kwargs)
        for table in tables:
            if not table.is_inference() or can_skip(self.module):  # no version would show a hook's writes
                table._eaves_doubled = version_of(table)
        return tables


def version_of(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def is_doubled(table: Any) -> bool:
    return (
        is_plain(table)
        and not table.requires_grad
        and getattr(table, "_eaves_doubled", None) == version_of(table)
    )


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Takes and gives (B, H, S, D), laid out as (B, S, H, D): attention copies a result of any other layout."""
    width = cos.shape[-1]
    tables = cos[..., : width // 2], sin[..., : width // 2]
    turned: Any = eaves.rope(
        q.transpose(1, 2), k.transpose(1, 2), *tables, layout="bshd", rotary_dim=width, interleaved=interleaved
    )
    return turned[0].transpose(1, 2), turned[1].transpose(1, 2)


def fit(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    if not (is_plain(q) and is_plain(k) and is_doubled(cos) and is_doubled(sin)) or (
        q.ndim,
        k.ndim,
        cos.ndim,
    ) != (4, 4, 3):
        return False
    batch, _, tokens, features = q.shape
    return (
        (k.shape[0], *k.shape[2:]) == (batch, tokens, features)
        and cos.shape == sin.shape
        and cos.shape[0] in (1, batch)
        and cos.shape[1] == tokens
        and cos.shape[2] <= features
        and q.device == k.device == cos.device == sin.device
        and cos.dtype == sin.dtype
        and (
            cos.dtype == q.dtype == k.dtype
            or (cos.dtype == torch.float32 and torch.float64 not in (q.dtype, k.dtype))
        )
    )


def with_globals(function: Any, namespace: dict[str, Any]) -> Any:
    """A copy of a function, and of the decorators around it, whose innermost code has these globals."""
    scope, cells = namespace, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        if not any(cell.cell_contents is inner for cell in cells or ()):
            raise TypeError("the decorator does not hold what it wraps")
        scope = function.__globals__
        cells = tuple(
            CellType(with_globals(inner, namespace)) if cell.cell_contents is inner else cell for cell in cells
        )
    # torch.compile keeps what it has compiled on the code object, so the copy gets its own.
    twin = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


class Rope(Replacement):
    def __init__(self, module: Any, interleaved: bool) -> None:
        super().__init__(module)
        self.interleaved = interleaved
        forward = type(module).forward
        self.rotation = inspect.unwrap(forward).__globals__[GLOBAL]
        self.copied: CopiedForward | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"copied": None}

    @classmethod
    def attempt(cls, module: Any) -> "Rope | None":
        forward = type(module).forward
        code = getattr(inspect.unwrap(forward), "__code__", None)
        if code is None or GLOBAL not in code.co_names:
            return None
        try:
            with_globals(forward, {})
            interleaved = pairing_of(inspect.unwrap(forward).__globals__[GLOBAL])
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
        return None if interleaved is None else cls(module, interleaved)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        forward = type(self.module).forward
        if self.copied is None or not self.copied.is_current(forward):
            self.copied = CopiedForward(forward, self.rotation, self.apply)
        return self.copied.function(self.module, *args, **kwargs)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs not in ({}, {"unsqueeze_dim": 1}) or not self.applies() or not fit(*args):
            return self.rotation(*args, **kwargs)
        q, k, cos, sin = args

        def sample() -> list[torch.dtype]:
            return [x.dtype for x in self.rotation(q[:1, :1, :1], k[:1, :1, :1], cos[:1, :1], sin[:1, :1])]

        q_type, k_type = self.result_type(sample, q, k, cos)
        wide = functools.reduce(torch.promote_types, (q.dtype, k.dtype, q_type, k_type))
        q, k = rotate(q.to(wide), k.to(wide), cos, sin, self.interleaved)
        return q.to(q_type), k.to(k_type)


class CopiedForward:
    """A class's `forward` with our rotation, unless its own is no longer the one that was tried."""

    def __init__(self, forward: Any, tried: Any, ours: Callable[..., Any]) -> None:
        inner = inspect.unwrap(forward)
        self.forward, self.live = forward, inner.__globals__
        self.used = {name: self.live[name] for name in inner.__code__.co_names if name in self.live}
        self.function = (
            with_globals(forward, self.live | {GLOBAL: ours}) if self.used.get(GLOBAL) is tried else forward
        )

    def is_current(self, forward: Any) -> bool:
        return forward is self.forward and all(
            self.live.get(name) is value for name, value in self.used.items()
        )


def pairing_of(stock: Any) -> bool | None:
    """Whether a function rotates interleaved pairs, or halves; None if it does something else."""

    def passes(interleaved: bool, size: float, half: int) -> bool:
        tables = [random(2, 5, half).detach().repeat(1, 1, 2) for _ in range(2)]
        inputs = random(2, 4, 5, 16, size=size), random(2, 2, 5, 16, size=size), *tables
        if half < 8:
            try:
                stock(*inputs)
            except RuntimeError:  # it rotates only whole heads
                return True
        return agree(stock, functools.partial(rotate, interleaved=interleaved), inputs)

    return next(
        (
            pairs
            for pairs in (False, True)
            if all(passes(pairs, size, half) for size in SIZES for half in (8, 3))
        ),
        None,
    )
