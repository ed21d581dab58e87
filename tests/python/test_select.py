"""top_k, sample and take on real sizes, and what is particular to them in Python."""

import numpy as np
import pytest
import torch

import eaves
import reference
from places import fetch


@pytest.mark.parametrize("k", [1, 50, 2048])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_top_k_of_a_vocabulary(torch_place, dtype, k):
    x = torch.randn(3, 50257).to(dtype)
    x[1, 300:] = -torch.inf
    for got, want in zip(eaves.top_k(torch_place.put(x), k), reference.top_k(x, k), strict=True):
        assert torch.equal(fetch(got), want)


@pytest.mark.parametrize("options", [{}, dict(top_k=50, top_p=0.9), dict(top_p=0.95, min_p=1e-3)], ids=str)
def test_sample_gives_each_token_its_share(torch_place, options):
    logits, draws = 4 * torch.randn(5000), 2000
    uniform = (torch.arange(draws) + 0.5) / draws
    tokens = eaves.sample(torch_place.put(logits).expand(draws, -1), torch_place.put(uniform), **options)
    counts = torch.bincount(fetch(tokens), minlength=len(logits))
    shares = reference.kept_shares(logits.double(), **options)
    assert (counts - draws * shares).abs().max() < 1.01
    assert counts[shares == 0].sum() == 0


def test_the_values_of_top_k_may_be_changed_before_backward():
    x = torch.tensor([1.0, 3.0, 3.0, 2.0], requires_grad=True)
    values, indices = eaves.top_k(x, 2)
    assert not indices.requires_grad
    values.mul_(torch.tensor([5.0, 7.0])).sum().backward()
    assert x.grad.tolist() == [0, 5, 7, 0]


def test_options_may_be_numpy_scalars_but_top_k_no_float():
    logits, uniform = np.arange(4, dtype=np.float32), np.array(0.0)
    assert eaves.sample(logits, uniform, top_k=np.int64(2), temperature=np.float32(2)) == 2
    with pytest.raises(TypeError, match="sample: top_k must be an integer"):
        eaves.sample(logits, uniform, top_k=2.0)


@pytest.mark.parametrize("dtype", [np.bool_, np.int16, np.complex128])
def test_take_moves_any_type(dtype):
    x, indices = np.arange(12).reshape(4, 3).astype(dtype), np.array([[3, 0], [0, 1]])
    taken = eaves.take(x, indices)
    assert taken.dtype == dtype
    assert np.array_equal(taken, x[indices])
