"""RopeFrequencies.from_config on each config class of transformers, against its own rotary module."""

import copy
import re
import warnings
from collections import Counter

import pytest
import transformers

from eaves import RopeFrequencies
from eaves._config_models import FAMILIES, REFUSED
from rotary_modules import matches, rotary_class, rotations

ORIGINAL = "original_max_position_embeddings"
ROTARY_FIELD = re.compile("rope_|rotary")
OMITTED = re.compile("rope|rotary|per_layer_config|^(attention_|global_)?head_dim|kv_channels|original_max")
YARN = {"rope_type": "yarn", "factor": 8.0, ORIGINAL: 512}
SURVEYED = "5.27"
"""The release that eaves' table follows. How a class reads an unusual file changes from one to the next."""


def default_configs():
    for name in transformers.CONFIG_MAPPING:
        try:
            config = transformers.CONFIG_MAPPING[name]()
        except Exception:  # it has no defaults, or needs another package
            continue
        text = getattr(config, "text_config", None) or config
        if any(ROTARY_FIELD.search(field) for field in text.to_dict()):
            yield name, config, text


@pytest.fixture(scope="module")
def configs():
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "huggingface_hub.constants.HF_HUB_OFFLINE", True
        )  # Some defaults name a model on the hub.
        found = list(default_configs())
    yield found
    transformers.logging.set_verbosity(verbosity)


def expected(config, length=1):
    try:
        return rotations(config, length)
    except Exception:  # no rotary module, or none that can run this config
        return {}


def outcome(source, layer_type, theirs, length=1):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            ours = RopeFrequencies.from_config(source, layer_type=layer_type, length=length)
        except ValueError:
            return "refused"
    said = " ".join(str(warning.message) for warning in caught)
    if "is not known, and" in said:
        return "unlisted"
    return "right" if matches(ours, theirs) else "disputed" if "ignored head_dim" in said else "wrong"


def must_be_read(text, theirs):
    """All but the few defaults whose rotary width is odd."""
    fields = text.to_dict()
    if text.model_type not in FAMILIES or fields.get("head_dim") or "hidden_size" not in fields:
        return text.model_type in FAMILIES
    share = (fields.get("rope_parameters") or {}).get("partial_rotary_factor", 1)
    return int(text.hidden_size // text.num_attention_heads * share) != 2 * len(theirs.values) - 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_default_config(configs, tmp_path):
    faults, counts = [], Counter()
    for name, config, text in configs:
        config.to_json_file(tmp_path / "config.json")
        for layer_type, theirs in expected(text).items():
            for form, source in ("object", config), ("dict", config.to_dict()), ("folder", tmp_path):
                result = outcome(source, layer_type, theirs)
                counts[result] += 1
                if result == "wrong" or (result != "right" and must_be_read(text, theirs)):
                    faults.append((name, layer_type, form, result))
    assert faults == []
    assert counts["right"] > 3 * 200


def files_like(fields):
    """Configs as people write them: with the old names, and without what has a default."""
    bare = {name: value for name, value in fields.items() if not OMITTED.search(name)}
    bare |= {
        name: size for name, size in [("hidden_size", 3840), ("num_attention_heads", 24)] if name in fields
    }
    old = bare | {"rope_theta": 31000.0}
    yield "no rotary fields", bare
    yield "rope_theta", old
    yield "head_dim", old | {"head_dim": 96}
    yield "partial_rotary_factor", old | {"partial_rotary_factor": 0.75}
    yield "yarn", old | {"rope_scaling": YARN}
    yield "partial yarn", old | {"rope_scaling": YARN, "partial_rotary_factor": 0.75, ORIGINAL: 256}
    yield "type", old | {"rope_scaling": {"type": "linear", "factor": 2.0}}
    yield "dynamic", old | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    yield "rope_parameters", bare | {"rope_parameters": {"rope_type": "default", "rope_theta": 31000.0}}
    labels = [
        label for label, entry in (fields.get("rope_parameters") or {}).items() if isinstance(entry, dict)
    ]
    for options in [{"rope_type": "default"}, YARN | {"truncate": False}] if labels else []:
        by_layer = {"rope_parameters": {label: dict(options) for label in labels}}
        yield (
            f"{options['rope_type']} by layer",
            old | {"partial_rotary_factor": 0.75, ORIGINAL: 256} | by_layer,
        )


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.skipif(
    not transformers.__version__.startswith(f"{SURVEYED}."), reason=f"needs transformers {SURVEYED}"
)
def test_every_class_on_old_and_sparse_files(configs):
    faults, counts, length = [], Counter(), 2**21
    for name, config, text in configs:
        # With other options than its own, mistral4's rotary module no longer fits its attention.
        for change, file in files_like(config.to_dict()) if text is config and name != "mistral4" else []:
            try:
                loaded = type(config)(**copy.deepcopy(file))
            except Exception:  # transformers refuses it
                continue
            for layer_type, theirs in expected(loaded, length).items():
                counts[result := outcome(file, layer_type, theirs, length)] += 1
                if result == "wrong":
                    faults.append((name, layer_type, change))
    assert faults == []
    assert counts["right"] > 1500


@pytest.mark.skipif(
    not transformers.__version__.startswith(f"{SURVEYED}."), reason=f"needs transformers {SURVEYED}"
)
def test_the_table_is_complete(configs):
    rotating = {text.model_type for _, _, text in configs if rotary_class(type(text))}
    assert rotating - FAMILIES.keys() - REFUSED.keys() == {"blt"}  # which only holds its parts' configs
    assert [name for name in FAMILIES | REFUSED if name not in transformers.CONFIG_MAPPING] == []
