"""How the benchmarks take a time.

GPU: launches are captured in a CUDA graph over rotating inputs, so neither Python nor the cache is measured,
except on rows under 5 MB, which measure latency. CPU: the wall time of a call, over rotating inputs and
results, with freed memory kept by malloc, so page faults are not measured. On both, the contenders of a row
take turns, so that they meet the same noise, and each gets its median.
"""

import ctypes
import itertools
import platform
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import eaves
from eaves import _native
from workload import Bound, parts

ROUNDS = 13
CPU_ROUNDS, CPU_BURST = 7, 4
ROTATED_BYTES = 300e6  # several times any cache


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() and _native.system_info()["gpus"] else "cpu"


def machine(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = _native.system_info()
    return f"{info['threads']}-thread CPU, {info['instruction_set']}"


def seconds(calls: Mapping[str, Sequence[Bound]], device: str) -> dict[str, float]:
    """The time of each call, which comes bound to each set of inputs, and takes the sets in turn."""
    for turns in calls.values():
        for call in turns if device == "cuda" else turns[:2]:  # what a first call does may not be captured
            call()
    if device == "cpu":
        return {name: statistics.median(times) for name, times in wall_times(calls).items()}
    release_memory(device)
    pool, launches = torch.cuda.graph_pool_handle(), max(4, *map(len, calls.values()))
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    for name, turns in calls.items():
        with torch.cuda.graph(graphs[name], pool=pool):
            kept = [turns[i % len(turns)]() for i in range(launches)]  # each result in its own memory
        del kept
    rounds = [[replay_time(graph) / launches for graph in graphs.values()] for _ in range(ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def wall_times(calls: Mapping[str, Sequence[Bound]]) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    kept = deque[object]()  # or malloc would give each result the memory of the last, which is in the cache
    sets = itertools.count(2)

    def timed(call: Bound) -> float:
        begun = time.perf_counter()
        kept.append(call())
        taken = time.perf_counter() - begun
        if (len(kept) - 1) * sum(getattr(part, "nbytes", 0) for part in parts(kept[-1])) > ROTATED_BYTES:
            kept.popleft()
        return taken

    for _ in range(CPU_ROUNDS):
        for name, turns in calls.items():
            if sum(times[name]) > 1:
                continue  # PyTorch takes seconds over a 16-bit product on some CPUs
            burst = [timed(turns[next(sets) % len(turns)]) for _ in range(CPU_BURST)]
            times[name] += burst[1:]  # the first wakes the threads that another contender left asleep
    return times


def replay_time(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the device busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def release_memory(device: str) -> None:
    if device == "cpu":
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
        return
    # Capture would do this anyway, and an H100 that has just taken gigabytes back is briefly 15% slower.
    torch.cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep(min((reserved - torch.cuda.memory_reserved()) / 10e9, 0.15))


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max, libc = -1, -4, ctypes.CDLL(None)
        libc.mallopt(m_trim_threshold, -1)
        libc.mallopt(m_mmap_max, 0)
        torch.ones(int(4 * ROTATED_BYTES), dtype=torch.uint8)  # touches the pages that results will take


def roof(device: str) -> tuple[float, str]:
    """The most bytes a second that a plain pass reads and writes, and which pass that is.

    A CPU has more candidates, since an ordinary store first reads its line, and a streaming one does not.
    """
    x = torch.randn(2**28 if device == "cuda" else 2**26, device=device)
    y, threads = torch.empty_like(x), torch.get_num_threads()
    passes: dict[str, Bound] = {"PyTorch's copy": lambda: y.copy_(x), "torch.neg": lambda: torch.neg(x, out=y)}
    with ThreadPoolExecutor(threads) as pool:
        if device == "cpu":
            shares = [np.array_split(array.numpy(), threads) for array in (y, x)]
            passes["memcpy on each thread"] = lambda: list(pool.map(np.copyto, *shares))
            passes["eaves's copy"] = lambda: eaves.copy(x, out=y)
            passes["a read by torch.dot"] = lambda: torch.dot(x, y)
            passes["a read by eaves.dot"] = lambda: eaves.dot(x, y)
        times = seconds({name: [call] for name, call in passes.items()}, device)
    return max((2 * x.nbytes / time, name) for name, time in times.items())
