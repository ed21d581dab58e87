"""Workloads of top_k, sample and take."""

from functools import partial

import torch
from torch import Tensor

import eaves
import specialists
from workload import Inputs, Shape, Workload, bf16, f32, label, random, tensors


def top_k(shape: Shape, k: int) -> Workload:
    return Workload(
        label("top_k", f32, shape, f"k{k}"),
        tensors(f32, shape),
        lambda x: tuple(part[:, :k] for part in x.sort(descending=True, stable=True)),  # topk's ties vary
        lambda x: eaves.top_k(x, k),
        {
            "eager-topk": lambda x: tuple(x.max(-1, keepdim=True) if k == 1 else x.topk(k)),
            "flashinfer": partial(specialists.flashinfer_top_k, k),
        },
        exact=True,
        compiles=False,
    )


def sample(shape: Shape, k: int, p: float) -> Workload:
    def kept(logits: Tensor) -> Tensor:
        ranked = logits.topk(k).values if k else logits.sort(descending=True).values
        weights = ranked.softmax(-1)
        last = ranked.gather(-1, (weights.cumsum(-1) - weights < p).sum(-1, keepdim=True) - 1)
        return logits.masked_fill(logits < last, -torch.inf).softmax(-1)

    def make(device: str) -> Inputs:
        """Each draw lies in the middle of a likely token's share, where rounding cannot change the token."""
        logits = 2 * random(shape, f32, device)
        shares, token = kept(logits), logits.topk(2).indices[:, 1:]
        return logits, (shares.cumsum(-1) - shares / 2).gather(-1, token)[:, 0].clamp(0, 1)

    return Workload(
        label("sample", f32, shape, f"k{k}-p{p}"),
        make,
        lambda logits, uniform: (kept(logits).cumsum(-1) <= uniform[:, None]).sum(-1),
        lambda logits, uniform: eaves.sample(logits, uniform, top_k=k, top_p=p),
        exact=True,
    )


def take(shape: Shape, count: int) -> Workload:
    return Workload(
        label("take", bf16, shape, str(count)),
        lambda device: (random(shape, bf16, device), torch.randperm(shape[0], device=device)[:count]),
        lambda x, indices: x.index_select(0, indices),
        eaves.take,
        moved=4 * count * shape[1],
        exact=True,
    )
