"""Every operation on every library and device, against float64."""

import inspect

import pytest
import torch

import eaves
from cases import CASES, FLOATS, Draw
from places import arrays_in, each_array, fetch, is_contiguous, same_bits


def test_every_operation_has_a_case_and_a_docstring():
    functions = {name for name in eaves.__all__ if inspect.isfunction(getattr(eaves, name))}
    assert functions | {"table"} == {case.operation for case in CASES}
    assert all(getattr(eaves, name).__doc__ for name in eaves.__all__)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, place):
    for dtype in FLOATS:
        original = case.make(Draw(dtype))
        placed = place.put(original)
        result = case.function(**placed)
        case.check(original, placed, result, dtype)
        for array in arrays_in(result):
            assert place.holds(array)
            assert is_contiguous(array.swapaxes(-1, -2) if case.name.endswith("_column") else array)


@pytest.mark.parametrize("case", [case for case in CASES if case.takes_out], ids=str)
def test_out_is_written_and_returned(case, place):
    original = case.make(Draw(torch.bfloat16))
    expected = case.function(**place.put(original))
    blank = each_array(expected, lambda array: torch.zeros_like(fetch(array)))
    choices = [blank]
    if isinstance(blank, tuple):
        choices += [(*blank[:i], None, *blank[i + 1 :]) for i in range(len(blank))]
    for out in place.put(choices):
        result = case.function(**place.put(original), out=out)
        assert all(map(same_bits, arrays_in(result), arrays_in(expected)))
        assert all(any(given is array for array in arrays_in(result)) for given in arrays_in(out))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_exactly_the_written_tensors_get_a_new_version(case):
    arguments = each_array(case.make(Draw(torch.float32)), torch.clone)
    if case.takes_out:
        arguments["out"] = case.function(**each_array(arguments, torch.clone))
    before = each_array(arguments, lambda tensor: tensor._version)
    case.function(**arguments)
    after = each_array(arguments, lambda tensor: tensor._version)
    assert {name for name in after if after[name] != before[name]} == {
        *case.written.split(),
        *["out"] * case.takes_out,
    }


@pytest.mark.parametrize("case", [case for case in CASES if case.operation == "permute_matrix"], ids=str)
def test_permute_matrix_inverse(case, place):
    arguments = place.put(case.make(Draw(torch.float16)))
    undone = eaves.permute_matrix(**arguments | {"x": eaves.permute_matrix(**arguments)}, inverse=True)
    assert same_bits(undone, arguments["x"])
