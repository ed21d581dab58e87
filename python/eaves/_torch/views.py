"""Makes a compiled write to a view land where an eager one does.

torch.compile remakes a written view from its base, by an offset into the storage. It misplaces the view when
that offset is symbolic, when the base has one too, or when the graph is reused at another. So it is given no
views: an operator gets their bases, with numbers that place each view, and makes the views itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import SymInt, Tensor

from eaves._table import ops

# For each written tensor, `places` holds the position of its base among them, its offset from the start of that
# base, its rank, its sizes and its strides. An absent one has just ABSENT.
ABSENT = -1


def placed(bases: Sequence[Any], places: list[int]) -> list[Tensor | None]:
    """The written tensors, from what `write_through_bases` passed for them."""
    views: list[Tensor | None] = []
    numbers = iter(places)
    for position in numbers:
        if position == ABSENT:
            views.append(None)
            continue
        base, offset, rank = bases[position], next(numbers), next(numbers)
        sizes, strides = ([next(numbers) for _ in range(rank)] for _ in range(2))
        views.append(base.as_strided(sizes, strides, base.storage_offset() + offset))
    return views


def offset_in(base: Tensor, view: Tensor) -> Any:
    """Where a view starts in its base, in terms that a compiled graph gets right; None if there are none."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    # Inductor reads from the wrong place when it clones a base that starts inside its storage.
    if base.dtype != view.dtype or not statically_known_true(base.storage_offset() == 0):
        return None
    offset = view.storage_offset()
    if not isinstance(offset, SymInt):
        return offset
    # The graph would ask the view for its offset at run time, so work it out from the sizes instead.
    sizes = {n.node.expr: n for n in (*view.shape, *base.shape, *base.stride()) if isinstance(n, SymInt)}
    formula = offset.node.expr
    return sympy_interp(PythonReferenceAnalysis, sizes, formula) if formula.free_symbols <= {*sizes} else None


def write_through_bases(written: Sequence[Any], write: Callable[[list[Any], list[int]], None]) -> None:
    """Calls write(bases, places) in a graph that is being functionalized. A view with no place is copied."""
    from torch._higher_order_ops.auto_functionalize import get_base

    bases: list[Any] = [None] * len(written)
    places: list[int] = []
    copies = []
    holders: dict[Any, int] = {}  # by storage, the position of the one base that stands for it
    for position, view in enumerate(written):
        if view is None:
            places.append(ABSENT)
            continue
        base = view if get_base(view) is None else get_base(view)
        holder, offset = holders.get(base.untyped_storage(), position), offset_in(base, view)
        if offset is not None and (holder == position or bases[holder] is base):
            holders[base.untyped_storage()], bases[holder] = holder, base
            places += [holder, offset, view.ndim, *view.shape, *view.stride()]
        else:
            bases[position] = copy = ops.copy(view)  # Inductor would optimise PyTorch's own copy away
            copies.append((view, copy))
            places += [position, 0, copy.ndim, *copy.shape, *copy.stride()]
    write(bases, places)
    for view, copy in copies:
        view.copy_(copy)
