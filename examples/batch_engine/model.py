"""The network from tokens to logits, and its paged cache."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

import eaves
from batch_engine.layers import Batch, Config, Layer, Spans, is_gemma, load_norm
from batch_engine.matrices import Linear, Loader
from model_folder import Weights, layer_types, layer_windows

PAGE = 64


class Rotation:
    """The frequencies of each kind of layer. Dynamic and longrope ones change as a text grows."""

    def __init__(self, config: Config, longest: int) -> None:
        by_type = config["model_type"] == "gemma3_text"
        self.kinds = [kind if by_type else None for kind in layer_types(config)]
        self.at = functools.lru_cache(1024)(
            lambda kind, length: eaves.RopeFrequencies.from_config(config, layer_type=kind, length=length)
        )
        self.stretches = any(self.identity(kind, 1) != self.identity(kind, longest) for kind in set(self.kinds))

    def identity(self, kind: str | None, length: int) -> tuple[bytes, float]:
        return self.at(kind, length).values.tobytes(), self.at(kind, length).amplitude

    def spans(self, lengths: Sequence[int]) -> list[Spans]:
        """For each layer. `lengths` has the length of the text that each token goes by."""
        found: dict[str | None, Spans] = {kind: [] for kind in self.kinds}
        for kind, spans in found.items():
            start = 0
            for _, group in itertools.groupby(lengths, functools.partial(self.identity, kind)):
                run = list(group)
                spans.append((slice(start, start + len(run)), self.at(kind, run[0])))
                start += len(run)
        return [found[kind] for kind in self.kinds]


class Model:
    def __init__(self, config: Config, weights: Weights, weight_format: str | None = None) -> None:
        load, self.config = Loader(weights, weight_format), config
        # The largest come first, while little else is in memory beside their copies in the files.
        name, tied = "model.embed_tokens", config.get("tie_word_embeddings")
        shared = tied and weight_format is None
        self.embedding = load.plain(name, None, None) if shared else load.table(name)
        vocabulary, hidden = self.embedding.shape
        head = name if tied else "lm_head"
        self.head = Linear([self.embedding]) if shared else load.linear({head: vocabulary}, hidden)
        self.norm = load_norm(config, load, "model.norm", hidden)
        self.layers = [
            Layer(config, load, f"model.layers.{i}", hidden) for i in range(config["num_hidden_layers"])
        ]
        self.embedding_scale = torch.tensor(hidden**0.5).to(weights.dtype).item() if is_gemma(config) else None
        self.softcap = config.get("final_logit_softcapping") if is_gemma(config) else None


class CachedModel:
    """A model with room for so many pages, in sequences of up to `longest` tokens."""

    def __init__(self, model: Model, pages: int, longest: int) -> None:
        self.model, self.device = model, model.embedding.device
        self.windows = layer_windows(model.config, longest)
        self.rotation = Rotation(model.config, longest)
        self.caches = []
        for layer in model.layers:
            # Within a page each head's tokens lie together, which the CPU reads faster.
            heads, head_dim = layer.attention.shapes[1]
            keys, values = model.embedding.new_zeros(2, pages, heads, PAGE, head_dim).transpose(2, 3)
            self.caches.append((keys, values))

    def logits(self, batch: Batch, spans: list[Spans]) -> Tensor:
        """Adds the batch to the cache, and gives float32 logits for its scored tokens."""
        model = self.model
        stream = eaves.take(model.embedding, batch.tokens)
        if model.embedding_scale is not None:
            eaves.copy(stream, alpha=model.embedding_scale, out=stream)
        # Each norm first adds the last update to the stream.
        update, residual = stream, None
        for layer, cache, window, turns in zip(model.layers, self.caches, self.windows, spans, strict=True):
            update = layer.attention(
                layer.before_attention(update, residual=residual), batch, cache, window, turns
            )
            residual = stream
            if layer.after_attention is not None:
                update = layer.after_attention(update)
            update = layer.mlp(layer.before_mlp(update, residual=residual), batch)
            if layer.after_mlp is not None:
                update = layer.after_mlp(update)
        x = model.norm(update, residual=residual)
        logits = model.head(x if batch.scored is None else eaves.take(x, batch.scored), torch.float32)
        return logits if model.softcap is None else eaves.copy(logits, softcap=model.softcap, out=logits)
