"""Workloads of the gates."""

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
