"""copy of bytes, and the corners of its gradients."""

import math

import pytest
import torch

import eaves
from places import assert_close, fetch, is_contiguous


def image_batch(dtype):
    low = torch.iinfo(dtype).min
    pixels = torch.randint(low, low + 256, (2, 37, 41, 3), dtype=dtype).permute(0, 3, 1, 2)
    return pixels, torch.rand(3, 1, 1) / 64, torch.randn(3, 1, 1)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_images_become_normalised_planes(place, dtype):
    pixels, alpha, bias = image_batch(dtype)
    planes = eaves.copy(place.put(pixels), dtype="float16", alpha=place.put(alpha), bias=place.put(bias))
    assert is_contiguous(planes) and fetch(planes).dtype == torch.float16
    assert_close(planes, pixels.double() * alpha.double() + bias.double())


def test_bytes_need_a_float_result(place):
    pixels = place.array([1, 2], torch.uint8)
    assert fetch(eaves.copy(pixels)).dtype == torch.uint8
    for options in (dict(alpha=2.0), dict(dtype="int8")):
        with pytest.raises(TypeError, match="int8"):
            eaves.copy(pixels, **options)
    with pytest.raises(TypeError, match=r"copy: x must .* got int16"):
        eaves.copy(place.array([1, 2], torch.int16), dtype="float32")


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_reach_the_coefficients_of_bytes(torch_place, compiled):
    def normalised(pixels, alpha, bias):
        return eaves.copy(pixels, dtype=torch.float32, alpha=alpha, bias=bias)

    pixels, alpha, bias = torch_place.put(image_batch(torch.uint8))
    call = torch.compile(normalised, fullgraph=True, backend="aot_eager") if compiled else normalised
    call(pixels, alpha.requires_grad_(), bias.requires_grad_()).sum().backward()
    assert_close(alpha.grad, pixels.double().sum((0, 2, 3)).view(3, 1, 1))
    assert_close(bias.grad, torch.full((3, 1, 1), 2 * 37 * 41))


def test_one_element_of_any_rank_has_a_gradient():
    x = torch.tensor([1.0, 2.0], dtype=torch.float64)
    alpha, bias = (torch.ones(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 1, 1), ()])
    eaves.copy(x, dtype="float16", alpha=alpha, bias=bias).sum().backward()
    assert (alpha.grad.tolist(), bias.grad.tolist()) == ([[[3.0]]], 2.0)


def test_the_cap_keeps_small_gradients_and_has_a_second_derivative():
    x = torch.tensor([0.0, 300.0, -3000.0, math.inf], dtype=torch.bfloat16, requires_grad=True)
    eaves.copy(x, softcap=30.0).sum().backward()
    assert x.grad.tolist() == pytest.approx([1, math.cosh(10) ** -2, 0, 0], rel=2**-8, abs=1e-38)

    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3), (2, 1), (3,)]]
    assert torch.autograd.gradgradcheck(lambda x, a, b: eaves.copy(x, alpha=a, bias=b, softcap=2.0), leaves)
