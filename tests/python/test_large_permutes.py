"""The CPU plans that only large arrays reach: streaming stores and byte shuffles."""

import math

import numpy as np
import pytest

import eaves

LINE = 64
CASES = [
    ("u1", (2048, 4160), (1, 0)),
    ("u2", (2047, 2051), (1, 0)),
    ("u2", (6, 256, 3000), (0, 2, 1)),
    ("u4", (4, 15, 15, 11, 15, 15), (5, 4, 3, 2, 1, 0)),
    ("u8", (1100, 1001), (1, 0)),
    ("u1", (100_001, 2, 3), (0, 2, 1)),
    ("u1", (20_001, 5, 7), (0, 2, 1)),
    ("u2", (30_001, 5, 3), (0, 2, 1)),
    ("u4", (20_001, 3, 4), (0, 2, 1)),
]


@pytest.mark.parametrize("skew", [0, 8])
@pytest.mark.parametrize(("dtype", "shape", "axes"), CASES)
def test_moves_every_byte_and_no_other(dtype, shape, axes, skew):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    x = np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)
    memory = np.full(size + 4 * LINE, 0xA5, np.uint8)
    start = -memory.ctypes.data % LINE + LINE + skew
    expected = memory.copy()
    expected[start : start + size] = x.transpose(axes).ravel().view(np.uint8)

    out = memory[start : start + size].view(dtype).reshape([shape[axis] for axis in axes])
    eaves.permute(x, axes, out=out)
    assert np.array_equal(memory, expected)
