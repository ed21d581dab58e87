"""One small call for each form of each operation, shared by the tests of values, graphs and gradients."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

import eaves
import reference
from places import arrays_in, assert_close, each_array, fetch, same_bits

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FREQUENCIES = eaves.RopeFrequencies(8, 500.0)
SECTIONS = eaves.RopeFrequencies.from_config(
    {"head_dim": 8, "rope_theta": 100, "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
)


@dataclass
class Draw:
    """Random arrays of one data type."""

    dtype: torch.dtype

    def __post_init__(self):
        self.compute = torch.float64 if self.dtype == torch.float64 else torch.float32

    def __call__(self, *shape, dtype=None):
        return torch.randn(shape, dtype=torch.float64).to(dtype or self.dtype)

    def wide(self, *shape):
        return self(*shape, dtype=self.compute)

    def positive(self, *shape):
        return self.wide(*shape).abs() + 0.5


def ints(*values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype)


@dataclass
class Case:
    name: str  # "operation" or "operation/form"
    make: Callable[[Draw], dict]
    types: str = "data"  # of each result: "data", "compute" or a name
    written: str = ""
    differentiable: str = ""
    slack: float = 3e-5

    def __str__(self):
        return self.name

    @property
    def operation(self):
        return self.name.split("/")[0]

    @property
    def function(self):
        return table if self.operation == "table" else SPREAD.get(self.name, getattr(eaves, self.operation))

    @property
    def takes_out(self):
        return "out" in inspect.signature(self.function).parameters

    def check(self, original, placed, result, dtype):
        """Holds the results, and every argument after the call, against the float64 reference."""
        exact = each_array(
            original, lambda x: x.to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
        )
        expected = getattr(reference, self.operation)(**exact)
        assert isinstance(result, tuple) == isinstance(expected, tuple)
        types = {"data": dtype, "compute": Draw(dtype).compute}
        for got, want, name in zip(arrays_in(result), arrays_in(expected), self.types.split(), strict=True):
            assert fetch(got).dtype == (types.get(name) or getattr(torch, name))
            assert_close(got, want, self.slack if got.dtype.itemsize == 2 else 3e-5)
        for name, value in placed.items():
            if name in self.written.split():
                assert_close(value, exact[name])
            else:
                assert all(map(same_bits, arrays_in(value), arrays_in(original[name]))), f"{name} changed"


def table(frequencies, positions, dtype):
    return frequencies.table(positions, dtype=dtype)


def matrix(layout, shape, sizes):
    return Case(
        f"permute_matrix/{layout}", lambda d: dict(x=d(*shape), layout=layout, sizes=sizes), differentiable="x"
    )


def softmaxes(name, types="data"):
    keep = torch.arange(9) % 4 != 1
    return [
        Case(name, lambda d: dict(x=d(3, 37)), types, differentiable="x"),
        Case(f"{name}/axis", lambda d: dict(x=d(2, 5, 3), axis=1, scale=0.5), types, differentiable="x"),
        Case(f"{name}/added", lambda d: dict(x=d(2, 3, 9), mask=d.wide(3, 9), scale=2), types, "", "x mask"),
        Case(
            f"{name}/hidden",
            lambda d: dict(x=d(3, 4, 9), mask=keep, causal=True, lengths=ints([7], [0], [20])),
            types,
            differentiable="x",
        ),
        Case(f"{name}/dtype", lambda d: dict(x=d(3, 9), dtype="float32"), "float32"),
    ]


def caches(d, dtype=None):
    slots = ints(5, -1, 0, dtype=torch.int32)
    k_cache, v_cache = d(2, 2, 4, 8, dtype=dtype).transpose(1, 2), d(2, 4, 2, 6, dtype=dtype)
    return dict(k=d(3, 2, 8), v=d(3, 2, 6), k_cache=k_cache, v_cache=v_cache, slots=slots)


def paged(d):
    cache = dict(k_cache=d(5, 4, 2, 16, dtype=E4M3), v_cache=d(5, 4, 2, 16, dtype=E4M3))
    options = dict(
        page_table=ints([4, 0, 2], [1, 3, 0]), window=6, scale=0.3, k_scale=0.5, v_scale=d.positive(1)
    )
    return dict(q=d(2, 4, 16), lengths=ints(11, 5), **cache, **options)


def drafted(d):
    return paged(d) | dict(q=d(5, 4, 16), query_offsets=ints(0, 3, 4), softcap=1.5, sinks=d(4))


def grouped(d):
    offsets = dict(peak_offsets=ints(0, 8), total_offsets=ints(4, 1))
    return dict(peak=d.wide(12), total=d.positive(12), sizes=ints([2, 10], [3, 4]), **offsets, tile=4)


def small(*shape):
    """A scale for each code, so that both arrays have the same sizes."""
    return dict(codes=torch.randint(100, shape, dtype=torch.int8), scales=torch.rand(shape))


def small_linear(x, codes, scales, dtype=None, out=None):
    return eaves.linear(x, eaves.Quantized(codes, scales, "int8", (1, 1)), dtype=dtype, out=out)


def dequantize(codes, scales, dtype, out=None):
    return eaves.dequantize(eaves.Quantized(codes, scales, "int8", (1, 1)), dtype, out=out)


# By case: the functions that take the arrays of a Quantized one by one.
SPREAD = {"linear/small": small_linear, "dequantize": dequantize}
BOTH = "data data"
LIMITED = dict(slope=1.702, limit=0.75, up_offset=1)
CASES = [
    Case("copy", lambda d: dict(x=d(7, 5).T), differentiable="x"),
    Case("copy/convert", lambda d: dict(x=d(33), dtype="bfloat16", alpha=0.5), "bfloat16"),
    Case("copy/fp8", lambda d: dict(x=d(33), dtype="float8_e5m2"), "float8_e5m2"),
    Case("copy/alpha", lambda d: dict(x=d(9), alpha=d.wide(1)), differentiable="x alpha"),
    Case(
        "copy/capped",
        lambda d: dict(x=d(5, 3).T, alpha=d.wide(3, 1), bias=d.wide(5), softcap=1.5),
        differentiable="x alpha bias",
    ),
    Case("permute", lambda d: dict(x=d(2, 3, 5), axes=(-1, 0, 1)), differentiable="x"),
    matrix("0213_row", (2, 4, 6), (2, 3)),
    matrix("0213_column", (4, 6), (2, 3)),
    matrix("20314_row", (4, 12), (2, 3, 2)),
    matrix("02413_column", (4, 12), (2, 3, 2)),
    matrix("bmm0213_row", (4, 3, 5), (2,)),
    matrix("bmm0321_column", (4, 3, 5), (2,)),
    Case("concat", lambda d: dict(arrays=[d(3, 2), d(3, 0), d(5, 3).T], axis=-1), differentiable="arrays"),
    Case("concat/stacked", lambda d: dict(arrays=d(3, 2, 4), axis=1), differentiable="arrays"),
    Case("take", lambda d: dict(x=d(5, 3, 2), indices=ints([4, 0], [0, 2], dtype=torch.int32))),
    Case("top_k", lambda d: dict(x=d(2, 3, 9), k=4), "data int64", differentiable="x"),
    Case(
        "sample",
        lambda d: dict(
            logits=d(3, 9), uniform=torch.tensor([0.1, 0.5, 0.9]), temperature=2, top_k=5, top_p=0.8
        ),
        "int64",
    ),
    Case(
        "sample/per_row",
        lambda d: (
            dict(logits=d(2, 9), uniform=torch.tensor([0.3, 0.7]), temperature=torch.tensor([0.5, 3.0]))
            | dict(top_k=ints(0, 4), top_p=torch.tensor([0.75, 1.0]), min_p=torch.tensor(0.125))
        ),
        "int64",
    ),
    Case("add", lambda d: dict(a=d(2, 1, 6), b=d(3, 1)), differentiable="a b"),
    Case("add/bias", lambda d: dict(a=d(2, 3, 6), b=d(6)), differentiable="a b"),
    Case("column_sum", lambda d: dict(x=d(3, 4, 5)), differentiable="x"),
    Case("column_sum/fp8", lambda d: dict(x=d(40, 5, dtype=E4M3)), "float32"),
    *softmaxes("softmax"),
    *softmaxes("log_softmax"),
    *softmaxes("logsumexp", "compute"),
    Case("softmax_backward", lambda d: dict(y=d(4, 9), dy=d(4, 9), axis=0, scale=0.5)),
    Case("softmax_partials", lambda d: dict(x=d(2, 3, 21), tile=8, scale=0.5), "compute compute"),
    Case("softmax_finalize", lambda d: dict(peak=d(2, 3, 5), total=d.positive(2, 3, 5)), "compute compute"),
    Case("softmax_apply", lambda d: dict(x=d(3, 9), peak=d.positive(3), inverse=d.positive(3), scale=0.5)),
    Case("softmax_finalize_grouped", grouped, "", written="peak total"),
    Case(
        "matmul_softmax",
        lambda d: dict(
            a=d(2, 1, 3, 8), b=d(2, 5, 8).mT, scale=0.3, mask=d(5), causal=True, lengths=ints([[4]], [[2]])
        ),
        differentiable="a b mask",
    ),
    Case(
        "merge_attention", lambda d: dict(values=d(3, 2, 8), lse=d.wide(3, 2)), "data compute", "", "values lse"
    ),
    Case(
        "merge_attention/listed",
        lambda d: dict(values=[d(2, 8), d.wide(2, 8)], lse=[d.wide(2), d.wide(2)], base=2),
        "compute compute",
        differentiable="values lse",
    ),
    Case(
        "rope",
        lambda d: dict(q=d(2, 3, 2, 8), k=d(2, 1, 2, 8), cos=d(2, 4), sin=d(2, 4), layout="bhsd"),
        BOTH,
        differentiable="q k",
    ),
    Case(
        "rope/lookup",
        lambda d: (
            dict(q=d(2, 2, 3, 8), k=None, cos=d.wide(5, 2), sin=d.wide(5, 2), layout="bshd")
            | dict(positions=ints([4, 0], [1, 1]), rotary_dim=4, interleaved=True, backward=True)
        ),
        differentiable="q",
    ),
    Case(
        "rope_at",
        lambda d: dict(
            q=d(3, 2, 10), k=d(3, 1, 10), frequencies=FREQUENCIES, positions=ints(0, -7, 900), layout="thd"
        ),
        BOTH,
        differentiable="q k",
    ),
    Case(
        "rope_at/sections",
        lambda d: (
            dict(q=d(1, 2, 2, 8), k=None, frequencies=SECTIONS, positions=ints([1, 2], [3, 4], [5, 6]))
            | dict(layout="bshd", interleaved=True)
        ),
        differentiable="q",
    ),
    Case(
        "table",
        lambda d: dict(frequencies=SECTIONS, positions=ints([1, 2], [3, 4], [5, 600]), dtype=str(d.dtype)[6:]),
        BOTH,
    ),
    Case("append_kv", caches, "", written="k_cache v_cache"),
    Case(
        "append_kv/fp8",
        lambda d: dict(caches(d, E4M3), k_scale=0.5, v_scale=d.positive()),
        "",
        "k_cache v_cache",
    ),
    Case(
        "rope_append",
        lambda d: dict(
            caches(d), q=d(3, 4, 8), frequencies=FREQUENCIES, positions=ints(3, 4, 50), interleaved=True
        ),
        written="k_cache v_cache",
    ),
    Case("gemv", lambda d: dict(a=d(5, 9), x=d(9), alpha=math.pi), differentiable="a x"),
    Case(
        "gemv/scaled",
        lambda d: dict(a=d(9, 5).T, x=d.wide(9), alpha=d.wide(1), row_scale=d.wide(5)),
        "compute",
        differentiable="a x alpha row_scale",
    ),
    Case("gemv/fp8", lambda d: dict(a=d(5, 32, dtype=E4M3), x=d(32, dtype=E4M3)), "float32"),
    Case("linear", lambda d: dict(x=d(2, 3, 8), weight=d(5, 8), bias=d(5)), differentiable="x weight bias"),
    Case(
        "linear/small",
        lambda d: dict(x=d(3, 8, dtype=torch.bfloat16), **small(5, 8), dtype="float32"),
        "float32",
    ),
    Case("expert_linear", lambda d: dict(x=d(2, 8), weight=d(4, 5, 8), experts=ints([3, 0, 3], [-1, 1, 2]))),
    Case(
        "expert_linear/mixed",
        lambda d: dict(
            x=d(2, 3, 8), weight=d(4, 5, 8), experts=ints([3, 0, 3], [-1, 1, 2]), bias=d(4, 5), mix=d.wide(2, 3)
        ),
    ),
    Case("quantize", lambda d: dict(x=d(2, 3, 8), code="int8", block=(1, 4)), "int8 float32"),
    Case("dequantize", lambda d: dict(**small(2, 5, 8), dtype="float16"), "float16"),
    Case("dot", lambda d: dict(x=d(19).abs(), y=d(19).abs()), "compute", differentiable="x y"),
    Case("nrm2", lambda d: dict(x=d(19)), "compute", differentiable="x"),
    Case("axpy", lambda d: dict(alpha=d.wide(), x=d(19), y=d(19)), written="y"),
    Case("scal", lambda d: dict(alpha=-3, x=d(19)), written="x"),
    Case("rms_norm", lambda d: dict(x=d(2, 3, 12), weight=d(12), eps=0.1), differentiable="x weight"),
    Case(
        "rms_norm/residual",
        lambda d: dict(x=d(3, 12), weight=d.wide(12), residual=d.wide(3, 12)),
        written="residual",
    ),
    Case("swiglu", lambda d: dict(gate=d(3, 7), up=d(3, 7)), differentiable="gate up"),
    Case(
        "rms_norm/offset", lambda d: dict(x=d(3, 12), weight=d(12), weight_offset=1), differentiable="x weight"
    ),
    Case("rms_norm/unweighted", lambda d: dict(x=d(3, 12), weight=None), differentiable="x"),
    Case(
        "layer_norm",
        lambda d: dict(x=d(2, 3, 12), weight=d(12), bias=d(12), eps=0.1),
        differentiable="x weight bias",
    ),
    Case("layer_norm/unweighted", lambda d: dict(x=d(3, 12), bias=d.wide(12)), differentiable="x bias"),
    Case(
        "layer_norm/residual",
        lambda d: dict(x=d(3, 12), residual=d(3, 12, dtype=d.compute)),
        written="residual",
    ),
    Case(
        "rms_norm_backward", lambda d: dict(dy=d(2, 3, 12), x=d(2, 3, 12), weight=d(12), weight_offset=1), BOTH
    ),
    Case("rms_norm_backward/unweighted", lambda d: dict(dy=d(3, 12), x=d(3, 12), weight=None)),
    Case(
        "layer_norm_backward",
        lambda d: dict(dy=d(3, 12), x=d(3, 12), weight=d.wide(12)),
        "data compute compute",
    ),
    Case("swiglu/limited", lambda d: dict(gate=d(3, 7), up=d(3, 7), **LIMITED), differentiable="gate up"),
    Case("swiglu_backward", lambda d: dict(dy=d(3, 7), gate=d(3, 7), up=d(3, 7), **LIMITED), BOTH),
    Case("geglu", lambda d: dict(gate=d(3, 7), up=d(3, 7)), differentiable="gate up"),
    Case("geglu/tanh", lambda d: dict(gate=d(3, 7), up=d(3, 7), approximate="tanh"), differentiable="gate up"),
    Case("geglu_backward", lambda d: dict(dy=d(3, 7), gate=d(3, 7), up=d(3, 7)), BOTH),
    Case(
        "cross_entropy",
        lambda d: dict(logits=d(2, 3, 9), targets=ints([0, 8, -100], [4, 0, 1])),
        "compute",
        differentiable="logits",
    ),
    Case(
        "cross_entropy/capped",
        lambda d: dict(
            logits=d(3, 9),
            targets=ints(0, 2, 7, dtype=torch.int32),
            ignore_index=2,
            label_smoothing=0.1,
            softcap=1.5,
        ),
        "compute",
        differentiable="logits",
    ),
    Case(
        "cross_entropy/gradient",
        lambda d: dict(logits=d(3, 9), targets=ints(0, -100, 7), gradient=d(3, 9), alpha=d.wide(1)),
        "compute",
        written="gradient",
    ),
    Case(
        "decode_attention",
        lambda d: dict(q=d(2, 4, 16), k_cache=d(2, 9, 2, 16), v_cache=d(2, 9, 2, 8), lengths=ints(9, 0)),
        "data compute",
        slack=2e-2,  # tensor cores take the probabilities in 16 bits
    ),
    Case("decode_attention/paged", paged, "data compute", slack=2e-2),
    Case("decode_attention/drafted", drafted, "data compute", slack=2e-2),
]
