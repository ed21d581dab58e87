"""A workload is one call of eaves beside what a user would call instead, and the check of its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

bf16, f16, f32, f64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
e4m3, u8 = torch.float8_e4m3fn, torch.uint8
SHORT_NAMES = {bf16: "bf16", f16: "f16", f32: "f32", f64: "f64", e4m3: "e4m3", u8: "u8"}

Shape = Sequence[int]
Inputs = tuple[Tensor, ...]
Call = Callable[..., Any]
Bound = Callable[[], Any]


@dataclass
class Prepared:
    """A peer that wants its inputs, or gives its result, in a form of its own. Only the bound call is timed."""

    bind: Callable[..., Bound]
    restore: Call = lambda result: result


Peer = Call | Prepared


def bound(peer: Peer, inputs: Inputs) -> Bound:
    return peer.bind(*inputs) if isinstance(peer, Prepared) else partial(peer, *inputs)


@dataclass
class Workload:
    name: str
    make: Callable[[str], Inputs]  # fresh inputs on a device
    formula: Call  # plain PyTorch: timed eagerly and compiled, and in float64 the right answer
    ours: Call
    peers: dict[str, Peer] = field(default_factory=dict)  # further ones, each named "kind" or "kind-variant"
    moved: int | None = None  # bytes, where inputs and results are not the least traffic
    written: tuple[int, ...] = ()  # the inputs that are written in place, and returned
    exact: bool = False  # the result must match bit for bit
    cancels: bool = True  # terms of both signs are summed, so the error is not relative
    slack: float = 3e-5  # the error allowed to f32 arithmetic, before the one rounding
    compiles: bool = True  # whether torch.compile can take the formula in reasonable time


def label(operation: str, dtype: torch.dtype, shape: Shape, note: str = "") -> str:
    return f"{operation}/{SHORT_NAMES[dtype]}/{'x'.join(map(str, shape))}{note and '/' + note}"


def random(shape: Shape, dtype: torch.dtype, device: str) -> Tensor:
    if dtype == u8:
        return torch.randint(0, 256, tuple(shape), dtype=u8, device=device)
    x = torch.randn(tuple(shape), dtype=f64 if dtype == f64 else f32, device=device)
    return x.mul_(1.5).add_(2**-10).to(dtype)


def tensors(dtype: torch.dtype, *shapes: Shape) -> Callable[[str], Inputs]:
    return lambda device: tuple(random(shape, dtype, device) for shape in shapes)


def wide(x: Tensor) -> Tensor:
    return x if x.dtype == f64 else x.float()


def parts(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, tuple | list) else [result]


def size(result: Any) -> int:
    return sum(part.nbytes for part in parts(result))


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.contiguous().view(-1).view(u8), b.contiguous().view(-1).view(u8))


def close(got: Tensor, want: Tensor, work: Workload) -> bool:
    """Within one rounding to the result's type, plus what the compute type may lose on the way."""
    info, magnitude = torch.finfo(got.dtype), want.abs()
    typical = want.square().mean().sqrt() if work.cancels else 0
    slack = 1e-12 if got.dtype == f64 else work.slack
    allowed = info.eps / 2 * magnitude + slack * (magnitude + typical) + max(info.tiny * info.eps, 1e-37)
    return bool(((got.to(f64) - want).abs() <= allowed).all())


def run_as_timed(call: Call, inputs: Inputs, device: str) -> list[Tensor]:
    if device == "cpu":
        return parts(call(*inputs))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(*inputs)
    graph.replay()
    torch.cuda.synchronize()
    return parts(result)


def fault(work: Workload, device: str) -> str | None:
    """What eaves gets wrong, if anything: every element is held against the formula in float64."""
    inputs = work.make(device)
    before = [x.clone() for x in inputs]
    results = run_as_timed(work.ours, inputs, device)
    if not all(same_bits(x, before[i]) for i, x in enumerate(inputs) if i not in work.written):
        return "changed an input"
    if not all(any(inputs[i] is result for result in results) for i in work.written):
        return "did not return what it was to write"
    plain = parts(work.formula(*(x.clone() for x in before)))
    exact = (
        plain
        if work.exact
        else parts(work.formula(*(x.to(f64) if x.is_floating_point() else x for x in before)))
    )
    for got, like, want in zip(results, plain, exact, strict=True):
        dtype = f32 if like.ndim == 0 and like.dtype != f64 else like.dtype
        if (got.shape, got.dtype) != (like.shape, dtype):
            return f"gave {got.dtype} {tuple(got.shape)}"
        if not (same_bits(got, want) if work.exact else close(got, want, work)):
            return "wrong values"
    return None


def peer_fault(peer: Peer, work: Workload, device: str) -> str | None:
    """A loose check that a peer runs and is called rightly, since it may round more than eaves does."""
    inputs = work.make(device)
    expected = parts(work.formula(*(x.clone() for x in inputs)))
    try:
        result = bound(peer, inputs)()
        pairs = zip(
            parts(peer.restore(result) if isinstance(peer, Prepared) else result), expected, strict=True
        )
        right = all((wide(got) - wide(want)).norm() <= 0.05 * wide(want).norm() for got, want in pairs)
    except Exception as error:  # whatever a peer or its compiler raises must not end the run
        return f"{type(error).__name__}: {error}".splitlines()[0][:200]
    return None if right else "wrong values"
