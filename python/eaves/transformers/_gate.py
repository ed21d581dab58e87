"""Gated MLPs. The projections are still called as modules, so their adapters and hooks work."""

import functools
from typing import Any

from torch import Tensor, nn

import eaves
from eaves.transformers._recompute import recomputing
from eaves.transformers._replacement import Replacement, can_skip, is_plain
from eaves.transformers._trial import SIZES, agree, random, stand_in

PROJECTIONS = ({"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"})
FORMS = ("silu", "tanh", "none")  # the last two are GELU's approximations
WIDTH = 24


class Gate(Replacement):
    def __init__(self, module: Any, form: str, activation_name: str) -> None:
        super().__init__(module)
        self.form, self.activation_name = form, activation_name
        self.activation = getattr(module, activation_name)

    @classmethod
    def attempt(cls, module: Any) -> "Gate | None":
        name = next((name for name in ("act_fn", "activation_fn") if name in module._modules), None)
        projections = {*module._modules} - {name}
        if name is None or projections not in PROJECTIONS or module._parameters or module._buffers:
            return None
        activation = module._modules[name]
        if activation is None or activation._modules or activation._parameters or activation._buffers:
            return None
        twin = stand_in(module)
        twin.add_module(name, stand_in(activation))
        for projection in sorted(projections):
            twin.add_module(projection, nn.Linear(WIDTH, WIDTH * (1 + (projection == "gate_up_proj"))).float())
        return next((cls(module, form, name) for form in FORMS if cls(twin, form, name).passes()), None)

    def passes(self) -> bool:
        weights = list(self.module.parameters())
        for size in (*SIZES, 4.0):  # the last reaches the activation's tails
            self.module.train(size != 4)
            if not agree(self.stock, self.project, [random(2, 5, WIDTH, size=size)], weights):
                return False
        return True

    def project(self, x: Tensor) -> Tensor:
        module = self.module
        if "gate_up_proj" in module._modules:
            gate, up = module.gate_up_proj(x).chunk(2, dim=-1)
        else:
            gate, up = module.gate_proj(x), module.up_proj(x)
        if not (is_plain(gate) and is_plain(up)) or (gate.shape, gate.dtype, gate.device) != (
            up.shape,
            up.dtype,
            up.device,
        ):
            return module.down_proj(self.activation(gate) * up)
        product, down = self.multiply(gate, up), module.down_proj
        if not (product.requires_grad and type(down) is nn.Linear and can_skip(down)):
            return down(product)
        # The gate's own backward pass keeps both factors in any case.
        with recomputing(product, functools.partial(self.multiply, gate.detach(), up.detach())):
            return down(product)

    def multiply(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.form == "silu":
            return eaves.swiglu(gate, up)
        return eaves.geglu(gate, up, approximate="tanh" if self.form == "tanh" else "none")

    def run(self, *args: Any, **kwargs: Any) -> Any:
        unchanged = getattr(self.module, self.activation_name) is self.activation and can_skip(self.activation)
        return (
            self.project(*args) if unchanged and len(args) == 1 and not kwargs else self.stock(*args, **kwargs)
        )
