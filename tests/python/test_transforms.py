"""Every operation under vmap, with sizes that depend on data, and under tracers."""

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import eaves
from cases import CASES, Draw
from places import arrays_in, assert_close, each_array, same_bits

ALIKE = ("axis", "dtype", "fp8", "convert", "0213_column", "20314_row")  # traced as another form is


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def forms_of(case):
    arguments = case.make(Draw(torch.float32))
    outs = [{"out": case.function(**each_array(arguments, torch.clone))}] if case.takes_out else []
    return [each_array(arguments | out, torch.clone) for out in [{}, *outs]]


def on_tensors(case, form):
    """The call as a function of its tensors, which gives a list of tensors."""

    def function(*tensors):
        given = iter(tensors)
        return arrays_in(case.function(**each_array(form, lambda _: next(given))))

    return function


@pytest.mark.parametrize("case", CASES, ids=str)
def test_vmap(case, torch_place):
    for forms in zip(*(torch_place.put(forms_of(case)) for _ in range(3)), strict=True):
        function, members = (
            on_tensors(case, forms[0]),
            each_array(list(map(arrays_in, forms)), torch.Tensor.contiguous),
        )
        batch = [torch.stack(parts).movedim(0, -1) for parts in zip(*members, strict=True)]
        batched = torch.vmap(function, in_dims=-1, out_dims=-1)
        results, empty = batched(*batch), batched(*(x[..., :0] for x in batch))
        assert [x.shape for x in empty] == [(*x.shape[:-1], 0) for x in results]
        for index, tensors in enumerate(members):
            for got, want in zip(results + batch, function(*tensors) + tensors, strict=True):
                torch.testing.assert_close(got[..., index].double(), want.double(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("case", [case for case in CASES if case.differentiable], ids=str)
def test_gradients_through_vmap(case):
    form = forms_of(case)[0]
    function, tensors = on_tensors(case, form), arrays_in(form)
    leaves = [x.requires_grad_() for name in case.differentiable.split() for x in arrays_in(form[name])]

    def gradients(results):
        return torch.autograd.grad(sum(x.where(x.isfinite(), 0).square().sum() for x in results), leaves)

    def with_the_first_batched(first):
        return function(first, *tensors[1:]) + function(*tensors)

    batched = torch.vmap(with_the_first_batched)(torch.stack([tensors[0]] * 2))
    for got, want in zip(gradients(batched), gradients(function(*tensors)), strict=True):
        assert_close(got, 4 * want.double(), slack=1e-3)


def test_vmap_refuses_a_write_that_it_cannot_keep():
    rows, total = torch.ones(2, 3), torch.zeros(3)
    with pytest.raises(ValueError, match="axpy: y must be batched"):
        torch.vmap(lambda x: eaves.axpy(1, x, total))(rows)
    with pytest.raises(RuntimeError, match=r"axpy: x must .* no gradient"):
        torch.vmap(lambda x, y: eaves.axpy(1, x, y))(rows.clone().requires_grad_(), rows)
    assert_close(torch.vmap(lambda r: eaves.rms_norm(total, total + 2, residual=r))(rows), [[2] * 3] * 2)


@pytest.mark.parametrize("case", [case for case in CASES if case.name.split("/")[-1] not in ALIKE], ids=str)
def test_sizes_that_depend_on_data(case):
    """Every size but 0 and 1 becomes one that the graph cannot ask about, forward or backward."""
    for form in forms_of(case)[: 1 if "/" in case.name else 2]:
        function, tensors = on_tensors(case, form), arrays_in(form)
        names = [] if "out" in form else case.differentiable.split()
        sizes = sorted({size for x in tensors for size in x.shape if size > 1})

        def step(keeps, *tensors, function=function, form=form, names=names, sizes=sizes):
            kept = {size: keep.nonzero()[:, 0] for size, keep in zip(sizes, keeps, strict=True)}
            selected = []
            for x, example in zip(tensors, arrays_in(form), strict=True):
                for axis, size in enumerate(example.shape):
                    x = x.index_select(axis, kept[size]) if size in kept else x
                selected.append(x)
            given = iter(selected)
            arguments = each_array(form, lambda _: next(given))
            leaves = [x.requires_grad_() for name in names for x in arrays_in(arguments[name])]
            results = function(*selected)
            floats = [x for x in results if x.is_floating_point()]
            gradients = (
                torch.autograd.grad(floats, leaves, [x.detach().cos() for x in floats]) if leaves else []
            )
            return [*results, *gradients, *selected]

        keeps = [torch.ones(size, dtype=torch.bool) for size in sizes]
        graph = make_fx(lambda *a: step(*a), tracing_mode="symbolic")(keeps, *tensors)
        for got, want in zip(graph(keeps, *tensors), step(keeps, *tensors), strict=True):
            torch.testing.assert_close(got.float(), want.float(), equal_nan=True)


def test_a_bias_on_the_rows_that_data_chose():
    step = torch.compile(lambda x, keep, w: eaves.add(x[keep], w).sum(), backend="aot_eager", fullgraph=True)
    for keep in ([True, True], [False, True], [False, False]):
        w = torch.ones(2, requires_grad=True)
        step(torch.ones(2, 2), torch.tensor(keep), w).backward()
        assert_close(w.grad, [sum(keep)] * 2)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_tracing_above_the_dispatcher(case):
    for traced, called in zip(forms_of(case), forms_of(case), strict=True):
        function, tensors = on_tensors(case, traced), arrays_in(called)
        graph = make_fx(function, pre_dispatch=True)(*arrays_in(traced))
        copies = each_array(tensors, torch.clone)
        assert all(map(same_bits, graph(*copies) + copies, function(*tensors) + tensors))


def test_numpy_numbers_in_a_compiled_function():
    def step(x, scale, axis, base):
        y = eaves.softmax(x, np.int64(0), scale=1 / np.sqrt(64))
        y = eaves.permute(eaves.copy(y, alpha=np.float32(3)), (np.int64(1), 0))
        return eaves.merge_attention(eaves.softmax(y, axis, scale=scale)[None], y[None, :, 0], base=base)[0]

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    x = torch.randn(2, 3, requires_grad=True)
    for scale in (np.float64(0.5), np.float64(2)):
        got, want = compiled(x, scale, 1, np.float64(2)), step(x, scale, 1, np.float64(2))
        assert same_bits(got, want)
        assert_close(*(torch.autograd.grad(y[0, 0], x)[0] for y in (got, want)))
