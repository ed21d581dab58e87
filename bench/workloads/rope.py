"""Workloads of rotary embedding."""

import functools
from typing import Any

import torch
from torch import Tensor

import eaves
import tile
from workload import Inputs, Peer, Shape, Workload, bf16, f64, label, random, tensors, wide

BASE, POSITIONS = 500000.0, 2**17


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    width = 2 * cos.shape[-1]
    head = x[..., :width]
    a, b = (head[..., 0::2], head[..., 1::2]) if interleaved else head.chunk(2, -1)
    pair = (a * cos - b * sin, b * cos + a * sin)
    turned = torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)
    return turned if width == x.shape[-1] else torch.cat((turned, x[..., width:]), -1)


def rope(dtype: torch.dtype, shape: Shape, layout: str, width: int = 0, interleaved: bool = False) -> Workload:
    """`shape` is the batch, q's heads, k's heads, the sequence and the head size."""
    batch, q_heads, k_heads, tokens, dim = shape
    whole, width = not width, width or dim  # whole heads turn in place, as Liger does it

    def make(device: str) -> Inputs:
        def heads(count: int) -> Tensor:
            if layout == "bhsd":
                return random((batch, count, tokens, dim), dtype, device)
            return random((batch, tokens, count, dim), dtype, device).transpose(1, 2)

        angle = 100 * torch.rand(tokens, width // 2, device=device)
        return heads(q_heads), heads(k_heads), angle.cos().to(dtype), angle.sin().to(dtype)

    def liger(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        from liger_kernel.ops.rope import rope_forward

        return rope_forward(q, k, cos[None], sin[None], rotary_dim=dim)[:2]

    peers: dict[str, Peer] = {"liger": liger}
    if tile.takes(dtype, dim):
        peers["tile"] = tile.rope
    return Workload(
        label("rope", dtype, shape, layout + "-interleaved" * interleaved + ("" if whole else f"-of{width}")),
        make,
        lambda q, k, cos, sin: (rotate(q, cos, sin, interleaved), rotate(k, cos, sin, interleaved)),
        lambda q, k, cos, sin: eaves.rope(
            q,
            k,
            cos,
            sin,
            layout="bhsd",
            rotary_dim=width,
            interleaved=interleaved,
            out=(q, k) if whole else None,
        ),
        peers if whole and not interleaved else {},
        written=(0, 1) if whole else (),
    )


class Tables:
    """The peers look their angles up in an exact table, as serving engines do."""

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def positions(self, tokens: int, device: str) -> Tensor:
        self.cos, self.sin = exact_tables(self.dim, device)
        return torch.randint(POSITIONS, (tokens,), device=device)

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return rotate(wide(x), self.cos[positions], self.sin[positions]).to(x.dtype)


@functools.cache
def exact_tables(dim: int, device: str) -> Inputs:
    steps = torch.arange(0, dim, 2, dtype=f64, device=device)
    angle = torch.arange(POSITIONS, device=device)[:, None, None] * BASE ** (-steps / dim)
    return angle.cos().float(), angle.sin().float()


def rope_at(tokens: int, q_heads: int, k_heads: int, dim: int) -> Workload:
    tables, frequencies = Tables(dim), eaves.RopeFrequencies(dim, BASE)
    heads = tensors(bf16, (tokens, q_heads, dim), (tokens, k_heads, dim))
    return Workload(
        label("rope_at", bf16, (tokens, q_heads, k_heads, dim)),
        lambda device: (*heads(device), tables.positions(tokens, device)),
        lambda q, k, positions: (tables.rotate(q, positions), tables.rotate(k, positions)),
        lambda q, k, positions: eaves.rope_at(q, k, frequencies, positions, layout="thd"),
    )


def cached_tokens(tokens: int, heads: int, dim: int, device: str) -> Inputs:
    """k and v, their paged caches, and scattered slots."""
    new, cache = (tokens, heads, dim), (tokens // 16 + 8, 16, heads, dim)
    slots = torch.randperm(cache[0] * cache[1], device=device)[:tokens].clone()
    return *tensors(bf16, new, new, cache, cache)(device), slots


def append_kv(tokens: int, heads: int, dim: int) -> Workload:
    def formula(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Inputs:
        k_cache.flatten(0, 1)[slots], v_cache.flatten(0, 1)[slots] = k, v
        return k_cache, v_cache

    def ours(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Inputs:
        eaves.append_kv(k, v, k_cache, v_cache, slots)
        return k_cache, v_cache

    name, make = (
        label("append_kv", bf16, (tokens, heads, dim)),
        functools.partial(cached_tokens, tokens, heads, dim),
    )
    return Workload(
        name, make, formula, ours, moved=4 * tokens * heads * dim * bf16.itemsize, written=(2, 3), exact=True
    )


def rope_append(tokens: int, q_heads: int, k_heads: int, dim: int) -> Workload:
    tables, frequencies = Tables(dim), eaves.RopeFrequencies(dim, BASE)

    def make(device: str) -> Inputs:
        *floats, slots = cached_tokens(tokens, k_heads, dim, device)
        return random((tokens, q_heads, dim), bf16, device), *floats, tables.positions(tokens, device), slots

    def formula(*inputs: Tensor) -> Inputs:
        q, k, v, k_cache, v_cache, positions, slots = inputs
        k_cache.flatten(0, 1)[slots], v_cache.flatten(0, 1)[slots] = tables.rotate(k, positions), v
        return tables.rotate(q, positions), k_cache, v_cache

    def ours(*inputs: Tensor) -> Inputs:
        q, k, v, k_cache, v_cache, positions, slots = inputs
        return eaves.rope_append(q, k, v, frequencies, positions, k_cache, v_cache, slots), k_cache, v_cache

    name = label("rope_append", bf16, (tokens, q_heads, k_heads, dim))
    moved = 2 * tokens * (q_heads + 2 * k_heads) * dim * bf16.itemsize
    return Workload(name, make, formula, ours, moved=moved, written=(3, 4))
