"""Logits that are not computed unless something other than the loss needs them."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

Step = tuple[str, float]
STEPS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "times": operator.mul,
    "over": operator.truediv,
    "tanh": lambda x, _: x.tanh(),
    "float": lambda x, _: x.float(),
}


class DeferredLogits:
    """Notes the steps of a scale or a soft cap. Any other use computes the logits, and goes on with them."""

    def __init__(self, head: Any, hidden: Tensor, steps: tuple[Step, ...] = ()) -> None:
        self.head, self.hidden, self.steps = head, hidden, steps
        self.value: Tensor | None = None

    def computed(self) -> Tensor:
        if self.value is None:
            logits = self.head(self.hidden)
            for name, number in self.steps:
                logits = STEPS[name](logits, number)
            self.value = logits
        return self.value

    def then(self, name: str, number: Any = 0) -> Any:
        if self.value is None and isinstance(number, (int, float)):
            return DeferredLogits(self.head, self.hidden, (*self.steps, (name, number)))
        return STEPS[name](self.computed(), computed(number))

    def scale_and_cap(self) -> tuple[float, float | None] | None:
        """(s, c), if the logits are c * tanh(s * head(hidden) / c). Without a cap, c is None."""
        factors = [1.0]
        for name, number in self.steps:
            if name == "tanh":
                factors.append(1.0)
            elif name == "times":
                factors[-1] *= number
            elif name == "over":
                factors[-1] /= number or float("nan")
        if len(factors) == 1:
            return factors[0], None
        scale, cap = factors[0] * factors[1], factors[1]
        return (1.0 if abs(scale - 1) < 1e-15 else scale, cap) if len(factors) == 2 and cap > 0 else None

    def __mul__(self, other: Any) -> Any:
        return self.then("times", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self.then("over", other)

    def __getattr__(self, name: str) -> Any:
        if name in ("float", "tanh"):
            return lambda: self.then(name)
        return getattr(self.computed(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].then("tanh")
        return function(*tree_map(computed, args), **tree_map(computed, kwargs or {}))


def computed(x: Any) -> Any:
    return x.computed() if isinstance(x, DeferredLogits) else x


def forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.computed(), name)(*map(computed, others))


# Python looks for these on the class, and never asks __getattr__.
OPERATORS = "add radd sub rsub rtruediv pow matmul neg abs getitem setitem len iter lt le gt ge eq ne"
for word in OPERATORS.split():
    setattr(DeferredLogits, f"__{word}__", forwarded(f"__{word}__"))
