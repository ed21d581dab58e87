"""Workloads of BLAS."""

from functools import partial

import torch
from torch import Tensor

import cublas
import eaves
from workload import Call, Inputs, Peer, Shape, Workload, bf16, e4m3, label, random, tensors, wide


def direct(dtype: torch.dtype, routine: Call) -> dict[str, Peer]:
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
