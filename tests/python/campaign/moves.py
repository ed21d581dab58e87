"""Random moves, sums, BLAS and choices of tokens."""

import itertools
import math

import torch

import reference
from campaign.chance import ANY_FLOATS, BF16, F16, F32, F64, NOT_FINITE, Call, compute_type, draws, name_of
from cases import FLOATS
from places import SAME_WIDTH, same_bits

MOVABLE = [*ANY_FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int64, torch.complex128]


def moved(c, shape, **others):
    x = c.repeating(c.bits(shape, c.choice(MOVABLE)))
    return Call(dict(x=x, **others), [x.dtype], moves=True)


@draws("copy")
def copy(c):
    shape = c.shape(0, 1, 2, 3, 4, 6)
    if c.one_in(4):
        return moved(c, shape)
    source, dtype = c.pick(*ANY_FLOATS, torch.uint8, torch.int8), c.choice(ANY_FLOATS)
    compute = compute_type(source, dtype)
    alpha, bias = (c.pick(c.number(), c.floats(c.broadcastable(shape), compute)) for _ in range(2))
    options = c.some(alpha=alpha, bias=bias, softcap=c.number(positive=True))
    x = c.floats(shape, source, NOT_FINITE, True) if source.is_floating_point else c.bits(shape, source)
    restated = {"x": x.double()}
    return Call(dict(x=x, dtype=name_of(dtype), **options), [dtype], reuses={0: "x"}, restated=restated)


@draws("permute")
def permute(c):
    shape = c.shape(0, 2, 2, 3, 3, 4, 5, 8)
    axes = c.sample(range(len(shape)), len(shape))
    return moved(c, shape, axes=[axis - len(shape) * c.one_in(3) for axis in axes])


@draws("permute_matrix")
def permute_matrix(c):
    counts = {"0213_row": 2, "0213_column": 2, "20314_row": 3, "02413_column": 3, "bmm0213_row": 1}
    layout, count = c.choice([*counts.items(), ("bmm0321_column", 1)])
    *sizes, batch, m, n = c.shape(count + 3, least=1)
    if count == 1:
        shape = [batch * sizes[0], m, n]
    else:
        shape = [*[min(batch, 3)] * c.one_in(2), m * sizes[0], n * math.prod(sizes[1:])]
    if c.one_in(2):
        return moved(c, shape, layout=layout, sizes=sizes)
    shape = reference.permute_matrix(torch.empty(shape), layout, sizes).shape
    return moved(c, shape, layout=layout, sizes=sizes, inverse=True)


@draws("concat")
def concat(c):
    count, dtype = c.size(c.pick(4, 4, 150), 1), c.choice(MOVABLE)
    shape = c.shape(1, 2, 3, 4, within=c.elements / count)
    axis = c.randrange(len(shape))
    arrays = [c.bits([*shape[:axis], c.size(shape[axis]), *shape[axis + 1 :]], dtype) for _ in range(count)]
    arrays = c.bits([count, *shape], dtype) if c.one_in(6) else arrays
    return Call(dict(arrays=arrays, axis=axis - len(shape) * c.one_in(2)), [dtype], moves=True)


@draws("take")
def take(c):
    rows, *row = c.shape(1, 2, 2, 3, 4)
    return moved(c, [rows + 1, *row], indices=c.integers(c.shape(0, 1, 2, 3, within=2 * rows), 0, rows + 1))


@draws("add")
def add(c):
    shape, dtype = c.shape(0, 1, 2, 3, 4, 6), c.choice(ANY_FLOATS)
    a, b = (c.floats(c.pick(shape, c.broadcastable(shape)), dtype, NOT_FINITE, True) for _ in range(2))
    return Call(dict(a=a, b=b), [dtype], reuses={0: "a b"})


def sum_type(dtype):
    return F32 if dtype.itemsize == 1 else dtype


@draws("column_sum")
def column_sum(c):
    x = c.floats(c.shape(1, 2, 2, 3, 4), c.choice(ANY_FLOATS), NOT_FINITE)
    dtype, options = c.result_type(sum_type(x.dtype))
    if c.one_in(3):
        return Call(dict(x=x, accumulate=True, out=c.floats(x.shape[-1:], dtype)), [dtype], written="out")
    return Call(dict(x=x, **options), [dtype])


