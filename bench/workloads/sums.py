"""Workloads of sums."""

import torch

import eaves
from workload import Inputs, Shape, Workload, label, tensors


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
