"""Turns the results.json of run.py into a table and two charts, beside it."""

import argparse
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

Results = dict[str, Any]
Row = dict[str, Any]

STREAMING_BYTES = 20e6  # smaller rows measure latency, and say little about bandwidth
OURS, THEIRS, ROOF = "#0b5cad", "#e08214", "#555555"


def best_peer(row: Row) -> tuple[str, float]:
    return min(row["peers"].items(), key=lambda peer: peer[1])


def share(row: Row, seconds: float, roof: float) -> float:
    return row["bytes"] / seconds / roof


def heading(results: Results) -> str:
    return (
        f"{results['machine']}; eaves {results['eaves']}, PyTorch {results['torch']}. "
        f"Peers: {', '.join(results['peers'])}. A plain copy moves {results['roof'] / 1e9:.0f} GB/s."
    )


def cells(row: Row, roof: float) -> list[str]:
    peer, theirs = best_peer(row)
    ours, versus = ([f"{t * 1e6:.1f}", f"{share(row, t, roof):.0%}"] for t in (row["ours"], theirs))
    lead = f"WRONG: {row['fault']}" if row["fault"] else f"{theirs / row['ours']:.2f}x"
    return [row["name"], f"{row['bytes'] / 1e6:.1f}", *ours, peer, *versus, lead]


def line(row: Row, roof: float) -> str:
    return "{:46}{:>7} MB  eaves {:>8} us {:>4}  {:12} {:>8} us {:>4}  {}".format(*cells(row, roof))


def summary(results: Results) -> str:
    wrong = sum(bool(row["fault"]) for row in results["rows"])
    leads = [best_peer(row)[1] / row["ours"] for row in results["rows"]]
    if not leads:
        return "Only the sweep was run."
    return (
        f"{len(leads)} workloads, {wrong} wrong. Against the best peer of each, "
        f"the geometric mean is {statistics.geometric_mean(leads):.2f}x and the least {min(leads):.2f}x."
    )


def steepest(points: list[tuple[int, float]]) -> str:
    """The doubling of the size that costs most: 2x is in step with the bytes, and much more is a cliff."""
    growth, moved = max((after[1] / before[1], after[0]) for before, after in itertools.pairwise(points))
    return f"at worst {growth:.2f}x the time for twice the bytes, on reaching {EngFormatter('B', 0)(moved)}"


def table(results: Results) -> str:
    lines = [heading(results), "", summary(results), ""]
    if results["rows"]:
        lines += ["| Workload | MB | eaves, µs | of the copy | Best peer | µs | of the copy | Speed-up |"]
        lines += ["|---|--:|--:|--:|---|--:|--:|--:|"]
        lines += [f"| {' | '.join(cells(row, results['roof']))} |" for row in results["rows"]] + [""]
    lines += [f"- Sweep of {name}: {steepest(points)}." for name, points in results["sweep"].items()]
    return "\n".join(lines) + "\n"


def draw_shares(results: Results, rows: list[Row], path: Path) -> None:
    operations = list(dict.fromkeys(row["name"].split("/")[0] for row in rows))
    figure = Figure(figsize=(8, 1.7 + 0.23 * len(operations)), layout="constrained")
    axes = figure.subplots()
    places = [operations.index(row["name"].split("/")[0]) for row in rows]
    ours = [share(row, row["ours"], results["roof"]) for row in rows]
    theirs = [share(row, best_peer(row)[1], results["roof"]) for row in rows]
    for stripe in range(0, len(operations), 2):
        axes.axhspan(stripe - 0.5, stripe + 0.5, color="#f1f1f1", zorder=0)
    axes.axvline(1, color=ROOF, linestyle="--", linewidth=1, zorder=1)
    axes.scatter(ours, [y - 0.18 for y in places], 22, OURS, linewidths=0, alpha=0.9, label="eaves")
    peers = f"fastest peer ({', '.join(results['peers'])})".replace("eager", "PyTorch").replace(
        "compiled", "torch.compile"
    )
    axes.scatter(
        theirs, [y + 0.18 for y in places], 18, THEIRS, marker="D", linewidths=0, alpha=0.9, label=peers
    )
    axes.set_yticks(range(len(operations)), operations, fontsize=9)
    axes.set(xlim=(0, None), ylim=(len(operations) - 0.5, -0.5))
    axes.set_xlabel(
        f"Bandwidth as a share of a plain copy's {results['roof'] / 1e9:.0f} GB/s (further right is faster)"
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(
        f"{results['machine']}: one mark for each workload of {STREAMING_BYTES / 1e6:.0f} MB or more"
    )
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def draw_sweep(results: Results, path: Path) -> None:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for name, points in results["sweep"].items():
        axes.loglog(*zip(*points, strict=True), marker=".", linewidth=1.2, label=name)
    ends, times = axes.get_xlim(), axes.get_ylim()
    axes.plot(ends, [end / results["roof"] for end in ends], "--", color=ROOF, label="at the copy's bandwidth")
    axes.set(xlim=ends, ylim=times)
    axes.set(xlabel="Bytes moved, in bf16", ylabel="Time of one call", title=f"eaves on {results['machine']}")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.yaxis.set_major_formatter(EngFormatter("s"))
    axes.grid(color="#e5e5e5")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def write(results: Results, folder: Path) -> None:
    (folder / "table.md").write_text(table(results), encoding="utf-8")
    if streaming := [row for row in results["rows"] if row["bytes"] >= STREAMING_BYTES and not row["fault"]]:
        draw_shares(results, streaming, folder / "chart.png")
    if results["sweep"]:
        draw_sweep(results, folder / "sweep.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    source = parser.parse_args().results
    write(json.loads(source.read_bytes()), source.parent)
