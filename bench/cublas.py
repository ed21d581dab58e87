"""cuBLAS called directly, through the library and the handle that PyTorch has loaded."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from workload import bf16, f16, f32, f64

DATA_TYPES = {f32: 0, f64: 1, f16: 2, bf16: 14}  # cudaDataType
PLAIN, TRANSPOSED = 0, 1  # cublasOperation_t
HOST, DEVICE = 0, 1  # cublasPointerMode_t
COMPUTE_32F, DEFAULT_ALGORITHM = 68, -1


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).split('.')[0]}")


def call(name: str, *arguments: Any, pointer_mode: int = HOST) -> None:
    handle = ctypes.c_void_p(torch.cuda.current_blas_handle())  # which is set to the current stream
    passed = [ctypes.c_void_p(value.data_ptr()) if isinstance(value, Tensor) else value for value in arguments]
    library().cublasSetPointerMode_v2(handle, pointer_mode)
    status = getattr(library(), name)(handle, *passed)
    library().cublasSetPointerMode_v2(handle, HOST)
    if status != 0:
        raise RuntimeError(f"{name} gave status {status}")


def number(value: float, like: Tensor) -> Any:
    return ctypes.byref(ctypes.c_double(value) if like.dtype == f64 else ctypes.c_float(value))


def compute_type(x: Tensor) -> int:
    return DATA_TYPES[f64 if x.dtype == f64 else f32]


def vector(x: Tensor) -> tuple[Tensor, int, int]:
    return x, DATA_TYPES[x.dtype], 1


def reduction(name: str, *vectors: Tensor) -> Tensor:
    x, operands = vectors[0], [field for each in vectors for field in vector(each)]
    result = x.new_empty(())
    call(name, len(x), *operands, result, DATA_TYPES[x.dtype], compute_type(x), pointer_mode=DEVICE)
    return result


dot = functools.partial(reduction, "cublasDotEx")
nrm2 = functools.partial(reduction, "cublasNrm2Ex")


def axpy(alpha: float, x: Tensor, y: Tensor) -> Tensor:
    call("cublasAxpyEx", len(x), number(alpha, x), compute_type(x), *vector(x), *vector(y), compute_type(x))
    return y


def scal(alpha: float, x: Tensor) -> Tensor:
    call("cublasScalEx", len(x), number(alpha, x), compute_type(x), *vector(x), compute_type(x))
    return x


def gemv(a: Tensor, x: Tensor) -> Tensor:
    """cuBLAS is column-major, so it sees a row-major matrix transposed. For 16 bits it has only GEMM."""
    (m, n), y, one, zero = a.shape, x.new_empty(len(a)), number(1, a), number(0, a)
    form, rows, columns = (TRANSPOSED, n, m) if a.is_contiguous() else (PLAIN, m, n)
    if a.dtype in (f32, f64):
        name = "cublasSgemv_v2" if a.dtype == f32 else "cublasDgemv_v2"
        call(name, form, rows, columns, one, a, rows, x, 1, zero, y, 1)
    else:
        kind = DATA_TYPES[a.dtype]
        operands = a, kind, rows, x, kind, n, zero, y, kind, m
        call("cublasGemmEx", form, PLAIN, m, 1, n, one, *operands, COMPUTE_32F, DEFAULT_ALGORITHM)
    return y


def transpose(x: Tensor) -> Tensor:
    """Of a row-major float32 matrix."""
    (m, n), y = x.shape, x.new_empty(x.shape[::-1])
    call("cublasSgeam", TRANSPOSED, PLAIN, m, n, number(1, x), x, n, number(0, x), y, m, y, m)
    return y
