"""Workloads of moves, sums and BLAS."""

from functools import partial

import torch
from torch import Tensor

import cublas
import eaves
from workload import SHORT_NAMES, Call, Inputs, Shape, Workload, bf16, e4m3, f32, label, random, tensors, wide


def column_sum(dtype: torch.dtype, shape: Shape) -> Workload:
    return Workload(
        label("column_sum", dtype, shape), tensors(dtype, shape), lambda x: x.sum(0), eaves.column_sum
    )


def add(dtype: torch.dtype, shape: Shape, bias: bool = False, offset: int = 0) -> Workload:
    def make(device: str) -> Inputs:
        a, b = tensors(dtype, shape, shape[-1:] if bias else shape)(device)
        return (a[offset:], b[:-offset]) if offset else (a, b)

    return Workload(
        label("add", dtype, shape, "misaligned" if offset else "bias" * bias), make, torch.add, eaves.add
    )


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


def convert(dtype: torch.dtype, n: int, to: torch.dtype) -> Workload:
    name = label("copy", dtype, (n,), f"to-{SHORT_NAMES[to]}")
    return Workload(
        name, tensors(dtype, (n,)), lambda x: x.to(to), lambda x: eaves.copy(x, dtype=to), exact=True
    )


def direct(dtype: torch.dtype, routine: Call) -> dict[str, Call]:
    """cuBLAS has no fp8 form of these routines."""
    return {} if dtype == e4m3 else {"cublas": routine}


def gemv(dtype: torch.dtype, shape: Shape, transposed: bool = False) -> Workload:
    """The matrix is stored row-major as `shape`. An fp8 matrix meets a bf16 vector."""

    def make(device: str) -> Inputs:
        a = random(shape, dtype, device)
        a = a.T if transposed else a
        return a, random(a.shape[1:], bf16 if dtype == e4m3 else dtype, device)

    return Workload(
        label("gemv", dtype, shape, "T" if transposed else "N"),
        make,
        lambda a, x: torch.mv(a.to(x.dtype), x),
        eaves.gemv,
        {"compiled-sum": lambda a, x: (wide(a) * wide(x)).sum(1).to(x.dtype), **direct(dtype, cublas.gemv)},
    )


def level_one(dtype: torch.dtype, n: int) -> list[Workload]:
    one, two = tensors(dtype, (n,)), tensors(dtype, (n,), (n,))

    def correlated(device: str) -> Inputs:
        x, y = two(device)
        return x, (wide(x) + wide(y)).to(dtype)

    def copy(x: Tensor, y: Tensor) -> Tensor:
        return eaves.copy(x, out=y)

    formulas: dict[str, Call] = {
        "dot": torch.dot,
        "nrm2": torch.linalg.vector_norm,
        "axpy": lambda x, y: y.add_(x, alpha=0.5),
        "scal": lambda x: x.mul_(-1.0),
    }
    if dtype == e4m3:  # PyTorch has no arithmetic in fp8
        formulas = {
            "dot": lambda x, y: (wide(x) * wide(y)).sum(),
            "nrm2": lambda x: torch.linalg.vector_norm(wide(x)),
            "axpy": lambda x, y: y.copy_(wide(y) + 0.5 * wide(x)),
            "scal": lambda x: x.copy_(-wide(x)),
        }

    def routine(name: str, make: Call, *alpha: float, written: tuple[int, ...] = ()) -> Workload:
        ours, theirs = (partial(getattr(module, name), *alpha) for module in (eaves, cublas))
        return Workload(
            label(name, dtype, (n,)), make, formulas[name], ours, direct(dtype, theirs), written=written
        )

    moved = 2 * n * dtype.itemsize
    return [
        routine("dot", correlated),
        routine("nrm2", one),
        routine("axpy", two, 0.5, written=(1,)),
        routine("scal", one, -1.0, written=(0,)),
        Workload(label("copy", dtype, (n,)), two, lambda x, y: y.copy_(x), copy, {}, moved, (1,), exact=True),
    ]
