"""Bad input gets an error that names the operation and the argument, and nothing is written."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import eaves
from cases import CASES, FREQUENCIES, Draw, ints
from places import arrays_in, assert_close, each_array, same_bits

BY_NAME = {case.name: case for case in CASES}
d = Draw(torch.float32)

# A good case, the arguments that spoil it, the error, and the argument that its message names.
SPOILED = [
    ("copy", dict(x=[1.0, 2.0]), TypeError, "x"),
    ("copy", dict(dtype="float33"), TypeError, "dtype"),
    ("copy", dict(dtype="float16"), TypeError, "out"),
    ("copy", dict(out=d(7, 5)), ValueError, "out"),
    ("copy", dict(alpha="2"), TypeError, "alpha"),
    ("copy", dict(alpha=d(2)), ValueError, "alpha"),
    ("copy", dict(bias=d(7).double()), TypeError, "bias"),
    ("copy", dict(softcap=0), ValueError, "softcap"),
    ("copy", dict(softcap=d(1)), TypeError, "softcap"),
    (
        "copy",
        dict(x=torch.zeros(5, 7, dtype=torch.int8), out=torch.ones(5, 7, dtype=torch.uint8)),
        TypeError,
        "out",
    ),
    ("permute", dict(axes=(0, 0, 1)), ValueError, "axes"),
    ("permute", dict(axes=(0, 1)), ValueError, "axes"),
    ("permute", dict(axes=(0, 1, 3)), ValueError, "axes"),
    ("permute", dict(axes=(0, 1, 2.0)), TypeError, "axes"),
    ("permute", dict(x=d(*[1] * 17), axes=range(17)), ValueError, "x"),
    ("permute_matrix/0213_row", dict(sizes=(3, 3)), ValueError, "sizes"),
    ("permute_matrix/0213_row", dict(layout="0213"), ValueError, "layout"),
    ("concat", dict(arrays=[]), ValueError, "arrays"),
    ("concat", dict(arrays=3), TypeError, "arrays"),
    ("concat", dict(arrays=[d(3, 2), d(4, 5)]), ValueError, "arrays"),
    ("concat", dict(arrays=[ints(1, dtype=torch.int8), ints(1, dtype=torch.uint8)]), TypeError, "arrays"),
    ("concat", dict(axis=2**40), ValueError, "axis"),
    ("add", dict(b=d(5)), ValueError, "b"),
    ("add", dict(b=d(6).double()), TypeError, "b"),
    ("column_sum", dict(x=d()), ValueError, "x"),
    ("column_sum", dict(accumulate=True, out=None), ValueError, "out"),
    ("softmax", dict(x=ints(1, 2)), TypeError, "x"),
    ("softmax", dict(axis=2), ValueError, "axis"),
    ("softmax", dict(scale=d()), TypeError, "scale"),
    ("softmax", dict(causal="no"), TypeError, "causal"),
    ("softmax", dict(mask=d(36)), ValueError, "mask"),
    ("softmax", dict(lengths=ints([1], [2], [3])), ValueError, "lengths"),
    ("logsumexp", dict(axis=-3), ValueError, "axis"),
    ("softmax_partials", dict(tile=0), ValueError, "tile"),
    ("softmax_partials", dict(x=d(9)), ValueError, "x"),
    ("softmax_partials", dict(out=d(2, 3, 3)), TypeError, "out"),
    ("softmax_partials", dict(out=(None,)), ValueError, "out"),
    ("softmax_finalize", dict(total=d(2, 3, 4)), ValueError, "total"),
    ("softmax_apply", dict(peak=d(4)), ValueError, "peak"),
    ("matmul_softmax", dict(b=d(7, 5)), ValueError, "b"),
    ("matmul_softmax", dict(a=d(8)), ValueError, "a"),
    ("merge_attention", dict(base=10), ValueError, "base"),
    ("merge_attention/listed", dict(lse=[d(2)]), ValueError, "lse"),
    ("rope", dict(layout="sbhd"), ValueError, "layout"),
    ("rope", dict(cos=d(2, 8), sin=d(2, 8)), ValueError, "cos.*first half"),
    ("rope", dict(rotary_dim=7), ValueError, "rotary_dim"),
    ("rope", dict(k=None, out=(None, d(2))), TypeError, "out"),
    ("rope_at", dict(frequencies=FREQUENCIES.values.tolist()), TypeError, "frequencies"),
    ("rope_at", dict(positions=d(3)), TypeError, "positions"),
    ("append_kv", dict(k_scale=2.0), ValueError, "k_scale"),
    ("gemv", dict(x=d(8)), ValueError, "x"),
    ("gemv", dict(beta=1, out=None), ValueError, "out"),
    ("dot", dict(y=d(18)), ValueError, "y"),
    ("axpy", dict(alpha=d().double()), TypeError, "alpha"),
    ("rms_norm/residual", dict(weight=d(11)), ValueError, "weight"),
    ("decode_attention", dict(window=0), ValueError, "window"),
    ("decode_attention/drafted", dict(softcap=0), ValueError, "softcap"),
    ("decode_attention/drafted", dict(sinks=d(3)), ValueError, "sinks"),
    ("decode_attention/drafted", dict(query_offsets=d(3)), TypeError, "query_offsets"),
]


@pytest.mark.parametrize(
    ("name", "spoiled", "error", "argument"), SPOILED, ids=[f"{s[0]}-{s[3]}" for s in SPOILED]
)
def test_refusal(place, name, spoiled, error, argument):
    case = BY_NAME[name]
    good = case.make(d)
    outs = [None]
    if case.takes_out:
        outs.append(each_array(case.function(**each_array(good, torch.clone)), torch.zeros_like))
    for out in outs[argument == "out" :]:
        original = good | ({} if out is None else {"out": out}) | spoiled
        placed = place.put(original)
        with pytest.raises(error, match=rf"^{case.operation}: {argument}.*, got "):
            case.function(**placed)
        assert all(map(same_bits, arrays_in(placed), arrays_in(original)))
    placed = place.put(good)
    case.check(good, placed, case.function(**placed), torch.float32)


def test_overlap(place):
    x = place.array([1, 2, 3, 4])
    with pytest.raises(ValueError, match=r"add: out .*overlap"):
        eaves.add(x[:3], x[:3], out=x[1:])
    assert_close(x, [1, 2, 3, 4])
    eaves.add(x[::2], x[1::2], out=x[::2])
    assert_close(x, [3, 2, 7, 4])


def test_libraries_do_not_mix():
    with pytest.raises(
        TypeError, match="add: b must be a PyTorch tensor like the other arguments, got ndarray"
    ):
        eaves.add(torch.ones(2), np.ones(2, np.float32))
    with pytest.raises(TypeError, match="add: b must be a PyTorch tensor"):
        eaves.add(torch.ones(2, requires_grad=True), np.ones(2, np.float32))


def test_an_old_pytorch_is_named_and_leaves_numpy_working():
    script = """if True:
        import sys, types, eaves, numpy
        torch = sys.modules["torch"] = types.SimpleNamespace(Tensor=type("Tensor", (), {}), __version__="2.2.0")
        print(eaves.nrm2(numpy.array([3.0, 4.0])))
        eaves.nrm2(torch.Tensor())"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "5.0"
    assert "TypeError: eaves needs PyTorch 2.10 or later, got 2.2.0" in done.stderr


