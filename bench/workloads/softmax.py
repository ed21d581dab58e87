"""Workloads of the softmax family."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional

import eaves
import specialists
from workload import Inputs, Shape, Workload, bf16, f32, label, random, wide

TILE = 128


def scores(shape: Shape, dtype: torch.dtype, device: str) -> Tensor:
    """The first slice is large enough to overflow an exponential that skips the maximum."""
    x = random(shape, dtype, device)
    x[0] += 100
    return x


def partials(shape: Shape, device: str) -> Inputs:
    return random(shape, f32, device), 1 + 50 * torch.rand(tuple(shape), device=device)


def finalized(peak: Tensor, total: Tensor) -> Inputs:
    top = peak.amax(-2, keepdim=True)
    return top.squeeze(-2), 1 / (total * (peak - top).exp()).sum(-2)


def softmax(dtype: torch.dtype, shape: Shape, axis: int = -1) -> Workload:
    def liger(x: Tensor) -> Tensor:
        from liger_kernel.ops.softmax import _softmax_forward

        return _softmax_forward(x)[0]

    return Workload(
        label("softmax", dtype, shape, "" if axis == -1 else f"axis{axis}"),
        lambda device: (scores(shape, dtype, device),),
        lambda x: torch.softmax(x, axis),
        lambda x: eaves.softmax(x, axis),
        {"liger": liger, "quack": specialists.quack_softmax} if axis == -1 else {},
        cancels=False,
    )


def masked_softmax(shape: Shape) -> Workload:
    return Workload(
        label("softmax", bf16, shape, "masked"),
        lambda device: (
            scores(shape, bf16, device),
            torch.rand(shape[0], 1, 1, shape[-1], device=device) < 0.9,
        ),
        lambda x, keep: torch.softmax((x * 0.125).masked_fill(~keep, -torch.inf), -1),
        lambda x, keep: eaves.softmax(x, scale=0.125, mask=keep),
        cancels=False,
    )


def log_softmax(shape: Shape) -> Workload:
    name = label("log_softmax", bf16, shape)
    return Workload(
        name, lambda device: (scores(shape, bf16, device),), lambda x: x.log_softmax(-1), eaves.log_softmax
    )


def logsumexp(shape: Shape) -> Workload:
    name = label("logsumexp", bf16, shape)
    return Workload(
        name, lambda device: (scores(shape, bf16, device),), lambda x: wide(x).logsumexp(-1), eaves.logsumexp
    )


def softmax_backward(shape: Shape) -> Workload:
    return Workload(
        label("softmax_backward", bf16, shape),
        lambda device: (random(shape, bf16, device).softmax(-1), random(shape, bf16, device)),
        lambda y, dy: torch.ops.aten._softmax_backward_data(dy, y, -1, y.dtype),
        eaves.softmax_backward,
        {"quack": specialists.quack_softmax_backward},
    )


def softmax_partials(shape: Shape) -> Workload:
    def formula(x: Tensor) -> Inputs:
        if excess := -x.shape[-1] % TILE:
            x = functional.pad(x, (0, excess), value=-torch.inf)
        tiles = wide(x).unflatten(-1, (-1, TILE))
        peak = tiles.amax(-1, keepdim=True)
        return peak.squeeze(-1).mT.contiguous(), (tiles - peak).exp().sum(-1).mT.contiguous()

    name = label("softmax_partials", bf16, shape)
    return Workload(
        name, lambda device: (scores(shape, bf16, device),), formula, eaves.softmax_partials, cancels=False
    )


def softmax_finalize(shape: Shape) -> Workload:
    name = label("softmax_finalize", f32, shape)
    return Workload(
        name, lambda device: partials(shape, device), finalized, eaves.softmax_finalize, cancels=False
    )


def softmax_apply(shape: Shape) -> Workload:
    def make(device: str) -> Inputs:
        x = scores(shape, bf16, device)
        return x, *finalized(x.float().mT, x.new_ones(()))

    return Workload(
        label("softmax_apply", bf16, shape),
        make,
        lambda x, peak, inverse: ((x - peak[..., None]).exp() * inverse[..., None]).to(x.dtype),
        eaves.softmax_apply,
        cancels=False,
    )


def softmax_finalize_grouped(largest: int) -> Workload:
    """Three of the 64 groups hold nearly all the work, and one is three rows of a million columns."""
    sizes = [(1 + 37 * i, 100 + 211 * (i % 9)) for i in range(60)]
    for place, big in [
        (7, (largest, 8192)),
        (23, (largest // 4, 16384)),
        (40, (largest // 64, 131072)),
        (55, (3, 10**6)),
    ]:
        sizes.insert(place, big)
    counts = [math.ceil(n / TILE) * m for m, n in sizes]
    *starts, length = itertools.accumulate((math.ceil(count / 4) * 4 for count in counts), initial=0)

    def make(device: str) -> Inputs:
        return (
            *partials((length,), device),
            torch.tensor(sizes, device=device),
            torch.tensor(starts, device=device),
        )

    def formula(peak: Tensor, total: Tensor, *_: Tensor) -> Inputs:
        for (m, _n), start, count in zip(sizes, starts, counts, strict=True):
            peaks, totals = (flat[start : start + count].view(-1, m) for flat in (peak, total))
            peaks[0], totals[0] = finalized(peaks, totals)
        return peak, total

    def ours(peak: Tensor, total: Tensor, groups: Tensor, offsets: Tensor) -> Inputs:
        eaves.softmax_finalize_grouped(peak, total, groups, offsets, offsets, TILE)
        return peak, total

    name = label("softmax_finalize_grouped", f32, (len(sizes),), "uneven")
    moved = 2 * f32.itemsize * (sum(counts) + sum(m for m, _ in sizes))
    return Workload(name, make, formula, ours, moved=moved, written=(0, 1), cancels=False, compiles=False)


def merge_attention(shape: Shape) -> Workload:
    def formula(values: Tensor, lse: Tensor) -> Inputs:
        return (lse.softmax(0).unsqueeze(-1) * wide(values)).sum(0).to(values.dtype), lse.logsumexp(0)

    return Workload(
        label("merge_attention", bf16, shape),
        lambda device: (random(shape, bf16, device), random(shape[:-1], f32, device)),
        formula,
        eaves.merge_attention,
        {"flashinfer": specialists.flashinfer_merge},
    )


def matmul_softmax(dtype: torch.dtype, batch: int, m: int, n: int, k: int, masked: bool = False) -> Workload:
    scale = k**-0.5

    def make(device: str) -> Inputs:
        a, b = random((batch, m, k), dtype, device), random((batch, n, k), dtype, device).mT
        return (a, b, random((m, n), dtype, device)) if masked else (a, b)

    def formula(a: Tensor, b: Tensor, mask: Tensor | None = None) -> Tensor:
        products = (a * scale) @ b
        return torch.softmax(products if mask is None else products + mask, -1)

    return Workload(
        label("matmul_softmax", dtype, (batch, m, n, k), "masked" * masked),
        make,
        formula,
        lambda a, b, mask=None: eaves.matmul_softmax(a, b, scale=scale, mask=mask),
        cancels=False,
    )
