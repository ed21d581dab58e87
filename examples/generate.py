"""Streams greedy text from a Llama-family checkpoint, with eaves doing the arithmetic of each step.

python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The eaves of a house are"
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import eaves
from model_folder import (
    Rules,
    Weights,
    find,
    layer_windows,
    read_config,
    read_rules,
    read_tokenizer,
    read_weights,
    stream_text,
)


class Linear:
    """Matrices that read the same vector, stacked so that one launch streams them all."""

    def __init__(self, matrices: Sequence[Tensor], fp8: bool) -> None:
        self.matrix = eaves.concat(matrices) if len(matrices) > 1 else matrices[0]
        self.row_scale: Tensor | None = None
        if fp8:
            largest = torch.linalg.vector_norm(self.matrix, torch.inf, dim=1).float().clamp(min=1e-30)
            self.row_scale = largest / torch.finfo(torch.float8_e4m3fn).max
            exact, self.matrix = self.matrix, torch.empty_like(self.matrix, dtype=torch.float8_e4m3fn)
            for start in range(0, len(exact), 1024):  # a few rows at a time, to keep the float32 copy small
                rows = slice(start, start + 1024)
                eaves.copy(exact[rows] / self.row_scale[rows, None], out=self.matrix[rows])

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return eaves.gemv(self.matrix, x, row_scale=self.row_scale, out=out)


class Layer:
    def __init__(self, weight: Weights, fp8: bool, cache_shape: tuple[int, ...], window: int | None) -> None:
        self.window = window
        self.attention_norm, self.mlp_norm = weight("input_layernorm"), weight("post_attention_layernorm")
        self.qkv = Linear([weight(f"self_attn.{part}_proj") for part in "qkv"], fp8)
        self.o = Linear([weight("self_attn.o_proj")], fp8)
        self.gate_up = Linear([weight("mlp.gate_proj"), weight("mlp.up_proj")], fp8)
        self.down = Linear([weight("mlp.down_proj")], fp8)
        self.caches = self.mlp_norm.new_zeros(cache_shape), self.mlp_norm.new_zeros(cache_shape)


class Llama:
    """One sequence of up to `capacity` tokens. Each `step()` reads `token`, and leaves the next one there."""

    def __init__(self, config: dict[str, Any], weight: Weights, capacity: int, fp8: bool = False) -> None:
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        self.heads = [heads, kv_heads, kv_heads]
        self.head_dim = config.get("head_dim") or config["hidden_size"] // heads
        self.config, self.eps = config, config["rms_norm_eps"]
        windows = layer_windows(config, capacity - 1)
        self.frequencies, last = self.frequencies_at(1), self.frequencies_at(capacity)
        self.stretches = self.frequencies.values.tolist() != last.values.tolist()
        self.tokens: list[int] = []

        self.embedding, self.norm = weight("model.embed_tokens"), weight("model.norm")
        self.head = Linear([self.embedding if config.get("tie_word_embeddings") else weight("lm_head")], fp8)

        def layer(index: int) -> Layer:
            cache_shape = (1, capacity, kv_heads, self.head_dim)
            return Layer(lambda name: weight(f"model.layers.{index}.{name}"), fp8, cache_shape, windows[index])

        self.layers = [layer(index) for index in range(config["num_hidden_layers"])]

        # All that changes between steps lives on the device, so that one captured graph serves every step.
        device = self.embedding.device
        self.token = torch.zeros(1, dtype=torch.int64, device=device)
        self.counters = torch.tensor([[0], [1]], device=device)  # the token's position, and the length with it
        self.logits = torch.empty(len(self.embedding), dtype=torch.float32, device=device)
        self.step: Callable[[], None] = self.launch
        if device.type == "cuda" and not self.stretches:  # A graph would keep the first frequencies.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.launch()
            self.step = graph.replay

    def frequencies_at(self, length: int) -> eaves.RopeFrequencies:
        return eaves.RopeFrequencies.from_config(self.config, length=length)

    def launch(self) -> None:
        position, length = self.counters
        stream = self.embedding.index_select(0, self.token)[0]
        update, residual = stream, None
        for layer in self.layers:
            x = eaves.rms_norm(update, layer.attention_norm, eps=self.eps, residual=residual)
            residual = stream
            q, k, v = layer.qkv(x).view(1, -1, self.head_dim).split_with_sizes(self.heads, 1)
            eaves.rope_append(q, k, v, self.frequencies, position, *layer.caches, position, out=q)
            attended, _ = eaves.decode_attention(q, *layer.caches, length, window=layer.window)
            x = eaves.rms_norm(layer.o(attended.view(-1)), layer.mlp_norm, eps=self.eps, residual=residual)
            gate, up = layer.gate_up(x).chunk(2)
            update = layer.down(eaves.swiglu(gate, up, out=gate))
        self.head(eaves.rms_norm(update, self.norm, eps=self.eps, residual=residual), out=self.logits)
        torch.argmax(self.logits, 0, keepdim=True, out=self.token)
        self.counters += 1

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens
        # Dynamic and longrope go by the length so far. The keys in the cache stay as they are.
        if self.stretches:
            self.frequencies = self.frequencies_at(len(self.tokens))

    def generate(self, prompt: Sequence[int], count: int, rules: Rules | None = None) -> Iterator[int]:
        self.extend(prompt)
        for token in prompt:
            self.token.fill_(token)
            self.step()
        for done in range(count):
            if rules and rules.apply(self.logits, self.tokens, done):
                torch.argmax(self.logits, 0, keepdim=True, out=self.token)
            chosen = int(self.token)
            yield chosen
            if done + 1 < count:
                self.extend([chosen])
                self.step()


def until_end(tokens: Iterator[int], rules: Rules, times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        if token in rules.ends:
            return
        yield token


def run(args: argparse.Namespace) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and PyTorch finds none")
    folder = find(args.model)
    config, rules, tokenizer = read_config(folder), read_rules(folder), read_tokenizer(folder)
    args.prompt.encode()  # names the bytes of an argument that is not text
    prompt = tokenizer.encode(args.prompt).ids
    if not prompt or not 1 <= args.tokens < 2**31:
        raise ValueError("the prompt must not be empty, and --tokens must be at least 1 and below 2^31")
    weights = read_weights(folder, args.device, getattr(torch, args.dtype))
    model = Llama(config, weights, len(prompt) + args.tokens, args.fp8)
    if max(prompt) >= len(model.embedding):
        raise ValueError(
            f"tokenizer.json gives token {max(prompt)}, past the vocab_size of {len(model.embedding)}"
        )

    times: list[float] = []
    tokens = until_end(model.generate(prompt, args.tokens, rules), rules, times)
    print(args.prompt, end="", flush=True)
    for piece in stream_text(tokenizer, prompt, tokens):
        print(piece, end="", flush=True)
    print()
    if len(times) > 1:
        print(f"{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--fp8", action="store_true", help="quantise the weights to fp8, with a scale per row")
    args = parser.parse_args()
    try:
        run(args)
    except (OSError, ValueError, RuntimeError) as error:  # PyTorch runs out of memory with the last
        sys.exit(f"{args.model}: {error}")


if __name__ == "__main__":
    main()
