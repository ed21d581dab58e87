"""Workloads of the gates."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

import eaves
from workload import Shape, Workload, bf16, label, tensors, wide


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


def swiglu_backward(shape: Shape) -> Workload:
    def formula(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        dgate = torch.ops.aten.silu_backward(wide(dy) * up, wide(gate))
        return dgate.to(dy.dtype), (functional.silu(wide(gate)) * dy).to(dy.dtype)

    return Workload(
        label("swiglu_backward", bf16, shape),
        tensors(bf16, shape, shape, shape),
        formula,
        eaves.swiglu_backward,
    )


def geglu(shape: Shape, approximate: Literal["none", "tanh"]) -> Workload:
    return Workload(
        label("geglu", bf16, shape, approximate),
        tensors(bf16, shape, shape),
        lambda gate, up: functional.gelu(gate, approximate=approximate) * up,
        lambda gate, up: eaves.geglu(gate, up, approximate=approximate),
    )
