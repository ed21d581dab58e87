"""Checks every operation, then times it beside its peers and a plain copy, all in one process.

A run has the listed workloads, the views, a sweep of sizes, a served step (decode.py) and a training step
(train.py). Bytes are the least traffic: every input read once, every result written once. timing.py has the
method. results.json is written after each workload. report.py makes table.md, chart.svg and sweep.svg from it,
here at the end, or later on any machine. The exit status is 1 if a result is wrong or a step fails.
"""

import argparse
import contextlib
import copy
import importlib.metadata
import itertools
import json
import math
import shlex
import subprocess
import sys
import time
from pathlib import Path

import torch

import eaves
import report
import tile
from results import PEERS, Results, Row, kind_of, load, wrong
from timing import ROTATED_BYTES, default_device, keep_freed_memory, machine, release_memory, roof, seconds
from workload import Peer, Workload, bound, fault, peer_fault, size
from workloads import SWEPT, drawn, listed, views

ROOT = Path(__file__).resolve().parents[1]
CHECKED_SWEEP_BYTES = 2**28  # the float64 check needs some 30 times the workload's memory
CPU_SHRINK = 8
PARTS = ("views", "sweep", "serve", "train")
PACKAGES = {
    "liger": "liger-kernel",
    "quack": "quack-kernels",
    "flashinfer": "flashinfer-python",
    "humming": "humming-kernels",
}


def peers_of(work: Workload, wanted: set[str]) -> dict[str, Peer]:
    torch.compiler.reset()
    peers: dict[str, Peer] = {}
    for name, peer in {"eager": work.formula, "compiled": work.formula, **work.peers}.items():
        compiled = kind_of(name) == "compiled"
        if kind_of(name) in wanted and (work.compiles or not compiled):
            peers[name] = torch.compile(peer, dynamic=False) if compiled and callable(peer) else peer
    return peers


def measure(work: Workload, peers: dict[str, Peer], device: str, checked: bool = True) -> Row:
    found = fault(work, device) if checked else None
    faults = {name: peer_fault(call, work, device) for name, call in peers.items() if name != "eager"}
    left_out = {name: problem for name, problem in faults.items() if problem}
    first = work.make(device)
    moved = work.moved or size(first) + size(work.ours(*first))
    count = min(64, math.ceil(ROTATED_BYTES / size(first)))
    sets = [first, *(copy.deepcopy(first) for _ in range(count - 1))]  # unlike clone, it keeps misalignment
    calls = {name: call for name, call in peers.items() if name not in left_out} | {"ours": work.ours}
    times = seconds({name: [bound(call, inputs) for inputs in sets] for name, call in calls.items()}, device)
    ours = times.pop("ours")
    return Row(name=work.name, bytes=moved, fault=found, ours=ours, peers=times, left_out=left_out)


def sweep(name: str, largest: int, device: str) -> list[Row]:
    """Doubles the size from 4 KB."""
    sizes = (2**power for power in range(12, largest.bit_length()))
    return [measure(SWEPT[name](moved), {}, device, moved <= CHECKED_SWEEP_BYTES) for moved in sizes]


def step_commands(device: str, peers: set[str]) -> dict[str, str]:
    """Each has its own process, so that its peak memory is its own."""
    slow_peer = device == "cuda" and "compiled" not in peers
    ways = " ".join(["stock", "patched", *sorted(peers & {"compiled", "liger"})])
    return {
        "serve": f"bench/decode.py --device {device}" + " --no-peer" * slow_peer,
        "train": f"bench/train.py --device {device} --ways {ways}",
    }


def installed_peers() -> dict[str, str]:
    """With their versions."""
    found = {}
    for peer, package in PACKAGES.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[peer] = importlib.metadata.version(package)
    return found


