"""Reads rotary frequencies from a Hugging Face config, as the model's own class in transformers would."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eaves._config_fields import Fields, Values, as_values, bad_value, load, refusal, whole
from eaves._config_layers import SHARE, THETA
from eaves._config_models import (
    ANY,
    FAMILIES,
    OMITTED_WITHIN,
    ORIGINAL,
    REFUSED,
    TEXT_TYPES,
    UNEVEN_SECTIONS,
    Family,
)
from eaves._native import Frequencies

WIDEST = 1024
ROTARY_NAME = re.compile("rope(?!r)|rotary|theta|yarn|ntk", re.IGNORECASE)  # but not "property"

NO_EFFECT = {
    *("interleaved", "rope_interleave", "rope_interleaved"),  # which features form a pair
    *("no_rope_layer_interval", "no_rope_layers", "rotary", "use_mem_rope"),  # which layers rotate
    *("llama_4_scaling_beta", "max_position_embeddings", ORIGINAL),
    "ignore_keys_at_rope_validation",
}
"""Fields and options that leave the frequencies alone, wherever they were not asked for."""


def int32(name: str, value: int) -> int:
    if abs(value) >= 2**31:
        raise ValueError(f"RopeFrequencies: {name} must be a feature count, got {value}")
    return value


@dataclass
class Settings:
    """The fields that one layer sees, and its rotary options. For a field in both, the option wins."""

    family: Family
    model: Fields
    rope: Fields
    given_length: int | None

    @property
    def length(self) -> int:
        if self.given_length is None:
            raise refusal("length must be the sequence length, which this rope_type needs, got None")
        return whole("length", self.given_length)

    @property
    def theta(self) -> float:
        in_model = self.model.first(*self.family.theta)
        if self.rope.first(THETA) or not self.family.theta:
            return self.rope.positive(THETA)
        if self.family is ANY and not in_model and {"n_embd", "rotary_dim"} <= self.model.values.keys():
            return 10000.0  # GPT-J has no field for it
        return self.model.positive(*self.family.theta)

    @property
    def share(self) -> float:
        in_model = self.model.first(*self.family.share)
        fields, name = (self.rope, SHARE) if self.rope.first(SHARE) else (self.model, in_model)
        if name is None or (share := fields.number(name)) is None:
            return 1.0
        if not 0 <= share <= (WIDEST if self.family.two_axes else 1):
            raise bad_value(name, "from 0 to 1", share)
        return share

    def width(self, partial: bool = True) -> int:
        """R. Without `partial`, that is the whole head."""
        share = self.share if partial else 1.0
        if name := self.model.first(*self.family.width):
            names, share = [name], 1.0
        elif name := self.model.first(*self.family.head):
            names = [name]
        else:
            names = [self.model.need(*self.family.hidden), self.model.need(*self.family.heads)]
        head, *heads = (self.model.size(name) for name in names)
        width = int((head // heads[0] if heads else head) * share)
        if width % 2 or not 2 <= width <= WIDEST:
            source = " / ".join(f"{name} {self.model.size(name)}" for name in names)
            if share != 1:
                source += f" and {self.rope.first(SHARE) or self.model.first(*self.family.share)} {share:g}"
            raise refusal(f"rotary_dim must be even and from 2 to {WIDEST}, got {width} from {source}")
        return width

    @property
    def longest(self) -> int:
        return self.model.size(*self.family.longest)

    @property
    def original(self) -> int:
        """The length before scaling. This is the one field where the model's own value wins."""
        places = [self.rope] if self.family.by_layer else [self.model, self.rope]
        return next((fields.size(ORIGINAL) for fields in places if fields.first(ORIGINAL)), 0) or self.longest

    @property
    def factor(self) -> float:
        return self.rope.positive("factor")

    @property
    def stretch(self) -> float:
        return self.factor if self.rope.first("factor") else self.longest / self.original


def default(s: Settings) -> Frequencies:
    return Frequencies(s.width(s.family.partial or bool(s.family.width)), s.theta)


def dynamic(s: Settings) -> Frequencies:
    return Frequencies.dynamic(s.width(), s.theta, s.factor, s.longest, s.length)


def ntk_alpha(s: Settings) -> Frequencies:
    """Hunyuan's dynamic kind: with `alpha` the base grows once and for all, and no other option counts."""
    if not s.rope.number("alpha"):
        return dynamic(s)
    s.rope.asked |= {"factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"}
    alpha, plain = s.rope.positive("alpha"), Frequencies(s.width(partial=False), s.theta).values()
    last = max(len(plain) - 1, 1)
    return Frequencies.from_values([value / alpha ** (pair / last) for pair, value in enumerate(plain)], 1)


