"""Lays a call's arrays out at random, runs it, and holds every element against the reference."""

import inspect
import math

import numpy as np
import torch

import eaves
import reference
from campaign.chance import F32, F64, compute_type
from cases import table
from places import arrays_in, each_array, fetch, in_bytes, same_bits

SLACK = {F32: 3e-5, F64: 1e-12}  # assert_close's
PROBES = 8


def function_of(operation):
    return table if operation == "table" else getattr(eaves, operation)


class Layouts:
    """Puts tensors in buffers of random bytes, as views that are padded, stepped, reversed or transposed."""

    def __init__(self, c, place):
        self.c, self.place, self.records = c, place, []
        self.tangle = c.pick(0, 0.15, 0.4)

    def view_for(self, shape, repeated):
        """The size of a buffer, and a function that cuts the view from one of any library."""
        c, rank = self.c, len(shape)
        order = c.sample(range(rank), rank) if c.random() < self.tangle else list(range(rank))
        sizes, cuts = [], []
        for axis in order:
            size = 1 if axis in repeated else shape[axis]
            step = c.pick(2, 3) if c.random() < self.tangle / 3 else 1
            sizes.append(size * step + (c.pick(1, 3, 8, 16)) * (size > 3 and c.random() < self.tangle))
            backwards = self.place.library != "torch" and size > 0 and c.random() < self.tangle / 2
            cuts.append(slice((size - 1) * step, None, -step) if backwards else slice(0, size * step, step))
        start, count = c.pick(1, 2, 3, 4, 8) if c.random() < self.tangle else c.pick(0, 64), math.prod(sizes)

        def cut(buffer):
            x = buffer[start : start + count].reshape(sizes)[(*cuts, ...)]
            axes = [order.index(axis) for axis in range(rank)]
            if isinstance(x, torch.Tensor):
                return x.permute(axes).expand(shape)
            x = x.transpose(axes) if rank else x
            return np.broadcast_to(x, shape) if repeated else x  # CuPy takes over NumPy's function

        return max(1, start + count + c.pick(0, 16)), cut

    def put(self, x, written=False):
        repeated = [axis for axis in range(x.ndim) if x.stride(axis) == 0 and x.numel() and not written]
        size, cut = self.view_for(tuple(x.shape), repeated)
        offsets = torch.from_numpy(cut(np.arange(size)).flatten())
        before = in_bytes(self.c.bits([size], x.dtype))
        before[offsets] = in_bytes(x)
        buffer = self.place.put(before.view(-1).view(x.dtype))
        self.records.append((view := cut(buffer), buffer, before, offsets))
        return view

    def check_unchanged(self, but):
        for view, buffer, before, offsets in self.records:
            changed = in_bytes(fetch(buffer)) != before
            if any(view is target for target in but):
                changed[offsets] = False
            assert not changed.any(), f"bytes changed that no result owns, in or around {described(view)}"


def described(x):
    strides = x.stride() if isinstance(x, torch.Tensor) else tuple(step // x.itemsize for step in x.strides)
    return f"{x.dtype} {tuple(x.shape)} by {strides}"


def rounded(x, dtype):
    if dtype.itemsize == 1:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype).double()


def outcome(call, result, arguments):
    """The results by their places, and the written arguments by their names."""
    return dict(enumerate(arrays_in(result))) | {name: arguments[name] for name in call.written.split()}


def exactly(operation, call, change=lambda x: x):
    def exact(x):
        if call.moves:
            return x
        return change(x.double()).clone(memory_format=torch.contiguous_format) if x.is_floating_point() else x

    arguments = each_array(call.arguments | call.restated, exact)
    return outcome(call, getattr(reference, operation)(**arguments), arguments)


