"""eaves as a guest in a process: its threads, its exit, and arrays as other libraries really hand them over."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import eaves
from cases import CASES, Draw
from places import Place, arrays_in, assert_close, each_array, same_bits

NUMPY = Place("numpy", "cpu")


def forms_with_each_array(case, place, change):
    """For each array: its name, whether it is written, and the arguments with and without the change."""
    original = case.make(Draw(torch.float32))
    if case.takes_out:
        original["out"] = case.function(**each_array(original, torch.clone))
    for name, value in original.items():
        for index in range(len(arrays_in(value))):
            arguments = place.put(original)
            chosen = arrays_in(arguments[name])[index]
            if 0 not in chosen.shape:
                changed = each_array(arguments, lambda x, chosen=chosen: change(x) if x is chosen else x)
                yield name, name in [*case.written.split(), "out"], changed, place.put(original)


def test_threads_and_exit():
    """One script, because importing PyTorch takes longer than all the rest."""
    script = """if True:
        import atexit, os, sys, threading, time, eaves, numpy, torch
        def team():
            eaves.softmax(numpy.ones((256, 1024), "f4"))
            return len(os.listdir("/proc/self/task"))
        torch.set_num_threads(1)
        before = len(os.listdir("/proc/self/task"))
        thread = threading.Thread(target=lambda: print(team() - before, flush=True))
        thread.start(), thread.join()
        def loop(x):
            while True:
                eaves.softmax(x)
        for x in [numpy.ones((256, 1024), "f4"), torch.ones(256, 1024), torch.ones(2, 8)]:
            if (child := os.fork()) == 0:
                threading.Thread(target=loop, args=[x], daemon=True).start()
                atexit.register(time.sleep, 0.02)
                time.sleep(0.05)
                sys.exit()
            print(os.waitpid(child, 0)[1], flush=True)"""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    environment = os.environ | {"OMP_NUM_THREADS": "3"}
    threads, *statuses = subprocess.check_output([sys.executable, "-c", script], env=environment).split()
    assert int(threads) == 1
    assert list(map(int, statuses)) == [0, 0, 0]


def unaligned(x):
    if isinstance(x, torch.Tensor):
        moved = torch.frombuffer(bytearray(x.nbytes + 3), dtype=x.dtype, offset=3).view(x.shape)
    else:
        moved = np.zeros(x.nbytes + 3, "u1")[3:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


@pytest.mark.parametrize("library", ["torch", "numpy"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_unaligned_array_may_be_read_but_not_written(case, library):
    for name, written, arguments, plain in forms_with_each_array(case, Place(library, "cpu"), unaligned):
        if written and all(x.dtype.itemsize > 1 for x in arrays_in(arguments[name])):
            with pytest.raises(ValueError, match=f": {name}.* must be aligned"):
                case.function(**arguments)
        else:
            for got, want in zip(*(arrays_in(case.function(**x)) for x in (arguments, plain)), strict=True):
                assert_close(got, torch.as_tensor(want.astype("f8") if library == "numpy" else want.double()))


def test_a_field_of_packed_records_may_be_read():
    records = np.array([(3, 1), (4, 2)], "f4,u1")
    assert eaves.nrm2(records["f0"]) == 5


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_mask_is_never_dropped(case):
    for name, _, arguments, _ in forms_with_each_array(case, NUMPY, lambda x: np.ma.array(x, mask=True)):
        with pytest.raises(TypeError, match=f": {name}.* must not be masked"):
            case.function(**arguments)


def test_a_masked_array_that_hides_nothing_is_read():
    assert eaves.column_sum(np.ma.array([[1.0, 2], [3, 4]], mask=False)).tolist() == [4, 6]
    assert eaves.copy(np.ma.array([(1, 2)], "i2,i2", mask=[(False, False)])).tolist() == [(1, 2)]
    with pytest.raises(TypeError, match="must not be masked"):
        eaves.copy(np.ma.array([(1, 2)], "i2,i2", mask=[(False, True)]))


@pytest.mark.parametrize("offset", [0, 2])
@pytest.mark.parametrize("case", [case for case in CASES if case.name != "concat/stacked"], ids=str)
def test_freed_storage_is_refused(case, offset, torch_place):
    """PyTorch itself refuses to cut a stack with no memory into pieces."""

    def freed(x):
        view = x.new_empty(offset + x.numel())[offset:].view(x.shape)
        view.untyped_storage().resize_(0)
        return view

    for name, _, arguments, _ in forms_with_each_array(case, torch_place, freed):
        message = None
        try:  # not pytest.raises, whose report of a failure would print the tensor, and crash
            case.function(**arguments)
        except TypeError as error:
            message = str(error)
        assert f": {name}" in message
        assert "storage has been freed" in message


@pytest.mark.parametrize("case", CASES, ids=str)
def test_meta_tensors_do_not_mix_with_real_ones(case, torch_place):
    for _, _, arguments, plain in forms_with_each_array(case, torch_place, lambda x: x.to("meta")):
        if len(arrays_in(arguments)) > 1:
            with pytest.raises(ValueError, match=r"must be on device .*meta"):
                case.function(**arguments)
        without_out = {name: value for name, value in plain.items() if name != "out"}
        got = case.function(**each_array(without_out, lambda x: x.to("meta")))
        for result, want in zip(arrays_in(got), arrays_in(case.function(**without_out)), strict=True):
            assert (result.is_meta, result.shape, result.dtype) == (True, want.shape, want.dtype)


def test_a_structured_array_can_be_written():
    x = np.array([[(1, 2), (3, 4)]], "i2,i2")
    for move in (eaves.copy, lambda x, out: eaves.permute(x, (0, 1), out=out)):
        out = np.zeros_like(x)
        assert same_bits(move(x, out=out).view("i4"), x.view("i4"))
        out.flags.writeable = False
        with pytest.raises(ValueError, match="out must be writable"):
            move(x, out=out)


@pytest.mark.parametrize(("library", "dtype"), [("torch", "int16"), ("torch", "complex64"), ("numpy", ">f4")])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_message_names_the_real_type_and_its_argument(case, library, dtype):
    def change(x):
        return (
            np.zeros(x.shape, dtype)
            if library == "numpy"
            else torch.zeros(x.shape, dtype=getattr(torch, dtype))
        )

    for name, _, arguments, _ in forms_with_each_array(case, Place(library, "cpu"), change):
        with pytest.raises((TypeError, ValueError)) as refusal:
            case.function(**arguments)
        message = str(refusal.value)
        assert dtype in message
        assert "bytes" not in message
        is_move = case.operation in (
            "copy",
            "permute",
            "permute_matrix",
            "concat",
            "take",
        )  # where either type would do
        assert name in message.partition(": ")[2] or is_move


@pytest.mark.parametrize("dtype", ["int32", "int16"])
@pytest.mark.parametrize("case", [case for case in CASES if "dtype" in case.make(Draw(torch.float32))], ids=str)
def test_a_bad_dtype_is_blamed_on_dtype(case, dtype, place):
    with pytest.raises(TypeError, match=f": dtype must be .*float32.*, got {dtype}$"):
        case.function(**place.put(case.make(Draw(torch.float32))) | {"dtype": dtype})


def test_a_conversion_blames_the_array_that_is_no_float(place):
    with pytest.raises(TypeError, match=r"copy: x must have type .*, got int16$"):
        eaves.copy(place.array([1, 2], torch.int16), dtype="float16")
