"""What one eager call on small tensors costs the host, beside PyTorch's own call for the same result."""

import argparse
import statistics
import timeit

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    device = parser.parse_args().device
    names = {name: torch.randn(8, 128, device=device) for name in "xyz"}
    names |= {name: torch.randn(128, device=device) for name in "uv"}

    def microseconds(timer: timeit.Timer) -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        return timer.timeit(BURST) / BURST * 1e6

    print(f"{machine(device)}, torch {torch.__version__}: microseconds a call\n{'':12}   eaves  PyTorch")
    for label, statements in CALLS.items():
        timers = [timeit.Timer(code, globals={"eaves": eaves, "torch": torch, **names}) for code in statements]
        rounds = [
            [microseconds(timer) for timer in timers] for _ in range(31)
        ]  # in turn, so both see one noise
        ours, theirs = (statistics.median(samples) for samples in zip(*rounds, strict=True))
        print(f"{label:12}{ours:8.2f} {theirs:8.2f}")


if __name__ == "__main__":
    main()
