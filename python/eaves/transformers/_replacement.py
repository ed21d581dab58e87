"""What stands in for one module's `forward`, and the conditions that all replacements check at each call."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as modules

from eaves._torch.linear_loss import FLOATS


class Replacement:
    """An attribute of the module, so that its class stays, and its hooks still run. It pickles with it."""

    def __init__(self, module: Any) -> None:
        self.module, self.active = module, False
        self.types: dict[Any, Any] = {}

    @classmethod
    def attempt(cls, module: Any) -> "Replacement | None":
        """A replacement that agrees with the module's own code, if there is one. The module is not changed."""
        raise NotImplementedError

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def applies(self) -> bool:
        """A compiler fuses the small operations with their neighbours, which a call to eaves would prevent."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return False
        return forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs) if self.active and self.applies() else self.stock(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def result_type(self, sample: Callable[[], Any], *inputs: Tensor | None) -> Any:
        """The type that the stock code gives for inputs of these types, which `sample` finds out once."""
        device = "cuda" if any(x is not None and x.is_cuda for x in inputs) else "cpu"
        key = device, autocast_type(device), *[None if x is None else x.dtype for x in inputs]
        if key not in self.types:
            with torch.no_grad():
                self.types[key] = sample()
        return self.types[key]

    def install(self) -> None:
        self.active = True
        vars(self.module).setdefault("forward", self)
        vars(self.module).update(_eaves=self, _replicate_for_data_parallel=self.replicate)

    def remove(self) -> None:
        """One that something else has wrapped since can only be switched off."""
        self.active = False
        if vars(self.module).get("forward") is self:
            for name in ("forward", "_eaves", "_replicate_for_data_parallel"):
                del vars(self.module)[name]

    def replicate(self) -> nn.Module:
        """DataParallel's copy of the module would otherwise call the original."""
        twin = copy.copy(self)
        twin.module = type(self.module)._replicate_for_data_parallel(self.module)
        vars(twin.module)["forward"] = twin
        twin.install()
        return twin.module


def replacement_of(module: nn.Module) -> Replacement | None:
    return vars(module).get("_eaves")


def autocast_type(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def is_plain(x: Any) -> bool:
    """Whether eaves can take it. Sharded and quantized tensors are subclasses."""
    return (
        type(x) in (Tensor, nn.Parameter)
        and x.dtype in FLOATS
        and (x.is_cuda or x.is_cpu)
        and x.layout == torch.strided
        and not x.is_nested
    )


def can_skip(module: nn.Module) -> bool:
    """Whether nothing waits for this module to be called: no hook, and no `forward` but its class's or ours."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    shared = (
        modules._global_forward_hooks,
        modules._global_forward_pre_hooks,
        modules._global_backward_hooks,
        modules._global_backward_pre_hooks,
    )
    wrapped = "forward" in module.__dict__ and not isinstance(module.forward, Replacement)
    return not wrapped and not any(len(found) for found in (*hooks, *shared))
