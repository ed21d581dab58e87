"""A damaged config or checkpoint gives the right answer, or an error that says what is wrong."""

import math
import random
import re
import warnings

import numpy as np
import pytest
import torch

import eaves
from cases import E5M2
from eaves._config_models import FAMILIES
from test_checkpoints import FILES, NAME, fixture
from test_config_reading import (
    FULL,
    GEMMA4,
    GRANITE,
    HEAD_8,
    LONGROPE,
    OLMO3,
    ORIGINAL,
    PHIMOE,
    SLIDING,
    WIDER,
    YARN,
)

ABSENT = object()
VALUES = [
    *(ABSENT, None, True, False, 0, -1, -2, 3, 4.0, 0.5, 1e-320, 1e308, math.inf, math.nan),
    *(2**31, 2**63, 10**400, "", "8", "false", "re:(", "re:a{99999999999}", b"8"),
    *([], [8], [[8]], [None], [0, -1], [2**63, 2**63], ["re:["], {}, {"8": 8}, {8: {}}, (8,)),
]


def damaged(chance, values):
    """With one value changed, dropped or added, at any depth."""
    if isinstance(values, list):
        return list(damaged(chance, dict(enumerate(values))).values())
    name = chance.choice([*values, *values, "extra"])
    if isinstance(values.get(name), dict | list) and values[name] and chance.random() < 0.8:
        return values | {name: damaged(chance, values[name])}
    return {key: it for key, it in (values | {name: chance.choice(VALUES)}).items() if it is not ABSENT}


SCALINGS = [
    YARN | {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0.7, "truncate": False},
    LONGROPE | {"factor": 4, "attention_factor": 1.2},
    {"type": "dynamic", "factor": 2, "alpha": 10},
    {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, ORIGINAL: 64},
    {"type": "mrope", "mrope_section": [2, 1, 1], "mrope_interleaved": True},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    {FULL: YARN | {"rope_theta": 100}, SLIDING: {"rope_theta": 10}},
]
LAYERED = GEMMA4 | {"per_layer_config": {"1": WIDER, "2": WIDER}, "rope_parameters": {FULL: YARN | HEAD_8}}
CONFIGS = [PHIMOE, OLMO3, HEAD_8, {"text_config": LAYERED}, GRANITE | {"layer_rope_theta": [1e4, 0, 0]}]
ONE_OF_EACH_WAY = list({(it.layers, it.own_head): name for name, it in FAMILIES.items()}.values())


def test_a_damaged_config(seeds):
    for seed in seeds(3000):
        chance = random.Random(seed)
        name = chance.choice(ONE_OF_EACH_WAY)
        own = FAMILIES[name].implied | HEAD_8 | {"model_type": name, "layer_types": [FULL, SLIDING]}
        config = chance.choice([own, chance.choice(CONFIGS)])
        if chance.random() < 0.5:
            config = config | {chance.choice(["rope_scaling", "rope_parameters"]): chance.choice(SCALINGS)}
        options = dict(layer_type=chance.choice([FULL, SLIDING, None]), length=chance.choice([1, 10**6]))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                frequencies = eaves.RopeFrequencies.from_config(damaged(chance, config), **options)
        except ValueError as error:
            assert re.fullmatch(r"RopeFrequencies\S*: .{0,200}(must|is not supported).{0,400}", str(error))
        else:
            assert np.isfinite([*frequencies.values, frequencies.amplitude]).all()


def damaged_tensors(chance, tensors):
    key = chance.choice(list(tensors))
    x, axis = tensors[key], chance.choice([0, -1])
    types = [torch.int16, torch.int64, torch.bool, torch.float64, E5M2]
    row = x.reshape(-1) if x.ndim == 0 else x
    changed = chance.choice(
        [
            *(ABSENT, None, "tensor", x.tolist(), x[None], x.flatten(), x.flatten()[0]),
            *(row.narrow(axis, 0, size) for size in (0, row.shape[axis] - 1)),
            torch.cat([row, row], axis),
            x.flatten()[:1].expand(2**40),
            x.flatten()[:1].expand(2**20, 2**20),
            row.contiguous().view(torch.uint8),
            *(torch.zeros(x.shape, dtype=dtype) for dtype in chance.sample(types, 2) if dtype != x.dtype),
            *([-x, x * 2**40, x + 1] if key.endswith("_shape") else []),
        ]
    )
    return {name: it for name, it in (tensors | {key: changed}).items() if it is not ABSENT}


@pytest.mark.parametrize("file", FILES)
def test_a_damaged_checkpoint(file, seeds):
    tensors, config = fixture(file)
    del tensors["restored"]
    whole = eaves.dequantize(eaves.Quantized.from_checkpoint(tensors, NAME, config))
    for seed in seeds(200):
        chance = random.Random(seed)
        given = (tensors, damaged(chance, config)) if seed % 2 else (damaged_tensors(chance, tensors), config)
        try:
            weight = eaves.Quantized.from_checkpoint(given[0], NAME, given[1])
        except (TypeError, ValueError) as error:
            assert re.fullmatch(f"from_checkpoint: {NAME}.{{10,400}}", str(error))
        else:
            # Nothing else gives the shape of some formats, and fp8 may have one scale of any type.
            if weight.shape == whole.shape and not (file.startswith("fp8") and weight.scales.numel() == 1):
                assert torch.equal(eaves.dequantize(weight), whole)
