"""Times one decode step of examples/generate.py at batch 1 in bf16 with 512 cached tokens, beside transformers.

GPU: random weights of real shapes; the peer has a static cache under torch.compile(mode="reduce-overhead").
CPU: a real checkpoint; the peer is eager, on the same threads. Peak memory is measured too.
"""

import argparse
import gc
import itertools
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import generate
from timing import copy_bandwidth, default_device, machine

CACHED, WARM_UP, STEPS = 512, 5, 25
CAPACITY = CACHED + WARM_UP + STEPS

LLAMA_3: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
SHAPES = {
    "1B": LLAMA_3
    | dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, tie_word_embeddings=True),
    "8B": LLAMA_3
    | dict(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, tie_word_embeddings=False),
}


def random_weights(config: dict[str, Any], device: str) -> generate.Weights:
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    rows = dict(
        embed_tokens=vocabulary, lm_head=vocabulary, k_proj=keys, v_proj=keys, gate_proj=inner, up_proj=inner
    )

    def weight(name: str) -> Tensor:
        kind = name.split(".")[-1]
        if kind.endswith("norm"):
            return torch.ones(hidden, dtype=torch.bfloat16, device=device)
        shape = rows.get(kind, hidden), inner if kind == "down_proj" else hidden
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 0.02)

    return weight


def seconds_per_step(step: Callable[[], object], device: str) -> float:
    """On a GPU the steps are queued back to back, and the mean is taken. On the CPU, the median."""
    for _ in range(WARM_UP):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    marks = [time.perf_counter()]
    for _ in range(STEPS):
        step()
        marks.append(time.perf_counter())
    if device == "cpu":
        return statistics.median(end - start for start, end in itertools.pairwise(marks))
    torch.cuda.synchronize()
    return (time.perf_counter() - marks[0]) / STEPS


def rewind(model: generate.Llama) -> None:
    model.counters.copy_(torch.tensor([[CACHED], [CACHED + 1]]))


def time_ours(model: generate.Llama, device: str) -> float:
    for layer in model.layers:
        for cache in layer.caches:
            cache.normal_()
    rewind(model)
    seconds = seconds_per_step(model.step, device)
    if not model.logits.isfinite().all():
        raise RuntimeError("the step gave logits that are not finite")
    return seconds


@torch.no_grad()
def time_transformers(model: Any, device: str, static: bool) -> float:
    from transformers import DynamicCache, StaticCache

    cache = StaticCache(model.config, max_cache_len=CAPACITY) if static else DynamicCache(config=model.config)
    model(torch.randint(1000, (1, CACHED), device=device), past_key_values=cache, logits_to_keep=1)
    token, position = (
        torch.zeros(1, 1, dtype=torch.int64, device=device),
        torch.tensor([[CACHED]], device=device),
    )

    def predict(token: Tensor, position: Tensor) -> Tensor:
        return model(token, position_ids=position, past_key_values=cache).logits.argmax(-1)

    torch.compiler.reset()
    call = torch.compile(predict, mode="reduce-overhead", fullgraph=True) if static else predict

    def step() -> None:
        token.copy_(call(token, position))
        position.add_(1)

    return seconds_per_step(step, device)


def streamed_bytes(model: generate.Llama) -> int:
    linears = [linear for layer in model.layers for linear in (layer.qkv, layer.o, layer.gate_up, layer.down)]
    return sum(linear.matrix.nbytes for linear in [model.head, *linears])


def print_profile(model: generate.Llama) -> None:
    """Each kernel of a step, with those of the layers averaged over the layers."""
    rewind(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(3):
            model.step()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() or [] if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    count, layers = len(events) // 3, len(model.layers)
    period, rows = count // layers, dict[int, list[tuple[str, float, float]]]()
    for i, (before, event) in enumerate(itertools.pairwise(events[-count - 1 :])):
        place = 1 + (i - 1) % period if 1 <= i <= layers * period else i  # the embedding lookup comes first
        sample = event.name, event.time_range.elapsed_us(), event.time_range.end - before.time_range.end
        rows.setdefault(place, []).append(sample)
    # Dependent launches overlap, so what a kernel costs is how much later than the one before it ends.
    print("  calls  runs us  adds us  total us  kernel")
    for samples in rows.values():
        names, runs, adds = zip(*samples, strict=True)
        name = names[-1].removeprefix("void ").replace("(anonymous namespace)::", "").replace("eaves::", "")
        means = f"{statistics.mean(runs):8.2f} {statistics.mean(adds):8.2f}"
        print(f"  {len(runs):5} {means} {sum(adds):9.1f}  {name[:70]}")


def on_gpu(args: argparse.Namespace) -> None:
    roof = copy_bandwidth("cuda")
    print(f"{machine('cuda')}: a copy moves {roof / 1e9:.0f} GB/s")
    for name in args.shapes:
        config = SHAPES[name]
        for fp8 in (False, True):
            model = generate.Llama(config, random_weights(config, "cuda"), CAPACITY, fp8)
            seconds, floor = time_ours(model, "cuda"), streamed_bytes(model) / roof
            label = f"Llama {name}, eaves {'fp8' if fp8 else 'bf16'}"
            print(
                f"{label:32}{seconds * 1e3:7.3f} ms; the weights at that rate take {floor * 1e3:.3f} ms",
                flush=True,
            )
            if args.profile:
                print_profile(model)
            del model
            gc.collect()
        if not args.no_peer:
            from transformers import AutoConfig, AutoModelForCausalLM

            with torch.device("cuda"):
                peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
            seconds = time_transformers(peer.eval(), "cuda", static=True)
            print(f"{f'Llama {name}, transformers':32}{seconds * 1e3:7.3f} ms", flush=True)
            del peer


def on_cpu(args: argparse.Namespace) -> None:
    folder = generate.find(args.model)
    idle = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    weights = generate.read_weights(folder, "cpu", torch.bfloat16)
    model = generate.Llama(generate.read_config(folder), weights, CAPACITY)
    ours = time_ours(model, "cpu")
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle
    needed = streamed_bytes(model) + sum(cache.nbytes for layer in model.layers for cache in layer.caches)
    needed += 0 if model.head.matrix is model.embedding else model.embedding.nbytes
    print(f"{args.model} on {machine('cpu')}")
    print(f"eaves        {1 / ours:6.1f} tokens/s")
    print(f"peak memory  {grown / 1e6:6.0f} MB above the imports, {grown / needed:.2f}x the weights and cache")
    if not args.no_peer:
        from transformers import AutoModelForCausalLM

        peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        theirs = time_transformers(peer, "cpu", static=False)
        print(f"transformers {1 / theirs:6.1f} tokens/s; eaves is {theirs / ours:.2f}x as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="GPU: which models")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="CPU: a hub name or folder"
    )
    parser.add_argument("--no-peer", action="store_true", help="skip transformers, which compiles for minutes")
    parser.add_argument("--profile", action="store_true", help="GPU: print the time of each kernel of a step")
    args = parser.parse_args()
    (on_gpu if args.device == "cuda" else on_cpu)(args)


if __name__ == "__main__":
    main()
