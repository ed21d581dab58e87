"""config.json, checked against the weights, and with what the model's class would fill in."""

from pathlib import Path
from typing import Any

from model_folder.files import JsonFile
from model_folder.weights import EMBEDDING, HEAD, WeightFiles

ARCHITECTURES = ("llama", "mistral", "ministral")
FULL, SLIDING = "full_attention", "sliding_attention"
PLAIN: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "per_layer_config": ({},),
    "configuration_files": (),
    "text_config": (),
}


def read_config(folder: Path) -> dict[str, Any]:
    file = JsonFile.read(folder / "config.json")
    if (model_type := file.fields.get("model_type")) not in ARCHITECTURES:
        raise ValueError(
            f"model_type {model_type!r} in {file.name} is not supported: only {', '.join(ARCHITECTURES)}"
        )
    file.allow_only(PLAIN)
    file.require("num_hidden_layers", "num_attention_heads", "rms_norm_eps")
    file.number("rms_norm_eps")
    layers, heads = file.count("num_hidden_layers"), file.count("num_attention_heads", 1)
    if not (head_dim := file.count("head_dim")):
        file.require("hidden_size")
        head_dim = file.count("hidden_size", heads) // heads

    weights = WeightFiles(folder, file)
    kv_heads = file.count("num_key_value_heads")
    if not kv_heads:  # Each class has its own default, and only the one that fits the weights will load.
        kv_heads = (
            weights.shape("model.layers.0.self_attn.k_proj", None, None)[0] // head_dim if layers else heads
        )
    check_shapes(weights, layers, heads * head_dim, kv_heads * head_dim)
    if layers and heads % kv_heads:
        raise ValueError(f"num_key_value_heads in {file.name} must divide the {heads} heads, got {kv_heads}")
    # transformers does not tie two weights that were both saved and differ.
    tied = bool(file.flag("tie_word_embeddings")) and weights.head_is_embedding()
    return file.fields | {"head_dim": head_dim, "num_key_value_heads": kv_heads, "tie_word_embeddings": tied}


def check_shapes(weights: WeightFiles, layers: int, queries: int, keys: int) -> None:
    """Before anything is allocated by the config's sizes."""
    vocabulary, hidden = weights.shape(EMBEDDING, None, None)
    weights.shape(HEAD, vocabulary, hidden)
    weights.shape("model.norm", hidden)
    for index in range(layers):
        layer = f"model.layers.{index}"
        for norm in "input_layernorm", "post_attention_layernorm":
            weights.shape(f"{layer}.{norm}", hidden)
        for part, shape, count in [
            ("q", (queries, hidden), "num_attention_heads"),
            ("k", (keys, hidden), "num_key_value_heads"),
            ("v", (keys, hidden), "num_key_value_heads"),
            ("o", (hidden, queries), "num_attention_heads"),
        ]:
            weights.shape(f"{layer}.self_attn.{part}_proj", *shape, by=f"{count}, hidden_size and head_dim")
        inner, _ = weights.shape(f"{layer}.mlp.gate_proj", None, hidden)
        weights.shape(f"{layer}.mlp.up_proj", inner, hidden)
        weights.shape(f"{layer}.mlp.down_proj", hidden, inner)


def layer_windows(config: dict[str, Any], length: int) -> list[int | None]:
    """How many tokens each layer attends to, or None for all, in sequences of up to `length`."""
    file, layers = JsonFile("config.json", config), config["num_hidden_layers"]
    types = file.get(
        "layer_types",
        f"a list of {layers}, each {FULL} or {SLIDING}",
        lambda it: isinstance(it, list) and len(it) == layers and all(kind in (FULL, SLIDING) for kind in it),
    )
    is_llama = config["model_type"] == "llama"
    window = file.count("sliding_window", 1) if is_llama or "sliding_window" in config else 4096
    windows = [window if kind == SLIDING else None for kind in types or [SLIDING] * layers]

    # transformers trims its cache by these fields even for a class whose mask knows nothing of them, so past
    # that size its text depends on whether there is a cache.
    trims = {"sliding_window": window} if is_llama and any(windows) else {}
    if not types and not window:
        trims["attention_chunk_size"] = file.count("attention_chunk_size", 1)
    for name, size in trims.items():
        if size and size < length:
            raise ValueError(f"{config['model_type']} with {name}={size} is not supported past {size} tokens")
    return windows