@pytest.mark.gpu
def test_devices_do_not_mix():
    x = torch.ones(2, device="cuda")
    with pytest.raises(ValueError, match="add: b must"):
        eaves.add(x, torch.ones(2))
    with pytest.raises(ValueError, match="scal: alpha must"):
        eaves.scal(torch.tensor(2.0), x)
    assert_close(x, [1, 1])


def test_indices_out_of_range_on_the_cpu():
    arguments = BY_NAME["append_kv"].make(d)
    before = arguments["k_cache"].clone()
    with pytest.raises(ValueError, match="append_kv: slots"):
        eaves.append_kv(**arguments | {"slots": ints(0, 1, 8)})
    assert same_bits(arguments["k_cache"], before)


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (np.array([None]), TypeError, "elements must be plain data"),
        (np.zeros(2, "S3"), TypeError, "elements must be plain data"),
        (np.zeros(2, "f4,u1")["f0"], ValueError, "strides must be whole elements"),
        (np.zeros(9, "u1")[1:].view("f4"), ValueError, "data must be aligned"),
        (np.zeros(2, ">f4"), TypeError, "must"),
        (np.frombuffer(bytes(8), "f4"), ValueError, "must be writable"),
        (torch.zeros(1).expand(2), ValueError, "overlap"),
        (torch.zeros(2).to_sparse(), TypeError, "must be a dense tensor"),
    ],
    ids=["objects", "width", "strides", "address", "byte-order", "read-only", "expanded", "sparse"],
)
def test_unusable_arrays(x, error, words):
    with pytest.raises(error, match=f"scal: x.*{words}"):
        eaves.scal(2, x)