def llama3(s: Settings) -> Frequencies:
    bounds = s.rope.positive("low_freq_factor"), s.rope.positive("high_freq_factor")
    return Frequencies.llama3(s.width(), s.theta, s.factor, *bounds, s.original)


def yarn(s: Settings) -> Frequencies:
    option = s.rope.number
    betas = option("beta_fast") or 32.0, option("beta_slow") or 1.0
    amplitude, mscales = option("attention_factor"), (option("mscale") or 0.0, option("mscale_all_dim") or 0.0)
    # transformers does not look for `truncate` among the options of a layer type.
    truncate = s.family.by_layer or "truncate" not in s.rope.values or s.rope.flag("truncate")
    return Frequencies.yarn(s.width(), s.theta, s.stretch, s.original, *betas, truncate, amplitude, *mscales)


def longrope(s: Settings) -> Frequencies:
    factors = s.rope.numbers("short_factor"), s.rope.numbers("long_factor")
    amplitude = s.rope.number("attention_factor")
    return Frequencies.longrope(s.width(), s.theta, *factors, s.stretch, s.original, amplitude, s.length)


def proportional(s: Settings) -> Frequencies:
    factor = s.factor if s.rope.first("factor") else 1.0
    return Frequencies.proportional(s.width(partial=False), s.theta, s.share, factor)


KINDS: dict[str, Callable[[Settings], Frequencies]] = {
    "default": default,
    "linear": lambda s: Frequencies.linear(s.width(), s.theta, s.factor),
    "dynamic": dynamic,
    "llama3": llama3,
    "yarn": yarn,
    "longrope": longrope,
    "proportional": proportional,
}


def sections(s: Settings, pairs: int, required: bool) -> tuple[list[int], bool] | None:
    """How many pairs follow each position, and whether they are interleaved."""
    implied = s.family.sections
    if given := required or s.rope.first("mrope_section"):
        counts = [whole("mrope_section", count, least=0) for count in s.rope.numbers("mrope_section")]
    elif implied:
        counts = list(implied)
    else:
        return None
    if len(counts) == 3 and s.family.interleaved and sum(counts) != pairs:  # Time takes the pairs left over.
        height, width = (len(range(axis, min(3 * counts[axis], pairs), 3)) for axis in (1, 2))
        counts = [pairs - height - width, height, width]
    if len(counts) == 3 and sum(counts) == pairs:
        return counts, s.family.interleaved if implied else s.rope.flag("mrope_interleaved")
    if given:
        raise bad_value("mrope_section", f"three pair counts that sum to {pairs}", counts)
    return None


def layer_frequencies(s: Settings) -> Frequencies:
    written = s.rope.text("rope_type") or s.rope.text("type") or "default"
    kind = ({"mrope": "default", "su": "longrope"} | s.family.kinds).get(written, written)
    if s.family is ANY and kind == "yarn" and s.rope.first("long_factor"):  # as Phi-3 first spelled it
        kind = "longrope"
    known = KINDS | {"ntk_alpha": ntk_alpha} if kind != written else KINDS
    if kind not in known:
        raise bad_value("rope_type", f"one of {', '.join(KINDS)}", written)
    result = known[kind](s)
    if s.family.mscales and kind != "default" and s.rope.first("short_mscale", "long_mscale"):
        amplitude = s.rope.positive("long_mscale" if s.length > s.original else "short_mscale")
        result = Frequencies.from_values(result.values(), amplitude)
    if found := sections(s, len(result.values()), required=written == "mrope"):
        result = result.with_sections(*found)
    return result


def unheeded(s: Settings, result: Frequencies) -> list[str]:
    """The rotary fields and options that nothing asked for, but for those that say what the result does."""
    kind = s.rope.text("rope_type")
    redundant = {
        **dict.fromkeys([THETA, "rotary_emb_base"], (s.theta,)),
        **dict.fromkeys(["rotary_dim", "qk_rope_head_dim"], (2 * len(result.values()),)),
        **dict.fromkeys([SHARE, "rotary_pct"], (s.share if s.family.partial else 1,)),
        "factor": (1,),
        "truncate": (True,),
        "mrope_interleaved": (result.sections_interleaved(),),
        "rope_parameters": (s.model.values.get("rope_scaling"), s.family.implied.get("rope_parameters")),
        "type": (kind, "mrope", *(("su", "yarn") if kind == "longrope" else ())),
    }
    fields = {name: value for name, value in s.model.unasked().items() if ROTARY_NAME.search(str(name))}
    return [*s.model.overruled] + [
        str(name)
        for name, value in [*fields.items(), *s.rope.unasked().items()]
        if name not in NO_EFFECT
        and not (name in s.family.implied and value == s.family.implied[name])
        and not any(value == usual for usual in redundant.get(name, ()))
    ]


