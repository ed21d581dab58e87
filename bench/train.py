"""Times the forward and backward passes of a Llama with random weights: stock, patched, and its peers.

On a GPU it has the shape of Llama 3.2 1B, in bfloat16 on 8 x 1024 tokens. On the CPU it is small, in float32.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import eaves.transformers
from timing import default_device

WAYS = ("stock", "patched", "compiled", "liger")


def make_model(on_gpu: bool) -> torch.nn.Module:
    width = 2048 if on_gpu else 512
    config = LlamaConfig(
        vocab_size=128256 if on_gpu else 49152,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=16 if on_gpu else 2,
        num_attention_heads=width // 64,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32).train()


def report(way: str, steps: int, on_gpu: bool) -> str:
    with torch.device("cuda" if on_gpu else "cpu"):
        model = make_model(on_gpu)
        tokens = torch.randint(49152, (8 if on_gpu else 1, 1024))
    if way == "patched":
        eaves.transformers.patch(model)
    if way == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    forward = torch.compile(model) if way == "compiled" else model
    seconds = []
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(steps):
        model.zero_grad()
        start = time.perf_counter()
        loss = forward(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        value = loss.item()  # this waits for the GPU
        seconds.append(time.perf_counter() - start)
    peak = f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if on_gpu else ""
    return f"{way}: {statistics.median(seconds[1:]) * 1e3:.1f} ms a step{peak}, loss {value:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS[:3])
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--steps", type=int, default=8, help="the first is not counted")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    for way in sorted(args.ways, key=WAYS.index):  # Liger comes last, as it changes transformers' own modules
        print(report(way, args.steps, args.device == "cuda"), flush=True)


if __name__ == "__main__":
    main()
