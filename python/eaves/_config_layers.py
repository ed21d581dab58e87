"""The ways in which config classes share the rotary options out among layer types.

Each function takes a model's fields and gives `Layers`. Most are named for a model that needs them.
"""

from collections.abc import Mapping

from eaves._config_fields import Fields, Values, bad_value, refusal

Layers = dict[str, Values | None]
"""The rotary options of each layer type, or None for one that does not rotate."""

EVERY, FULL, SLIDING = "", "full_attention", "sliding_attention"
USUAL_LABELS = {FULL, SLIDING, "hybrid", "hybrid_sliding", "main", "compress"}
THETA, SHARE = "rope_theta", "partial_rotary_factor"


def given_options(model: Fields) -> Values:
    return model.mapping("rope_scaling") or model.mapping("rope_parameters")


def by_label(model: Fields, options: Values) -> Layers:
    """The entries that are named for a layer type. Any other dictionary is just an option."""
    labels = USUAL_LABELS.union(model.texts("layer_types"))
    entries = Fields(options)
    layers: Layers = {
        label: None if options[label] is None else entries.mapping(label)
        for label in options
        if label in labels
    }
    if layers:
        overrule(model, entries.unasked())
    return layers


def overrule(model: Fields, options: Values) -> None:
    """For options that belong to no layer type, in a model that has them by layer type."""
    model.overruled |= {
        f"the option {name}" for name, value in options.items() if value not in ("default", None)
    }


def standard(model: Fields) -> Layers:
    options = given_options(model)
    return by_label(model, options) or {EVERY: options}


def esm(model: Fields) -> Layers:
    return {EVERY: {}}


def any_spelling(model: Fields) -> Layers:
    """For a config whose class is not known."""
    options = given_options(model)
    layers = standard(model)
    if options and all(isinstance(entry, Mapping) for entry in options.values()):
        layers = {label: dict(entry) for label, entry in options.items()}
    if model.first("rope_local_base_freq"):
        if EVERY in layers:
            layers = {FULL: options, SLIDING: {}}
        if (sliding := layers.get(SLIDING)) is not None:
            sliding.setdefault(THETA, model.positive("rope_local_base_freq"))
    return layers


def full_and_sliding(model: Fields, full_theta: str, sliding_theta: str, scaled: tuple[str, ...]) -> Layers:
    """Each has a field for its base, and `rope_scaling` is laid over the options of some."""
    parameters = model.mapping("rope_parameters")
    given = by_label(model, parameters)
    if not given:
        overrule(model, parameters)
    scaling = model.mapping("rope_scaling")
    if relabelled := by_label(model, scaling):
        given, scaling = relabelled, {}
    layers: Layers = {}
    for label, theta in (FULL, full_theta), (SLIDING, sliding_theta):
        options = (given.get(label) or {"rope_type": "default"}) | (scaling if label in scaled else {})
        model.asked.add(theta)
        layers[label] = options if options.get(THETA) is not None else options | {THETA: model.positive(theta)}
    return layers


def gemma3(model: Fields) -> Layers:
    return full_and_sliding(model, THETA, "rope_local_base_freq", scaled=(FULL,))


def modernbert(model: Fields) -> Layers:
    return full_and_sliding(model, "global_rope_theta", "local_rope_theta", scaled=(FULL, SLIDING))


def olmo3(model: Fields) -> Layers:
    # The field reaches the full layers alone: the sliding ones keep the class's default.
    model.values["sliding_base"] = 5e5
    layers = full_and_sliding(model, THETA, "sliding_base", scaled=(FULL,))
    if not model.mapping("rope_parameters") and model.number(THETA) != 5e5:
        model.overruled.add(f"{THETA} for {SLIDING}")
    return layers


def deepseek_v3(model: Fields) -> Layers:
    # Its rotary module would go by head_dim, and then not fit its attention.
    if model.get("head_dim") not in (None, model.get("qk_rope_head_dim")):
        model.overruled.add("head_dim")
    return standard(model)


def deepseek_v4(model: Fields) -> Layers:
    model.asked |= {"qk_rope_head_dim", "compress_rope_theta"}
    if not model.first(SHARE):
        given = model.first("qk_rope_head_dim")
        model.values[SHARE] = model.size(given) / model.size("head_dim") if given else 1 / 8
    if (options := (layers := standard(model)).get(EVERY)) is None:
        for entry in layers.values():  # Without it, the width would depend on the kind.
            Fields(entry or {}).need(SHARE)
        return layers
    if "yarn" in (options.get("rope_type"), options.get("type")):
        options.setdefault("attention_factor", 1.0)
    options.pop(SHARE, None)
    return {"main": {}, "compress": options | {THETA: model.positive("compress_rope_theta")}}


