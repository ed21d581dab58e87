"""RopeFrequencies.from_config against transformers, on configs spelled as their publishers spell them."""

import copy
import importlib
import json
import pickle

import numpy as np
import pytest
import torch

import eaves
from eaves import RopeFrequencies
from places import assert_close

WIDE = {"hidden_size": 4096, "num_attention_heads": 32, "max_position_embeddings": 131072}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
LLAMA = WIDE | {"model_type": "llama", "rope_theta": 500000.0}
PHI = {
    "model_type": "phi3",
    "hidden_size": 3072,
    "num_attention_heads": 32,
    "max_position_embeddings": 131072,
    ORIGINAL: 4096,
    "rope_theta": 10000.0,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": np.linspace(1, 2.84, 48).tolist(),
        "long_factor": np.linspace(1.08, 64.84, 48).tolist(),
    },
}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "qk_rope_head_dim": 64,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, ORIGINAL: 4096}
    | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
GPT_OSS = WIDE | {
    "model_type": "gpt_oss",
    "head_dim": 64,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096},
}
GEMMA = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "num_hidden_layers": 34,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    },
}
QWEN = WIDE | {
    "model_type": "qwen2",
    "rope_theta": 1e6,
    "rope_scaling": {"type": "yarn", "factor": 4.0, ORIGINAL: 32768},
}
QWEN_VL = QWEN | {"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}
NEOX = WIDE | {"model_type": "gpt_neox", "rotary_emb_base": 20000, "rotary_pct": 0.25}
GPT_J = {"model_type": "gptj", "n_embd": 4096, "n_head": 16, "rotary_dim": 64}

# A config, the prefix of transformers' rotary class for it, and our options.
MODELS = {
    "llama-3.1": (LLAMA | {"rope_scaling": LLAMA3}, "Llama", {}),
    "dynamic": (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "Llama", {"length": 200000}),
    "qwen-2.5": (QWEN, "Qwen2", {}),
    "phi-3.5-short": (PHI, "Phi3", {"length": 4096}),
    "phi-3.5-long": (PHI, "Phi3", {"length": 4097}),
    "deepseek-v3": (DEEPSEEK, "DeepseekV3", {}),
    "gpt-oss": (GPT_OSS, "GptOss", {}),
    "gpt-neox": (NEOX, "GPTNeoX", {}),
    "gemma-3-full": (GEMMA, "Gemma3", {"layer_type": "full_attention"}),
    "gemma-3-sliding": (GEMMA, "Gemma3", {"layer_type": "sliding_attention"}),
    "qwen2-vl": (QWEN_VL, "Qwen2VL", {}),
}


def their_config(published):
    from transformers import AutoConfig

    return AutoConfig.for_model(**copy.deepcopy(published))


def their_module(published):
    return importlib.import_module("transformers.models.{0}.modeling_{0}".format(published["model_type"]))


@pytest.mark.parametrize("name", MODELS)
def test_against_transformers(name):
    published, prefix, options = MODELS[name]
    config = their_config(published)
    rotary = getattr(their_module(published), f"{prefix}RotaryEmbedding")(config.get_text_config())
    if "length" in options:
        rotary(torch.zeros(1), torch.tensor([[options["length"] - 1]]))
    layer = options["layer_type"] + "_" if "layer_type" in options else ""
    for source in (published, config):
        ours = RopeFrequencies.from_config(source, **options)
        np.testing.assert_allclose(ours.values, getattr(rotary, f"{layer}inv_freq").numpy(), rtol=2e-6)
        assert ours.amplitude == pytest.approx(getattr(rotary, f"{layer}attention_scaling"), rel=1e-12)
        assert ours.sections == ((16, 24, 24) if name == "qwen2-vl" else None)


def test_gpt_j_against_transformers():
    sin, cos = their_module(GPT_J).create_sinusoidal_positions(8, 64).chunk(2, -1)
    for source in (GPT_J, their_config(GPT_J)):
        for got, want in zip(
            RopeFrequencies.from_config(source).table(torch.arange(8)), (cos, sin), strict=True
        ):
            assert_close(got, want)


def test_known_values():
    nested = {"head_dim": 4, "rope_theta": 1, "rope_parameters": {"rope_type": "default", "rope_theta": 500000}}
    np.testing.assert_allclose(RopeFrequencies.from_config(nested).values, [1, 0.001414214], rtol=1e-6)
    llama = RopeFrequencies.from_config(LLAMA | {"rope_scaling": LLAMA3})
    np.testing.assert_allclose(llama.values[[32, 63]], [5.24846161e-4, 3.06892599e-7], rtol=1e-8)
    yarn = RopeFrequencies.from_config(GPT_OSS)
    np.testing.assert_allclose([yarn.values[17], yarn.amplitude], [1.29319e-4, 1.346573590], rtol=1e-5)


def test_proportional_layers_use_the_global_head_size():
    full = {"rope_type": "proportional", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    layers = {"full_attention": full, "sliding_attention": {"rope_theta": 100}}
    config = {"head_dim": 4, "global_head_dim": 8, "rope_parameters": layers}
    for layer_type, values in [("full_attention", [1, 0.1, 0, 0]), ("sliding_attention", [1, 0.1])]:
        np.testing.assert_allclose(RopeFrequencies.from_config(config, layer_type=layer_type).values, values)


def test_interleaved_sections_survive_a_pickle():
    scaling = {"mrope_section": [3, 2, 1], "mrope_interleaved": True}
    frequencies = RopeFrequencies.from_config({"head_dim": 12, "rope_theta": 10, "rope_scaling": scaling})
    angles = frequencies.values * [1, 2, 3, 1, 2, 1]
    _, sin = pickle.loads(pickle.dumps(frequencies)).table(np.array([1, 2, 3]), dtype=np.float64)
    assert_close(sin, np.sin(angles))


def test_angles_are_exact_far_out(place):
    frequencies, positions = RopeFrequencies.from_values(np.ones(1)), place.array([2**24 + 1], torch.int32)
    q, _ = eaves.rope_at(place.array([[[1, 0]]]), None, frequencies, positions, layout="thd")
    assert_close(q, [[[0.994383964, 0.105832567]]], slack=1e-6)


def test_paths(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(NEOX))
    for path in (tmp_path, str(tmp_path / "config.json")):
        assert RopeFrequencies.from_config(path, layer_type="ignored", length=5).rotary_dim == 32


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (WIDE, "rope_theta"),
        ({"rope_theta": 1e4, "hidden_size": 64}, "num_attention_heads"),
        (LLAMA | {"rope_theta": "1e4"}, "rope_theta"),
        (LLAMA | {"head_dim": 7}, "rotary_dim"),
        (LLAMA | {"head_dim": 2048}, "rotary_dim"),
        (LLAMA | {"rope_scaling": {"type": "spiral"}}, "spiral"),
        (LLAMA | {"rope_scaling": {"type": "linear"}}, "factor"),
        (LLAMA | {"rope_scaling": LLAMA3 | {"low_freq_factor": None}}, "low_freq_factor"),
        (LLAMA | {"rope_scaling": {"type": "mrope"}}, "mrope_section"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, "length"),
        (PHI, "length"),
        (GEMMA, "layer_type"),
    ],
)
def test_nothing_is_silently_defaulted(config, named):
    with pytest.raises(ValueError, match=named):
        RopeFrequencies.from_config(config)
