"""What each class of transformers fills in, refuses and does with its windows."""

from typing import Any

from model_folder.files import JsonFile

FULL, SLIDING = "full_attention", "sliding_attention"

QWEN: dict[str, Any] = {"rms_norm_eps": 1e-6, "sliding_window": 4096, "max_window_layers": 28}
GEMMA: dict[str, Any] = {
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 4096},
    "ministral": {"sliding_window": 4096},
    "qwen2": QWEN,
    "qwen3": QWEN,
    "qwen3_moe": QWEN | {"num_experts_per_tok": 8},
    "gemma2": GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 6},
    "gpt_oss": {
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "attention_bias": True,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
}
"""By model_type: the fields that a config.json may leave out, apart from the sizes that the weights give."""


def allowed_values(model_type: str) -> dict[str, tuple[Any, ...]]:
    allowed: dict[str, tuple[Any, ...]] = {
        "is_causal": (True,),
        "per_layer_config": ({},),
        "configuration_files": (),
        "text_config": (),
    }
    if model_type.startswith("gemma"):
        activations = ("gelu_pytorch_tanh", "gelu_new", "gelu")
        return allowed | {"hidden_activation": activations, "use_bidirectional_attention": (False,)}
    if model_type in ("llama", "mistral", "ministral"):
        allowed |= {"attention_bias": (False,), "mlp_bias": (False,)}
    return allowed | {"hidden_act": ("silu", "swish")}


def with_defaults(config: dict[str, Any]) -> JsonFile:
    return JsonFile("config.json", DEFAULTS[config["model_type"]] | config)


def layer_types(config: dict[str, Any]) -> list[str]:
    file, model_type, layers = with_defaults(config), config["model_type"], config["num_hidden_layers"]
    given = file.get(
        "layer_types",
        f"a list of {layers}, each {FULL} or {SLIDING}",
        lambda it: isinstance(it, list) and len(it) == layers and all(kind in (FULL, SLIDING) for kind in it),
    )
    if given and model_type != "qwen3_moe":
        return list(given)
    if model_type in ("qwen2", "qwen3"):
        file.require("max_window_layers")
        return [FULL if index < file.count("max_window_layers") else SLIDING for index in range(layers)]
    if model_type in ("gemma2", "gemma3_text", "gpt_oss"):
        period = (file.count("sliding_window_pattern", 1) or 6) if model_type == "gemma3_text" else 2
        return [SLIDING if (index + 1) % period else FULL for index in range(layers)]
    return [SLIDING] * layers


def layer_windows(config: dict[str, Any], length: int) -> list[int | None]:
    """How many tokens each layer attends to, or None for all, in sequences of up to `length`."""
    file, model_type = with_defaults(config), config["model_type"]
    slides = not model_type.startswith("qwen") or file.flag("use_sliding_window")
    window = file.count("sliding_window", 1) if slides else None
    windows = [window if kind == SLIDING else None for kind in layer_types(config)]

    # transformers trims its cache by these fields even for a class whose mask knows nothing of them, so past
    # that size its text depends on whether there is a cache.
    trims = {"sliding_window": window} if model_type == "llama" and any(windows) else {}
    if not config.get("layer_types") and not window:
        trims["attention_chunk_size"] = file.count("attention_chunk_size", 1)
    for name, size in trims.items():
        if size and size < length:
            raise ValueError(f"{model_type} with {name}={size} is not supported past {size} tokens")
    return windows
