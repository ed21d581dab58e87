"""The operators under torch.compile and PyTorch's other tracers."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import eaves
from cases import CASES, FREQUENCIES, Draw
from places import arrays_in, assert_close, each_array, same_bits


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    """Notes the calls that reach eaves' operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "eaves":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def forms_of(case, arguments):
    """The arguments, and the same with `out`."""
    if not case.takes_out:
        return [arguments]
    out = each_array(case.function(**each_array(arguments, torch.clone)), torch.zeros_like)
    return [arguments, each_array(arguments, torch.clone) | {"out": out}]


def doubled(arguments, sizes):
    """Every axis of one of these sizes is repeated, and the axes keep their order in memory."""

    def grow(x):
        larger = x.repeat([2 if size in sizes else 1 for size in x.shape]) if x.ndim else x
        return torch.empty_permuted(larger.shape, x.dim_order(), dtype=x.dtype).copy_(larger)

    return each_array(arguments, grow)


def at_other_sizes(case, arguments):
    """Doubles as many of the sizes as the operation allows. 0 and 1 stay, since PyTorch specialises on them."""
    sizes = set()
    for size in sorted({size for x in arrays_in(arguments) for size in x.shape if size > 1}):
        with contextlib.suppress(ValueError):
            case.function(**doubled(arguments, sizes | {size}))
            sizes.add(size)
    assert sizes
    return doubled(arguments, sizes)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_fullgraph_with_dynamic_shapes(case):
    function = case.function
    compiled = torch.compile(
        lambda forms: [function(**f) for f in forms], backend="aot_eager", fullgraph=True, dynamic=True
    )
    first = case.make(Draw(torch.bfloat16))
    for arguments, stance in [(first, "default"), (at_other_sizes(case, first), "fail_on_recompile")]:
        forms = forms_of(case, arguments)
        if isinstance(out := forms[-1].get("out"), tuple):
            forms.append(forms[0] | {"out": (None, *out[1:])})
        eager, traced = each_array(forms, torch.clone), each_array(forms, torch.clone)
        with torch.compiler.set_stance(stance):
            expected, results = [function(**form) for form in eager], compiled(traced)
        for got, want in zip(arrays_in([results, traced]), arrays_in([expected, eager]), strict=True):
            assert same_bits(got, want)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_opcheck(case):
    for form in forms_of(case, case.make(Draw(torch.float32))):
        with Recorder() as recorder:
            result = case.function(**form)
        [(operator, args)] = recorder.calls
        if "out" not in form:
            for x in arrays_in([form[name] for name in case.differentiable.split()]):
                x.requires_grad_()
            assert any(x.requires_grad for x in arrays_in(args)) == bool(case.differentiable)
        checks = ["test_autograd_registration", "test_faketensor"]
        # These two compare values with operations that PyTorch lacks for fp8: the arguments, and the results.
        checks += ["test_schema"] * (not has_fp8(args)) + ["test_aot_dispatch_dynamic"] * (not has_fp8(result))
        assert set(torch.library.opcheck(operator, args, test_utils=checks).values()) == {"SUCCESS"}


def has_fp8(value):
    return any(x.element_size() == 1 and x.is_floating_point() for x in arrays_in(value))


def test_one_graph_serves_every_size():
    def block(x, weight):
        peak, total = eaves.softmax_partials(eaves.rms_norm(x, weight), 4)
        return eaves.column_sum(eaves.concat([peak, total], 1))

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in [((3, 10), "default"), ((7, 21), "fail_on_recompile")]:
        x, weight = torch.randn(shape), torch.randn(shape[1])
        with torch.compiler.set_stance(stance):
            assert same_bits(compiled(x, weight), block(x, weight))


def rotate_packed(qkv, positions):
    q, k, v = (part.unflatten(-1, (-1, 8)) for part in qkv.split([32, 16, 16], -1))
    eaves.rope_at(q, k, FREQUENCIES, positions, layout="thd", out=(q, k))
    return eaves.concat([q, k, v], 1)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_in_place_on_views_of_one_buffer(torch_place, backend):
    original = torch.randn(5, 64), torch.arange(5)
    eager, traced = torch_place.put(original), torch_place.put(original)
    result = torch.compile(rotate_packed, backend=backend, fullgraph=True)(*traced)
    assert same_bits(result, rotate_packed(*eager))
    assert same_bits(traced[0], eager[0])
    assert not same_bits(traced[0], original[0])


def test_training_step(torch_place):
    def loss(x, weight):
        return eaves.dot(eaves.softmax(eaves.gemv(weight, x)), x)

    original = torch.randn(6), torch.randn(6, 6)
    gradients = []
    for step in (loss, torch.compile(loss, backend="aot_eager", fullgraph=True)):
        leaves = [x.requires_grad_() for x in torch_place.put(original)]
        gradients.append(torch.autograd.grad(step(*leaves), leaves))
    for got, want in zip(*gradients, strict=True):
        assert_close(got, want)


@pytest.mark.gpu
def test_compiled_cuda_graphs():
    def step(x):
        return eaves.nrm2(eaves.softmax(x)[0])

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randn(2, 2**20, device="cuda")
        assert same_bits(compiled(x), step(x))


def test_the_first_call_of_a_process_can_be_compiled():
    script = """if True:
        import eaves, torch
        double = torch.compile(lambda x: eaves.add(x, x), backend="eager", fullgraph=True)
        print(double(torch.ones(1)).item())"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "2.0"


def test_tensors_with_no_memory():
    assert eaves.logsumexp(torch.empty(2, 3, device="meta")).shape == (2,)
    assert eaves.logsumexp(torch.empty((), device="meta")).shape == ()
    with FakeTensorMode():
        fake = torch.empty(2, 3)
    assert eaves.permute(fake, (1, 0)).shape == (3, 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize(
    "trace", [lambda f, x: make_fx(f)(x), getattr(torch.jit, "trace", None)], ids=["make_fx", "jit"]
)
def test_tracing_real_tensors_records_the_call(trace):
    if trace is None:
        pytest.skip("this PyTorch has no torch.jit.trace")
    graph = trace(lambda x: eaves.add(x, x), torch.ones(2))
    assert_close(graph(torch.full((2,), 3.0)), [6, 6])