def dots3(model: Fields) -> Layers:
    model.asked |= {"swa_rope_theta", "swa_qk_rope_head_dim"}
    model.values.setdefault(
        "swa_qk_rope_head_dim", model.size("swa_head_dim") - model.size("swa_qk_nope_head_dim")
    )
    if options := given_options(model):
        return by_label(model, options) or {FULL: options, SLIDING: options}
    others = dict.fromkeys([FULL, *model.texts("layer_types")], options)
    return {**others, SLIDING: {THETA: model.positive("swa_rope_theta")}}


def ergo(model: Fields) -> Layers:
    options = given_options(model)
    return by_label(model, options) or {SLIDING: options, FULL: None}


def listed_by_layer(model: Fields, name: str) -> dict[str, float]:
    """The value of each layer type, from a list with one for each layer. Zeros are passed over."""
    values = model.numbers(name)
    found: dict[str, float] = {}
    for label, value in zip(model.texts("layer_types") or [EVERY] * len(values), values, strict=False):
        if value and found.setdefault(label, value) != value:
            raise refusal(f"{name} must be the same for all layers of one type, got {found[label]} and {value}")
    if not found:
        raise bad_value(name, "set for some layer", values)
    return found


def granite_swa(model: Fields) -> Layers:
    if not model.first("layer_rope_theta"):
        return standard(model)
    options, thetas = given_options(model), listed_by_layer(model, "layer_rope_theta")
    unrotated = dict.fromkeys(model.texts("layer_types"))
    return unrotated | {label: options | {THETA: theta} for label, theta in thetas.items()}


def molmo2(model: Fields) -> Layers:
    options = given_options(model)
    if not model.first("rope_scaling_layers"):
        return {EVERY: options}
    if len(set(model.numbers("rope_scaling_layers"))) == model.get("num_hidden_layers"):
        return {EVERY: options}
    return {"scaled": options, "unscaled": {THETA: options.get(THETA)}}


def step3(model: Fields) -> Layers:
    if layers := by_label(model, model.mapping("rope_parameters")):
        return layers
    usual: Values = {"rope_type": "default", THETA: model.get(THETA), SHARE: 1.0}
    plain = {label: dict(usual) for label in model.texts("layer_types") or [FULL]}
    for option, name in (THETA, THETA), (SHARE, "partial_rotary_factors"):
        if isinstance(model.get(name), list | tuple):
            for label, value in listed_by_layer(model, name).items():
                plain[label or FULL][option] = value
    if FULL in plain:
        plain[FULL] |= model.mapping("rope_scaling")
    return dict(plain)


def minimax_m2(model: Fields) -> Layers:
    if model.first(SHARE, "rotary_dim") == "rotary_dim":
        model.values[SHARE] = model.size("rotary_dim") / model.size("head_dim")
    return standard(model)


def zamba2(model: Fields) -> Layers:
    if not model.first("head_dim", "attention_head_dim"):  # Attention reads two streams side by side.
        model.values["head_dim"] = 2 * model.size("hidden_size") // model.size("num_attention_heads")
    return standard(model)


def gptj(model: Fields) -> Layers:
    return {EVERY: {THETA: 1e4}}


def bamba(model: Fields) -> Layers:
    return {EVERY: {SHARE: 0.5} | given_options(model)}


def with_shares(layers: Layers, shares: dict[str, float]) -> Layers:
    return {
        label: None if given is None else {SHARE: shares.get(label)} | given for label, given in layers.items()
    }


def mellum(model: Fields, share: float = 1.0) -> Layers:
    """The default kind takes no share from the model's own fields."""
    layers = standard(model)
    kinds = {label: Fields(options or {}).text("rope_type") for label, options in layers.items()}
    return with_shares(layers, {label: share for label, kind in kinds.items() if kind in ("", "default")})


def mimo(model: Fields) -> Layers:
    return mellum(model, share=0.334)


def cohere2_moe(model: Fields) -> Layers:
    return {EVERY: model.mapping("rope_parameters")}


def muse(model: Fields) -> Layers:
    model.asked.add("layer_rope_theta")  # It only tells which layers rotate.
    return standard(model)


def neomme(model: Fields) -> Layers:
    layers: Layers = {FULL: {}, SLIDING: {}}
    return with_shares(layers | by_label(model, given_options(model)), {FULL: 0.25, SLIDING: 1.0})


def ultrabert(model: Fields) -> Layers:
    if given_options(model):
        return standard(model)
    return {label: {THETA: theta} for label, theta in listed_by_layer(model, THETA).items()}
