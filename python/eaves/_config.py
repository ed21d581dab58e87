"""Reads rotary frequencies from a Hugging Face config, in the many ways that publishers spell them."""

import json
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eaves._native import Frequencies

Fields = dict[str, Any]

FULL, SLIDING = "full_attention", "sliding_attention"

# What these architectures fix in their code, and so their published configs leave out.
IMPLIED: dict[str, Fields] = {
    "gemma3_text": {"head_dim": 256, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
}


def refusal(problem: str) -> ValueError:
    return ValueError(f"RopeFrequencies.from_config: {problem}")


def int32(name: str, value: int) -> int:
    if abs(value) >= 2**31:
        raise ValueError(f"RopeFrequencies: {name} must be a feature count, got {value}")
    return value


def without_nulls(fields: Mapping[str, Any]) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


@dataclass
class Settings:
    """A model's own fields, and the rotary options of one of its layer types."""

    model: Fields
    rope: Fields
    length: int | None

    def find(self, *names: str) -> float | None:
        """The first of these numbers that is set. The rotary options beat the model's fields."""
        for fields in (self.rope, self.model):
            for name in names:
                if name in fields:
                    if not isinstance(fields[name], numbers.Real):
                        raise refusal(f"{name} must be a number, got {fields[name]!r}")
                    return float(fields[name])
        return None

    def need(self, *names: str) -> float:
        value = self.find(*names)
        if value is None:
            raise refusal(f"config must have the field {' or '.join(names)}, got a config without it")
        return value

    def need_list(self, name: str) -> list[Any]:
        values = self.rope.get(name)
        if not isinstance(values, list | tuple) or not all(isinstance(v, numbers.Real) for v in values):
            raise refusal(f"{name} must be a list of numbers, got {values!r}")
        return list(values)

    def need_length(self, kind: str) -> int:
        if not isinstance(self.length, numbers.Integral):
            raise refusal(f"length must be the sequence length, which {kind} needs, got {self.length!r}")
        return int(self.length)

    @property
    def head_dim(self) -> int:
        size = self.find("qk_rope_head_dim", "head_dim")
        if size is None:
            heads = self.need("num_attention_heads", "n_head")
            if heads < 1:
                raise refusal(f"num_attention_heads must be at least 1, got {heads:g}")
            size = self.need("hidden_size", "n_embd") // heads
        return int32("head_dim", int(size))

    @property
    def partial(self) -> float:
        share = self.find("partial_rotary_factor", "rotary_pct")
        return 1.0 if share is None else share

    @property
    def width(self) -> int:
        given = self.find("rotary_dim")
        return int32("rotary_dim", int(self.head_dim * self.partial if given is None else given))

    @property
    def theta(self) -> float:
        if "n_embd" in self.model and "rotary_dim" in self.model:  # GPT-J has no field for it
            return self.find("rope_theta") or 10000.0
        return self.need("rope_theta", "rotary_emb_base")

    @property
    def longest(self) -> int:
        return int(self.need("max_position_embeddings"))

    @property
    def original(self) -> int:
        """The length before scaling. This is the one field where the model's own value wins."""
        name = "original_max_position_embeddings"
        return int(Settings(self.rope, self.model, None).find(name) or self.longest)

    @property
    def stretch(self) -> float:
        factor = self.find("factor")
        return self.longest / self.original if factor is None else factor


def yarn(s: Settings) -> Frequencies:
    betas = s.find("beta_fast") or 32.0, s.find("beta_slow") or 1.0
    amplitude, mscales = s.find("attention_factor"), (s.find("mscale") or 0.0, s.find("mscale_all_dim") or 0.0)
    truncate = bool(s.rope.get("truncate", True))
    return Frequencies.yarn(s.width, s.theta, s.stretch, s.original, *betas, truncate, amplitude, *mscales)


def longrope(s: Settings) -> Frequencies:
    factors = s.need_list("short_factor"), s.need_list("long_factor")
    amplitude, length = s.find("attention_factor"), s.need_length("longrope")
    return Frequencies.longrope(s.width, s.theta, *factors, s.stretch, s.original, amplitude, length)


KINDS: dict[str, Callable[[Settings], Frequencies]] = {
    "default": lambda s: Frequencies(s.width, s.theta),
    "linear": lambda s: Frequencies.linear(s.width, s.theta, s.need("factor")),
    "dynamic": lambda s: Frequencies.dynamic(
        s.width, s.theta, s.need("factor"), s.longest, s.need_length("dynamic")
    ),
    "llama3": lambda s: Frequencies.llama3(
        s.width, s.theta, s.need("factor"), s.need("low_freq_factor"), s.need("high_freq_factor"), s.original
    ),
    "yarn": yarn,
    "longrope": longrope,
    "proportional": lambda s: Frequencies.proportional(s.head_dim, s.theta, s.partial, s.find("factor") or 1.0),
}


def model_fields(config: Any) -> Fields:
    if isinstance(config, str | os.PathLike):
        path = Path(config)
        config = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    if not isinstance(config, Mapping):
        if not hasattr(config, "__dict__"):
            raise TypeError(
                "RopeFrequencies.from_config: config must be a dict, a path or a config object, "
                f"got {type(config).__name__}"
            )
        config = config.to_dict() if hasattr(config, "to_dict") else vars(config)
    fields = without_nulls(config)
    if "text_config" in fields:
        return model_fields(fields["text_config"])
    return IMPLIED.get(fields.get("model_type", ""), {}) | fields


def options_by_layer(model: Fields) -> dict[str, Fields]:
    """The rotary options of each layer type; of just one, if the config tells none apart."""
    options = model.get("rope_scaling") or model.get("rope_parameters") or {}
    if not isinstance(options, Mapping):
        raise refusal(f"rope_scaling or rope_parameters must be a dictionary, got {options!r}")
    layers = {name: without_nulls(value) for name, value in options.items() if isinstance(value, Mapping)}
    if not layers:
        layers[FULL] = without_nulls(options)
        if "rope_local_base_freq" in model:
            layers[SLIDING] = {}
    if SLIDING in layers and "rope_local_base_freq" in model:
        layers[SLIDING].setdefault("rope_theta", model["rope_local_base_freq"])
    if FULL in layers and "global_head_dim" in model:
        layers[FULL].setdefault("head_dim", model["global_head_dim"])
    return layers


def layer_options(model: Fields, layer_type: str | None) -> Fields:
    layers = options_by_layer(model)
    first = next(iter(layers.values()))
    if all(options == first for options in layers.values()):
        return first
    if layer_type not in layers:
        raise refusal(f"layer_type must be one of {sorted(layers)}, got {layer_type!r}")
    return layers[layer_type]


def frequencies(config: Any, layer_type: str | None, length: int | None) -> Frequencies:
    model = model_fields(config)
    settings = Settings(model, rope := layer_options(model, layer_type), length)
    written = rope.get("rope_type") or rope.get("type") or "default"
    is_phi3 = model.get("model_type") == "phi3" or "long_factor" in rope
    kind = {"mrope": "default", "su": "longrope", "yarn": "longrope" if is_phi3 else "yarn"}.get(
        written, written
    )
    if kind not in KINDS:
        raise refusal(f"rope_type must be one of {', '.join(KINDS)}, got {written!r}")
    result = KINDS[kind](settings)
    if written != "mrope" and "mrope_section" not in rope:
        return result
    sections = [int32("mrope_section", int(count)) for count in settings.need_list("mrope_section")]
    if len(sections) != 3:
        raise refusal(f"mrope_section must be three pair counts, got {sections}")
    return result.with_sections(sections, bool(rope.get("mrope_interleaved")))
