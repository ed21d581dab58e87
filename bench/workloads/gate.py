"""Workloads of the gates."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

import eaves
from workload import Shape, Workload, bf16, label, tensors


def swiglu(shape: Shape) -> Workload:
    def liger(gate: Tensor, up: Tensor) -> Tensor:
        from liger_kernel.ops.swiglu import swiglu_forward

        return swiglu_forward(gate, up)[2]

    return Workload(
        label("swiglu", bf16, shape),
        tensors(bf16, shape, shape),
        lambda gate, up: functional.silu(gate) * up,
        eaves.swiglu,
        {"liger": liger},
    )


def backward(name: Literal["swiglu", "geglu"], shape: Shape) -> Workload:
    activation = "silu" if name == "swiglu" else "gelu"
    forward, slope = getattr(functional, activation), getattr(torch.ops.aten, f"{activation}_backward")
    return Workload(
        label(f"{name}_backward", bf16, shape),
        tensors(bf16, shape, shape, shape),
        lambda dy, gate, up: (slope(dy * up, gate), forward(gate) * dy),
        getattr(eaves, f"{name}_backward"),
    )


def geglu(shape: Shape, approximate: Literal["none", "tanh"]) -> Workload:
    return Workload(
        label("geglu", bf16, shape, approximate),
        tensors(bf16, shape, shape),
        lambda gate, up: functional.gelu(gate, approximate=approximate) * up,
        lambda gate, up: eaves.geglu(gate, up, approximate=approximate),
    )
