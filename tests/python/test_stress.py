"""Threads, forks, failed allocations and long runs."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import eaves
from cases import CASES, Draw
from places import arrays_in, assert_close, same_bits


def test_eight_threads(place):
    def work(x):
        return [eaves.softmax(x), eaves.column_sum(x), eaves.nrm2(x.reshape(-1)), eaves.permute(x, (1, 0))]

    inputs = place.put([torch.randn(64, 4096) for _ in range(8)])
    expected = [work(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        for i, results in enumerate(pool.map(work, inputs * 3)):
            assert all(map(same_bits, results, expected[i % 8]))


def test_long_work_releases_the_gil():
    x, ticks, done = np.broadcast_to(np.ones(4096, np.float32), (2**15, 4096)), [], threading.Event()

    def tick():
        while not done.is_set():
            ticks.append(None)
            time.sleep(1e-4)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    eaves.logsumexp(x[:1])
    sys.setswitchinterval(100)  # so that the other thread runs only if this one lets it
    try:
        thread.start()
        before = len(ticks)
        eaves.logsumexp(x)
        assert len(ticks) > before
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child():
    x = np.ones(2**22, np.float32)
    assert eaves.dot(x, x) == 2**22
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.alarm(30)
            status = int(eaves.dot(x, x) != 2**22)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_failed_allocation():
    with pytest.raises(MemoryError):
        eaves.copy(np.broadcast_to(np.float32(1), 2**55))
    with pytest.raises(RuntimeError, match="allocate"):
        eaves.copy(torch.ones(1).expand(2**55))
    assert_close(eaves.copy(torch.ones(1)), [1])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_reference_is_kept(case):
    arguments = case.make(Draw(torch.float32))
    before = [sys.getrefcount(x) for x in arrays_in(arguments)]
    case.function(**arguments)
    assert [sys.getrefcount(x) for x in arrays_in(arguments)] == before


def memory_growth(place):
    """The bytes that 100,000 calls add to this process, and to its GPU."""
    x, counts = place.put([torch.randn(4, 8), torch.ones(4, dtype=torch.int64)])
    row = x[0]

    def resident_after(rounds):
        for _ in range(rounds):
            eaves.softmax(x, lengths=counts, dtype="float16")
            eaves.concat([x, x])
            eaves.softmax_partials(x)
            eaves.dot(row, row)
            try:  # noqa: SIM105  (contextlib would take longer than the call)
                eaves.add(x, counts)
            except TypeError:
                pass
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    settled, on_gpu = resident_after(1000), torch.cuda.memory_allocated()
    return resident_after(20_000) - settled, torch.cuda.memory_allocated() - on_gpu


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat(place):
    # In this process, the threads and the heap that other tests left behind would count too.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        resident, on_gpu = fresh.submit(memory_growth, place).result()
    assert resident < 500_000  # 5 bytes a call
    assert on_gpu <= 0
