"""Checks every operation, then times it beside its peers and a plain copy, all in one process.

Bytes are the least traffic: every input read once, every result written once. timing.py has the method.
Writes results.json, table.md, chart.png and sweep.png. The exit status is 1 if any result is wrong.
"""

import argparse
import importlib.util
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import eaves
import report
import tile
from timing import copy_bandwidth, default_device, keep_freed_memory, machine, seconds
from workload import Call, Inputs, Workload, fault, peer_fault, size
from workloads import SWEPT, listed

ROTATED_BYTES = 300e6  # several times any cache
CPU_SHRINK = 8


def prepared(work: Workload, device: str) -> tuple[list[Inputs], int]:
    """Enough sets of inputs to defeat the cache, and the bytes that one call moves."""
    first = work.make(device)
    count = min(64, math.ceil(ROTATED_BYTES / size(first)))
    moved = work.moved or size(first) + size(work.ours(*first))
    return [first, *(work.make(device) for _ in range(count - 1))], moved


def peers_of(work: Workload, wanted: set[str], device: str) -> Iterator[tuple[str, Call]]:
    torch.compiler.reset()
    for name, call in {"eager": work.formula, "compiled": work.formula, **work.peers}.items():
        kind = name.split("-")[0]
        if kind not in wanted or (kind == "compiled" and not work.compiles):
            continue
        if kind in ("cublas", "liger", "tile") and (problem := peer_fault(call, work, device)):
            print(f"{work.name}: {name} is left out: {problem}")
            continue
        yield name, torch.compile(call, dynamic=False) if kind == "compiled" else call


def measure(work: Workload, wanted: set[str], device: str) -> dict[str, Any]:
    found = fault(work, device)
    sets, moved = prepared(work, device)
    peers = {name: seconds(call, sets, device) for name, call in peers_of(work, wanted, device)}
    return {
        "name": work.name,
        "bytes": moved,
        "fault": found,
        "peers": peers,
        "ours": seconds(work.ours, sets, device),
    }


def sweep(name: str, largest: int, device: str) -> list[tuple[int, float]]:
    """Bytes and seconds, doubling from 4 KB."""
    points = []
    for power in range(12, largest.bit_length()):
        work = SWEPT[name](2**power)
        sets, moved = prepared(work, device)
        points.append((moved, seconds(work.ours, sets, device)))
        del sets
    return points


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--only", default="", help="comma-separated starts of workload names, or 'sweep'")
    parser.add_argument(
        "--peers", help="beside eager PyTorch, of compiled,cublas,liger,tile (default: all on a GPU)"
    )
    parser.add_argument("--sweep-mb", type=int, help="where the sweep ends (default: 4096; on the CPU 512)")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder to write to")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    device, on_gpu, starts = args.device, args.device == "cuda", tuple(args.only.split(","))
    available = {"compiled"} | ({"cublas"} if on_gpu else set())
    if on_gpu and importlib.util.find_spec("liger_kernel"):
        available.add("liger")
    if on_gpu and tile.LIBRARY.exists():
        available.add("tile")
    wanted = {"eager"} | (
        available & set(args.peers.split(",")) if args.peers else available if on_gpu else set()
    )
    works = [work for work in listed(1 if on_gpu else CPU_SHRINK) if work.name.startswith(starts)]
    swept = list(SWEPT) if not args.only or "sweep" in starts else []
    if not works and not swept:
        raise SystemExit(f"no workload starts with {args.only}")
    if not on_gpu:
        keep_freed_memory()
    torch.manual_seed(0)

    results: dict[str, Any] = {
        "machine": machine(device),
        "eaves": eaves.__version__,
        "torch": torch.__version__,
    }
    results |= {"peers": sorted(wanted), "roof": copy_bandwidth(device), "rows": [], "sweep": {}}
    print(report.heading(results))
    args.out.mkdir(parents=True, exist_ok=True)

    def record(line: str) -> None:
        print(
            f"[{len(results['rows']) + len(results['sweep']):3}/{len(works) + len(swept)}] {line}", flush=True
        )
        (args.out / "results.json").write_text(json.dumps(results, indent=1))

    for work in works:
        results["rows"].append(row := measure(work, wanted, device))
        record(report.line(row, results["roof"]))
    for name in swept:
        results["sweep"][name] = points = sweep(
            name, (args.sweep_mb or (4096 if on_gpu else 512)) << 20, device
        )
        record(f"sweep of {name}: {report.steepest(points)}")
    print(report.summary(results))
    report.write(results, args.out)
    print(f"The table and the charts are in {args.out}")
    return int(any(row["fault"] for row in results["rows"]))


if __name__ == "__main__":
    raise SystemExit(main())
