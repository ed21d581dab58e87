"""Workloads of attention over a cache."""

import torch
from torch import Tensor
from torch.nn import functional

import eaves
from workload import Workload, bf16, label, tensors


def decode_attention(batch: int, length: int) -> Workload:
    cache = (batch, length, 8, 128)
    floats = tensors(bf16, (batch, 32, 128), cache, cache)

    def attend(q: Tensor, k: Tensor, v: Tensor, grouped: bool = False) -> Tensor:
        keys, values = k.transpose(1, 2), v.transpose(1, 2)
        return functional.scaled_dot_product_attention(q, keys, values, enable_gqa=grouped).flatten(1, 2)

    return Workload(
        label("decode_attention", bf16, cache),
        lambda device: (*floats(device), torch.full((batch,), length, device=device)),
        lambda q, k, v, _: attend(q.unflatten(1, (8, -1)), k, v),
        lambda *inputs: eaves.decode_attention(*inputs)[0],
        {"eager-gqa": lambda q, k, v, _: attend(q[:, :, None], k, v, grouped=True)},
        slack=2e-2,  # tensor cores take the probabilities in bf16
    )
