"""Workloads of moves."""

import torch

import cublas
import eaves
from workload import SHORT_NAMES, Shape, Workload, bf16, f32, label, tensors


def concat(dtype: torch.dtype, shape: Shape, axis: int, sizes: Shape) -> Workload:
    shapes = [(*shape[:axis], n, *shape[axis + 1 :]) for n in sizes]
    return Workload(
        label("concat", dtype, shapes[0], f"axis{axis}+" + "+".join(map(str, sizes[1:]))),
        tensors(dtype, *shapes),
        lambda *pieces: torch.cat(pieces, axis),
        lambda *pieces: eaves.concat(pieces, axis),
        exact=True,
    )


def permute(dtype: torch.dtype, shape: Shape, axes: Shape) -> Workload:
    return Workload(
        label("permute", dtype, shape, "".join(map(str, axes))),
        tensors(dtype, shape),
        lambda x: x.permute(axes).contiguous(),
        lambda x: eaves.permute(x, axes),
        {"cublas": cublas.transpose} if dtype == f32 and len(shape) == 2 else {},
        exact=True,
    )


def permute_matrix(m: int, n: int, first: int, second: int) -> Workload:
    return Workload(
        label("permute_matrix", bf16, (m, n), "0213_row"),
        tensors(bf16, (m, n)),
        lambda x: x.view(-1, first, second, n // second).transpose(1, 2).reshape(m // first * second, -1),
        lambda x: eaves.permute_matrix(x, "0213_row", (first, second)),
        exact=True,
    )


def convert(dtype: torch.dtype, shape: Shape, to: torch.dtype) -> Workload:
    return Workload(
        label("copy", dtype, shape, f"to-{SHORT_NAMES[to]}"),
        tensors(dtype, shape),
        lambda x: x.to(to, copy=True),
        lambda x: eaves.copy(x, dtype=to),
        exact=True,
    )
