"""The figures of a benchmark run, as results.json holds them."""

import itertools
from typing import TypedDict

PEERS = {
    "eager": "PyTorch",
    "compiled": "torch.compile",
    "cublas": "cuBLAS",
    "liger": "Liger",
    "tile": "Tile C++",
}


class Row(TypedDict):
    name: str
    bytes: int
    fault: str | None
    ours: float  # seconds, as for the peers
    peers: dict[str, float]
    left_out: dict[str, str]  # peers that failed, and how


class Results(TypedDict):
    machine: str
    versions: str
    roof: float  # a plain copy's bytes per second
    rows: list[Row]
    sweep: dict[str, list[Row]]


def best_peer(row: Row) -> tuple[str, float]:
    return min(row["peers"].items(), key=lambda peer: peer[1])


def peer_names(results: Results) -> str:
    timed = {name.split("-")[0] for row in results["rows"] for name in row["peers"]}
    return ", ".join(name for kind, name in PEERS.items() if kind in timed)


def share(row: Row, seconds: float, roof: float) -> float:
    return row["bytes"] / seconds / roof


def wrong(results: Results) -> list[Row]:
    return [row for row in itertools.chain(results["rows"], *results["sweep"].values()) if row["fault"]]
