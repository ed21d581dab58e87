"""Under torch.compile a write to a view lands where an eager one does, and nowhere else."""

import functools

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import eaves
from cases import CASES, Draw
from places import arrays_in, each_array, same_bits

WRITERS = {case.operation: case for case in reversed(CASES) if case.written or case.takes_out}
WRITERS |= {case.operation: case for case in CASES if case.name == "rms_norm/residual"}
ONE_PAIR = eaves.RopeFrequencies(2)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_as_eager(step, calls, **options):
    """Each call makes (memory, arguments). All the memory must end as eager leaves it, and the results too."""
    compiled = torch.compile(step, fullgraph=True, **options)
    for call in calls:
        outcomes = []
        for function in (step, compiled):
            memory, arguments = call()
            outcomes.append(arrays_in([function(*arguments), memory]))
        assert not all(map(same_bits, arrays_in(memory), arrays_in(call()[0])))
        for want, got in zip(*outcomes, strict=True):
            assert same_bits(got, want)


def embedded(x, start):
    """Memory, and a view of it from `start` whose [2] holds x."""
    memory = torch.arange(start + 3 * x.numel() + 1).to(x.device, x.dtype)
    stack = memory[start:-1].view(3, *x.shape)
    stack[2] = x
    return memory, stack


@pytest.mark.parametrize("case", WRITERS.values(), ids=str)
def test_every_operation_that_writes(case):
    """One graph writes a view made inside and one passed in, and is then reused at other offsets."""
    arguments = case.make(Draw(torch.float32))
    if case.takes_out:
        arguments["out"] = each_array(case.function(**each_array(arguments, torch.clone)), torch.zeros_like)
    written = {name: arguments.pop(name) for name in [*case.written.split(), "out"] if name in arguments}
    function = case.function

    def step(stacks, views):
        inside = {n: tuple(s[2] for s in x) if isinstance(x, tuple) else x[2] for n, x in stacks.items()}
        return function(**arguments, **inside), function(**arguments, **views)

    def call(start):
        memory = []

        def embed(x):
            whole, stack = embedded(x, start)
            memory.append(whole)
            return stack

        return memory, (each_array(written, embed), each_array(written, lambda x: embed(x)[2]))

    assert_as_eager(step, [lambda: call(0), lambda: call(5)], backend="aot_eager")


def doubling(target):
    return eaves.add(target, target, out=target) + 1


def many_views(stacks, halves):
    """Each kind of view that PyTorch remakes in its own way."""
    x, y, z, w, u, t = stacks
    eaves.add(x[0], x[0], out=x[1])
    results = [
        doubling(view) for view in (y[1:], y[:, 1:, 1:], y.mT[1], z[::2], z.unbind(1)[1], z.flatten()[2:])
    ]
    results += [doubling(w.detach()[1:]), doubling(w[1].view(torch.int32).view(torch.float32))]
    eaves.softmax_partials(x[0], out=(u[1, :1, :2].detach(), u[0, 1:2, :2].detach()))
    made = t + 1
    q, k = made[1:, :1, :2], made[1:, 1:, :2]
    eaves.rope_at(q, k, ONE_PAIR, torch.arange(q.shape[0], device=q.device), layout="thd", out=(q, k))
    tokens = -torch.ones_like(halves[0][0, :1])
    eaves.append_kv(tokens, tokens, *halves, torch.zeros(1, dtype=torch.int64, device=q.device))
    return results, made


def call_of_many_views(place, start, rows):
    memory = place.put([torch.arange(start + rows * 6.0) for _ in range(6)] + [torch.arange(24.0 + start)])
    halves = memory[6][start : start + 16].view(2, 1, 4, 1, 2).unbind()
    return memory, ([flat[start:].view(rows, 2, 3) for flat in memory[:6]], halves)


@pytest.mark.parametrize(
    ("dynamic", "starts_and_rows"),
    [(False, [(0, 4), (4, 4)]), (None, [(4, 4), (4, 5), (0, 5)]), (True, [(0, 4), (0, 5)])],
    ids=["static", "automatic", "dynamic"],
)
def test_kinds_of_view(dynamic, starts_and_rows, torch_place):
    calls = [functools.partial(call_of_many_views, torch_place, *pair) for pair in starts_and_rows]
    assert_as_eager(many_views, calls, backend="aot_eager", dynamic=dynamic)


def test_inductor_keeps_each_offset(torch_place):
    def step(x, tokens, k_cache, v_cache, slots):
        eaves.add(x[0], x[0], out=x[1])
        eaves.append_kv(tokens, tokens, k_cache, v_cache, slots)

    def call(rows):
        x, flat, tokens = torch_place.put([torch.ones(2, rows, 3), torch.arange(24.0), -torch.ones(1, 1, 2)])
        halves = flat[:16].view(2, 1, 4, 1, 2)
        return [x, flat], (x, tokens, halves[0], halves[1], torch_place.array([0], torch.int64))

    assert_as_eager(step, [lambda: call(2), lambda: call(5)], dynamic=True)


def test_a_cache_that_is_cut_inside_is_not_copied():
    def step(tokens, cache, slots):
        eaves.append_kv(tokens, tokens, cache[1, 0], cache[1, 1], slots)

    cache = torch.zeros(3, 2, 5, 4, 2, 6)
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    _, [code] = run_and_get_code(compiled, torch.ones(1, 2, 6), cache, torch.tensor([7]))
    assert "empty_strided_cpu(" not in code
    assert cache.sum() == cache[1, :, 1, 3].sum() == 24
