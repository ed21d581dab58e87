"""What Python adds to linear and its small weights. The shared cases cover graphs, types and libraries."""

import pytest
import torch

import eaves
from places import assert_close, same_bits

FORMATS = [("float8_e4m3fn", (4, 32)), ("int8", (1, 64)), ("uint4", (1, 32)), ("e2m1", (1, 16))]


def test_a_quantized_only_describes_its_arrays(place):
    codes, scales = place.array([[0xA9, 0x07]], torch.uint8), place.array([[2]])
    weight = eaves.Quantized(codes, scales, "uint4", [1, 4], factor=0.25)
    assert (weight.codes is codes, weight.scales is scales, weight.zeros) == (True, True, None)
    assert (weight.shape, weight.block, weight.code, weight.factor) == ((1, 4), (1, 4), "uint4", 0.25)
    scales *= 2
    assert_close(eaves.dequantize(weight), [[1, 2, -1, -8]])


@pytest.mark.parametrize("scale_dtype", ["float16", "bfloat16", "float32", "float8_e4m3fn", "uint8"])
@pytest.mark.parametrize(("code", "block"), FORMATS)
def test_values_that_the_codes_hold_come_back(code, block, scale_dtype, place):
    top = {"float8_e4m3fn": 448, "int8": 127, "uint4": 7, "e2m1": 6}[code]
    x = torch.tensor([top, -3, 0, 4.0]).repeat(2, 5, 16) / 8
    weight = eaves.quantize(place.put(x), code, block, scale_dtype=scale_dtype)
    assert str(weight.scales.dtype).removeprefix("torch.") == scale_dtype
    assert same_bits(eaves.dequantize(weight), x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("code", "block"), FORMATS)
def test_gradients_through_a_small_weight(code, block, dtype, torch_place):
    weight = eaves.quantize(torch_place.put(torch.randn(6, 64)), code, block, factor=0.5)
    x, bias, incoming = (torch_place.put(torch.randn(shape).to(dtype)) for shape in [(2, 3, 64), 6, (2, 3, 6)])
    eaves.linear(x.requires_grad_(), weight, bias.requires_grad_()).backward(incoming)
    assert_close(
        x.grad, incoming.double() @ eaves.dequantize(weight, "float64"), slack=torch.finfo(dtype).eps * 4
    )
    assert_close(bias.grad, incoming.double().sum((0, 1)))
    weight.scales.requires_grad_()
    with pytest.raises(RuntimeError, match=r"linear: scales must .* no gradient"):
        eaves.linear(x, weight)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_quantizing_and_training_inside_a_compiled_function(backend, torch_place):
    def step(x, weight):
        return eaves.linear(x, eaves.quantize(weight, "uint4", (1, 32), scale_dtype="bfloat16"))

    x, weight = torch_place.put([torch.randn(3, 64), torch.randn(5, 64)])
    got, want = (
        f(x.requires_grad_(), weight) for f in (torch.compile(step, backend=backend, fullgraph=True), step)
    )
    assert same_bits(got, want)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, want)))


X = torch.ones(2, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: eaves.quantize(X, "int4", (1, 4)), ValueError, "quantize: code"),
        (lambda: eaves.quantize(X, "int8", 4), TypeError, "quantize: block"),
        (lambda: eaves.quantize(X, "int8", (0, 4)), ValueError, "quantize: block"),
        (lambda: eaves.quantize(X[0], "int8", (1, 4)), ValueError, "quantize: x"),
        (lambda: eaves.quantize(X[:, :3], "e2m1", (1, 4)), ValueError, "quantize: x must have an even"),
        (lambda: eaves.quantize(X, "int8", (1, 4), scale_dtype="float64"), TypeError, "quantize: scale_dtype"),
        (lambda: eaves.dequantize(X), TypeError, "dequantize: weight"),
        (lambda: eaves.linear(X, None), TypeError, "linear: weight"),
        (lambda: eaves.linear(X, eaves.Quantized(X, X, "int8", (1, 1))), TypeError, "linear: codes"),
        (lambda: eaves.linear(X, eaves.Quantized(X.char(), X, "int8", (1, 2))), ValueError, "linear: scales"),
        (lambda: eaves.expert_linear(X, X[None], torch.ones(2, 1).int()), ValueError, "expert_linear: experts"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 64])
def test_an_aligned_call_takes_no_memory(rows):
    x, out = (torch.ones(rows, 4096, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    weight = eaves.quantize(torch.full((4096, 4096), 7.0, device="cuda"), "uint4", (1, 128))
    torch.cuda.reset_peak_memory_stats()
    eaves.linear(x, weight, out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert (out == 7 * 4096).all()
