"""Quantized.from_checkpoint, on layers that each format's makers wrote (checkpoints/make.py)."""

import json
from enum import Enum
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import eaves
from places import assert_close, fetch, same_bits

FOLDER = Path(__file__).with_name("checkpoints")
FILES = sorted(path.stem for path in FOLDER.glob("*.safetensors"))
NAME = "model.layers.0.mlp.up_proj"
read = eaves.Quantized.from_checkpoint


def fixture(file):
    with safe_open(FOLDER / f"{file}.safetensors", "pt") as opened:
        tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
        return tensors, json.loads(opened.metadata()["notes"])["config"]


def named(**tensors):
    return {f"{NAME}.{key}": value for key, value in tensors.items()}


def words(*shape, value):
    return torch.full(shape, value, dtype=torch.int64).int()


@pytest.mark.parametrize("file", FILES)
def test_a_layer_is_what_its_makers_read_back(file, place):
    tensors, config = fixture(file)
    want = tensors.pop("restored")
    weight = read(place.put(tensors), NAME, config)
    assert weight.shape == want.shape
    got = eaves.dequantize(weight, "float64")
    assert place.holds(got)
    torch.testing.assert_close(fetch(got), want.double(), rtol=2 * torch.finfo(want.dtype).eps, atol=0)

    x = torch.randn(3, want.shape[-1]).bfloat16()
    if want.ndim == 2:
        assert_close(eaves.linear(place.put(x), weight), x.double() @ fetch(got).T)
    else:
        product = eaves.expert_linear(place.put(x), weight, place.put(torch.arange(3)[:, None]))
        assert_close(product, x.double()[:, None] @ fetch(got).mT)


@pytest.mark.parametrize(
    "file", [file for file in FILES if file not in ("awq", "gptq", "compressed_int8_packed")]
)
def test_the_codes_are_used_where_they_lie(file):
    tensors, config = fixture(file)
    assert read(tensors, NAME, config).codes.data_ptr() in [x.data_ptr() for x in tensors.values()]


@pytest.mark.parametrize("file", FILES)
def test_a_missing_or_cut_tensor_is_refused(file):
    tensors, config = fixture(file)
    for key in tensors.keys() - {"restored", f"{NAME}.g_idx"}:
        with pytest.raises(ValueError, match=f"{key} is missing"):
            read({name: x for name, x in tensors.items() if name != key}, NAME, config)
        if "scale" in key and tensors[key].numel() > 1:
            with pytest.raises(ValueError, match=f"{key} must have shape"):
                read(tensors | {key: tensors[key][1:]}, NAME, config)


@pytest.mark.parametrize(("version", "stored", "zero"), [("gptq", 7, 8), ("gptq_v2", 8, 8), ("gptq", 15, 0)])
def test_gptq_zeros(version, stored, zero):
    tensors = named(
        qweight=words(1, 8, value=0xF80),
        qzeros=words(1, 1, value=0x11111111 * stored),
        scales=torch.full((1, 8), 0.5),
    )
    config = {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": version}
    assert_close(
        eaves.dequantize(read(tensors, NAME, config))[:, :3], [[(code - zero) / 2 for code in (0, 8, 15)]] * 8
    )


def test_awq_order():
    tensors = named(qweight=words(2, 1, value=0x75316420), qzeros=words(1, 1, value=0), scales=torch.ones(1, 8))
    weight = read(tensors, NAME, {"quant_method": "awq", "bits": 4, "group_size": 2})
    assert_close(eaves.dequantize(weight).T, [list(range(8))] * 2)


def test_the_global_scale_of_nvfp4_divides_in_one_format_and_multiplies_in_the_other():
    codes, scale = torch.full((1, 8), 0x97, dtype=torch.uint8), torch.tensor([[2.0]]).to(torch.float8_e4m3fn)
    tensors = named(weight_packed=codes, weight_scale=scale, weight_global_scale=torch.tensor([4.0]))
    assert_close(eaves.dequantize(read(tensors, NAME, fixture("compressed_nvfp4")[1]))[0, :2], [3, -0.25])
    tensors = named(weight=codes, weight_scale=scale, weight_scale_2=torch.tensor(4.0))
    assert_close(eaves.dequantize(read(tensors, NAME, fixture("modelopt")[1]))[0, :2], [48, -4])


def test_fp8_with_partial_blocks_or_one_scale():
    codes, config = torch.ones(3, 5).to(torch.float8_e4m3fn), {"quant_method": "fp8"}
    tensors = named(weight=codes, weight_scale_inv=torch.tensor([[1.0, 2], [3, 4]]))
    weight = read(tensors, NAME, config | {"weight_block_size": [2, 4]})
    assert_close(eaves.dequantize(weight), [[1, 1, 1, 1, 2]] * 2 + [[3, 3, 3, 3, 4]])
    weight = read(named(weight=codes, weight_scale=torch.tensor(3.0)), NAME, config)
    assert_close(eaves.dequantize(weight), [[3] * 5] * 3)


@pytest.mark.parametrize(
    ("own", "other"), [("re:.*up_proj$", "Linear"), (NAME, "re:.*"), ("Linear", "re:.*q_proj")]
)
def test_a_layer_follows_its_own_config_group(own, other):
    tensors, config = fixture("compressed_uint4_zeros")
    groups = {
        "a": fixture("compressed_fp8")[1]["config_groups"]["group_0"] | {"targets": [other]},
        "b": config["config_groups"]["group_0"] | {"targets": [own], "format": "pack-quantized"},
    }
    mixed = config | {"config_groups": groups, "format": "mixed-precision"}
    assert same_bits(*(eaves.dequantize(read(tensors, NAME, each)) for each in (mixed, config)))


def group(**weights):
    return {
        "config_groups": {"g": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | weights}}
    }


