"""The libraries and devices that tests run on. Test data starts as CPU tensors and is moved from there."""

import importlib.util
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (gives NumPy the names of bfloat16 and fp8)
import numpy as np
import pytest
import torch

from eaves import Quantized, _native

HAS_GPU = bool(_native.system_info()["gpus"]) and torch.cuda.is_available()
HAS_CUPY = importlib.util.find_spec("cupy") is not None
SAME_WIDTH = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


def type_name(array):
    return str(array.dtype).removeprefix("torch.")


def each_array(value, change):
    """Applies `change` to the arrays in nested dicts, lists, tuples and Quantized weights."""
    if isinstance(value, dict):
        return {name: each_array(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(each_array(item, change) for item in value)
    if isinstance(value, Quantized):
        return Quantized(**each_array(vars(value), change))
    return change(value) if hasattr(value, "shape") else value


def arrays_in(value):
    found = []
    each_array(value, found.append)
    return found


@dataclass(frozen=True)
class Place:
    library: str
    device: str

    def __str__(self):
        return f"{self.library}-{self.device}"

    def put(self, value):
        """Copies of the tensors in `value`. Dense ones keep the order of their axes in memory."""
        return each_array(value, self._put)

    def array(self, values, dtype=torch.float32):
        return self._put(torch.tensor(values, dtype=dtype))

    def _put(self, tensor):
        if self.library == "torch":
            return tensor.to(self.device, copy=True)
        bits = tensor.clone().view(getattr(torch, SAME_WIDTH[tensor.element_size()])).numpy()
        if self.library == "cupy":
            bits = importlib.import_module("cupy").asarray(bits)
        return bits.view(type_name(tensor))

    def holds(self, array):
        on_device = self.library != "torch" or array.device.type == self.device
        return type(array).__module__.split(".")[0] == self.library and on_device


def fetch(array):
    """Any library's array as a CPU tensor."""
    if isinstance(array, torch.Tensor):
        return array.detach().cpu()
    bits = array.view(SAME_WIDTH[array.dtype.itemsize])
    bits = np.array(bits.get() if hasattr(bits, "get") else bits, order="C")
    return torch.from_numpy(bits).view(getattr(torch, type_name(array)))


def is_contiguous(array):
    return array.is_contiguous() if isinstance(array, torch.Tensor) else array.flags.c_contiguous


def in_bytes(x):
    """A row for each element of a CPU tensor."""
    return x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8).view(-1, x.itemsize)


def same_bits(a, b):
    a, b = fetch(a), fetch(b)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(in_bytes(a), in_bytes(b))


def assert_close(got, want, slack=3e-5):
    """Each element is within one rounding of the float64 `want`, plus what the compute type loses."""
    got, want = fetch(got), torch.as_tensor(want, dtype=torch.float64).detach().cpu()
    assert got.shape == want.shape
    if not got.is_floating_point():
        assert torch.equal(got.double(), want)
        return
    info, finite = torch.finfo(got.dtype), want.nan_to_num(0, 0, 0).abs()
    slack = 1e-12 if got.dtype == torch.float64 else slack
    allowed = info.eps / 2 * finite + slack * (finite + finite.mean()) + info.tiny * info.eps
    right = ((got.double() - want).abs() <= allowed) | (got.double() == want)
    assert right.all(), f"at {(~right).nonzero()[0].tolist()}: {got.double()[~right][0]}, not {want[~right][0]}"


needs_cupy = pytest.mark.skipif(not HAS_CUPY, reason="CuPy is not installed")

TORCH = [Place("torch", "cpu"), pytest.param(Place("torch", "cuda"), marks=pytest.mark.gpu)]
NUMPY_LIKE = [Place("numpy", "cpu"), pytest.param(Place("cupy", "cuda"), marks=[pytest.mark.gpu, needs_cupy])]
