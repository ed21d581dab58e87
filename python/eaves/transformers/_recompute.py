"""Keeps an activation out of memory between the two passes, where one kernel can make it again."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def recomputing(activation: Tensor, again: Callable[[], Tensor]) -> contextlib.AbstractContextManager[Any]:
    """Within this, autograd saves no view of the activation, and the backward pass cuts it from `again()`.

    Hooks that are already there, as for checkpointing or offloading, keep their say.
    """
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
        return contextlib.nullcontext()
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return contextlib.nullcontext()
    # Autograd holds on to the hooks themselves.
    target = weakref.ref(activation)

    def pack(x: Tensor) -> Callable[[], Tensor]:
        if x is target() or x._base is target():
            layout = x.shape, x.stride(), x.storage_offset()
            return lambda: again().as_strided(*layout)
        kept, version = x.detach(), x._version

        def unchanged() -> Tensor:  # autograd makes this check only where there are no hooks
            if kept._version != version:
                raise RuntimeError("a tensor that a gradient needs has been modified by an inplace operation")
            return kept

        return unchanged

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore())
