"""Every operation with random options, shapes, views, types and extreme values, against float64."""

import inspect

import pytest

from campaign import CALLS, Chance, check
from campaign.check import function_of
from cases import CASES

USUAL_COUNT = 30


@pytest.mark.parametrize("operation", sorted({case.operation for case in CASES}))
def test_every_option_of_every_operation_is_drawn(operation):
    drawn = {"out"}  # `check` adds it
    parameters = inspect.signature(function_of(operation)).parameters.keys()
    for seed in range(USUAL_COUNT):
        drawn |= CALLS[operation](Chance(seed)).arguments.keys()
        if drawn >= parameters:
            return
    pytest.fail(f"no call has {parameters - drawn}")


@pytest.mark.parametrize("operation", CALLS)
def test_random_calls(operation, place, seeds):
    for seed in seeds(USUAL_COUNT):
        c = Chance(f"{operation} {place.library} {seed}", on_gpu=place.device == "cuda")
        check(c, operation, CALLS[operation](c), place, print)
