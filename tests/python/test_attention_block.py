"""The first attention block of a real checkpoint, on a real sentence, against transformers."""

import pytest
import torch

import eaves
from places import assert_close

pytestmark = pytest.mark.model
SENTENCE = "The eaves of a house carry the rain clear of its walls, and give the swallows a place to nest."


@pytest.fixture(scope="module")
def block(checkpoint):
    """The block's module, its input and its output, in float64."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float64, num_hidden_layers=1)
    attention, seen = model.requires_grad_(False).model.layers[0].self_attn, []
    attention.register_forward_hook(
        lambda _, args, kwargs, result: seen.extend([kwargs["hidden_states"][0], result[0][0]]),
        with_kwargs=True,
    )
    model.model(AutoTokenizer.from_pretrained(checkpoint)(SENTENCE, return_tensors="pt").input_ids)
    return attention, *seen


def rows_times(matrix, rows):
    return eaves.concat([eaves.gemv(matrix, row)[None] for row in rows])


def whole_softmax(scores, scale):
    return eaves.softmax(scores, scale=scale, causal=True)


def split_softmax(scores, scale):
    hidden = torch.full(scores.shape[-2:], -torch.inf, device=scores.device).triu(1)
    scores = eaves.add(scores, hidden)
    statistics = eaves.softmax_finalize(*eaves.softmax_partials(scores, 8, scale=scale))
    return eaves.softmax_apply(scores, *statistics, scale=scale)


@pytest.mark.parametrize("softmax", [whole_softmax, split_softmax])
def test_attention_block(checkpoint, block, torch_place, softmax):
    attention, hidden, expected = block
    weights = {name: getattr(attention, f"{name}_proj").weight for name in "qkvo"}
    x, weights = torch_place.put([hidden.float(), {name: weight.float() for name, weight in weights.items()}])
    tokens, group = len(x), attention.num_key_value_groups
    assert tokens > 16

    q, k, v = (rows_times(weights[name], x).view(tokens, -1, attention.head_dim) for name in "qkv")
    tables = eaves.RopeFrequencies.from_config(checkpoint).table(torch.arange(tokens, device=x.device))
    q, k = eaves.rope(q, k, *tables, layout="thd")
    q, k, v = (eaves.permute(heads, (1, 0, 2)) for heads in (q, k, v))
    scores = eaves.concat([rows_times(k[h // group], rows)[None] for h, rows in enumerate(q)])
    probabilities = softmax(scores, attention.scaling)
    mixed = eaves.concat([rows_times(v[h // group].T, rows) for h, rows in enumerate(probabilities)], 1)
    assert_close(rows_times(weights["o"], mixed), expected, slack=1e-4)
