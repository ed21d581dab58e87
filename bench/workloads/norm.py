"""Workloads of the norms."""

from torch import Tensor
from torch.nn import functional

import eaves
from workload import Shape, Workload, bf16, label, tensors, wide


def rms_norm(shape: Shape) -> Workload:
    def liger(x: Tensor, weight: Tensor) -> Tensor:
        from liger_kernel.ops.rms_norm import rms_norm_forward

        return rms_norm_forward(x, weight, 1e-6, 0.0, "gemma", None)[0]  # "gemma" rounds once

    return Workload(
        label("rms_norm", bf16, shape),
        tensors(bf16, shape, shape[-1:]),
        lambda x, weight: (wide(x) * (wide(x).square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(
            x.dtype
        ),
        eaves.rms_norm,
        {"eager-fused": lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6), "liger": liger},
    )