def peers_at_hand(device: str) -> set[str]:
    if device == "cpu":
        return set()
    return {"compiled", "cublas", *installed_peers(), *["tile"] * tile.LIBRARY.exists()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument(
        "--only", default="", help=f"comma-separated starts of workload names, or {','.join(PARTS)}"
    )
    parser.add_argument("--draw", type=int, nargs="+", metavar="SEED", help="random shapes, and nothing else")
    parser.add_argument("--peers", help=f"of {','.join(PEERS)}\n(default: all at hand; on the CPU eager)")
    parser.add_argument(
        "--shrink",
        type=int,
        choices=[2**i for i in range(8)],
        help="divides the sizes (default: 1; on the CPU 8)",
    )
    parser.add_argument("--sweep-mb", type=int, help="where the sweep ends (default: 4096; on the CPU 512)")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder to write to")
    parser.add_argument("--resume", action="store_true", help="keep what that folder has, and add the rest")
    report.add_publish_option(parser)
    args = parser.parse_args()
    if args.sweep_mb is not None and args.sweep_mb < 1:
        parser.error(f"--sweep-mb must be at least 1, got {args.sweep_mb}")
    at_hand = {"eager", "compiled"} | peers_at_hand(args.device)
    args.peers = {"eager"} | (set(args.peers.split(",")) if args.peers else peers_at_hand(args.device))
    if not args.peers <= at_hand:
        parser.error(f"--peers must be among {sorted(at_hand)} here, got {sorted(args.peers - at_hand)}")
    return args


def commit() -> str:
    """In brackets, or nothing outside a checkout."""
    status, name = subprocess.getstatusoutput(
        shlex.join(["git", "-C", str(ROOT), "rev-parse", "--short", "HEAD"])
    )
    return "" if status else f" ({name})"


def start(path: Path, device: str, peers: set[str], resume: bool) -> Results:
    if resume and path.exists():
        results = load(path)
        if results["machine"] != machine(device):
            raise SystemExit(f"{path} is from {results['machine']}, and this is {machine(device)}")
        return results
    versions = [f"eaves {eaves.__version__}{commit()}", f"PyTorch {torch.__version__}"]
    versions += [f"{PEERS[peer]} {version}" for peer, version in installed_peers().items() if peer in peers]
    bandwidth, reached_by = roof(device)
    return Results(
        machine=machine(device),
        versions=", ".join(versions),
        roof=bandwidth,
        roof_by=reached_by,
        rows=[],
        views={},
        sweep={},
        steps={},
    )


def main() -> int:
    args, begun = parse_arguments(), time.monotonic()
    device, on_gpu, starts = args.device, args.device == "cuda", tuple(args.only.split(","))
    shrink = args.shrink or (1 if on_gpu else CPU_SHRINK)
    offered = [work for seed in args.draw for work in drawn(seed, shrink)] if args.draw else listed(shrink)
    works = [work for work in offered if work.name.startswith(starts)]
    parts = [part for part in PARTS if part in starts or not (args.only or args.draw)]
    if not works and not parts:
        raise SystemExit(f"no workload starts with {args.only}")
    if not on_gpu:
        keep_freed_memory()
    torch.manual_seed(0)

    path = args.out / "results.json"
    args.out.mkdir(parents=True, exist_ok=True)
    results = start(path, device, args.peers, args.resume)
    works = [work for work in works if all(row["name"] != work.name for row in results["rows"])]
    viewed = [name for name in views.OPERATIONS if "views" in parts and name not in results["views"]]
    swept = [name for name in SWEPT if "sweep" in parts and name not in results["sweep"]]
    commands = step_commands(device, args.peers)
    steps = [commands[part] for part in parts if part in commands and commands[part] not in results["steps"]]
    print(report.heading(results))
    total, counter = len(works) + len(viewed) + len(swept) + len(steps), itertools.count(1)

    def record(line: str) -> None:
        path.write_text(json.dumps(results, indent=1))
        print(f"[{next(counter):3}/{total} {time.monotonic() - begun:3.0f} s] {line}", flush=True)

    for work in works:
        results["rows"].append(row := measure(work, peers_of(work, args.peers), device))
        record("\n  ".join([report.line(row, results["roof"]), *report.omissions(row)]))
    for name in viewed:
        kinds = {kind: measure(views.viewed(name, kind, 2**27 // shrink), {}, device) for kind in views.KINDS}
        results["views"][name] = kinds
        record(report.view_line(name, kinds, results["roof"]))
    for name in swept:
        results["sweep"][name] = sweep(name, (args.sweep_mb or 4096 // shrink) << 20, device)
        record(report.steepest(name, results["sweep"][name]))
    for command in steps:
        release_memory(device)
        done = subprocess.run([sys.executable, *command.split()], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        if done.returncode == 0:
            results["steps"][command] = done.stdout
        record(f"python {command}{' FAILED' if done.returncode else ''}\n{done.stdout}".rstrip())
    print(report.summary(results))
    report.write(results, args.out)
    print(f"The figures, the table and the charts are in {args.out}")
    if args.publish:
        report.publish(results, args.publish)
    return int(bool(wrong(results)) or any(command not in results["steps"] for command in steps))


if __name__ == "__main__":
    raise SystemExit(main())