def test_a_config_may_hold_enums_as_the_classes_of_transformers_do():
    tensors, config = fixture("awq")
    names = Enum("Names", {"AWQ": "awq", "GEMM": "GEMM"}, type=str)
    given = config | {"quant_method": names.AWQ, "version": names.GEMM}
    assert same_bits(*(eaves.dequantize(read(tensors, NAME, each)) for each in (given, config)))


@pytest.mark.parametrize("file", ["compressed_int8", "compressed_fp8", "compressed_uint4"])
def test_a_symmetric_layer_may_have_zero_points_of_zero(file, place):
    tensors, config = fixture(file)
    dtype = torch.float8_e4m3fn if "fp8" in file else torch.int8
    zeros = named(weight_zero_point=torch.zeros(tensors[f"{NAME}.weight_scale"].shape, dtype=dtype))
    weights = [read(place.put(each), NAME, config) for each in (tensors, tensors | zeros)]
    assert same_bits(*map(eaves.dequantize, weights))


BACKWARDS = torch.arange(64).flip(0).int() // 32
REFUSED = [
    ("gptq", {"bits": 3}, {}, "bits"),
    ("gptq", {}, {"g_idx": BACKWARDS}, "g_idx must be in order"),
    ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format"),
    ("gptq", {"group_size": "32"}, {}, "group_size"),
    ("gptq", {"dynamic": {"+:.*up_proj": {"bits": 8}}}, {}, "bits"),
    ("gptq", {"quant_method": "bitsandbytes"}, {}, "quant_method"),
    ("awq", {"version": "gemv"}, {}, "version"),
    ("modelopt", {}, {"pre_quant_scale": torch.ones(64)}, "pre_quant_scale"),
    ("modelopt", {"quant_algo": "NVFP4_SVD"}, {}, "quant_algo"),
    ("fp8", {}, {"weight": torch.ones(12, 64)}, "float8_e4m3fn"),
    ("compressed_uint4", group(num_bits=3), {}, "num_bits"),
    ("compressed_uint4", group(actorder="group"), {}, "weight_g_idx is missing"),
    ("compressed_uint4", {}, {"weight_g_idx": BACKWARDS}, "g_idx must be in order"),
    ("compressed_uint4", {"transform_config": {"config_groups": {"u": {}}}}, {}, "transform_config"),
    ("compressed_uint4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparsity_config"),
    ("compressed_uint4", {"format": "marlin-24"}, {}, "format"),
    ("compressed_uint4", {"ignore": ["re:.*mlp"]}, {}, "ignore"),
    ("compressed_uint4", {"config_groups": {}}, {}, "targets"),
    ("compressed_uint4", {"ignore": "lm_head"}, {}, "ignore must be a list"),
    ("compressed_uint4", {"ignore": ["re:("]}, {}, "ignore must be a regular expression"),
    ("compressed_uint4", {}, {"weight_shape": torch.tensor(1).expand(2**40)}, "weight_shape"),
    ("compressed_uint4_zeros", group(symmetric="false"), {}, "symmetric"),
    ("compressed_uint4_zeros", group(), {}, "weight_zero_point"),
    ("compressed_int8", {}, {"weight_zero_point": torch.ones(12, 1, dtype=torch.int8)}, "weight_zero_point"),
    ("compressed_nvfp4", {}, {"weight_scale": torch.ones(12, 4, dtype=torch.uint8)}, "type of .*weight_scale"),
    ("compressed_nvfp4", {}, {"weight_global_scale": torch.zeros(1)}, "weight_global_scale"),
    ("modelopt", {}, {"weight_scale_2": torch.tensor(torch.nan)}, "weight_scale_2"),
    ("compressed_int8", group(num_bits=8, group_size=-1, symmetric=False), {}, "zero points"),
]


@pytest.mark.parametrize(("file", "options", "extra", "cause"), REFUSED)
def test_what_would_be_read_wrongly_is_refused(file, options, extra, cause):
    tensors, config = fixture(file)
    with pytest.raises(ValueError, match=f"^from_checkpoint: {NAME}: .*{cause}"):
        read(tensors | named(**extra), NAME, config | options)
