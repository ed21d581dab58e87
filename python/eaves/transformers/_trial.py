"""Tries a replacement against the code that it would replace, on the CPU, with weights of its own."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Small inputs show an eps, and large ones a clamp.
SIZES = (1.0, 1e-3, 1e3)
# GELU's two forms differ by ten times as much.
TOLERANCE = 2e-5


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Sets aside the caller's modes, and leaves the random state as it was."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def random(*shape: int, size: float = 1.0) -> Tensor:
    """With a mean, so that a norm shows whether it takes that out."""
    return ((torch.randn(shape, dtype=torch.float32) + 0.5) * size).requires_grad_()


def stand_in(module: nn.Module) -> Any:
    """A copy of a module with no hooks, and with random weights and buffers on the CPU."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(vars(module))
    nn.Module.__init__(twin)
    state.pop("forward", None)
    for name, x in module._parameters.items():
        state["_parameters"][name] = None if x is None else nn.Parameter(random(*x.shape))
    for name, y in module._buffers.items():
        state["_buffers"][name] = random(*y.shape).detach() if y is not None and y.is_floating_point() else y
    return twin


def outcome(function: Callable[..., Any], inputs: Sequence[Any], leaves: Sequence[Tensor]) -> list[Tensor]:
    """The results, and the gradients of a sum of them with uneven weights."""
    found = function(*inputs)
    results = list(found) if isinstance(found, tuple) else [found]
    incoming = [torch.arange(1, y.numel() + 1, dtype=y.dtype).sin().view(y.shape) for y in results]
    return [*results, *torch.autograd.grad(results, leaves, incoming)]


def agree(
    stock: Callable[..., Any], ours: Callable[..., Any], inputs: Sequence[Any], weights: Sequence[Tensor] = ()
) -> bool:
    leaves = [x for x in (*inputs, *weights) if isinstance(x, Tensor) and x.requires_grad]
    try:
        expected = outcome(stock, inputs, leaves)
    except Exception:  # code that cannot take these inputs is not the code that we know
        return False
    found = outcome(ours, inputs, leaves)
    return len(found) == len(expected) and all(map(is_close, found, expected))


def is_close(found: Tensor, expected: Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    allowed = TOLERANCE * (expected.abs() + expected.square().mean().sqrt())
    return bool(((found - expected).abs() <= allowed).all())
