"""Turns the results.json of run.py into a table and two charts, beside it. It needs only matplotlib."""

import argparse
import itertools
import json
import statistics
from pathlib import Path

from results import Results, Row, best_peer, peer_names, share, wrong


def heading(results: Results) -> str:
    return f"{results['machine']}; {results['versions']}. A plain copy moves {results['roof'] / 1e9:.0f} GB/s."


def cells(row: Row, roof: float) -> list[str]:
    peer, theirs = best_peer(row)
    ours, versus = ([f"{t * 1e6:.1f}", f"{share(row, t, roof):.0%}"] for t in (row["ours"], theirs))
    lead = f"WRONG: {row['fault']}" if row["fault"] else f"{theirs / row['ours']:.2f}x"
    return [row["name"], f"{row['bytes'] / 1e6:.1f}", *ours, peer, *versus, lead]


def line(row: Row, roof: float) -> str:
    return "{:46}{:>7} MB  eaves {:>8} us {:>4}  {:12} {:>8} us {:>4}  {}".format(*cells(row, roof))


def omissions(row: Row) -> list[str]:
    return [f"{peer} is left out of {row['name']}: {problem}" for peer, problem in row["left_out"].items()]


def summary(results: Results) -> str:
    names = [row["name"] for row in wrong(results)]
    verdict = f"WRONG: {', '.join(names)}." if names else "No result is wrong."
    leads = [best_peer(row)[1] / row["ours"] for row in results["rows"]]
    if not leads:
        return verdict
    return (
        f"{verdict} Over {len(leads)} workloads, against the best peer of each ({peer_names(results)}), the "
        f"geometric mean is {statistics.geometric_mean(leads):.2f}x and the least {min(leads):.2f}x."
    )


def steepest(name: str, rows: list[Row]) -> str:
    """The doubling of the size that costs most: 2x is in step with the bytes, and much more is a cliff."""
    before, after = max(itertools.pairwise(rows), key=lambda pair: pair[1]["ours"] / pair[0]["ours"])
    growth = after["ours"] / before["ours"]
    return f"Sweep of {name}: at worst {growth:.2f}x the time for twice the bytes, on reaching {after['name']}"


def table(results: Results) -> str:
    lines = [heading(results), "", summary(results), ""]
    if results["rows"]:
        lines += ["| Workload | MB | eaves, µs | of the copy | Best peer | µs | of the copy | Speed-up |"]
        lines += ["|---|--:|--:|--:|---|--:|--:|--:|"]
        lines += [f"| {' | '.join(cells(row, results['roof']))} |" for row in results["rows"]] + [""]
    notes = [note for row in results["rows"] for note in omissions(row)]
    notes += [steepest(name, rows) for name, rows in results["sweep"].items()]
    return "\n".join(lines + [f"- {note}" for note in notes]) + "\n"


def write(results: Results, folder: Path) -> None:
    (folder / "table.md").write_text(table(results), encoding="utf-8")
    import charts  # last, so that a machine without matplotlib still gets the figures and the table

    charts.draw(results, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    source = parser.parse_args().results
    write(json.loads(source.read_bytes()), source.parent)
