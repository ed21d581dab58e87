"""Gradients flow where they are promised, and are never dropped elsewhere."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import eaves
import reference
from cases import CASES, Draw
from places import arrays_in, assert_close, each_array

DIFFERENTIABLE = [case for case in CASES if case.differentiable]


def leaves_of(case, arguments):
    return [x.requires_grad_() for name in case.differentiable.split() for x in arrays_in(arguments[name])]


def finite(result):
    return tuple(x.where(x.isfinite(), 0) for x in arrays_in(result))


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_gradcheck(case):
    arguments = case.make(Draw(torch.float64))
    leaves = leaves_of(case, arguments)

    def call(*values):
        replacement = {id(leaf): value for leaf, value in zip(leaves, values, strict=True)}
        return finite(case.function(**each_array(arguments, lambda x: replacement.get(id(x), x))))

    assert torch.autograd.gradcheck(call, leaves, fast_mode=True, check_batched_grad=False)


@pytest.mark.parametrize("case", [case for case in DIFFERENTIABLE if "hidden" not in case.name], ids=str)
def test_narrow_gradients_one_argument_at_a_time(case, torch_place):
    original = case.make(Draw(torch.float16))
    for name in case.differentiable.split():
        placed = torch_place.put(original)
        exact = each_array(original, lambda x: x.double() if x.is_floating_point() else x)
        leaf, exact_leaf = (arrays_in(arguments[name])[0].requires_grad_() for arguments in (placed, exact))
        results = arrays_in(case.function(**placed))
        weights = [torch.randn(x.shape).to(x.dtype) for x in results]
        for xs in (results, arrays_in(getattr(reference, case.operation)(**exact))):
            sum((x * w.to(x)).sum() for x, w in zip(xs, weights, strict=True)).backward()
        assert_close(leaf.grad, exact_leaf.grad, slack=5e-3)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_gradient_is_dropped(case):
    original = case.make(Draw(torch.float32))
    for name, value in original.items():
        if not any(x.is_floating_point() for x in arrays_in(value)):
            continue
        arguments = each_array(original, torch.clone)
        leaf = arrays_in(arguments[name])[0].requires_grad_()
        with torch.no_grad():
            out = case.function(**arguments)
        if case.takes_out:
            with pytest.raises(RuntimeError, match=f"{case.operation}: {name} must .* no gradient"):
                case.function(**arguments, out=out)
        try:
            results = arrays_in(case.function(**arguments))
        except RuntimeError as error:
            assert name not in case.differentiable.split()
            assert "no gradient" in str(error)
        else:
            sum(x.float().sum() for x in results).backward()
            assert leaf.grad is not None


def test_empty_parts_of_a_merge_get_zero_gradients():
    values = torch.tensor([[torch.nan, torch.nan], [1, 2]], requires_grad=True)
    lse = torch.tensor([torch.inf, 0.5], requires_grad=True)
    sum(x.sum() for x in eaves.merge_attention(values, lse)).backward()
    assert_close(values.grad, [[0, 0], [1, 1]])
    assert_close(lse.grad, [0, 1])


def test_the_norm_of_zero_has_a_zero_gradient():
    x = torch.zeros(3, requires_grad=True)
    eaves.nrm2(x).backward()
    assert_close(x.grad, [0, 0, 0])


def test_arguments_are_read_as_in_a_plain_call():
    x = torch.ones(2, 3, requires_grad=True)
    assert eaves.permute(x, range(1, -1, -1)).shape == (3, 2)
    with pytest.raises(TypeError, match="arrays must be a sequence"):
        eaves.concat(x for _ in range(2))
    assert eaves.softmax(x, np.int64(1), scale=np.float32(2), causal=np.True_)[0, 2] == 0


def test_second_derivatives():
    x = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: eaves.softmax(eaves.permute(x, (1, 0)), scale=2), [x])


def test_a_write_is_not_silent(torch_place):
    y = torch_place.array([1, 2]).requires_grad_().exp()
    eaves.scal(3, y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_only_what_the_gradient_needs_is_kept():
    x = torch.ones(3, requires_grad=True)
    doubled = 2 * x
    result = eaves.add(eaves.copy(doubled), doubled)
    doubled.zero_()
    result.sum().backward()
    assert_close(x.grad, [4, 4, 4])


def test_forward_mode_is_refused():
    with forward_ad.dual_level():
        x = torch.ones(2)
        assert_close(eaves.add(x, x), [2, 2])
        with pytest.raises(RuntimeError, match="forward-mode"):
            eaves.softmax(forward_ad.make_dual(x, x))