def text_model(config: Values) -> tuple[str, Values]:
    """The type and the fields of the language model, which a multimodal config holds within it."""
    model_type = Fields(config).text("model_type")
    for _ in range(4):
        if config.get("text_config") is None:
            return model_type, config
        if (inner := as_values(config["text_config"])) is None:
            break
        fixed = TEXT_TYPES.get(model_type, f"{model_type}_text")
        said = Fields(inner).text("model_type")
        # With no name for the inner class, the outer one's stands in, and is not among those listed.
        model_type = fixed if fixed in FAMILIES | REFUSED else said or (model_type and fixed)
        config = OMITTED_WITHIN.get(model_type, {}) | inner
    raise bad_value("text_config", "a config of the language model", config["text_config"])


def layer_fields(family: Family, model: Fields, label: str | None) -> list[Fields]:
    """The model's fields as the layers of one type see them; as all the layers do, for no label."""
    changes: list[Values] = [{}]
    if "per_layer_config" in model.values:
        entries, types = Fields(model.mapping("per_layer_config")), model.texts("layer_types")
        by_index = {str(index).lstrip("0"): entries.mapping(index) for index in entries.values}
        chosen = [index for index, name in enumerate(types) if label not in types or label == name]
        if label in types or not label:
            changes = [by_index.get(str(index).lstrip("0"), {}) for index in chosen]
        if not types:
            changes = [{}, *by_index.values()]
    elif family.own_head and model.first(family.own_head[1]):
        owner, name = family.own_head
        own = {family.head[0]: model.size(name)}
        changes = [own] if label == owner else [{}] if label else [{}, own]
    distinct = {repr(change): change for change in changes}.values()
    return [Fields(model.values | change) for change in distinct]


def summary(result: Frequencies) -> tuple[Any, ...]:
    return tuple(result.values()), result.amplitude(), repr(result.sections()), result.sections_interleaved()


def frequencies(config: Any, layer_type: str | None, length: int | None) -> tuple[Frequencies, list[str]]:
    """The frequencies, and what the caller is to be warned of."""
    if not isinstance(layer_type, str | None):
        raise bad_value("layer_type", "a string", layer_type)
    outer = load(config)
    model_type, given = text_model(outer)
    if model_type in REFUSED:
        raise refusal(f"model_type {model_type!r} is not supported, as it {REFUSED[model_type]}")
    family = FAMILIES.get(model_type, ANY)
    if given.get("rope_parameters") is None:
        given.pop("rope_parameters", None)
    model = Fields(family.implied | given)

    layers = family.layers(model)
    rotating = [label for label, options in layers.items() if options is not None]
    if not rotating or (layer_type in layers and layer_type not in rotating):
        raise refusal(f"layer_type must be one that rotates, of {sorted(rotating)}, got {layer_type!r}")
    settings = [
        Settings(family, fields, Fields(family.layers(fields).get(label) or {}), length)
        for label in ([layer_type] if layer_type in rotating else rotating)
        for fields in layer_fields(family, model, label or layer_type)
    ]
    if model_type in UNEVEN_SECTIONS and (name := settings[0].rope.first("mrope_section", "xdrope_section")):
        raise refusal(f"model_type {model_type!r} is not supported with {name}, which splits its pairs")
    results = [layer_frequencies(s) for s in settings]
    if len(set(map(summary, results))) > 1:
        labels = sorted(filter(None, layers)) or sorted(set(model.texts("layer_types")))
        if labels and layer_type not in labels:
            raise refusal(f"layer_type must be one of {labels}, got {layer_type!r}")
        name = "per_layer_config" if "per_layer_config" in model.values else "global_head_dim"
        raise refusal(f"{name} must agree for all layers that layer_types gives one type, and it does not")

    doubts = []
    if model_type and family is ANY:
        doubts.append(f"model_type {model_type!r} is not known, and its class may read the fields otherwise")
    if family.caveat:
        doubts.append(f"model_type {model_type!r} also {family.caveat}")
    # transformers leaves copies of these three beside a text_config.
    outside = outer.keys() - given.keys() - NO_EFFECT - {THETA, SHARE, "rope_parameters"}
    ignored = {str(name) for name in outside if ROTARY_NAME.search(str(name)) and outer[name] is not None}
    if names := sorted(ignored.union(*(unheeded(s, results[0]) for s in settings))):
        why = f"model_type {model_type!r} is not known to use" if model_type else "eaves does not know"
        doubts.append(f"ignored {', '.join(names)}, which {why}")
    return results[0], [f"RopeFrequencies.from_config: {doubt}" for doubt in doubts]
