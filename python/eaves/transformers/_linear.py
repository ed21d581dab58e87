"""A `Linear` on few rows with no gradient, as in generation."""

from typing import Any

import torch
from torch import nn

import eaves
from eaves.transformers._replacement import Replacement, autocast_type, is_plain

# By the bytes of an element: the most rows that `eaves.linear` takes at the speed of memory.
MOST_ROWS = {2: 64, 4: 8, 8: 8}
MOST_ROWS_ON_CPU = 16


def has_few_rows(x: Any) -> bool:
    if not is_plain(x) or x.ndim == 0:
        return False
    most = MOST_ROWS[x.itemsize]
    return 0 < x.numel() <= (most if x.is_cuda else min(most, MOST_ROWS_ON_CPU)) * x.shape[-1]


class Linear(Replacement):
    @classmethod
    def attempt(cls, module: Any) -> "Linear | None":
        """PyTorch's own code needs no trial, and a subclass's is left alone."""
        return cls(module) if type(module).forward is nn.Linear.forward else None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and has_few_rows(args[0]) and self.fits(args[0]):
            return eaves.linear(args[0], self.module.weight, self.module.bias)
        return self.stock(*args, **kwargs)

    def fits(self, x: Any) -> bool:
        weight, bias = self.module.weight, self.module.bias
        given = [weight] if bias is None else [weight, bias]
        return (
            not (torch.is_grad_enabled() and any(y.requires_grad for y in (x, *given)))
            and all(is_plain(y) and y.dtype == x.dtype and y.device == x.device for y in given)
            and weight.shape[1:] == x.shape[-1:]
            and weight.data_ptr() % x.itemsize == 0  # eaves would copy a misaligned one at each call
            and autocast_type(x.device.type) in (None, x.dtype)
        )
