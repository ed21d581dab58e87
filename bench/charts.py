"""The two charts of a benchmark run."""

import statistics
import textwrap
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator, PercentFormatter

from results import Results, Row, best_peer, peer_names, share

STREAMING_BYTES = 50e6  # smaller rows measure latency, and say little about bandwidth
OURS, THEIRS, ROOF = "#1f66b0", "#e8a04c", "#444444"
FAMILIES = {
    "RoPE": ("rope", "rope_at"),
    "writing to a paged cache": ("rope_append", "append_kv"),
    "softmax and its logarithms": ("softmax", "log_softmax", "logsumexp"),
    "softmax backward": ("softmax_backward",),
    "softmax split into tiles": (
        "softmax_partials",
        "softmax_finalize",
        "softmax_finalize_grouped",
        "softmax_apply",
    ),
    "top_k, sample": ("top_k", "sample"),
    "concat, take": ("concat", "take"),
    "permute": ("permute", "permute_matrix"),
    "BLAS level 1": ("dot", "nrm2", "axpy", "scal", "copy"),
    "quantize, dequantize": ("quantize", "dequantize"),
    "norms": ("rms_norm", "layer_norm"),
    "norms, backward": ("rms_norm_backward", "layer_norm_backward"),
    "gates, and backward": ("swiglu", "geglu", "swiglu_backward", "geglu_backward"),
}


def by_family(rows: list[Row]) -> dict[str, list[Row]]:
    family_of = {operation: family for family, operations in FAMILIES.items() for operation in operations}
    families: dict[str, list[Row]] = {}
    for row in rows:
        operation = row["name"].split("/")[0]
        families.setdefault(family_of.get(operation, operation), []).append(row)
    return families


def title(results: Results) -> str:
    return f"{results['versions'].split(',')[0]} on {results['machine']}"


def shares_chart(results: Results, rows: list[Row]) -> Figure:
    families, roof = by_family(rows), results["roof"]
    figure = Figure(figsize=(8, 1.6 + 0.36 * len(families)), layout="constrained")
    axes = figure.subplots()
    peers = peer_names(results)
    sides = [
        ("eaves", OURS, -0.19, lambda row: row["ours"]),
        (f"the fastest of {peers}" if "," in peers else peers, THEIRS, 0.19, lambda row: best_peer(row)[1]),
    ]
    for label, colour, offset, time_of in sides:
        shares = [[share(row, time_of(row), roof) for row in family] for family in families.values()]
        places = [place + offset for place in range(len(families))]
        axes.barh(
            places,
            [statistics.mean(family) for family in shares],
            0.36,
            color=colour,
            label=textwrap.fill(label, 72),
        )
        dots = [(value, place) for place, family in zip(places, shares, strict=True) for value in family]
        axes.plot(*zip(*dots, strict=True), "o", color="white", markeredgecolor=ROOF, markersize=4, mew=0.7)
    axes.axvline(1, color=ROOF, linestyle="--", linewidth=1)
    axes.set_yticks(range(len(families)), list(families))
    axes.set(xlim=(0, None), ylim=(len(families) - 0.4, -0.6))
    axes.set_xlabel(
        f"Bandwidth as a share of the roof, {roof / 1e9:.0f} GB/s; longer is faster\n"
        f"A dot is one workload of {STREAMING_BYTES / 1e6:.0f} MB or more, and a bar is their mean"
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, title=title(results)).get_title().set(
        size=12, weight="bold"
    )
    return figure


def sweep_chart(results: Results) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for name, rows in results["sweep"].items():
        sizes, times = [row["bytes"] for row in rows], [row["ours"] for row in rows]
        axes.loglog(sizes, times, marker=".", markersize=4, linewidth=1.1, label=name)
    ends, heights = axes.get_xlim(), axes.get_ylim()
    axes.plot(ends, [end / results["roof"] for end in ends], "--", color=ROOF, label="at the roof")
    axes.set(xlim=ends, ylim=heights, xlabel="Bytes moved, in bf16", ylabel="Time of one call")
    axes.set_title(title(results))
    for axis, unit in ((axes.xaxis, "B"), (axes.yaxis, "s")):
        axis.set_major_formatter(EngFormatter(unit))
        axis.set_minor_locator(NullLocator())
    axes.grid(color="#e5e5e5")
    axes.legend(frameon=False)
    return figure


def draw(results: Results, shares: Path, sweep: Path) -> None:
    for earlier in shares, sweep:
        earlier.unlink(missing_ok=True)
    streaming = [row for row in results["rows"] if row["bytes"] >= STREAMING_BYTES and not row["fault"]]
    # Text stays text and names repeat, so that a chart is small and one set of figures gives one file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "eaves"}):
        if streaming:
            shares_chart(results, streaming).savefig(shares, metadata={"Date": None})
        if results["sweep"]:
            sweep_chart(results).savefig(sweep, metadata={"Date": None})