def check_near(c, operation, call, found, expected):
    """An element may be off by as much as the reference moves when its inputs are disturbed a little.

    That measures the cancellation in each element, whatever the operation. Most calls need no such probe.
    """
    compute = compute_type(*(x.dtype for x in arrays_in([call.arguments, found])))
    slack, underflow = SLACK[compute], torch.finfo(compute).tiny * c.gain
    moved = dict.fromkeys(found, torch.zeros((), dtype=F64))

    def complaint(key):
        got, want = found[key], expected[key].double()
        relative = slack if got.dtype == F64 else max(slack, 2.0**-23)
        allowed = relative * want.abs() + slack * call.floors.get(key, 0) + moved[key] + underflow
        low, high = (rounded(want + sign * allowed.nan_to_num(0, 0), got.dtype) for sign in (-1, 1))
        got = got.double()
        wrong = ~(((low <= got) & (got <= high)) | (got == want) | (got.isnan() & want.isnan()))
        if not wrong.any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        return f"{wrong.sum()} wrong in result {key}; at {at}: {got[at]}, not {want[at]} within {allowed[at]}"

    for probe in range(2 * PROBES):
        if not any(map(complaint, found)):
            return
        noise, step = torch.Generator().manual_seed(probe // 2), (-1) ** probe * slack / 8

        def disturbed(x, noise=noise, step=step):
            return x * (1 + step * torch.randn(x.shape, generator=noise).double())

        for key, value in exactly(operation, call, disturbed).items():
            moved[key] = moved[key].maximum((value - expected[key]).abs().nan_to_num(0, 0))
    assert not (complaints := list(filter(None, map(complaint, found)))), complaints


def chosen_out(c, call, expected, arguments, layouts):
    """New arrays, inputs and None, at random."""
    out = []
    for index, dtype in enumerate(call.types):
        shape, choice = expected[index].shape, None
        fitting = [
            arguments[name]
            for name in call.reuses.get(index, "").split()
            if (x := call.arguments.get(name)) is not None
            and (x.shape, x.dtype) == (shape, dtype)
            and x.is_contiguous()
            and not any(arguments[name] is taken for taken in out)
        ]
        if fitting and c.one_in(2):
            choice = c.choice(fitting)
        elif len(call.types) == 1 or not c.one_in(4):
            choice = layouts.put(c.bits(shape, dtype), written=True)
        out.append(choice)
    return out


def check(c, operation, call, place, log):
    """`log` gets the arguments before they are used."""
    function, layouts = function_of(operation), Layouts(c, place)
    expected = exactly(operation, call)
    arguments = {
        name: each_array(value, lambda x, name=name: layouts.put(x, name in call.written.split()))
        for name, value in call.arguments.items()
    }
    if "gradient" in arguments and call.arguments["gradient"] is call.arguments["logits"]:
        arguments["logits"] = arguments["gradient"]
    parameters = inspect.signature(function).parameters
    if "out" in parameters and "out" not in arguments and c.one_in(2):
        out = chosen_out(c, call, expected, arguments, layouts)
        count = str(parameters["out"].annotation).count("Array")
        arguments["out"] = out[0] if count == 1 else (*out, *[None] * (count - len(out)))
        if c.one_in(2):
            arguments.pop("dtype", None)
    shown = each_array(arguments, described)
    log({name: vars(value) if isinstance(value, eaves.Quantized) else value for name, value in shown.items()})
    result = function(**arguments)

    results = arrays_in(result)
    assert all(map(place.holds, results))
    assert all(any(given is array for array in results) for given in arrays_in(arguments.get("out")))
    layouts.check_unchanged(but=arrays_in([arguments.get(name) for name in ("out", *call.written.split())]))
    found = each_array(outcome(call, result, arguments), fetch)
    assert [found[index].dtype for index in range(len(results))] == call.types
    assert {key: x.shape for key, x in found.items()} == {key: x.shape for key, x in expected.items()}
    if call.verify:
        call.verify(found, expected)
    elif call.moves:
        assert all(same_bits(found[key], expected[key]) for key in found)
    else:
        check_near(c, operation, call, found, expected)
