"""Builds RoPE in CUDA Tile C++, which run.py then times as the peer "tile".

It needs nvcc 13.3 or later. Where the toolkit is older, NVIDIA's Python packages have one:

  python -m venv build/tile
  build/tile/bin/pip install {nvidia-cuda-{nvcc,tileiras,runtime,crt,cccl},nvidia-nvvm}=='13.3.*'
  python bench/tile.py --nvcc build/tile/lib/python3*/site-packages/nvidia/cu13/bin/nvcc
"""

import argparse
import ctypes
import functools
import subprocess
from pathlib import Path

import torch
from torch import Tensor

SOURCE = Path(__file__).resolve().with_name("tile_rope.cu")
LIBRARY = SOURCE.parents[1] / "build" / "tile_rope.so"


class Heads(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("count", ctypes.c_int), ("strides", ctypes.c_int * 3))


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(LIBRARY))
    loaded.rope_in_place.restype = ctypes.c_char_p
    return loaded


def takes(dtype: torch.dtype, features: int) -> bool:
    return dtype.itemsize == 2 and features in (64, 128)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates (batch, head, token, feature) arrays in place."""
    heads = (Heads(x.data_ptr(), x.shape[1], x.stride()[:3]) for x in (q, k))
    tables = (ctypes.c_void_p(table.data_ptr()) for table in (cos, sin))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if error := library().rope_in_place(
        *heads, *tables, len(q), *q.shape[2:], q.dtype == torch.bfloat16, stream
    ):
        raise RuntimeError(f"the Tile RoPE failed: {error.decode()}")
    return q, k


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--nvcc", type=Path, default=Path("nvcc"), help="the compiler (default: the one on PATH)"
    )
    parser.add_argument("--arch", default="native", help="such as sm_90 (default: this machine's GPU)")
    args = parser.parse_args()
    LIBRARY.parent.mkdir(exist_ok=True)
    options = ["--enable-tile", "-std=c++20", "-O3", f"-arch={args.arch}", "-shared", "-Xcompiler=-fPIC"]
    runtime = f"-L{args.nvcc.parent.parent / 'lib'}"  # nvcc looks in lib64, which the packages lack
    return subprocess.call([args.nvcc, *options, runtime, SOURCE, "-o", LIBRARY])


if __name__ == "__main__":
    raise SystemExit(main())
