"""The calls of quack 0.2.4, FlashInfer 0.6.18 and Humming 0.1.21, which are peers where they are installed.

Each takes a workload's inputs. What a server would do once, such as planning or repacking, is not timed.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workload import Bound, Prepared, u8

HUMMING_FORMATS: dict[str, dict[str, Any]] = {
    "float8_e4m3fn": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "uint4": {"dtype": "uint4", "group_size": 128},
    "e2m1": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}


def quack_softmax(x: Tensor) -> Tensor:
    from quack.softmax import softmax_fwd

    return softmax_fwd(x)


def quack_softmax_backward(y: Tensor, dy: Tensor) -> Tensor:
    from quack.softmax import softmax_bwd

    return softmax_bwd(dy, y)


def quack_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    from quack.rmsnorm import rmsnorm_fwd

    return rmsnorm_fwd(x, weight, eps=1e-6)[0]


@Prepared
def quack_layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Bound:
    from quack.rmsnorm import layernorm_fwd

    return functools.partial(layernorm_fwd, x, weight.float(), bias.float(), eps=1e-5)


@Prepared
def quack_rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor) -> Bound:
    from quack.rmsnorm import rmsnorm_bwd, rmsnorm_fwd

    factor = rmsnorm_fwd(x, weight, eps=1e-5, store_rstd=True)[2]
    return lambda: rmsnorm_bwd(x, weight, dy, factor)[:2]


def quack_cross_entropy(gradient: bool, logits: Tensor, targets: Tensor) -> Any:
    from quack.cross_entropy import cross_entropy_fwd

    return cross_entropy_fwd(logits, targets, return_dx=gradient, inplace_backward=gradient)


def flashinfer_top_k(k: int, x: Tensor) -> Any:
    from flashinfer import top_k

    return top_k(x, k, sorted=True)


def merge_in_base_two(values: Tensor, lse: Tensor) -> Bound:
    from flashinfer import merge_states

    tokens_first = (array.transpose(0, 1).contiguous() for array in (values, lse / math.log(2)))
    return functools.partial(merge_states, *tokens_first)


flashinfer_merge = Prepared(merge_in_base_two, lambda merged: (merged[0], merged[1] * math.log(2)))


@functools.cache
def workspace(device: torch.device) -> Tensor:
    return torch.zeros(2**28, dtype=u8, device=device)


@Prepared
def flashinfer_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor, offsets: Tensor
) -> Bound:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper, BatchPrefillWithPagedKVCacheWrapper

    _, page, heads, dim = k.shape
    counts = (lengths + page - 1) // page
    used = table[torch.arange(table.shape[1], device=q.device) < counts[:, None]]
    pages = functional.pad(counts.cumsum(0), (1, 0)).int(), used.int(), ((lengths - 1) % page + 1).int()
    if len(q) == len(lengths):
        wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace(q.device), use_tensor_cores=True)
        wrapper.plan(*pages, q.shape[1], heads, dim, page, q_data_type=q.dtype)
    else:
        # Its default on Hopper, fa3, takes over twice as long with so few queries.
        wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace(q.device), backend="fa2")
        wrapper.plan(offsets.int(), *pages, q.shape[1], heads, dim, page, causal=True, q_data_type=q.dtype)
    return functools.partial(wrapper.run, q, (k, v))


def humming_linear(code: str) -> Prepared:
    def bind(x: Tensor, codes: Tensor, scales: Tensor) -> Bound:
        from humming.layer import HummingLayer

        layer = HummingLayer(len(codes), x.shape[1], dict(HUMMING_FORMATS[code]), torch_dtype=x.dtype).cuda()
        steps = scales.view(torch.float8_e8m0fnu) if scales.dtype == u8 else scales
        layer.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": steps})
        layer.transform()
        return functools.partial(layer, x)

    return Prepared(bind)
