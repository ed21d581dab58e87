"""How the benchmarks take a time.

GPU: launches are captured in a CUDA graph over rotating inputs, so neither Python nor the cache is measured,
except on rows under 5 MB, which measure latency. CPU: the wall time of a call, with freed memory kept by
malloc, so page faults are not measured. Both give the median.
"""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from eaves import _native


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() and _native.system_info()["gpus"] else "cpu"


def machine(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = _native.system_info()
    return f"{info['threads']} CPU threads, {info['instruction_set']}"


def seconds(call: Callable[..., Any], sets: Sequence[tuple[Any, ...]], device: str) -> float:
    """The time of one call, taking its inputs from each of `sets` in turn."""
    for inputs in sets[:2]:
        call(*inputs)
    samples = []
    if device == "cpu":
        for i in range(max(11, len(sets))):
            begun = time.perf_counter()
            call(*sets[(i + 2) % len(sets)])
            samples.append(time.perf_counter() - begun)
        return statistics.median(samples)
    graph, launches = torch.cuda.CUDAGraph(), max(len(sets), 4)
    with torch.cuda.graph(graph):
        kept = [call(*sets[i % len(sets)]) for i in range(launches)]  # so that each result has its own memory
    time.sleep(0.1)  # capture frees PyTorch's cached memory, and after gigabytes the GPU is briefly slow
    for _ in range(13):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # keeps the device busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / launches)
    del kept
    return statistics.median(samples)


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max, libc = -1, -4, ctypes.CDLL(None)
        libc.mallopt(m_trim_threshold, -1)
        libc.mallopt(m_mmap_max, 0)


def copy_bandwidth(device: str) -> float:
    """The roof: bytes read and written per second by the faster of PyTorch's two plain copies."""
    x = torch.randn(2**28 if device == "cuda" else 2**26, device=device)
    y = torch.empty_like(x)
    copies = (lambda: y.copy_(x), lambda: torch.neg(x, out=y))
    return 2 * x.nbytes / min(seconds(copy, [()], device) for copy in copies)
