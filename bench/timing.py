"""How the benchmarks take a time.

GPU: launches are captured in a CUDA graph over rotating inputs, so neither Python nor the cache is measured,
except on rows under 5 MB, which measure latency. The graphs of one row are replayed in turn. CPU: the wall
time of a call, with freed memory kept by malloc, so page faults are not measured. Both give the median.
"""

import ctypes
import platform
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence

import torch

from eaves import _native
from workload import Call, Inputs

ROUNDS = 13


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() and _native.system_info()["gpus"] else "cpu"


def machine(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = _native.system_info()
    return f"{info['threads']}-thread CPU, {info['instruction_set']}"


def seconds(calls: Mapping[str, Call], sets: Sequence[Inputs], device: str) -> dict[str, float]:
    """The time of one of each call, which takes its inputs from each of `sets` in turn."""
    for call in calls.values():
        for inputs in sets[:2]:
            call(*inputs)
    if device == "cpu":
        return {name: statistics.median(wall_times(call, sets)) for name, call in calls.items()}
    release_gpu_memory()
    pool, launches = torch.cuda.graph_pool_handle(), max(len(sets), 4)
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    for name, call in calls.items():
        with torch.cuda.graph(graphs[name], pool=pool):
            kept = [call(*sets[i % len(sets)]) for i in range(launches)]  # each result in its own memory
        del kept
    rounds = [[replay_time(graph) / launches for graph in graphs.values()] for _ in range(ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def wall_times(call: Call, sets: Sequence[Inputs]) -> Iterator[float]:
    deadline = time.perf_counter() + 1  # PyTorch takes seconds over a 16-bit product on some CPUs
    for i in range(max(ROUNDS, len(sets))):
        if i >= 3 and time.perf_counter() > deadline:
            return
        begun = time.perf_counter()
        call(*sets[(i + 2) % len(sets)])
        yield time.perf_counter() - begun


def replay_time(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the device busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def release_gpu_memory() -> None:
    """Capture would do this anyway, and an H100 that has just taken gigabytes back is briefly 15% slower."""
    torch.cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep(min((reserved - torch.cuda.memory_reserved()) / 10e9, 0.15))


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max, libc = -1, -4, ctypes.CDLL(None)
        libc.mallopt(m_trim_threshold, -1)
        libc.mallopt(m_mmap_max, 0)


def copy_bandwidth(device: str) -> float:
    """The roof: bytes read and written per second by the faster of PyTorch's two plain copies."""
    x = torch.randn(2**28 if device == "cuda" else 2**26, device=device)
    y = torch.empty_like(x)
    copies = {"copy": lambda: y.copy_(x), "neg": lambda: torch.neg(x, out=y)}
    return 2 * x.nbytes / min(seconds(copies, [()], device).values())
