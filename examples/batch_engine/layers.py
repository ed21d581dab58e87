"""The parts of a decoder layer. Each reads its own weights, and knows how the architectures differ in it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import eaves
from batch_engine.matrices import Linear, Loader, every_other_row, stacked
from model_folder import Matrix

Config = dict[str, Any]
Spans = list[tuple[slice, eaves.RopeFrequencies]]
"""A batch's tokens, in runs that turn at the same frequencies."""


@dataclass
class Batch:
    """The new tokens of some sequences, one sequence after another, and where each goes in the cache."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    lengths: Tensor
    page_table: Tensor
    query_offsets: Tensor | None
    """None where each sequence has one token."""
    scored: Tensor | None
    """The tokens whose logits are wanted, or None for all."""
    buffers: dict[object, tuple[Tensor, ...]] = field(default_factory=dict)

    def buffer(self, like: Tensor, *shapes: tuple[int, ...]) -> tuple[Tensor, ...]:
        """A matrix with a row for each token, then its parts side by side, each with rows of its own shape.

        Layers share it, since on the CPU making the views anew takes a tenth of a small model's step.
        """
        if shapes not in self.buffers:
            widths = list(map(math.prod, shapes))
            whole = like.new_empty(len(self.tokens), sum(widths))
            self.buffers[shapes] = (
                whole,
                *map(Tensor.unflatten, whole.split(widths, 1), [1] * len(shapes), shapes),
            )
        return self.buffers[shapes]


def is_gemma(config: Config) -> bool:
    return bool(config["model_type"].startswith("gemma"))


def load_norm(config: Config, load: Loader, name: str, size: int) -> Callable[..., Tensor]:
    weight, offset = load.weights.array(f"{name}.weight", size), 1.0 if is_gemma(config) else 0.0
    return functools.partial(eaves.rms_norm, weight=weight, eps=config["rms_norm_eps"], weight_offset=offset)


class Attention:
    def __init__(self, config: Config, load: Loader, name: str, hidden: int) -> None:
        kind, self.head_dim = config["model_type"], config["head_dim"]
        self.heads = [config["num_attention_heads"], *[config["num_key_value_heads"]] * 2]
        rows = {
            f"{name}.{part}_proj": heads * self.head_dim for part, heads in zip("qkv", self.heads, strict=True)
        }
        self.shapes = [(heads, self.head_dim) for heads in self.heads]
        biased = kind != "qwen2" and bool(config.get("attention_bias"))
        self.qkv = load.linear(rows, hidden, biased or kind == "qwen2")
        self.o = load.linear({f"{name}.o_proj": hidden}, self.heads[0] * self.head_dim, biased)
        normed = "qk" if kind in ("qwen3", "qwen3_moe", "gemma3_text") else ""
        self.norms = [load_norm(config, load, f"{name}.{part}_norm", self.head_dim) for part in normed]
        self.options: dict[str, Any] = {
            "scale": config["query_pre_attn_scalar"] ** -0.5 if is_gemma(config) else None,
            "softcap": config["attn_logit_softcapping"]
            if kind == "gemma2"
            else None,  # Gemma 3 ignores its own
            "sinks": load.weights.array(f"{name}.sinks", self.heads[0]) if kind == "gpt_oss" else None,
        }

    def __call__(
        self, x: Tensor, batch: Batch, cache: tuple[Tensor, Tensor], window: int | None, spans: Spans
    ) -> Tensor:
        packed, q, k, v = batch.buffer(x, *self.shapes)
        self.qkv(x, out=packed)
        for norm, heads in zip(self.norms, (q, k), strict=False):
            norm(heads, out=heads)
        for span, frequencies in spans:
            arrays = q, k, v, batch.positions, batch.slots
            queries, keys, values, positions, slots = arrays if len(spans) == 1 else (it[span] for it in arrays)
            eaves.rope_append(queries, keys, values, frequencies, positions, *cache, slots, out=queries)
        joined_heads, attended = batch.buffer(x, self.shapes[0])
        eaves.decode_attention(
            q,
            *cache,
            batch.lengths,
            page_table=batch.page_table,
            query_offsets=batch.query_offsets,
            window=window,
            out=(attended, None),
            **self.options,
        )
        return self.o(joined_heads)


def gate_of(config: Config) -> Callable[..., Tensor]:
    if is_gemma(config):
        return functools.partial(
            eaves.geglu, approximate="none" if config["hidden_activation"] == "gelu" else "tanh"
        )
    if config["model_type"] == "gpt_oss":
        return functools.partial(
            eaves.swiglu, slope=config["swiglu_alpha"], limit=config["swiglu_limit"], up_offset=1.0
        )
    return eaves.swiglu


class Mlp:
    def __init__(self, config: Config, load: Loader, name: str, hidden: int) -> None:
        gate = load.weights.matrix(f"{name}.gate_proj", None, hidden)
        self.inner = inner = gate.shape[0]
        self.gate_up = Linear(load.all_placed([gate, load.weights.matrix(f"{name}.up_proj", inner, hidden)]))
        self.down = load.linear({f"{name}.down_proj": hidden}, inner)
        self.gate = gate_of(config)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        packed, gate, up = batch.buffer(x, (self.inner,), (self.inner,))
        self.gate_up(x, out=packed)
        return self.down(self.gate(gate, up))


def qwen_experts(load: Loader, name: str, count: int, hidden: int) -> tuple[Linear, Linear]:
    """They are saved one by one, or already stacked."""
    weights = load.weights
    if f"{name}.gate_up_proj" in weights.tensors:
        read = weights.matrix if weights.is_quantized(f"{name}.gate_up_proj") else weights.saved
        down = read(f"{name}.down_proj", count, hidden, None)
        gate_up = read(f"{name}.gate_up_proj", count, 2 * down.shape[-1], hidden)
        return Linear([load.placed(gate_up)]), Linear([load.placed(down)])
    inner = weights.matrix(f"{name}.0.gate_proj", None, hidden).shape[0]

    def all_of(part: str, *shape: int) -> Matrix:
        return stacked([load.placed(weights.matrix(f"{name}.{i}.{part}", *shape)) for i in range(count)], name)

    gate, up = all_of("gate_proj", inner, hidden), all_of("up_proj", inner, hidden)
    return Linear([gate, up]), Linear([all_of("down_proj", hidden, inner)])


def gpt_oss_experts(load: Loader, name: str, count: int, hidden: int) -> tuple[Linear, Linear]:
    """They are MXFP4, or plain and saved transposed. The rows of gate and up alternate."""
    weights = load.weights

    def saved(part: str, rows: int, columns: int | None) -> Matrix:
        if f"{name}.{part}_blocks" in weights.tensors:
            return weights.matrix(f"{name}.{part}", count, rows, columns)
        return weights.saved(f"{name}.{part}", count, columns, rows).mT

    down = load.placed(saved("down_proj", hidden, None))
    rows = 2 * down.shape[-1]
    gate_up, bias = saved("gate_up_proj", rows, hidden), weights.array(f"{name}.gate_up_proj_bias", count, rows)
    halves = [load.placed(every_other_row(gate_up, first)) for first in (0, 1)]
    return (
        Linear(halves, eaves.concat([bias[:, 0::2], bias[:, 1::2]], -1)),
        Linear([down], weights.array(f"{name}.down_proj_bias", count, hidden)),
    )


class Experts:
    def __init__(self, config: Config, load: Loader, name: str, hidden: int) -> None:
        is_qwen = config["model_type"] == "qwen3_moe"
        self.router = load.plain(f"{name}.{'gate' if is_qwen else 'router'}", None, hidden)
        count, self.chosen = len(self.router), config["num_experts_per_tok"]
        if self.chosen > count:
            raise ValueError(f"num_experts_per_tok in config.json must be at most {count}, got {self.chosen}")
        self.bias = None if is_qwen else load.weights.array(f"{name}.router.bias", count)
        self.mix_sums_to_one = not is_qwen or config.get("norm_topk_prob")
        self.gate_up, self.down = (qwen_experts if is_qwen else gpt_oss_experts)(
            load, f"{name}.experts", count, hidden
        )
        self.gate = gate_of(config)

    def __call__(self, x: Tensor, _batch: Batch) -> Tensor:
        scores = eaves.linear(x, self.router, self.bias, dtype=torch.float32)
        if self.mix_sums_to_one:
            best, experts = eaves.top_k(scores, self.chosen)
            mix = eaves.softmax(best)
        else:
            mix, experts = eaves.top_k(eaves.softmax(scores), self.chosen)
        inner = self.gate(*self.gate_up.of_experts(x, experts).chunk(2, -1))
        return self.down.of_experts(inner, experts, mix)


class Layer:
    def __init__(self, config: Config, load: Loader, name: str, hidden: int) -> None:
        def norm(part: str) -> Callable[..., Tensor]:
            return load_norm(config, load, f"{name}.{part}_layernorm", hidden)

        kind, gemma = config["model_type"], is_gemma(config)
        sparse = kind == "gpt_oss" or (kind == "qwen3_moe" and not load.weights.has(f"{name}.mlp.gate_proj"))
        self.before_attention, self.before_mlp = (
            norm("input"),
            norm("pre_feedforward" if gemma else "post_attention"),
        )
        self.after_attention = norm("post_attention") if gemma else None
        self.after_mlp = norm("post_feedforward") if gemma else None
        self.attention = Attention(config, load, f"{name}.self_attn", hidden)
        self.mlp = (Experts if sparse else Mlp)(config, load, f"{name}.mlp", hidden)
