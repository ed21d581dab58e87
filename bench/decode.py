"""Times the step that examples/generate.py runs, with 512 tokens cached for each sequence, beside transformers.

GPU: random weights of real shapes; the peer has a static cache under torch.compile(mode="reduce-overhead").
CPU: a real checkpoint; the peer is eager, on the same threads. Peak memory is measured too.
"""

import argparse
import gc
import itertools
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from batch_engine import FORMATS, Engine, Model, Sampling, Text
from batch_engine.layers import Experts
from batch_engine.step import Step
from model_folder import Matrix, Rules, Weights, find, read_config, read_weights
from model_folder.architectures import DEFAULTS
from timing import default_device, machine, roof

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
SHAPES: dict[str, dict[str, Any]] = {
    "1B": LLAMA_3
    | dict(
        hidden_size=2048, intermediate_size=8192, head_dim=64, num_hidden_layers=16, tie_word_embeddings=True
    ),
    "8B": LLAMA_3 | dict(hidden_size=4096, intermediate_size=14336, head_dim=128, num_hidden_layers=32),
    "gpt-oss-20b": DEFAULTS["gpt_oss"]
    | dict(model_type="gpt_oss", vocab_size=201088, hidden_size=2880, intermediate_size=2880, head_dim=64)
    | dict(num_attention_heads=64, num_key_value_heads=8, num_hidden_layers=24, num_local_experts=32)
    | dict(quantization_config={"quant_method": "mxfp4"}),
}
RUNS: dict[str, dict[str | None, list[int]]] = {
    "1B": {None: [1], "fp8": [1]},
    "8B": {None: [1, 32], "fp8": [1], "uint4": [1, 16]},
    "gpt-oss-20b": {None: [1]},
}
"""For each shape and format of its weights, the numbers of sequences."""


