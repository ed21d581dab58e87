"""RopeFrequencies.from_config on classes with meanings of their own, on unknown fields and on damaged input."""

import json
import math

import numpy as np
import pytest

from eaves import RopeFrequencies

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FULL, SLIDING, ORIGINAL = "full_attention", "sliding_attention", "original_max_position_embeddings"
HEAD_8 = {"head_dim": 8, "rope_theta": 1e4, "max_position_embeddings": 65536}
LLAMA = HEAD_8 | {"model_type": "llama"}
PLAIN = [1, 0.1, 0.01, 0.001]
YARN = {"rope_type": "yarn", "factor": 8.0, ORIGINAL: 8192}
LONGROPE = {"type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4, ORIGINAL: 4096}
PHIMOE = HEAD_8 | {
    "model_type": "phimoe",
    "rope_scaling": LONGROPE | {"short_mscale": 1.25, "long_mscale": 1.5},
}
OLMO3 = HEAD_8 | {"model_type": "olmo3", "rope_theta": 5e5, "rope_scaling": YARN}
GEMMA4 = {"model_type": "gemma4_text", "head_dim": 8, "layer_types": [SLIDING, FULL, FULL]}
WIDER = {"head_dim": 16}
GRANITE = HEAD_8 | {"model_type": "granite_swa", "layer_types": [FULL, SLIDING, SLIDING]}
read = RopeFrequencies.from_config


def powers(theta, width):
    return theta ** -(np.arange(0, width, 2) / width)


@pytest.mark.parametrize(
    ("config", "options", "values", "amplitude"),
    [
        (HEAD_8 | {"model_type": "glm"}, {}, [1, 0.01], 1),
        (
            HEAD_8 | {"model_type": "mistral4", "head_dim": 16, "qk_rope_head_dim": 8}
            | {"rope_parameters": {"partial_rotary_factor": 0.5}},
            {}, PLAIN, 1,
        ),
        (OLMO3, {"layer_type": SLIDING}, powers(5e5, 8), 1),
        (
            HEAD_8 | {"model_type": "hunyuan_v1_dense"}
            | {"rope_scaling": {"type": "dynamic", "alpha": 1000, "factor": 1}},
            {}, [1, 1e-2, 1e-4, 1e-6], 1,
        ),
        (PHIMOE, {"length": 4096}, PLAIN, 1.25),
        (PHIMOE, {"length": 4097}, np.divide(PLAIN, 2), 1.5),
        (GEMMA4, {"layer_type": FULL}, [*powers(1e6, 512)[:64], *[0] * 192], 1),
        (GEMMA4 | {"per_layer_config": {}}, {"layer_type": FULL}, [1, 0, 0, 0], 1),
        (
            GEMMA4 | {"per_layer_config": {"01": WIDER, 2: WIDER}},
            {"layer_type": FULL}, [1, 1e-6**0.125, *[0] * 6], 1,
        ),
        ({"model_type": "gemma4", "text_config": {"head_dim": 8}}, {"layer_type": SLIDING}, PLAIN, 1),
        ({"model_type": "gemma3", "text_config": {}}, {"layer_type": FULL}, powers(1e6, 256), 1),
        (GRANITE | {"layer_rope_theta": [0, 100, 100]}, {"layer_type": SLIDING}, powers(100, 8), 1),
        ({"model_type": "llama", "hidden_size": 32, "num_attention_heads": 4}, {}, PLAIN, 1),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, {}, powers(1e4, 128), 1),
        ({"model_type": "gpt_neox", "hidden_size": 128, "num_attention_heads": 4}, {}, PLAIN, 1),
        ({"model_type": "minimax_m2", "rope_theta": 1e4, "rotary_dim": 8}, {}, PLAIN, 1),
        (
            {"model_type": "modernbert", "hidden_size": 32, "num_attention_heads": 4, "local_rope_theta": 100},
            {"layer_type": SLIDING}, powers(100, 8), 1,
        ),
        (
            HEAD_8 | {"model_type": "step3p5", "layer_types": [FULL, SLIDING]}
            | {"rope_theta": [1e6, 1e4], "partial_rotary_factors": [0.5, 1]},
            {"layer_type": FULL}, [1, 1e-3], 1,
        ),
        (
            HEAD_8 | {"model_type": "molmo2_text", "rope_scaling": YARN, "rope_scaling_layers": [1]},
            {"layer_type": "unscaled"}, PLAIN, 1,
        ),
    ],
)  # fmt: skip
def test_a_class_gives_the_fields_their_meaning(config, options, values, amplitude):
    for source in config, json.loads(json.dumps(config)):
        frequencies = read(source, **options)
        np.testing.assert_allclose(frequencies.values, values, rtol=1e-12)
        assert frequencies.amplitude == amplitude


def test_olmo3_scales_its_full_layers():
    assert read(OLMO3, layer_type=FULL).amplitude == pytest.approx(1 + 0.1 * math.log(8))


def test_qwen3_vl_interleaves_without_being_told():
    config = {"model_type": "qwen3_vl_text", "head_dim": 12, "rope_theta": 10}
    frequencies = read(config | {"rope_scaling": {"mrope_section": [3, 2, 1]}})
    _, sin = frequencies.table(np.array([1, 2, 3]), dtype=np.float64)
    np.testing.assert_allclose(sin, np.sin(frequencies.values * [1, 2, 3, 1, 2, 1]))


