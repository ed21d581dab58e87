"""Workloads of the loss."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import eaves
import specialists
from workload import Inputs, Shape, Workload, bf16, label, random, wide


def cross_entropy(shape: Shape, gradient: bool) -> Workload:
    """With `gradient`, that replaces the logits."""

    def make(device: str) -> Inputs:
        return random(shape, bf16, device), torch.randint(shape[1], (shape[0],), device=device)

    def formula(logits: Tensor, targets: Tensor) -> Any:
        logarithms = wide(logits).log_softmax(-1)
        loss = functional.nll_loss(logarithms, targets, reduction="none")
        if not gradient:
            return loss
        hit = torch.arange(shape[1], device=logits.device) == targets[:, None]
        return loss, (logarithms.exp() - hit.to(loss.dtype)).to(logits.dtype)

    def in_place(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return eaves.cross_entropy(logits, targets, gradient=logits), logits

    return Workload(
        label("cross_entropy", bf16, shape, "gradient" * gradient),
        make,
        formula,
        in_place if gradient else eaves.cross_entropy,
        {"quack": partial(specialists.quack_cross_entropy, gradient)},
        written=(0,) * gradient,
        cancels=False,
    )
