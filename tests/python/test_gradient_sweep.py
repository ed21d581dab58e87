"""Whatever call is accepted has a backward, and its gradient is right: any mix of types, sizes and ranges."""

import inspect
import itertools
import math

import pytest
import torch

import eaves
import reference
from cases import CASES, E4M3, E5M2, FLOATS, Draw
from places import arrays_in, assert_close, each_array

DIFFERENTIABLE = [case for case in CASES if case.differentiable]
TYPES = [*FLOATS, E4M3, E5M2]


def mixes(case):
    """The case's arguments with every mix of types for its float arrays and its `dtype`, if it is accepted."""
    original = case.make(Draw(torch.float32))
    floats = [x for x in arrays_in(original) if x.is_floating_point()]
    versions = [[x.to(dtype) for dtype in TYPES] for x in floats]
    takes_dtype = "dtype" in inspect.signature(case.function).parameters
    for *chosen, dtype in itertools.product(*versions, [None, *TYPES] if takes_dtype else [None]):
        replacement = dict(zip(map(id, floats), chosen, strict=True))
        arguments = each_array(original, lambda x, new=replacement: new.get(id(x), x))
        arguments |= {} if dtype is None else {"dtype": dtype}
        try:
            case.function(**arguments)
        except TypeError:
            continue
        yield arguments


def gradients(function, arguments, names, weights=None):
    """The weights of the results, and the gradients of the named arguments."""
    arguments = each_array(arguments, torch.Tensor.detach)
    leaves = [x.requires_grad_() for name in names for x in arrays_in(arguments[name])]
    results = [x for x in arrays_in(function(**arguments)) if x.requires_grad]
    weights = weights or [torch.randn(x.shape).to(x.device, x.dtype) for x in results]
    incoming = [weight.to(x.device, x.dtype) for weight, x in zip(weights, results, strict=True)]
    return weights, torch.autograd.grad(results, leaves, incoming)


def check(case, arguments, place):
    names = case.differentiable.split()
    exact = each_array(arguments, lambda x: x.double() if x.is_floating_point() else x)
    placed = place.put(arguments)
    weights, found = gradients(case.function, placed, names)
    _, expected = gradients(getattr(reference, case.operation), exact, names, weights)
    # A formula may read the rounded result, and may multiply matrices in the data's type.
    rounding = max(torch.finfo(x.dtype).eps for x in weights)
    for got, want in zip(found, expected, strict=True):
        want = want.nan_to_num(0)  # the reference's, in a row with nothing visible
        allowed = (8 * rounding + torch.finfo(got.dtype).eps + 1e-6) * (want.abs() + 1 + want.abs().mean())
        assert ((got.cpu().double() - want).abs() <= allowed).all(), each_array(arguments, lambda x: x.dtype)
    for name in names * (len(names) > 1):
        gradients(case.function, placed, [name])


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_every_accepted_mix_of_types(case, torch_place):
    accepted = list(mixes(case))
    assert len(accepted) >= len(FLOATS)
    for arguments in accepted:
        check(case, arguments, torch_place)


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_every_accepted_size_of_none_or_one(case, torch_place):
    original = torch_place.put(case.make(Draw(torch.float32)))
    sizes = {size for x in arrays_in(original) for size in x.shape}
    forms = [each_array(original, lambda x: x.new_ones(()))]
    for old, new in itertools.product(sizes, [0, 1]):
        cut = {old: slice(new)}
        forms.append(
            each_array(original, lambda x, cut=cut: x[tuple(cut.get(n, slice(None)) for n in x.shape)])
        )
    for arguments in forms:
        try:
            # Only the CPU refuses an index that the cut has put out of range.
            case.function(**each_array(arguments, lambda x: x.cpu()))
        except (TypeError, ValueError):
            continue
        _, found = gradients(case.function, arguments, case.differentiable.split())
        assert all(gradient.isfinite().all() for gradient in found)


def gradient_of(function, x, incoming=None):
    result = function(x.requires_grad_())
    return torch.autograd.grad(result, x, torch.ones_like(result) if incoming is None else incoming)[0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_log_probability_that_overflows_keeps_its_gradient(dtype, torch_place):
    large = 0.7 * torch.finfo(dtype).max
    x = torch_place.array([large, -large, -math.inf], dtype)
    assert_close(gradient_of(eaves.log_softmax, x), [-1, 1, 0])
    x = torch_place.array([4e4, -4e4], torch.float32)
    assert_close(gradient_of(lambda x: eaves.log_softmax(x, dtype="float16"), x), [-1, 1])


def test_log_softmax_does_not_keep_x():
    x = torch.zeros(2, requires_grad=True)
    scores = x + 1
    result = eaves.log_softmax(scores)
    scores.zero_()
    result[0].backward()
    assert_close(x.grad, [0.5, -0.5])


@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_a_narrow_result_does_not_narrow_the_gradient(scale, torch_place):
    x, incoming = torch_place.array([0, 0]), torch_place.array([1, 0], torch.float16)
    found = gradient_of(lambda x: eaves.softmax(x, scale=scale, dtype="float16"), x, incoming)
    assert_close(found, [scale / 4, -scale / 4])


@pytest.mark.parametrize("size", [8e37, 1e19, 1e-25])
def test_norms_keep_their_gradients_where_squares_leave_the_range(size, torch_place):
    x, weight = torch_place.array([3 * size, 4 * size]), torch_place.array([1, 1])
    assert_close(gradient_of(eaves.nrm2, x), [0.6, 0.8])
    assert_close(gradient_of(lambda w: eaves.rms_norm(x.detach(), w, eps=0), weight), [0.72**0.5, 1.28**0.5])
    found = gradient_of(lambda x: eaves.rms_norm(x, weight.detach(), eps=0), x, torch_place.array([size, 0]))
    assert_close(found, [0.64 / 12.5**0.5, -0.48 / 12.5**0.5])


@pytest.mark.parametrize(("scale", "size"), [(1e6, 2**-10), (1e-8, 2**15)])
def test_a_scale_beyond_float16_keeps_the_gradient_of_a_product(scale, size, torch_place):
    b = torch_place.array([[size, -size]], torch.float16)
    a, incoming = torch_place.array([[0]], torch.float16), torch_place.array([[8, 0]], torch.float16)
    found = gradient_of(lambda a: eaves.matmul_softmax(a, b, scale=scale), a, incoming)
    assert_close(found, [[4 * scale * size]])


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_a_batch_of_incoming_gradients(case):
    """This is how torch.autograd.functional.jacobian vectorizes."""
    arguments = case.make(Draw(torch.float64))
    leaves = [x.requires_grad_() for name in case.differentiable.split() for x in arrays_in(arguments[name])]
    results = [x for x in arrays_in(case.function(**arguments)) if x.is_floating_point()]
    incoming = [torch.randn(2, *x.shape, dtype=x.dtype) for x in results]
    found = torch.autograd.grad(results, leaves, incoming, retain_graph=True, is_grads_batched=True)
    for got, want in zip(found, torch.autograd.grad(results, leaves, [x[1] for x in incoming]), strict=True):
        assert_close(got[1], want)
