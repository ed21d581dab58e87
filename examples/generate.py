"""Streams greedy text from a Llama-family checkpoint, with eaves doing the arithmetic of each step.

python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The eaves of a house are"
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream
from torch import Tensor

import eaves

Weights = Callable[[str], Tensor]
"""Gives a new copy of a weight by its name, on the device and in the type to run with."""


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
    def __init__(self, weight: Weights, fp8: bool, cache_shape: tuple[int, ...]) -> None:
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
        self.eps, self.window = config["rms_norm_eps"], config.get("sliding_window")
        self.frequencies = eaves.RopeFrequencies.from_config(config, length=capacity)

        self.embedding, self.norm = weight("model.embed_tokens"), weight("model.norm")
        self.head = Linear([self.embedding if config.get("tie_word_embeddings") else weight("lm_head")], fp8)

        def layer(index: int) -> Layer:
            cache_shape = (1, capacity, kv_heads, self.head_dim)
            return Layer(lambda name: weight(f"model.layers.{index}.{name}"), fp8, cache_shape)

        self.layers = [layer(index) for index in range(config["num_hidden_layers"])]

        # All that changes between steps lives on the device, so that one captured graph serves every step.
        device = self.embedding.device
        self.token = torch.zeros(1, dtype=torch.int64, device=device)
        self.counters = torch.tensor([[0], [1]], device=device)  # the token's position, and the length with it
        self.logits = torch.empty(len(self.embedding), dtype=torch.float32, device=device)
        self.step: Callable[[], None] = self.launch
        if device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.launch()
            self.step = graph.replay

    def launch(self) -> None:
        position, length = self.counters
        stream = self.embedding.index_select(0, self.token)[0]
        update, residual = stream, None
        for layer in self.layers:
            x = eaves.rms_norm(update, layer.attention_norm, eps=self.eps, residual=residual)
            residual = stream
            q, k, v = layer.qkv(x).view(1, -1, self.head_dim).split_with_sizes(self.heads, 1)
            eaves.rope_append(q, k, v, self.frequencies, position, *layer.caches, position, out=q)
            attended, _ = eaves.decode_attention(q, *layer.caches, length, window=self.window)
            x = eaves.rms_norm(layer.o(attended.view(-1)), layer.mlp_norm, eps=self.eps, residual=residual)
            gate, up = layer.gate_up(x).chunk(2)
            update = layer.down(eaves.swiglu(gate, up, out=gate))
        self.head(eaves.rms_norm(update, self.norm, eps=self.eps, residual=residual), out=self.logits)
        torch.argmax(self.logits, 0, keepdim=True, out=self.token)
        self.counters += 1

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        for token in prompt:
            self.token.fill_(token)
            self.step()
        for done in range(count):
            if done:
                self.step()
            yield int(self.token)


def find(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(
        snapshot_download(model, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors"])
    )


def read_config(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") not in ("llama", "mistral"):
        raise ValueError(
            f"the architecture {config.get('model_type')!r} is not supported: only llama and mistral"
        )
    plain = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "quantization_config": None}
    for name, value in plain.items():
        if config.get(name, value) != value:
            raise ValueError(f"{config['model_type']} with {name}={config[name]!r} is not supported")
    return config


def read_weights(folder: Path, device: str, dtype: torch.dtype) -> Weights:
    paths = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            paths.update(dict.fromkeys(file.keys(), path))

    def weight(name: str) -> Tensor:
        if f"{name}.weight" not in paths:
            raise ValueError(f"no safetensors file in {folder} holds {name}.weight")
        # Mapping the file anew for each weight keeps the pages already copied from staying resident.
        with safe_open(paths[f"{name}.weight"], "pt") as file:
            return file.get_tensor(f"{name}.weight").to(device, dtype, copy=True)

    return weight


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
        folder = find(args.model)
        config = read_config(folder)
        tokenizer = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes())
        prompt = tokenizer.encode(args.prompt).ids
        if not prompt or args.tokens < 1:
            raise ValueError("the prompt must not be empty, and --tokens must be at least 1")
        weights = read_weights(folder, args.device, getattr(torch, args.dtype))
        model = Llama(config, weights, len(prompt) + args.tokens, args.fp8)
    except (OSError, ValueError) as error:
        sys.exit(f"{args.model}: {error}")

    ends = config.get("eos_token_id")
    text, times = DecodeStream(prompt, skip_special_tokens=True), []
    print(args.prompt, end="", flush=True)
    for token in model.generate(prompt, args.tokens):
        times.append(time.perf_counter())
        if token in (ends if isinstance(ends, list) else [ends]):
            break
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()
    if len(times) > 1:
        print(f"{len(times)} tokens, {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s", file=sys.stderr)


if __name__ == "__main__":
    main()