@pytest.mark.parametrize("config", [HEAD_8, LLAMA])
def test_a_dictionary_among_the_options_is_no_layer_type(config):
    with pytest.warns(UserWarning, match="notes"):
        frequencies = read(config | {"rope_scaling": YARN | {"notes": {"by": "hand"}}})
    assert frequencies.values.tolist() == read(config | {"rope_scaling": YARN}).values.tolist() != PLAIN


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (HEAD_8 | {"model_type": "next_year"}, "next_year"),
        ({"model_type": "llava", "text_config": HEAD_8}, "llava"),
        (HEAD_8 | {"rope_ratio": 50}, "rope_ratio"),
        (LLAMA | {"rotary_emb_fraction": 0.5}, "rotary_emb_fraction"),
        (LLAMA | {"use_dynamic_ntk": True}, "use_dynamic_ntk"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA | {"rope_local_base_freq": 10}, "rope_local_base_freq"),
        (LLAMA | {"rope_scaling": {"factor": 4}}, "factor"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2, "alpha": 1000}}, "alpha"),
        (
            LLAMA | {"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 5e5}},
            "rope_parameters",
        ),
        (HEAD_8 | {"rope_parameters": {FULL: {"twist": 1}}}, "twist"),
        (HEAD_8 | {"rope_parameters": {FULL: {}, "twist": 1}}, "twist"),
        ({"text_config": LLAMA, "rope_scaling": YARN}, "rope_scaling"),
    ],
)
def test_what_is_not_known_is_named_in_a_warning(config, named):
    with pytest.warns(UserWarning, match=named) as caught:
        np.testing.assert_allclose(read(config, length=1).values, PLAIN)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "config",
    [
        LLAMA
        | {"rope_interleaved": False, "rope_scaling": None, "partial_rotary_factor": 1.0, "properties": 1},
        LLAMA | {"rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 1, ORIGINAL: 2048}},
        HEAD_8
        | {"model_type": "gpt_neox", "rotary_emb_base": 1e4, "rotary_pct": 1, "partial_rotary_factor": 1},
        HEAD_8 | {"model_type": "smollm3", "no_rope_layers": [1, 0], "no_rope_layer_interval": 2},
        {"model_type": "gptj", "rotary": True, "rotary_dim": 8},
    ],
)
def test_what_changes_nothing_gives_no_warning(config):
    np.testing.assert_allclose(read(config).values, PLAIN)


@pytest.mark.parametrize(
    ("config", "layer_type", "named"),
    [
        (HEAD_8 | {"model_type": "pixtral"}, None, "pixtral"),
        (HEAD_8 | {"model_type": "dinov3_vit"}, None, "dinov3_vit"),
        ({"model_type": "ernie4_5_vl_moe", "text_config": HEAD_8}, None, "ernie4_5_vl_moe"),
        (
            HEAD_8 | {"model_type": "hunyuan_vl", "rope_scaling": {"mrope_section": [2, 1, 1]}},
            None,
            "hunyuan_vl",
        ),
        (HEAD_8 | {"model_type": "beam"}, FULL, "layer_type"),
        (OLMO3, None, "layer_type"),
        (OLMO3, [FULL], "layer_type"),
        (GEMMA4 | {"per_layer_config": {"1": WIDER}}, FULL, "per_layer_config"),
        (GRANITE | {"layer_rope_theta": [1e4, 100, 1000]}, SLIDING, "layer_rope_theta"),
        ({"text_config": "config.json"}, None, "text_config"),
    ],
)
def test_refusals_name_their_cause(config, layer_type, named):
    with pytest.raises(ValueError, match=named):
        read(config, layer_type=layer_type)


SIZED = {"hidden_size": 32, "num_attention_heads": 4, "rope_theta": 1e4}
DAMAGE = [True, math.inf, math.nan, -1, 0, 10**400, 10**5000, "8", [8], {"8": 8}]


@pytest.mark.parametrize("value", DAMAGE, ids=range(len(DAMAGE)))
@pytest.mark.parametrize("name", [*SIZED, "head_dim", "rotary_dim", "qk_rope_head_dim", "rotary_pct", ORIGINAL])
def test_a_damaged_field_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        read(SIZED | {"rope_scaling": YARN, name: value})


@pytest.mark.parametrize("value", [2**31, 2**40, 1e18, 8.5])
@pytest.mark.parametrize("name", ["hidden_size", "num_attention_heads", "head_dim", "rotary_dim"])
def test_an_absurd_size_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        read(SIZED | {name: value})


@pytest.mark.parametrize("length", [True, 0, 2.5, 10**30, "1"])
def test_a_damaged_length_is_named(length):
    with pytest.raises(ValueError, match="length"):
        read(PHIMOE, length=length)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding=encoding)
    np.testing.assert_allclose(read(tmp_path).values, PLAIN)


@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"null", b'{"head_dim": 8,', b"\xff\x00\x80", b"[" * 100000, b"version https://git-lfs"],
    ids=range(7),
)
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=r"config\.json"):
        read(tmp_path)


def test_a_file_of_weights_is_not_read(tmp_path):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(ValueError, match=rf"model\.safetensors.*{1 << 30} bytes"):
        read(tmp_path / "model.safetensors")
