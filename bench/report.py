"""Turns the results.json of run.py into tables and two charts, beside it. It needs only matplotlib."""

import argparse
import csv
import itertools
import re
import statistics
from pathlib import Path

from results import (
    PEERS,
    Results,
    Row,
    best_peer,
    every_row,
    kind_of,
    load,
    peer_name,
    peer_names,
    share,
    wrong,
)

PUBLISHED = Path(__file__).resolve().parents[1] / "docs" / "results"
COLUMNS = ("Workload", "eaves µs", "Of roof", "Best peer", "Peer µs", "Speed-up", "Roof GB/s", "Device", "Run")
LATENCY_BYTES = 5e6  # a share of the roof says nothing of a smaller row


def heading(results: Results) -> str:
    roof = f"{results['roof'] / 1e9:.0f} GB/s, by {results['roof_by']}"
    return f"{results['machine']}; {results['versions']}. The roof is {roof}."


def cells(row: Row, roof: float) -> list[str]:
    peer, theirs = best_peer(row)
    ours, versus = ([f"{t * 1e6:.1f}", f"{share(row, t, roof):.0%}"] for t in (row["ours"], theirs))
    lead = f"WRONG: {row['fault']}" if row["fault"] else f"{theirs / row['ours']:.2f}x"
    return [row["name"], f"{row['bytes'] / 1e6:.1f}", *ours, peer_name(peer), *versus, lead]


def line(row: Row, roof: float) -> str:
    return "{:46}{:>7} MB  eaves {:>8} us {:>4}  {:19} {:>8} us {:>4}  {}".format(*cells(row, roof))


def view_cell(row: Row, roof: float) -> str:
    return f"WRONG: {row['fault']}" if row["fault"] else f"{share(row, row['ours'], roof):.0%}"


def view_line(name: str, kinds: dict[str, Row], roof: float) -> str:
    return f"{name:18}" + "".join(f"  {kind} {view_cell(row, roof):>4}" for kind, row in kinds.items())


def omissions(row: Row) -> list[str]:
    return [f"{peer} is left out of {row['name']}: {problem}" for peer, problem in row["left_out"].items()]


def markdown(header: list[str], rows: list[list[str]], text_columns: tuple[int, ...] = (0,)) -> str:
    rule = ["---" if column in text_columns else "--:" for column in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def leads_by_peer(results: Results) -> dict[str, list[float]]:
    """The speed-ups over each peer's fastest variant, on the workloads that it takes."""
    leads: dict[str, list[float]] = {name: [] for name in PEERS.values()}
    for row in results["rows"]:
        for kind in set(map(kind_of, row["peers"])):
            times = (seconds for name, seconds in row["peers"].items() if kind_of(name) == kind)
            leads[PEERS[kind]].append(min(times) / row["ours"])
    if "," in (names := peer_names(results)):
        leads[f"The fastest of {names}"] = [best_peer(row)[1] / row["ours"] for row in results["rows"]]
    return {name: found for name, found in leads.items() if found}


def summary(results: Results) -> str:
    verdict = f"WRONG: {', '.join(names)}." if (names := wrong(results)) else "No result is wrong."
    peers = [
        [name, str(len(leads)), f"{statistics.geometric_mean(leads):.2f}x", f"{min(leads):.2f}x"]
        for name, leads in leads_by_peer(results).items()
    ]
    header = ["Peer", "Workloads", "Speed-up, geometric mean", "Least"]
    return f"{verdict}\n\n{markdown(header, peers)}" if peers else verdict


def steepest(name: str, rows: list[Row]) -> str:
    """The doubling of the size that costs most: 2x is in step with the bytes, and much more is a cliff."""
    before, after = max(itertools.pairwise(rows), key=lambda pair: pair[1]["ours"] / pair[0]["ours"])
    growth = after["ours"] / before["ours"]
    return f"Sweep of {name}: at worst {growth:.2f}x the time for twice the bytes, on reaching {after['name']}"


def overview(results: Results) -> str:
    """All but the long table."""
    paragraphs = [heading(results), summary(results)]
    if views := results["views"]:
        shares = [[name, *(view_cell(row, results["roof"]) for row in views[name].values())] for name in views]
        paragraphs.append(markdown(["Share of the roof, in bf16", *next(iter(views.values()))], shares))
    paragraphs += [f"`python {command}`\n\n```\n{printed}```" for command, printed in results["steps"].items()]
    notes = [note for row in results["rows"] for note in omissions(row)]
    notes += [steepest(name, rows) for name, rows in results["sweep"].items()]
    paragraphs.append("\n".join(f"- {note}" for note in notes))
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def table(results: Results) -> str:
    header = ["Workload", "MB", "eaves, µs", "of the roof", "Best peer", "µs", "of the roof", "Speed-up"]
    rows = [cells(row, results["roof"]) for row in results["rows"]]
    return overview(results) + (f"\n{markdown(header, rows, (0, 4))}\n" if rows else "")


def record(name: str, row: Row, results: Results) -> list[str]:
    roof, ours, versus = results["roof"], row["ours"], ["", "", ""]
    if row["peers"]:
        peer, theirs = best_peer(row)
        versus = [peer_name(peer), f"{theirs * 1e6:.1f}", f"{theirs / ours:.2f}"]
    reached = f"{share(row, ours, roof):.0%}" if row["bytes"] >= LATENCY_BYTES else ""
    return [
        name,
        f"{ours * 1e6:.1f}",
        reached,
        *versus,
        f"{roof / 1e9:.0f}",
        results["machine"],
        results["versions"],
    ]


def draw(results: Results, shares: Path, sweep: Path) -> None:
    import charts  # late, so that a machine without matplotlib still gets the figures and the tables

    charts.draw(results, shares, sweep)


def write(results: Results, folder: Path) -> None:
    (folder / "table.md").write_text(table(results), encoding="utf-8")
    draw(results, folder / "chart.svg", folder / "sweep.svg")


def publish(results: Results, name: str) -> None:
    if names := wrong(results):
        raise SystemExit(f"nothing is published, since these results are wrong: {', '.join(names)}")
    with (PUBLISHED / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
        rows = (record(label, row, results) for label, row in every_row(results))
        csv.writer(file, lineterminator="\n").writerows([COLUMNS, *rows])
    (PUBLISHED / f"{name}.md").write_text(overview(results), encoding="utf-8")
    draw(results, PUBLISHED / f"{name}.svg", PUBLISHED / f"{name}-sweep.svg")


def add_publish_option(parser: argparse.ArgumentParser) -> None:
    def name(text: str) -> str:
        if not re.fullmatch(r"[\w-]+", text):
            raise argparse.ArgumentTypeError(f"must be letters, digits and hyphens, got {text!r}")
        return text

    about = "also replace NAME.csv, NAME.md, NAME.svg and NAME-sweep.svg in docs/results"
    parser.add_argument("--publish", type=name, metavar="NAME", help=about)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    add_publish_option(parser)
    args = parser.parse_args()
    write(results := load(args.results), args.results.parent)
    if args.publish:
        publish(results, args.publish)


if __name__ == "__main__":
    main()
