"""RMS norms, with or without Gemma's offset, and layer norms."""

from typing import Any

import torch
from torch import Tensor

import eaves
from eaves.transformers._replacement import Replacement, is_plain
from eaves.transformers._trial import SIZES, agree, random, stand_in

EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
FORMS = ("rms", "offset", "layer")


class Norm(Replacement):
    def __init__(self, module: Any, form: str, eps_name: str) -> None:
        super().__init__(module)
        self.form, self.eps_name = form, eps_name

    @classmethod
    def attempt(cls, module: Any) -> "Norm | None":
        if (
            not any("Norm" in kind.__name__ for kind in type(module).__mro__)
            or module._modules
            or module._buffers
        ):
            return None
        shapes = {name: x.shape for name, x in module.named_parameters()}
        eps_name = next((name for name in EPS_NAMES if isinstance(getattr(module, name, None), float)), None)
        if eps_name is None or "weight" not in shapes or not {*shapes} <= {"weight", "bias"}:
            return None
        if len(shapes["weight"]) != 1 or len({*shapes.values()}) != 1 or 0 in shapes["weight"]:
            return None
        twin = stand_in(module)
        forms = [form for form in FORMS if form == "layer" or "bias" not in shapes]
        return next((cls(module, form, eps_name) for form in forms if cls(twin, form, eps_name).passes()), None)

    def passes(self) -> bool:
        twin = self.module
        weights, own_eps = list(twin.parameters()), getattr(twin, self.eps_name)
        # Some norms take another axis at another rank. The last trial shows that this eps is the one in use.
        for rows, size, eps in zip(
            [(2, 3), (2, 3, 2), (3,), (3,)], (*SIZES, 1.0), [own_eps] * 3 + [0.5], strict=True
        ):
            twin.training = len(rows) != 1
            setattr(twin, self.eps_name, eps)
            if not agree(self.stock, self.normalise, [random(*rows, len(twin.weight), size=size)], weights):
                setattr(twin, self.eps_name, own_eps)
                return False
        return True

    def normalise(self, x: Tensor) -> Tensor:
        module, eps = self.module, getattr(self.module, self.eps_name)
        if self.form == "layer":
            return eaves.layer_norm(x, module.weight, getattr(module, "bias", None), eps=eps)
        return eaves.rms_norm(x, module.weight, eps=eps, weight_offset=float(self.form == "offset"))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else None
        weight, bias = self.module.weight, getattr(self.module, "bias", None)
        parameters = [weight, bias] if isinstance(bias, Tensor) else [weight]
        if (
            kwargs
            or len(args) != 1
            or not (is_plain(x) and all(fits(parameter, x) for parameter in parameters))
        ):
            return self.stock(*args, **kwargs)
        dtype = self.result_type(lambda: self.stock(x.new_ones(1, x.shape[-1])).dtype, x, *parameters)
        return self.normalise(x.to(torch.promote_types(x.dtype, dtype))).to(dtype)


def fits(parameter: Tensor, x: Any) -> bool:
    if not is_plain(parameter) or parameter.shape != x.shape[-1:] or parameter.device != x.device:
        return False
    types = {parameter.dtype, x.dtype}
    return len(types) == 1 or (torch.float32 in types and torch.float64 not in types)
