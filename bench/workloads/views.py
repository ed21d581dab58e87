"""Operations whose first array is an ordinary kind of view, or has an awkward width. The others are plain."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from workload import Inputs, Workload, bf16, f32
from workloads import blas, gate, loss, move, norm, rope, select, softmax, sums

Matrix = tuple[int, int]


def within(x: Tensor, start: int, spare: int) -> Tensor:
    return x.new_empty(len(x), x.shape[1] + spare)[:, start : start + x.shape[1]].copy_(x)


# For each kind: the columns, and how a matrix is laid out.
KINDS: dict[str, tuple[int, Callable[[Tensor], Tensor]]] = {
    "plain": (4096, Tensor.contiguous),
    "odd": (4099, Tensor.contiguous),
    "narrow": (24, Tensor.contiguous),
    "long": (131072, Tensor.contiguous),
    "sliced": (4096, lambda x: within(x, 0, 512)),
    "shifted": (4096, lambda x: within(x, 1, 8)),
    "transposed": (4096, lambda x: x.T.contiguous().T),
}


def heads(shape: Matrix) -> tuple[int, int]:
    """How many, and their size. RoPE needs pairs, so an odd row gets heads that are no whole packs."""
    dim = min(shape[1], 126 if shape[1] % 2 else 128)
    return shape[1] // dim, dim


OPERATIONS: dict[str, Callable[[Matrix], Workload]] = {
    "copy": lambda shape: move.convert(bf16, shape, bf16),
    "copy to f32": lambda shape: move.convert(bf16, shape, f32),
    "concat": lambda shape: move.concat(bf16, shape, 1, (shape[1], shape[1])),
    "take": lambda shape: select.take(shape, shape[0]),
    "add": lambda shape: sums.add(bf16, shape),
    "add of a bias": lambda shape: sums.add(bf16, shape, bias=True),
    "swiglu": gate.swiglu,
    "column_sum": lambda shape: sums.column_sum(bf16, shape),
    "gemv": lambda shape: blas.gemv(bf16, shape),
    "softmax": lambda shape: softmax.softmax(bf16, shape),
    "logsumexp": softmax.logsumexp,
    "softmax_backward": softmax.softmax_backward,
    "softmax_partials": softmax.softmax_partials,
    "rms_norm": norm.rms_norm,
    "layer_norm": norm.layer_norm,
    "rms_norm_backward": lambda shape: norm.backward("rms_norm", shape),
    "cross_entropy": lambda shape: loss.cross_entropy(shape, gradient=True),
    "merge_attention": lambda shape: softmax.merge_attention((4, shape[0] // 4, *heads(shape))),
    "rope_at": lambda shape: rope.rope_at(shape[0], heads(shape)[0], 1, heads(shape)[1]),
    "append_kv": lambda shape: rope.append_kv(shape[0], *heads(shape)),
}


def viewed(operation: str, kind: str, elements: int) -> Workload:
    columns, lay_out = KINDS[kind]
    rows = 4 * math.ceil(elements / columns / 4)
    work = OPERATIONS[operation]((rows, columns))

    def make(device: str) -> Inputs:
        first, *others = work.make(device)
        return lay_out(first.view(rows, -1)).view(first.shape), *others

    return replace(work, name=f"{work.name}/{kind}", make=make)
