"""Sends a call straight to C++ or, if PyTorch has to see it, through PyTorch's dispatcher."""

import sys
from typing import Any

from eaves._native import operations


def run(name: str, *arguments: Any) -> Any:
    """Runs an operation on all of its arguments, in the order of its Python signature."""
    compiler = sys.modules.get("torch.compiler")
    try:
        compiling = compiler is not None and compiler.is_dynamo_compiling()
    except AttributeError:  # an old PyTorch, whose tensors are refused below, or one still being imported
        compiling = False
    if not compiling:
        result = operations[name](arguments, True)
        if result is not NotImplemented:
            return result
    from eaves._torch import dispatch

    return dispatch(name, arguments)
