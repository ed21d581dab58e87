"""Checks every operation, then times it beside its peers and a plain copy, all in one process.

Bytes are the least traffic: every input read once, every result written once. timing.py has the method.
results.json is written after each workload. report.py makes table.md, chart.svg and sweep.svg from it, here
at the end, or later on any machine. The exit status is 1 if any result is wrong.
"""

import argparse
import copy
import importlib.util
import json
import math
import time
from pathlib import Path

import torch

import eaves
import report
import tile
from results import Results, Row, wrong
from timing import copy_bandwidth, default_device, keep_freed_memory, machine, seconds
from workload import Call, Workload, fault, peer_fault, size
from workloads import SWEPT, drawn, listed

ROTATED_BYTES = 300e6  # several times any cache
CHECKED_SWEEP_BYTES = 2**28  # the float64 check needs some 30 times the workload's memory
CPU_SHRINK = 8


def peers_of(work: Workload, wanted: set[str]) -> dict[str, Call]:
    torch.compiler.reset()
    peers = {}
    for name, call in {"eager": work.formula, "compiled": work.formula, **work.peers}.items():
        kind = name.split("-")[0]
        if kind in wanted and (kind != "compiled" or work.compiles):
            peers[name] = torch.compile(call, dynamic=False) if kind == "compiled" else call
    return peers


def measure(work: Workload, peers: dict[str, Call], device: str, checked: bool = True) -> Row:
    found = fault(work, device) if checked else None
    faults = {name: peer_fault(call, work, device) for name, call in peers.items() if name != "eager"}
    left_out = {name: problem for name, problem in faults.items() if problem}
    first = work.make(device)
    moved = work.moved or size(first) + size(work.ours(*first))
    count = min(64, math.ceil(ROTATED_BYTES / size(first)))
    sets = [first, *(copy.deepcopy(first) for _ in range(count - 1))]  # unlike clone, it keeps misalignment
    calls = {name: call for name, call in peers.items() if name not in left_out}
    times = seconds(calls | {"ours": work.ours}, sets, device)
    ours = times.pop("ours")
    return Row(name=work.name, bytes=moved, fault=found, ours=ours, peers=times, left_out=left_out)


def sweep(name: str, largest: int, device: str) -> list[Row]:
    """Doubles the size from 4 KB."""
    sizes = (2**power for power in range(12, largest.bit_length()))
    return [measure(SWEPT[name](moved), {}, device, moved <= CHECKED_SWEEP_BYTES) for moved in sizes]


def peers_at_hand(device: str) -> set[str]:
    if device == "cpu":
        return set()
    optional = {"liger": importlib.util.find_spec("liger_kernel"), "tile": tile.LIBRARY.exists()}
    return {"compiled", "cublas", *(name for name, found in optional.items() if found)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--only", default="", help="comma-separated starts of workload names, or 'sweep'")
    parser.add_argument("--draw", type=int, nargs="+", metavar="SEED", help="random shapes, and no sweep")
    parser.add_argument("--peers", help="of eager,compiled,cublas,liger,tile (default: all; on the CPU eager)")
    parser.add_argument("--sweep-mb", type=int, help="where the sweep ends (default: 4096; on the CPU 512)")
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the folder to write to")
    parser.add_argument("--resume", action="store_true", help="keep what that folder has, and add the rest")
    args = parser.parse_args()
    if args.sweep_mb is not None and args.sweep_mb < 1:
        parser.error(f"--sweep-mb must be at least 1, got {args.sweep_mb}")
    at_hand = {"eager", "compiled"} | peers_at_hand(args.device)
    args.peers = {"eager"} | (set(args.peers.split(",")) if args.peers else peers_at_hand(args.device))
    if not args.peers <= at_hand:
        parser.error(f"--peers must be among {sorted(at_hand)} here, got {sorted(args.peers - at_hand)}")
    return args


def main() -> int:
    args, begun = parse_arguments(), time.monotonic()
    device, on_gpu, starts = args.device, args.device == "cuda", tuple(args.only.split(","))
    shrink = 1 if on_gpu else CPU_SHRINK
    offered = [work for seed in args.draw for work in drawn(seed, shrink)] if args.draw else listed(shrink)
    works = [work for work in offered if work.name.startswith(starts)]
    swept = list(SWEPT) if "sweep" in starts or not (args.only or args.draw) else []
    if not works and not swept:
        raise SystemExit(f"no workload starts with {args.only}")
    if not on_gpu:
        keep_freed_memory()
    torch.manual_seed(0)

    path = args.out / "results.json"
    args.out.mkdir(parents=True, exist_ok=True)
    if args.resume and path.exists():
        results: Results = json.loads(path.read_bytes())
        if results["machine"] != machine(device):
            raise SystemExit(f"{path} is from {results['machine']}, and this is {machine(device)}")
        works = [work for work in works if all(row["name"] != work.name for row in results["rows"])]
        swept = [name for name in swept if name not in results["sweep"]]
    else:
        versions = f"eaves {eaves.__version__}, PyTorch {torch.__version__}"
        roof = copy_bandwidth(device)
        results = Results(machine=machine(device), versions=versions, roof=roof, rows=[], sweep={})
    print(report.heading(results))
    steps = iter(range(1, len(works) + len(swept) + 1))

    def record(line: str) -> None:
        path.write_text(json.dumps(results, indent=1))
        print(
            f"[{next(steps):3}/{len(works) + len(swept)} {time.monotonic() - begun:3.0f} s] {line}", flush=True
        )

    for work in works:
        results["rows"].append(row := measure(work, peers_of(work, args.peers), device))
        record("\n  ".join([report.line(row, results["roof"]), *report.omissions(row)]))
    for name in swept:
        results["sweep"][name] = sweep(name, (args.sweep_mb or (4096 if on_gpu else 512)) << 20, device)
        record(report.steepest(name, results["sweep"][name]))
    print(report.summary(results))
    report.write(results, args.out)
    print(f"The figures, the table and the charts are in {args.out}")
    return int(bool(wrong(results)))


if __name__ == "__main__":
    raise SystemExit(main())
