"""What the importer must get right about each library's arrays: views, types, flags and scalars."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import eaves
from places import assert_close, fetch, same_bits

ROTATED = [-1.984110649, 1.959900667, 2.462377902, 4.019799668]  # [1, 2, 3, 4] at position 1


def test_import_loads_no_framework():
    script = "import sys, eaves; print(sorted({'torch', 'numpy', 'cupy', 'ml_dtypes'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_main_describes_the_build():
    report = subprocess.check_output([sys.executable, "-m", "eaves"], text=True)
    assert report.startswith(f"eaves {eaves.__version__}\n")
    assert all(topic in report for topic in ("back ends", "instruction set", "threads", "GPUs"))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.data(), st.sampled_from(["u1", "i2", ">f4", "M8[s]", "c8", "c16", "S4", "i2,i2"]))
def test_any_numpy_view_moves_bit_for_bit(data, dtype):
    shape = data.draw(arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4))
    raw = np.random.default_rng(0).bytes(math.prod(shape) * np.dtype(dtype).itemsize)
    whole = np.frombuffer(raw, dtype).reshape(shape)
    x = whole[(*(data.draw(st.slices(size)) for size in shape), ...)]
    axes = data.draw(st.permutations(range(x.ndim)))
    result, expected = eaves.permute(x, axes), x.transpose(axes)
    assert (result.dtype, result.shape, result.tobytes()) == (x.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16, torch.complex64, torch.complex128])
def test_other_types_move(place, dtype):
    x = torch.randint(0, 2, (3, 5)).to(dtype)
    assert same_bits(eaves.concat(place.put([x, x.T.clone().T]), 1), torch.cat([x, x], 1))


def test_reversed_views(numpy_place):
    x, y = numpy_place.array([1, 2, 3]), numpy_place.array([10, 20, 30])
    assert_close(eaves.dot(x[::-1], y), 100)
    eaves.axpy(1, x, y[::-1])
    assert_close(y, [13, 22, 31])


def test_read_only_input():
    x = np.broadcast_to(np.float32([1, 2, 3]), (2, 3))
    assert eaves.column_sum(x).tolist() == [2, 4, 6]


def test_misaligned_view(place):
    b = place.array(range(18), torch.bfloat16)
    assert_close(eaves.add(b[1:17], b[2:18]), range(3, 35, 2))


def test_rope_in_place_on_part_of_each_head(place):
    heads = place.array([[[9, 9, 1, 2, 3, 4]]] * 2)
    tables = eaves.RopeFrequencies(4).table(place.array([1, 1], torch.int64))
    eaves.rope(heads[..., 2:], None, *tables, layout="thd", out=(heads[..., 2:], None))
    assert_close(heads, [[[9, 9, *ROTATED]]] * 2)


def test_empty_arrays(place):
    nothing = place.put(torch.empty(0, 8))
    assert eaves.softmax(nothing).shape == (0, 8)
    assert_close(eaves.column_sum(nothing), [0] * 8)
    assert_close(eaves.dot(nothing[:, 0], nothing[:, 1]), 0)
    assert eaves.softmax_partials(nothing.T)[0].shape == (0, 8)


def test_out_decides_the_type_and_accumulates(place):
    out = place.array([1, 2], torch.float32)
    eaves.column_sum(place.put(torch.ones(3000, 2, dtype=torch.float16)), accumulate=True, out=out)
    assert_close(out, [3001, 3002], slack=0)
    eaves.gemv(place.array([[1, 2], [3, 4]]), place.array([1, 1]), beta=place.array(-1), out=out)
    assert_close(out, [-2998, -2995], slack=0)


def test_dtype_is_a_name_or_the_librarys_own(place):
    x = place.array([448, 465, -1000])
    named = eaves.copy(x, dtype="float8_e4m3fn")
    assert_close(named, [448, 448, -448], slack=0)
    assert same_bits(eaves.copy(x, dtype=named.dtype), named)


def test_numpy_scalars_are_numbers(place):
    x = place.array([[1, 2]])
    result = eaves.softmax(x, np.int64(1), scale=np.float32(0), causal=np.True_)
    assert_close(eaves.scal(np.float16(4), result[0]), [2, 2])


def test_lazy_views_are_read_by_value(torch_place):
    z = torch_place.array([1 + 2j, 3 - 4j], torch.complex64)
    assert z.conj().imag.is_neg()
    assert_close(eaves.copy(z.conj().imag), [-2, 4])
    assert fetch(eaves.copy(z.conj())).tolist() == [1 - 2j, 3 + 4j]
    with pytest.raises(ValueError, match="scal: x must be writable"):
        eaves.scal(2, z.conj().imag)


def test_results_are_ordinary_tensors(torch_place):
    result = eaves.copy(torch.nn.Parameter(torch_place.array([1, 2]), requires_grad=False))
    assert type(result) is torch.Tensor
    assert result.resize_(100)[:2].tolist() == [1, 2]


def test_results_of_many_shapes_and_types_in_turn(torch_place):
    x = torch_place.put(torch.randn(12, 12))
    requests = [(m, n, dtype) for m in range(12) for n in range(12) for dtype in (torch.half, torch.double)]
    for m, n, dtype in requests * 2:
        assert same_bits(eaves.copy(x[:m, :n], dtype=dtype), x[:m, :n].to(dtype))


def test_inference_mode(torch_place):
    with torch.inference_mode():
        assert_close(eaves.scal(2, torch_place.array([1, 2])), [2, 4])
        assert eaves.copy(torch_place.array([1, 2])).is_inference()


def test_the_default_device_and_type_do_not_reach_results(torch_place):
    x = torch_place.array([3, 4], torch.float16)
    with torch.device("meta"), torch.autocast(torch_place.device):
        norm = eaves.nrm2(x)
    assert (norm.device, norm.dtype, norm.item()) == (x.device, torch.float32, 5)
