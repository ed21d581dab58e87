"""What one eager call on small tensors costs the host, beside PyTorch's own call for the same result.

Where PyTorch has no such call, it gets the shortest formula. On the CPU the time includes the arithmetic.
"""

import argparse
import operator
import statistics
import timeit
from typing import Any

import torch
from torch.nn import functional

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
    "rms_norm": ("eaves.rms_norm(x, u)", "F.rms_norm(x, (128,), u, 1e-6)"),
    "log_softmax": ("eaves.log_softmax(x)", "torch.log_softmax(x, -1)"),
    "logsumexp": ("eaves.logsumexp(x)", "torch.logsumexp(x, -1)"),
    "softmax_backward": ("eaves.softmax_backward(x, y)", "torch._softmax_backward_data(y, x, -1, x.dtype)"),
    "copy": ("eaves.copy(x)", "x.clone()"),
    "copy(dtype=)": ("eaves.copy(x, dtype=torch.bfloat16)", "x.to(torch.bfloat16)"),
    "take": ("eaves.take(x, ids)", "torch.index_select(x, 0, ids)"),
    "top_k": ("eaves.top_k(x, 4)", "torch.topk(x, 4)"),
    "top_k of 1": ("eaves.top_k(x, 1)", "torch.max(x, -1, True)"),
    "sample": ("eaves.sample(x, draws)", "torch.multinomial(torch.softmax(x, -1), 1)"),
    "linear": ("eaves.linear(x, y)", "F.linear(x, y)"),
    "linear, int8": ("eaves.linear(x, small)", "F.linear(x, small.codes * small.scales)"),
    "expert_linear": ("eaves.expert_linear(x, experts, choices)", "experts[ids] @ x[..., None]"),
    "quantize": ("eaves.quantize(x, 'int8', (1, 128))", "(x / (x.abs().amax(1, True) / 127)).round().char()"),
    "dequantize": ("eaves.dequantize(small)", "small.codes * small.scales"),
    "layer_norm": ("eaves.layer_norm(x, u, v)", "torch.layer_norm(x, (128,), u, v)"),
    "layer_norm_backward": (
        "eaves.layer_norm_backward(y, x, u)",
        "torch.ops.aten.native_layer_norm_backward.default(y, x, (128,), draws, draws, u, v, (True,) * 3)",
    ),
    "swiglu": ("eaves.swiglu(x, y)", "F.silu(x) * y"),
    "swiglu_backward": (
        "eaves.swiglu_backward(z, x, y)",
        "torch.ops.aten.silu_backward.default(z * y, x), F.silu(x) * z",
    ),
    "geglu": ("eaves.geglu(x, y)", "F.gelu(x) * y"),
    "cross_entropy": ("eaves.cross_entropy(x, ids)", "F.cross_entropy(x, ids, reduction='none')"),
    "decode_attention": (
        "eaves.decode_attention(q, cache, cache, lengths)",
        "F.scaled_dot_product_attention(query, keys, keys)",
    ),
}
BURST = 200  # few enough that the GPU's launch queue never fills
ROUNDS = 60


def arguments(device: str) -> dict[str, Any]:
    with torch.device(device):
        x, y, z, u, v = (torch.randn(shape) for shape in [(8, 128)] * 3 + [(128,)] * 2)
        ids, draws, experts = torch.arange(8), torch.rand(8), torch.randn(8, 4, 128)
        q, cache, lengths = torch.randn(1, 2, 64), torch.randn(1, 8, 2, 64), torch.tensor([8])
    names: dict[str, Any] = dict(eaves=eaves, torch=torch, F=functional, x=x, y=y, z=z, u=u, v=v)
    names |= dict(ids=ids, choices=ids[:, None], draws=draws, experts=experts)
    names |= dict(q=q, cache=cache, lengths=lengths, query=q[:, :, None], keys=cache.transpose(1, 2))
    return names | dict(small=eaves.quantize(y, "int8", (1, 128)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--only", default="", help="comma-separated starts of the calls' names")
    args = parser.parse_args()
    device, names = args.device, arguments(args.device)
    calls = {label: pair for label, pair in CALLS.items() if label.startswith(tuple(args.only.split(",")))}
    if not calls:
        parser.error(f"no call starts with {args.only}")
    timers = {code: timeit.Timer(code, globals=names) for pair in calls.values() for code in pair}
    samples: dict[str, list[float]] = {code: [] for code in timers}

    # Each round times every call, a pair back to back and either side first in turn, so all see one noise.
    for turn in range(ROUNDS):
        for code in reversed(timers) if turn % 2 else timers:
            timers[code].timeit(BURST // 10)
            if device == "cuda":
                torch.cuda.synchronize()
            samples[code].append(timers[code].timeit(BURST) / BURST * 1e6)

    print(f"{machine(device)}, torch {torch.__version__}: microseconds a call, median of {ROUNDS} rounds")
    print(f"{'':20}   eaves  PyTorch   ratio (quartiles)")
    for label, (ours, theirs) in calls.items():
        low, ratio, high = statistics.quantiles(map(operator.truediv, samples[ours], samples[theirs]))
        medians = " ".join(f"{statistics.median(samples[code]):8.2f}" for code in (ours, theirs))
        print(f"{label:20}{medians} {ratio:7.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
