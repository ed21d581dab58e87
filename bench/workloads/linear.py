"""Workloads of linear layers, with plain and small weights."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import eaves
import specialists
from workload import (
    Bound,
    Inputs,
    Peer,
    Prepared,
    Shape,
    Workload,
    bf16,
    e4m3,
    f32,
    label,
    random,
    tensors,
    u8,
    wide,
)

# By code: the block and the type of scale that checkpoints have.
FORMATS = {"float8_e4m3fn": ((128, 128), f32), "uint4": ((1, 128), bf16), "e2m1": ((1, 32), u8)}


def linear(dtype: torch.dtype, rows: int, shape: Shape) -> Workload:
    return Workload(
        label("linear", dtype, shape, f"{rows}rows"),
        tensors(dtype, (rows, shape[1]), shape),
        F.linear,
        eaves.linear,
    )


def small_weight(code: str, shape: Shape, device: str) -> Inputs:
    block, scale_dtype = FORMATS[code]
    weight = eaves.quantize(random(shape, bf16, device), code, block, scale_dtype=scale_dtype)
    return weight.codes, weight.scales


def nibbles(codes: Tensor) -> Tensor:
    return torch.stack((codes & 15, codes >> 4), -1).flatten(1).int()


def restored(code: str, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = FORMATS[code][0]
    if codes.dtype == u8:
        codes = nibbles(codes)
        exponent, mantissa = codes >> 1 & 3, codes & 1
        size = torch.where(exponent == 0, mantissa / 2, (2 + mantissa) * 2.0**exponent / 4)
        codes = codes - 8 if code == "uint4" else torch.where(codes < 8, size, -size)
    steps = torch.exp2(scales - 127.0) if scales.dtype == u8 else wide(scales)
    return (codes.to(dtype).view(len(scales), rows, -1, columns) * steps[:, None, :, None]).view(codes.shape)


def int4_kernel(x: Tensor, codes: Tensor, scales: Tensor) -> Bound:
    """PyTorch's own, whose offset is added after scaling, and whose even column is in the high bits."""
    groups = torch.stack((scales, torch.zeros_like(scales)), -1).transpose(0, 1).contiguous()
    if x.is_cuda:
        packed = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8)
        return partial(torch._weight_int4pack_mm, x, packed, 128, groups)
    packed = torch._convert_weight_to_int4pack_for_cpu(nibbles(codes), 1)
    return partial(torch._weight_int4pack_mm_for_cpu, x, packed, 128, groups)


def small_linear(code: str, rows: int, shape: Shape) -> Workload:
    """The formula restores the weight at each call, which torch.compile may fuse. "bf16" keeps it restored."""
    block = FORMATS[code][0]

    def make(device: str) -> Inputs:
        return random((rows, shape[1]), bf16, device), *small_weight(code, shape, device)

    def formula(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return F.linear(wide(x), restored(code, codes, scales, wide(x).dtype)).to(x.dtype)

    def plain(x: Tensor, codes: Tensor, scales: Tensor) -> Bound:
        return partial(F.linear, x, restored(code, codes, scales, f32).to(bf16))

    peers: dict[str, Peer] = {"eager-bf16": Prepared(plain), "humming": specialists.humming_linear(code)}
    if code == "uint4":
        peers["eager-int4"] = Prepared(int4_kernel)
    return Workload(
        f"linear/{'e4m3' if code == 'float8_e4m3fn' else code}/{shape[0]}x{shape[1]}/{rows}rows",
        make,
        formula,
        lambda x, codes, scales: eaves.linear(x, eaves.Quantized(codes, scales, code, block)),
        peers,
    )


def expert_linear(tokens: int, shape: Shape, chosen: int) -> Workload:
    """PyTorch is told the choices on the host, and multiplies each expert by its own tokens."""
    count, outputs, columns = shape
    choices = torch.rand(tokens, count, generator=torch.Generator().manual_seed(0)).topk(chosen).indices
    flat, order = choices.flatten().sort()
    experts, sizes = (part.tolist() for part in flat.unique_consecutive(return_counts=True))

    def make(device: str) -> Inputs:
        return *tensors(bf16, (tokens, columns), shape)(device), choices.to(device), order.to(device)

    def formula(x: Tensor, weight: Tensor, _: Tensor, order: Tensor) -> Tensor:
        groups = zip(x[order // chosen].split(sizes), experts, strict=True)
        products = torch.cat([F.linear(rows, weight[expert]) for rows, expert in groups])
        return products.index_copy(0, order, products).view(tokens, chosen, outputs)

    return Workload(
        label("expert_linear", bf16, shape, f"{tokens}rows-top{chosen}"),
        make,
        formula,
        lambda x, weight, choices, _: eaves.expert_linear(x, weight, choices),
        moved=2 * (len(experts) * outputs * columns + tokens * (columns + chosen * outputs)),
        compiles=False,
    )


def quantize(shape: Shape, width: int) -> Workload:
    """Each block's peak is 448 times a power of two, so PyTorch's quotients are exact too."""

    def make(device: str) -> Inputs:
        x = random(shape, bf16, device)
        x[:, ::width] = 14
        return (x.clamp_(-14, 14),)

    def formula(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = wide(x).unflatten(1, (-1, width))
        scales = (blocks.abs().amax(-1).double() / 448).float()
        return (blocks / scales[..., None]).flatten(1).to(e4m3), scales

    def ours(x: Tensor) -> tuple[Tensor, Tensor]:
        weight = eaves.quantize(x, "float8_e4m3fn", (1, width))
        return weight.codes, weight.scales

    return Workload(label("quantize", bf16, shape, f"e4m3-1x{width}"), make, formula, ours, exact=True)


def dequantize(code: str, shape: Shape) -> Workload:
    return Workload(
        f"dequantize/{code}/{shape[0]}x{shape[1]}/to-bf16",
        partial(small_weight, code, shape),
        lambda codes, scales: restored(code, codes, scales, f32).to(bf16),
        lambda codes, scales: eaves.dequantize(eaves.Quantized(codes, scales, code, FORMATS[code][0]), bf16),
        exact=True,
    )
