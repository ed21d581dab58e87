"""Workloads of the norms."""

import torch
from torch import Tensor
from torch.nn import functional

import eaves
import specialists
from workload import Bound, Peer, Prepared, Shape, Workload, bf16, label, tensors, wide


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
        {
            "eager-fused": lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
            "liger": liger,
            "quack": specialists.quack_rms_norm,
        },
    )


def layer_norm(shape: Shape) -> Workload:
    return Workload(
        label("layer_norm", bf16, shape),
        tensors(bf16, shape, shape[-1:], shape[-1:]),
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        eaves.layer_norm,
        {"quack": specialists.quack_layer_norm},
    )


def backward(name: str, shape: Shape) -> Workload:
    """The formula works out the statistics again, as eaves does. The other peers are given them."""

    def centred(x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if name == "layer_norm" else x

    def formula(dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        deviation, pull = centred(wide(x)), centred(wide(dy) * weight)
        factor = torch.rsqrt(deviation.square().mean(-1, keepdim=True) + 1e-5)
        unit = deviation * factor
        found = [(pull - unit * (pull * unit).mean(-1, keepdim=True)) * factor, (unit * dy).sum(0)]
        if name == "layer_norm":
            found.append(wide(dy).sum(0))
        return tuple(part.to(x.dtype) for part in found)

    def fused(dy: Tensor, x: Tensor, weight: Tensor) -> Bound:
        aten, width = torch.ops.aten, weight.shape
        if name == "layer_norm":
            _, mean, factor = aten.native_layer_norm(x, width, weight, weight, 1e-5)
            return lambda: aten.native_layer_norm_backward(
                dy, x, width, mean, factor, weight, weight, [True] * 3
            )
        _, factor = aten._fused_rms_norm(x, width, weight, 1e-5)
        return lambda: aten._fused_rms_norm_backward(dy, x, width, factor, weight, [True] * 2)

    peers: dict[str, Peer] = {"eager-fused": Prepared(fused)}
    if name == "rms_norm":
        peers["quack"] = specialists.quack_rms_norm_backward
    return Workload(
        label(f"{name}_backward", bf16, shape),
        tensors(bf16, shape, shape, shape[-1:]),
        formula,
        lambda *arrays: getattr(eaves, f"{name}_backward")(*arrays, eps=1e-5),
        peers,
    )
