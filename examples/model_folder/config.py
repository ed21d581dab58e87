"""config.json, with what the model's class would fill in and the sizes that the weights give."""

from pathlib import Path
from typing import Any

from model_folder.architectures import DEFAULTS, allowed_values, with_defaults
from model_folder.files import JsonFile
from model_folder.tensors import Tensors
from model_folder.weights import MARKS, Weights

POSITIVE = (
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "swiglu_alpha",
    "swiglu_limit",
)
MAY_BE_NULL = ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "tie_word_embeddings")


def read_config(folder: Path) -> dict[str, Any]:
    file = JsonFile.read(folder / "config.json")
    if (model_type := file.fields.get("model_type")) not in list(DEFAULTS):
        raise ValueError(
            f"model_type {model_type!r} in {file.name} is not supported: only {', '.join(DEFAULTS)}"
        )
    file = with_defaults(file.fields)
    file.allow_only(allowed_values(model_type))
    file.require("num_hidden_layers", "num_attention_heads", "rms_norm_eps")
    file.require(*(name for name in DEFAULTS[model_type] if name not in MAY_BE_NULL))
    for name in "rms_norm_eps", *POSITIVE:
        file.number(name)
    for name in POSITIVE:
        file.get(name, "positive", lambda it: it > 0)
    for name in "attention_bias", "norm_topk_prob":
        file.flag(name)
    file.count("num_experts_per_tok", 1)

    tensors = Tensors(folder, file)
    weights = Weights(tensors, file.mapping("quantization_config"))
    if weights.quantization is not None and not any(name.endswith(MARKS) for name in tensors):
        raise ValueError(f"quantization_config in {file.name} describes weights that the files do not hold")
    # transformers does not tie two weights that were both saved and differ.
    tied = bool(file.flag("tie_word_embeddings")) and tensors.head_is_embedding()
    return file.fields | attention_sizes(file, weights) | {"tie_word_embeddings": tied}


def attention_sizes(file: JsonFile, weights: Weights) -> dict[str, int]:
    """Each class has its own defaults, and only those that fit the weights will load."""
    layers, heads = file.count("num_hidden_layers"), file.count("num_attention_heads", 1)
    head_dim, kv_heads = file.count("head_dim"), file.count("num_key_value_heads")
    for index in range(layers):  # before anything is allocated by their number
        weights.find(f"model.layers.{index}.input_layernorm.weight")
    if not layers:
        return {}
    queries, keys = (
        weights.matrix(f"model.layers.0.self_attn.{part}_proj", None, None).shape[0] for part in "qk"
    )
    head_dim = head_dim or max(queries // heads, 1)
    kv_heads = kv_heads or max(keys // head_dim, 1)
    if heads * head_dim != queries or kv_heads * head_dim != keys or heads % kv_heads:
        raise ValueError(
            f"num_attention_heads ({heads}), num_key_value_heads ({kv_heads}) and head_dim ({head_dim}) in "
            f"{file.name} must fit the {queries} rows of q_proj and the {keys} of k_proj, in whole groups"
        )
    return {"head_dim": head_dim, "num_key_value_heads": kv_heads}
