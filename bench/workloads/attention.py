"""Workloads of attention over a cache."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import eaves
import specialists
from workload import Inputs, Shape, Workload, bf16, label, tensors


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


def paged_attention(
    lengths: Sequence[int], queries: int = 1, heads: Shape = (32, 8), page: int = 16
) -> Workload:
    """Shuffled pages. Each sequence brings its last `queries` tokens, as a draft to be verified does."""
    counts = [-(-length // page) for length in lengths]
    cache = (sum(counts), page, heads[1], 128)
    floats = tensors(bf16, (len(lengths) * queries, heads[0], 128), cache, cache)

    def make(device: str) -> Inputs:
        table = pad_sequence(list(torch.randperm(sum(counts)).split(counts)), batch_first=True)
        indices = torch.tensor(lengths), table, queries * torch.arange(len(lengths) + 1)
        return (*floats(device), *(array.to(device) for array in indices))

    def attend(q: Tensor, k: Tensor, v: Tensor, _lengths: Tensor, table: Tensor, _offsets: Tensor) -> Tensor:
        results = []
        for rows, length, count, pages in zip(q.split(queries), lengths, counts, table, strict=True):
            gathered = (array[pages[:count]].flatten(0, 1)[:length] for array in (k, v))
            query, keys, values = (array.transpose(0, 1)[None] for array in (rows, *gathered))
            seen = torch.ones(queries, length, dtype=torch.bool, device=q.device).tril(length - queries)
            result = functional.scaled_dot_product_attention(query, keys, values, seen, enable_gqa=True)
            results.append(result[0].transpose(0, 1))
        return torch.cat(results)

    def ours(q: Tensor, k: Tensor, v: Tensor, cached: Tensor, table: Tensor, offsets: Tensor) -> Tensor:
        return eaves.decode_attention(q, k, v, cached, page_table=table, query_offsets=offsets)[0]

    shape = (len(lengths), sum(lengths) // len(lengths), heads[1], 128)
    note = f"{queries}queries" if queries > 1 else "ragged" if len(set(lengths)) > 1 else f"{heads[0]}heads"
    return Workload(
        label("decode_attention", bf16, shape, note),
        make,
        attend,
        ours,
        {"flashinfer": specialists.flashinfer_attention},
        slack=2e-2,
        compiles=False,
    )