class RandomTensors(Mapping[str, Tensor]):
    """A checkpoint in bf16, with MXFP4 experts if it has any. A tensor is made when it is asked for."""

    def __init__(self, config: dict[str, Any], device: str) -> None:
        hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
        queries, keys = heads * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
        experts, layer = config.get("num_local_experts"), dict[str, tuple[int, ...]]()
        attention = dict(q=(queries, hidden), k=(keys, hidden), v=(keys, hidden), o=(hidden, queries))
        matrices = {f"self_attn.{part}_proj": shape for part, shape in attention.items()}
        if experts:
            matrices["mlp.router"], layer["self_attn.sinks"] = (experts, hidden), (heads,)
            for part, rows, columns in ("gate_up", 2 * inner, hidden), ("down", hidden, inner):
                ends = dict(blocks=(columns // 32, 16), scales=(columns // 32,), bias=())
                layer |= {
                    f"mlp.experts.{part}_proj_{kind}": (experts, rows, *end) for kind, end in ends.items()
                }
        else:
            mlp = dict(gate=(inner, hidden), up=(inner, hidden), down=(hidden, inner))
            matrices |= {f"mlp.{part}_proj": shape for part, shape in mlp.items()}
        for name, shape in matrices.items():
            layer |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        layer |= {f"{part}_layernorm.weight": (hidden,) for part in ("input", "post_attention")}
        layers = range(config["num_hidden_layers"])
        self.shapes = {f"model.layers.{i}.{name}": shape for i in layers for name, shape in layer.items()}
        self.shapes |= {
            f"{name}.weight": (config["vocab_size"], hidden) for name in ("model.embed_tokens", "lm_head")
        }
        self.shapes["model.norm.weight"], self.device = (hidden,), device

    def __getitem__(self, name: str) -> Tensor:
        shape = self.shapes[name]
        if name.endswith(("_blocks", "_scales")):
            low, high = (0, 256) if name.endswith("_blocks") else (118, 121)
            return torch.randint(low, high, shape, dtype=torch.uint8, device=self.device)
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device).normal_(int("norm" in name), 0.02)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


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


def cached_engine(model: Model, sequences: int, tokens: int = 1) -> Engine:
    """Its next step has so many tokens of each sequence: one that was generated, or more that end a prompt."""
    ids = torch.randint(len(model.embedding), (sequences, CACHED + tokens)).tolist()
    if tokens == 1:
        texts = [Text(row[:-1], CAPACITY - CACHED + 2, row[-1:], cached=CACHED) for row in ids]
    else:
        texts = [Text(row, 1, cached=CACHED) for row in ids]
    engine = Engine(model, texts, Rules(), Sampling())
    for cache in itertools.chain(*engine.model.caches):
        cache.normal_()
    return engine


def next_step(engine: Engine) -> Step:
    return engine.step_for(list(engine.schedule().values()))


def time_ours(engine: Engine, device: str) -> float:
    step = next_step(engine)
    seconds = seconds_per_step(step.run, device)
    step.result()  # raises if no token was chosen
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


def bytes_of(matrix: Matrix) -> int:
    arrays = [matrix] if isinstance(matrix, Tensor) else [matrix.codes, matrix.scales, matrix.zeros]
    return sum(array.nbytes for array in arrays if array is not None)


def streamed_bytes(model: Model) -> float:
    """Of the matrices that one token reads."""
    total = float(sum(map(bytes_of, model.head.parts)))
    for layer in model.layers:
        mlp, attention = layer.mlp, layer.attention
        share = mlp.chosen / len(mlp.router) if isinstance(mlp, Experts) else 1
        total += share * sum(map(bytes_of, [*mlp.gate_up.parts, *mlp.down.parts]))
        total += sum(map(bytes_of, [*attention.qkv.parts, *attention.o.parts]))
    return total


def print_profile(step: Step) -> None:
    """Each kernel of a step, averaged over its calls after the same kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(3):
            step.run()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() or [] if event.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    rows = dict[tuple[str, str], list[tuple[float, float]]]()
    for before, event in itertools.pairwise(events[-len(events) // 3 - 1 :]):
        sample = event.time_range.elapsed_us(), event.time_range.end - before.time_range.end
        rows.setdefault((before.name, event.name), []).append(sample)
    # Dependent launches overlap, so what a kernel costs is how much later than the one before it ends.
    print("  calls  runs us  adds us  total us  kernel")
    for (_, name), samples in rows.items():
        runs, adds = zip(*samples, strict=True)
        short = name.removeprefix("void ").replace("(anonymous namespace)::", "").replace("eaves::", "")
        means = f"{statistics.mean(runs):8.2f} {statistics.mean(adds):8.2f}"
        print(f"  {len(runs):5} {means} {sum(adds):9.1f}  {short[:70]}")


def time_shape(name: str, weight_format: str | None, bandwidth: float, profile: bool) -> None:
    config = SHAPES[name]
    model = Model(
        config, Weights(RandomTensors(config, "cuda"), config.get("quantization_config"), "cuda"), weight_format
    )
    for sequences in RUNS[name][weight_format]:
        engine = cached_engine(model, sequences)
        seconds, floor = time_ours(engine, "cuda"), streamed_bytes(model) / bandwidth
        if profile:
            print_profile(next_step(engine))
        whole = seconds_per_step(engine.advance, "cuda")
        label = f"{name}, {weight_format or 'bf16'}, batch of {sequences}"
        print(
            f"{label:34}{seconds * 1e3:7.3f} ms, or "
            f"{whole * 1e3:.3f} with the host's part; the weights at that rate take {floor * 1e3:.3f}",
            flush=True,
        )


def on_gpu(args: argparse.Namespace) -> None:
    bandwidth, _ = roof("cuda")
    print(f"{machine('cuda')}: a copy moves {bandwidth / 1e9:.0f} GB/s")
    for name in args.shapes:
        for weight_format in RUNS[name]:
            time_shape(name, weight_format, bandwidth, args.profile)
            gc.collect()
        if not args.no_peer and SHAPES[name]["model_type"] == "llama":
            from transformers import AutoConfig, AutoModelForCausalLM

            with torch.device("cuda"):
                peer = AutoModelForCausalLM.from_config(
                    AutoConfig.for_model(**SHAPES[name]), dtype=torch.bfloat16
                )
            seconds = time_transformers(peer.eval(), "cuda", static=True)
            print(f"{f'{name}, transformers':34}{seconds * 1e3:7.3f} ms", flush=True)
            del peer


def resident_bytes(field: str) -> int:
    """Not by getrusage, whose peak starts at that of the process that ran this one."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def on_cpu(args: argparse.Namespace) -> None:
    folder = find(args.model)
    idle = resident_bytes("VmRSS")
    config = read_config(folder)
    model = Model(config, read_weights(folder, config, "cpu", torch.bfloat16), args.weights)
    engine = cached_engine(model, 1)
    ours = time_ours(engine, "cpu")
    grown = resident_bytes("VmHWM") - idle
    needed = streamed_bytes(model) + sum(cache.nbytes for cache in itertools.chain(*engine.model.caches))
    print(f"{args.model} in {args.weights or 'bf16'} on {machine('cpu')}")
    print(f"eaves        {1 / ours:6.1f} tokens/s, {ours * 1e3:.1f} ms a step")
    print(
        f"8 tokens     {time_ours(cached_engine(model, 1, 8), 'cpu') * 1e3:6.1f} ms, with logits for the last"
    )
    print(f"batch of 8   {time_ours(cached_engine(model, 8), 'cpu') * 1e3:6.1f} ms a step")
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
    parser.add_argument("--weights", choices=FORMATS, help="CPU: quantise on loading")
    parser.add_argument("--no-peer", action="store_true", help="skip transformers, which compiles for minutes")
    parser.add_argument("--profile", action="store_true", help="GPU: print the time of each kernel of a step")
    args = parser.parse_args()
    (on_gpu if args.device == "cuda" else on_cpu)(args)


if __name__ == "__main__":
    main()
