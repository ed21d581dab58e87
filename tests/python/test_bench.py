"""The benchmark covers every operation, notices wrong results, and publishes what it measured."""

import csv
import importlib
import inspect
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import eaves

ROOT = Path(__file__).parents[2]


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module


def test_every_operation_has_a_workload(bench):
    operations = {name for name in eaves.__all__ if inspect.isfunction(getattr(eaves, name))}
    assert {work.name.split("/")[0] for work in bench("workloads").listed(1)} == operations


def test_each_view_has_its_layout_and_the_right_result(bench):
    views, fault = bench("workloads.views"), bench("workload").fault
    firsts = {kind: views.viewed("softmax", kind, 8 * 4096).make("cpu")[0] for kind in views.KINDS}
    assert firsts["sliced"].stride() == (4608, 1)
    assert firsts["shifted"].storage_offset() == 1
    assert firsts["transposed"].stride() == (1, 8)
    works = [views.viewed(name, kind, 1) for name in views.OPERATIONS for kind in ("narrow", "transposed")]
    assert [work.name for work in works if fault(work, "cpu")] == []


def test_a_wrong_result_is_named_and_a_wrong_peer_is_left_out(bench):
    prepared, work = bench("workload").Prepared, bench("workloads.sums").add(torch.float32, (4, 8))
    peers = {
        "quack": torch.sub,
        "humming": prepared(lambda a, b: a.absent),
        "flashinfer": prepared(lambda a, b: lambda: a.T + b.T, torch.t),
    }
    row = bench("run").measure(replace(work, ours=torch.mul), peers, "cpu")
    assert row["fault"] == "wrong values"
    assert list(row["peers"]) == ["flashinfer"]
    assert row["left_out"]["quack"] == "wrong values"
    assert "AttributeError" in row["left_out"]["humming"]


def test_a_run_is_published_unless_it_is_wrong(bench, monkeypatch, tmp_path):
    run, report = bench("run"), bench("report")
    monkeypatch.setattr(report, "PUBLISHED", tmp_path)
    monkeypatch.setattr(run, "keep_freed_memory", lambda: None)  # it would outlast the test
    monkeypatch.setattr(run, "roof", lambda device: (1e10, "a guess"))
    options = "--device cpu --only add/bf16/32x,sweep --shrink 128 --sweep-mb 1 --publish here --out"
    monkeypatch.setattr(sys, "argv", ["run.py", *options.split(), str(tmp_path / "out")])
    assert run.main() == 0

    results = bench("results").load(tmp_path / "out" / "results.json")
    first, *others = csv.DictReader((tmp_path / "here.csv").read_text("utf-8").splitlines())
    assert (first["Workload"], first["Best peer"]) == ("add/bf16/32x4096", "PyTorch")
    assert float(first["eaves µs"]) == round(results["rows"][0]["ours"] * 1e6, 1)
    assert len(others) == sum(map(len, results["sweep"].values()))
    assert "<svg" in (tmp_path / "here-sweep.svg").read_text("utf-8")
    for path in (ROOT / "docs" / "results").glob("*.csv"):
        assert csv.DictReader(path.read_text("utf-8").splitlines()).fieldnames == list(first)

    results["rows"][0]["fault"] = "wrong values"
    with pytest.raises(SystemExit, match="add/bf16/32x4096"):
        report.publish(results, "wrong")
    assert not list(tmp_path.glob("wrong*"))
