"""eaves.nn.linear_cross_entropy against PyTorch in float64."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import eaves
import reference
from cases import FLOATS
from eaves._torch import linear_loss
from eaves.nn import linear_cross_entropy

CLASSES = 101


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(linear_loss, "LOGITS_BYTES", 3000)


def draw(dtype, device="cpu", rows=(3, 17)):
    arrays = [torch.randn(*rows, 16), torch.randn(CLASSES, 16) / 4, torch.randn(CLASSES)]
    targets = torch.randint(CLASSES, rows).masked_fill(torch.rand(rows) < 0.2, -100)
    return [x.to(device, dtype).requires_grad_() for x in arrays], targets.to(device)


def exact(leaves, targets, scale=1.0, reduction="mean", **options):
    copies = [x.detach().cpu().double().requires_grad_() for x in leaves]
    loss = reference.cross_entropy(functional.linear(*copies), targets.cpu(), **options).sum()
    loss = loss / (targets.cpu() != -100).sum() if reduction == "mean" else loss
    return loss, *torch.autograd.grad(loss * scale, copies)


def assert_near(found, expected, tolerance):
    for got, want in zip(found, expected, strict=True):
        assert (got.cpu().double() - want).norm() <= tolerance * want.norm()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "options", [{}, dict(reduction="sum", label_smoothing=0.1, softcap=2.0)], ids=["plain", "options"]
)
def test_the_loss_and_its_gradients(dtype, options, torch_place):
    leaves, targets = draw(dtype, torch_place.device)
    loss = linear_cross_entropy(*leaves[:2], targets, bias=leaves[2], **options)
    gradients = torch.autograd.grad(3 * loss, leaves, retain_graph=True)
    assert loss.dtype == torch.promote_types(dtype, torch.float32)
    assert_near([loss, *gradients], exact(leaves, targets, 3, **options), 4 * torch.finfo(dtype).eps)
    assert all(map(torch.equal, gradients, torch.autograd.grad(3 * loss, leaves)))


@pytest.mark.parametrize("frozen", range(3))
def test_any_argument_may_be_frozen(frozen):
    leaves, targets = draw(torch.float32)
    expected = exact(leaves, targets)
    leaves[frozen].requires_grad_(False)
    linear_cross_entropy(*leaves[:2], targets, bias=leaves[2]).backward()
    others = [i for i in range(3) if i != frozen]
    assert_near([leaves[i].grad for i in others], [expected[1 + i] for i in others], 1e-6)
    with torch.no_grad():
        assert_near([linear_cross_entropy(*leaves[:2], targets, bias=leaves[2])], expected[:1], 1e-6)


@pytest.mark.parametrize("rows", [(), (0,), (5,)])
def test_no_counted_target_gives_zeros(rows, torch_place):
    leaves, targets = draw(torch.bfloat16, torch_place.device, rows)
    loss = linear_cross_entropy(*leaves[:2], targets.fill_(-100), bias=leaves[2])
    assert all((x == 0).all() for x in (loss, *torch.autograd.grad(loss, leaves)))


def test_many_chunks_do_not_add_up_their_roundings(torch_place):
    leaves, targets = draw(torch.bfloat16, torch_place.device, (2000,))
    found = torch.autograd.grad(linear_cross_entropy(*leaves[:2], targets, bias=leaves[2]), leaves)
    assert_near(found, exact(leaves, targets)[1:], torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_it_follows_autocast(dtype, torch_place):
    leaves, targets = draw(torch.float32, torch_place.device)
    with torch.autocast(leaves[0].device.type, dtype):
        loss = linear_cross_entropy(*leaves[:2], targets, bias=leaves[2])
    rounded = [x.to(dtype) for x in leaves]
    assert loss == linear_cross_entropy(*rounded[:2], targets, bias=rounded[2])
    assert_near(torch.autograd.grad(loss, leaves), exact(leaves, targets)[1:], 4 * torch.finfo(dtype).eps)


def test_a_scaled_loss_keeps_gradients_that_float16_would_lose(torch_place):
    (hidden, weight, bias), targets = draw(torch.float16, torch_place.device)
    with torch.no_grad():
        bias[50:] = -14  # these classes get probabilities of about 1e-8
    targets = targets.clamp(max=49)
    loss = linear_cross_entropy(hidden, weight, targets, bias=bias)
    (found,) = torch.autograd.grad(loss * 2**17, weight)
    assert_near([found[50:]], [exact([hidden, weight, bias], targets, 2**17)[2][50:]], 0.02)


def test_the_logits_stay_within_their_bytes(monkeypatch):
    sizes, real = [], eaves.cross_entropy
    monkeypatch.setattr(
        linear_loss.ops,
        "cross_entropy",
        lambda x, *a, **k: sizes.append(x.untyped_storage().nbytes()) or real(x, *a, **k),
    )
    leaves, targets = draw(torch.float32)
    linear_cross_entropy(*leaves[:2], targets)
    assert len(sizes) > 1
    assert max(sizes) <= linear_loss.LOGITS_BYTES


def test_it_compiles_to_one_graph():
    leaves, targets = draw(torch.float32)
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    loss = compiled(*leaves[:2], targets, bias=leaves[2], softcap=3.0)
    assert_near([loss, *torch.autograd.grad(loss, leaves)], exact(leaves, targets, softcap=3.0), 1e-6)


@pytest.mark.gpu
def test_it_never_waits_for_the_gpu():
    leaves, targets = draw(torch.bfloat16, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        linear_cross_entropy(*leaves[:2], targets).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert leaves[1].grad.isfinite().all()


def test_bad_arguments_are_named():
    (hidden, weight, bias), targets = draw(torch.float32)
    good = dict(hidden=hidden, weight=weight, bias=bias, targets=targets)
    for name, value, error in [
        ("hidden", hidden[..., 1:], ValueError),
        ("weight", weight.half(), TypeError),
        ("weight", weight.detach().numpy(), TypeError),
        ("bias", bias[1:], ValueError),
        ("targets", targets.flatten(), ValueError),
        ("targets", targets.float(), TypeError),
        ("targets", targets.clamp(min=CLASSES), ValueError),
        ("softcap", 0.0, ValueError),
        ("softcap", "30", TypeError),
        ("ignore_index", 1.5, TypeError),
        ("reduction", "none", ValueError),
    ]:
        with pytest.raises(error, match=f"cross_entropy: {name} must"):
            linear_cross_entropy(**good | {name: value})


def test_the_module_loads_at_first_use():
    script = "import sys, eaves; assert 'torch' not in sys.modules; eaves.nn.linear_cross_entropy"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
