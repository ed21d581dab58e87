"""Autograd through the norms, the gates and the loss."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import eaves
from cases import CASES, Draw
from places import assert_close, fetch

LAYERS = [
    case
    for case in CASES
    if case.differentiable and case.operation in ("rms_norm", "layer_norm", "swiglu", "geglu", "cross_entropy")
]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator.name())
        return operator(*args, **kwargs or {})


def prepared(case, dtype):
    arguments = case.make(Draw(dtype))
    names = case.differentiable.split()
    leaves = [arguments[name].requires_grad_() for name in names]
    return (lambda *values: case.function(**arguments | dict(zip(names, values, strict=True)))), leaves


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_the_backward_pass_is_the_kernel_alone(case):
    function, leaves = prepared(case, torch.bfloat16)
    result = function(*leaves)
    incoming = torch.ones_like(result)
    with Operators() as operators:
        torch.autograd.grad(result, leaves, incoming)
    assert operators.seen - {"aten::detach", "eaves::column_sum"} == {f"eaves::{case.operation}_backward"}


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_second_derivatives(case):
    function, leaves = prepared(case, torch.float64)
    result = function(*leaves)
    incoming = torch.randn_like(result)
    formulas = torch.autograd.grad(result, leaves, incoming, create_graph=True)
    for formula, kernel in zip(formulas, torch.autograd.grad(result, leaves, incoming), strict=True):
        torch.testing.assert_close(formula, kernel, rtol=1e-11, atol=1e-12)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("create_graph", [False, True])
def test_each_row_of_the_loss_has_its_own_gradient(create_graph, torch_place):
    logits = torch_place.array([[math.nan, 1, 2], [0, 1, 2], [0, 1, 2]]).requires_grad_()
    loss = eaves.cross_entropy(logits, torch_place.array([255, 2, 0], torch.int64), ignore_index=255)
    (found,) = torch.autograd.grad(loss, logits, torch_place.array([0, 2, 1]), create_graph=create_graph)
    assert_close(loss, [0, 0.407606, 2.407606])
    assert_close(found, [[0, 0, 0], [0.1800612, 0.489457, -0.669518], [-0.9099694, 0.2447285, 0.665241]])
    assert_close(logits[1:], [[0, 1, 2]] * 2)


def test_a_scaled_loss_is_rounded_once(torch_place):
    logits = torch_place.array([[0, -20]], torch.float16).requires_grad_()
    (eaves.cross_entropy(logits, torch_place.array([0], torch.int64)).sum() * 2**24).backward()
    assert logits.grad[0, 1].item() == pytest.approx(2**24 * math.exp(-20), rel=1e-3)


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gates_at_their_ends(create_graph, torch_place):
    gate, up = (torch_place.array(x).requires_grad_() for x in ([7, 7.5, 1], [-7, 7, -7.5]))
    dgate, dup = torch.autograd.grad(
        eaves.swiglu(gate, up, limit=7).sum(), [gate, up], create_graph=create_graph
    )
    assert (dgate != 0).tolist() == [True, False, True]
    assert (dup != 0).tolist() == [True, True, False]
    for approximate in ("none", "tanh"):
        gate = torch_place.array([1e20, -1e20]).requires_grad_()
        result = eaves.geglu(gate, torch.ones_like(gate), approximate=approximate)
        assert_close(torch.autograd.grad(result.sum(), gate, create_graph=create_graph)[0], [1, 0])


def test_options_that_make_no_sense_are_refused(place):
    x, targets = place.array([[1, 2]]), place.array([0], torch.int64)
    for argument, call in {
        "weight_offset": lambda: eaves.rms_norm(x, None, weight_offset=1),
        r"out\[1\]": lambda: eaves.rms_norm_backward(x, x, None, out=(None, place.array([0, 0]))),
        "limit": lambda: eaves.swiglu_backward(x, x, x, limit=0),
        "approximate": lambda: eaves.geglu(x, x, approximate="erf"),
        "alpha": lambda: eaves.cross_entropy(x, targets, alpha=2),
        "softcap": lambda: eaves.cross_entropy(x, targets, softcap=0),
        "label_smoothing": lambda: eaves.cross_entropy(x, targets, label_smoothing=1.5),
    }.items():
        with pytest.raises(ValueError, match=f": {argument} .*must"):
            call()


@pytest.mark.parametrize(
    ("cap", "scores"), [(1e300, [0, 1, 2]), (1e39, [0, 1, 2]), (1e-39, [0] * 3), (1e-50, [0] * 3)]
)
def test_a_soft_cap_beyond_the_range_of_the_compute_type(cap, scores, place):
    x, scores = place.array([0, 1, 2]), torch.tensor(scores, dtype=torch.float64)
    assert (fetch(eaves.copy(x, softcap=cap)) - scores).abs().max() < 1e-37
    assert_close(eaves.cross_entropy(x, place.array(1, torch.int64), softcap=cap), -scores.log_softmax(0)[1])
    cache, lengths = x.reshape(1, 3, 1, 1), place.array([3], torch.int64)
    _, lse = eaves.decode_attention(place.array([[[1]]]), cache, cache, lengths, softcap=cap)
    assert_close(lse, [[scores.logsumexp(0)]])
