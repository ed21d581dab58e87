"""Streams, graphs, scratch memory and huge arrays on a real GPU."""

import os
import subprocess
import sys

import pytest
import torch

import eaves
from cases import CASES, Draw, ints
from eaves import _native
from places import Place, assert_close, needs_cupy, same_bits

pytestmark = pytest.mark.gpu
GPU = Place("torch", "cuda")
DELAY_CYCLES = 40_000_000


def captured(call):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # torch.cuda.graph would also empty the allocator's cache each time
        graph.capture_begin()
        try:
            result = call()
        finally:
            graph.capture_end()
    return graph, result


def random(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def require_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_capture(case):
    original = case.make(Draw(torch.bfloat16))
    placed = GPU.put(original)
    graph, result = captured(lambda: case.function(**placed))
    graph.replay()
    case.check(original, placed, result, torch.bfloat16)


def test_the_first_call_of_a_process_can_be_captured():
    script = """if True:
        import eaves, torch
        x, graph = torch.zeros(2**22, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            norm = eaves.nrm2(x)
        x[0], x[-1] = 5, 12
        graph.replay()
        print(round(norm.item(), 4))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "13.0"


def test_a_gpu_that_the_build_does_not_cover_is_named():
    if not all(name.endswith("-real") for name in _native.system_info()["cuda_architectures"].split()):
        pytest.skip("needs a build without PTX")
    script = """if True:
        import eaves, torch
        try:
            eaves.nrm2(torch.empty(2, device="cuda"))
        except RuntimeError as error:
            print(error, eaves.nrm2(torch.ones(4)).item())"""
    ignoring_binaries = os.environ | {"CUDA_FORCE_PTX_JIT": "1", "CUDA_MODULE_LOADING": "LAZY"}
    report = subprocess.check_output(
        [sys.executable, "-c", script], text=True, env=ignoring_binaries, timeout=60
    )
    assert "rebuild with CUDAARCHS={}{}".format(*torch.cuda.get_device_capability()) in report
    assert report.endswith(" 2.0\n")


def test_scalars_and_slots_are_read_at_replay():
    k, cache = GPU.array([1, 2, 3]).view(3, 1, 1), torch.full((2, 1, 4, 1, 1), 9.0, device="cuda")
    slots, alpha = GPU.put(ints(0, 1, 2)), GPU.array(1)
    graph, _ = captured(lambda: eaves.append_kv(k, eaves.copy(k, alpha=alpha), cache[0], cache[1], slots))
    slots.copy_(ints(2, -1, 0))
    alpha.fill_(10)
    graph.replay()
    assert_close(cache.view(2, 4), [[3, 9, 1, 9], [30, 9, 10, 9]])


def test_work_follows_the_current_stream():
    x, new = GPU.array([0, 0]), GPU.array([0, 1])
    with torch.cuda.stream(torch.cuda.Stream()):
        eaves.softmax(x)  # loading a kernel, or growing the allocator's pool, may wait for the device
        torch.cuda.synchronize()
        torch.cuda._sleep(DELAY_CYCLES)
        x.copy_(new)
        result = eaves.softmax(x)
        assert not torch.cuda.current_stream().query(), "the call waited for the GPU"
        assert_close(result, [0.26894142, 0.73105858])


def test_a_result_honours_record_stream():
    x, reader = random(2**20), torch.cuda.Stream()
    torch.cuda.empty_cache()
    result = eaves.copy(x)
    address = result.data_ptr()
    with torch.cuda.stream(reader):
        torch.cuda._sleep(10 * DELAY_CYCLES)
    result.record_stream(reader)
    del result
    assert eaves.copy(x).data_ptr() != address


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_data_on_another_device_than_the_current():
    result = eaves.column_sum(torch.ones(3, 2, device="cuda:1"))
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)
    assert_close(result, [3, 3])


@needs_cupy
def test_cupy_stream_and_capture():
    import cupy

    x = Place("cupy", "cuda").put(torch.zeros(2**22))
    norm = eaves.nrm2(x)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        eaves.nrm2(x, out=norm)
        graph = stream.end_capture()
        x[:2].set(torch.tensor([5.0, 12.0]).numpy())
        graph.launch()
        assert_close(norm, 13)


def test_two_streams_share_no_scratch():
    inputs = [random(2, 2**21), random(2, 2**21)]
    calls = [eaves.softmax, lambda x: eaves.nrm2(x[0]), lambda x: eaves.column_sum(x.view(-1, 64))]
    expected = [[call(x) for call in calls] for x in inputs]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY_CYCLES)  # so that the two queues then run at once
    for i in range(40):
        with torch.cuda.stream(streams[i % 2]):
            results.append([call(inputs[i % 2]) for call in calls])
    torch.cuda.synchronize()
    for i, result in enumerate(results):
        assert all(map(torch.equal, result, expected[i % 2]))


SCRATCH = {
    "permute": (0, lambda x: eaves.permute(x.view(8192, -1), (1, 0))),
    "concat": (0, lambda x: eaves.concat(x.view(-1, 64).split([3, 61], 1), 1)),
    "copy": (0, lambda x: eaves.copy(x, dtype="float8_e4m3fn")),
    "column_sum/wide": (0.02, lambda x: eaves.column_sum(x.view(-1, 65536))),
    "column_sum/square": (0.02, lambda x: eaves.column_sum(x.view(-1, 4096))),
    "column_sum/tall": (0.02, lambda x: eaves.column_sum(x.view(-1, 4))),
    "softmax/row": (0.02, lambda x: eaves.softmax(x)),
    "softmax/long": (0.02, lambda x: eaves.softmax(x.view(-1, 2**20))),
    "softmax/axis": (0.02, lambda x: eaves.softmax(x.view(-1, 1024), 0)),
    "softmax_backward": (0.02, lambda x: eaves.softmax_backward(x.view(4, -1), x.view(4, -1))),
    "matmul_softmax": (
        0.02,
        lambda x: eaves.matmul_softmax(x[: 2**19].view(-1, 64), x[: 2**20].view(-1, 64).T),
    ),
    "gemv": (0.02, lambda x: eaves.gemv(x.view(-1, 4096).T, x[:32768])),
}


@pytest.mark.parametrize("name", SCRATCH)
def test_scratch_is_small(name):
    share, call = SCRATCH[name]
    x = random(2**27)
    torch.cuda.reset_peak_memory_stats()
    result = call(x)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= share * max(
        x.nbytes, result.nbytes
    )


def test_failed_allocations_are_reported():
    x = random(2**24).view(-1, 64)
    expected, out = eaves.column_sum(x), random(64)
    with pytest.raises(torch.OutOfMemoryError):
        eaves.copy(x[0, :1].expand(2**42))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        # A new stream has no cached blocks to take scratch from.
        with torch.cuda.stream(torch.cuda.Stream(priority=-1)), pytest.raises(torch.OutOfMemoryError):
            eaves.column_sum(x, out=out)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert same_bits(eaves.column_sum(x), expected)


def test_moves_past_32_bits():
    require_memory(20)
    rows, columns = 65537, 65544
    x = torch.randint(-(2**62), 2**62, (rows, columns // 8), device="cuda").view(torch.uint8)
    moved = eaves.permute(x, (1, 0))
    for start in range(0, rows, 16384):
        assert torch.equal(moved[:, start : start + 16384].T, x[start : start + 16384])
    flat = x.view(-1)
    assert torch.equal(eaves.copy(flat[1:], out=moved.view(-1)[:-1]), flat[1:])
    del moved
    joined = eaves.concat([flat, GPU.array([2, 3], torch.uint8)])
    assert torch.equal(joined[:-2], flat)
    assert joined[-2:].tolist() == [2, 3]
    del joined
    joined = eaves.concat([x[:, 5:], x[:, :5]], 1)
    assert torch.equal(joined[:, :-5], x[:, 5:])
    assert torch.equal(joined[:, -5:], x[:, :5])


def test_offsets_past_32_bits():
    require_memory(10)
    x = torch.empty(2**32 + 3, dtype=torch.float16, device="cuda").as_strided((3, 3), (2**31, 1))
    x[:] = GPU.array([0, 1, 2])
    assert_close(eaves.softmax(x, out=x), [[0.0900306, 0.2447285, 0.6652410]] * 3)
