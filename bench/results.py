"""The figures of a benchmark run, as results.json holds them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

PEERS = {
    "eager": "PyTorch",
    "compiled": "torch.compile",
    "cublas": "cuBLAS",
    "liger": "Liger",
    "tile": "Tile C++",
    "quack": "quack",
    "flashinfer": "FlashInfer",
    "humming": "Humming",
}


class Row(TypedDict):
    name: str
    bytes: int
    fault: str | None
    ours: float  # seconds, as for the peers
    peers: dict[str, float]  # each named "kind" or "kind-variant"
    left_out: dict[str, str]  # peers that failed, and how


class Results(TypedDict):
    machine: str
    versions: str
    roof: float  # bytes per second
    roof_by: str  # what reached it
    rows: list[Row]
    views: dict[str, dict[str, Row]]  # by operation, then by kind of view
    sweep: dict[str, list[Row]]
    steps: dict[str, str]  # what each step's script printed


def load(path: Path) -> Results:
    """Version 0.1.0 wrote fewer fields."""
    return {"roof_by": "a plain copy", "views": {}, "steps": {}} | json.loads(path.read_bytes())


def kind_of(peer: str) -> str:
    return peer.split("-")[0]


def best_peer(row: Row) -> tuple[str, float]:
    return min(row["peers"].items(), key=lambda peer: peer[1])


def peer_name(peer: str) -> str:
    kind, _, variant = peer.partition("-")
    return f"{PEERS[kind]} ({variant})" if variant else PEERS[kind]


def peer_names(results: Results) -> str:
    timed = {kind_of(name) for row in results["rows"] for name in row["peers"]}
    return ", ".join(name for kind, name in PEERS.items() if kind in timed)


def share(row: Row, seconds: float, roof: float) -> float:
    return row["bytes"] / seconds / roof


def every_row(results: Results) -> Iterator[tuple[str, Row]]:
    """Each with a name that tells its part of the run."""
    yield from ((row["name"], row) for row in results["rows"])
    yield from ((f"views/{row['name']}", row) for kinds in results["views"].values() for row in kinds.values())
    yield from ((f"sweep/{row['name']}", row) for rows in results["sweep"].values() for row in rows)


def wrong(results: Results) -> list[str]:
    return [name for name, row in every_row(results) if row["fault"]]
