"""What one eager call on small tensors costs the host, beside PyTorch's own call for the same result."""

import argparse
import operator
import statistics
import timeit
from typing import Any

import torch

import eaves
from timing import default_device, machine

CALLS = {
    "add(out=)": ("eaves.add(x, y, out=z)", "torch.add(x, y, out=z)"),
    "add": ("eaves.add(x, y)", "torch.add(x, y)"),
    "softmax": ("eaves.softmax(x)", "torch.softmax(x, -1)"),
    "dot": ("eaves.dot(u, v)", "torch.dot(u, v)"),
    "nrm2": ("eaves.nrm2(u)", "torch.linalg.vector_norm(u)"),
    "axpy": ("eaves.axpy(0.0001, u, v)", "v.add_(u, alpha=0.0001)"),
    "gemv": ("eaves.gemv(x, u)", "torch.mv(x, u)"),
    "column_sum": ("eaves.column_sum(x)", "x.sum(0)"),
    "concat": ("eaves.concat((x, y))", "torch.cat((x, y))"),
    "permute": ("eaves.permute(x, (1, 0))", "x.permute(1, 0).contiguous()"),
    "rms_norm": ("eaves.rms_norm(x, u)", "torch.nn.functional.rms_norm(x, (128,), u, 1e-6)"),
}
BURST = 200  # few enough that the GPU's launch queue never fills
ROUNDS = 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    device = parser.parse_args().device
    names: dict[str, Any] = {"eaves": eaves, "torch": torch}
    names |= {name: torch.randn(8, 128, device=device) for name in "xyz"}
    names |= {name: torch.randn(128, device=device) for name in "uv"}
    timers = {code: timeit.Timer(code, globals=names) for pair in CALLS.values() for code in pair}
    samples: dict[str, list[float]] = {code: [] for code in timers}

    # Each round times every call, a pair back to back and either side first in turn, so all see one noise.
    for turn in range(ROUNDS):
        for code in reversed(timers) if turn % 2 else timers:
            timers[code].timeit(BURST // 10)
            if device == "cuda":
                torch.cuda.synchronize()
            samples[code].append(timers[code].timeit(BURST) / BURST * 1e6)

    print(f"{machine(device)}, torch {torch.__version__}: microseconds a call, median of {ROUNDS} rounds")
    print(f"{'':12}   eaves  PyTorch   ratio (quartiles)")
    for label, (ours, theirs) in CALLS.items():
        low, ratio, high = statistics.quantiles(map(operator.truediv, samples[ours], samples[theirs]))
        medians = " ".join(f"{statistics.median(samples[code]):8.2f}" for code in (ours, theirs))
        print(f"{label:12}{medians} {ratio:7.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