@draws("gemv")
def gemv(c):
    (m, n), stored = c.shape(2), c.choice(ANY_FLOATS)
    data = c.pick(stored, *{1: [F16, BF16, F32], 2: [F32]}.get(stored.itemsize, []))
    dtype, options = c.result_type(sum_type(data))
    compute = compute_type(data, dtype)
    options |= c.some(alpha=c.scalar(compute), row_scale=c.floats([m], compute, ()))
    if c.one_in(3):
        options |= dict(beta=c.scalar(compute), out=c.floats([m], dtype))
    arguments = dict(a=c.floats([m, n], stored), x=c.floats([n], data), **options)
    return Call(arguments, [dtype], written="out" * ("out" in options))


@draws("dot", "nrm2", "axpy", "scal")
def level_one(c, name):
    shape, dtype = c.shape(1), c.choice(ANY_FLOATS)
    x, y = (c.floats(shape, dtype, NOT_FINITE, whole_range=name in ("nrm2", "scal")) for _ in range(2))
    compute = compute_type(dtype)
    return {
        "dot": Call(dict(x=x, y=y), [compute]),
        "nrm2": Call(dict(x=x), [compute]),
        "axpy": Call(dict(alpha=c.scalar(compute), x=x, y=y), [dtype], written="y"),
        "scal": Call(dict(alpha=c.scalar(compute), x=x), [dtype], written="x"),
    }[name]


def rows_to_choose_from(c, whole_range):
    *batch, columns = c.shape(1, 2, 2, 3)
    return c.floats([*batch, max(columns, 1)], c.choice(FLOATS), (*NOT_FINITE, -math.inf), whole_range)


@draws("top_k")
def top_k(c):
    x = rows_to_choose_from(c, whole_range=True)

    def verify(found, expected):
        assert torch.equal(found[1], expected[1])
        assert same_bits(
            found[0], x.view(getattr(torch, SAME_WIDTH[x.itemsize])).gather(-1, found[1]).view(x.dtype)
        )

    return Call(dict(x=x, k=c.size(min(x.shape[-1], 2048), 1)), [x.dtype, torch.int64], verify=verify)


@draws("sample")
def sample(c):
    logits = rows_to_choose_from(c, whole_range=False)
    *batch, columns = logits.shape

    def per_row(dtype, number, *strays):
        """An array's elements may be out of range."""
        shape = c.broadcastable(batch)
        values = [c.pick(number(), number(), *strays) for _ in range(16)]
        return c.pick(number(), torch.tensor(values, dtype=dtype)[c.integers(shape, 0, 16)])

    def share():
        return c.pick(0.0, 1.0, 0.5, 0.875, *[c.randrange(2**20) / 2**20] * 3, 2.0**-10)

    options = c.some(
        temperature=per_row(F32, lambda: abs(c.number()), -1, math.nan),
        top_k=per_row(c.pick(torch.int32, torch.int64), lambda: c.size(2 * columns), -3),
        top_p=per_row(F32, share, 2, math.nan),
        min_p=per_row(F32, share, 2, -1),
    )
    uniform = (c.integers(batch, -(2**20), 2**24 + 2**20).clamp(0, 2**24 - 1) / 2**24).to(c.pick(F32, F64))

    def verify(found, expected):
        """Right for a draw and for cuts that are within float32's error of those given."""
        tokens, error = found[0][..., None], 2e-5
        assert torch.equal(found[0] == -1, expected[0] == -1)
        # A min_p of 1 may keep any of the logits that float32 can hardly tell from the peak.
        only_peaks = torch.as_tensor(options.get("min_p", 0))[..., None] >= 1
        right, index = tokens == -1, tokens.clamp(min=0)
        for nudges in itertools.product([1, 1 - error, 1 + error], repeat=2):
            cuts = {
                name: torch.as_tensor(options[name]).double().clamp(max=1) * nudge
                for name, nudge in zip(("top_p", "min_p"), nudges, strict=True)
                if name in options
            }
            shares = reference.kept_shares(logits.double(), **options | cuts)
            share, reached = shares.gather(-1, index), shares.cumsum(-1).gather(-1, index)
            beyond = (uniform[..., None] - reached).maximum(reached - share - uniform[..., None])
            right |= (share > 0) & ((beyond <= error) | only_peaks)
            if right.all():
                return
        raise AssertionError(f"tokens {found[0][~right[..., 0]]}, not {expected[0][~right[..., 0]]}")

    return Call(dict(logits=logits, uniform=uniform, **options), [torch.int64], verify=verify)
