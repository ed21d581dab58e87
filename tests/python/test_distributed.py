"""eaves.distributed against float64 on the whole array, with uneven and empty shards."""

import multiprocessing
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reference
from eaves import distributed
from places import assert_close, same_bits


def whole():
    torch.default_generator.manual_seed(0)
    x = torch.randn(3, 11, 5).bfloat16()
    x[0, :, 0], x[1, :4, 1] = -torch.inf, -torch.inf
    return x, torch.randn(11, 5).half(), 1e25 * torch.randn(11), torch.randn(3, 2, 3).half(), torch.randn(3, 2)


def run_rank(rank, sizes, backend, folder):
    address, device = f"file://{folder}/store", "cuda" if backend == "nccl" else "cpu"
    dist.init_process_group(backend, address, timedelta(seconds=60), len(sizes), rank)
    x, rows, huge, values, lse = (tensor.to(device) for tensor in whole())
    x, rows, huge = x.split(sizes, 1)[rank], rows.split(sizes)[rank], huge.split(sizes)[rank]
    with mock.patch.object(dist, "all_gather_into_tensor", wraps=dist.all_gather_into_tensor) as collective:
        results = [
            distributed.softmax(x, 1, scale=0.5),
            distributed.softmax(rows[:, 0], dtype="float32"),
            distributed.logsumexp(x, 1, scale=0.5),
            distributed.column_sum(rows),
            distributed.dot(rows[:, 0], rows[:, 1]),
            distributed.nrm2(huge),
            *distributed.merge_attention(values[rank], lse[rank], base=2, group=dist.group.WORLD),
        ]
    assert collective.call_count == 7
    collective.reset_mock()  # its record holds the group
    torch.save([result.cpu() for result in results], f"{folder}/{rank}.pt")
    dist.destroy_process_group()
    # A gloo thread that outlives the interpreter aborts the process if it then frees a tensor.
    assert not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


def check(sizes, folder):
    ranks = [torch.load(folder / f"{rank}.pt") for rank in range(len(sizes))]
    x, rows, huge, values, lse = (tensor.double() for tensor in whole())
    assert_close(torch.cat([results[0] for results in ranks], 1), reference.softmax(x, 1, scale=0.5))
    assert_close(torch.cat([results[1] for results in ranks]), rows[:, 0].softmax(0))
    merged = reference.merge_attention(values[: len(sizes)], lse[: len(sizes)], base=2)
    shared = [(x / 2).logsumexp(1), rows.sum(0), rows[:, 0] @ rows[:, 1], huge.norm(), *merged]
    for got, want in zip(ranks[0][2:], shared, strict=True):
        assert_close(got, want)
    for results in ranks:
        assert all(map(same_bits, results[2:], ranks[0][2:]))


@pytest.mark.parametrize("sizes", [[4, 7], [4, 0, 7]], ids=str)
def test_gloo(sizes, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("spawn")
    ranks = [
        context.Process(target=run_rank, args=(rank, sizes, "gloo", tmp_path)) for rank in range(len(sizes))
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * len(sizes)
    check(sizes, tmp_path)


@pytest.mark.gpu
def test_nccl_at_one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    run_rank(0, [11], "nccl", tmp_path)
    check([11], tmp_path)


def test_bad_input_is_refused_before_the_collective():
    with pytest.raises(RuntimeError, match="no gradient"):
        distributed.nrm2(torch.ones(2, requires_grad=True))
    with pytest.raises(TypeError, match="x must be a PyTorch tensor"):
        distributed.softmax(torch.ones(2).numpy())
    with pytest.raises(ValueError, match="axis must"):
        distributed.softmax(torch.ones(2), 1)
    with pytest.raises(TypeError, match="dtype must"):
        distributed.softmax(torch.ones(2), dtype="half-float")
    with pytest.raises(ValueError, match="lse must"):
        distributed.merge_attention(torch.ones(2, 3), torch.ones(3))
