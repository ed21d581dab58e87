"""Bandwidth-bound tensor kernels for NVIDIA GPUs and CPUs.

Every operation takes PyTorch, NumPy or CuPy arrays with any strides, and gives results of the same library on
the same device. GPU work goes on that library's current stream. Arithmetic is done in the *compute type*,
float32 (float64 for float64 data), and rounded once. Bad input raises TypeError or ValueError before anything
is written.
"""

import importlib as _importlib
from types import ModuleType as _ModuleType

from eaves import _native, distributed
from eaves._blas import axpy, dot, gemv, nrm2, scal
from eaves._decoder import decode_attention, rms_norm, swiglu
from eaves._frequencies import RopeFrequencies
from eaves._linear import Quantized, dequantize, expert_linear, linear, quantize
from eaves._move import concat, copy, permute, permute_matrix, take
from eaves._rope import append_kv, rope, rope_append, rope_at
from eaves._select import sample, top_k
from eaves._softmax import (
    log_softmax,
    logsumexp,
    matmul_softmax,
    merge_attention,
    softmax,
    softmax_apply,
    softmax_backward,
    softmax_finalize,
    softmax_finalize_grouped,
    softmax_partials,
)
from eaves._sum import add, column_sum
from eaves._training import (
    cross_entropy,
    geglu,
    geglu_backward,
    layer_norm,
    layer_norm_backward,
    rms_norm_backward,
    swiglu_backward,
)

__version__: str = _native.version

__all__ = [
    "Quantized",
    "RopeFrequencies",
    "add",
    "append_kv",
    "axpy",
    "column_sum",
    "concat",
    "copy",
    "cross_entropy",
    "decode_attention",
    "dequantize",
    "distributed",
    "dot",
    "expert_linear",
    "geglu",
    "geglu_backward",
    "gemv",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "log_softmax",
    "logsumexp",
    "matmul_softmax",
    "merge_attention",
    "nrm2",
    "permute",
    "permute_matrix",
    "quantize",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "rope_append",
    "rope_at",
    "sample",
    "scal",
    "softmax",
    "softmax_apply",
    "softmax_backward",
    "softmax_finalize",
    "softmax_finalize_grouped",
    "softmax_partials",
    "swiglu",
    "swiglu_backward",
    "take",
    "top_k",
]


def __getattr__(name: str) -> _ModuleType:
    """The modules that import PyTorch load at first use."""
    if name in ("nn", "transformers"):
        return _importlib.import_module(f"eaves.{name}")
    raise AttributeError(f"module 'eaves' has no attribute {name!r}")
