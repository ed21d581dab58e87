"""The workloads that are timed: sizes from real models, awkward ones, random ones, and a sweep."""

import math
import random
from collections.abc import Callable, Iterator

from workload import Workload, bf16, e4m3, f16, f32, f64, u8
from workloads import attention, blas, gate, linear, loss, move, norm, rope, select, softmax, sums


def listed(shrink: int) -> Iterator[Workload]:
    """`shrink` divides the leading size."""

    def rows(n: int) -> int:
        return max(1, n // shrink)

    yield rope.rope(f16, (1, 8, 8, 64, 64), "bhsd")
    yield rope.rope(bf16, (32, 32, 8, 1, 128), "bshd")
    yield rope.rope(bf16, (8, 32, 8, rows(4096), 128), "bshd")
    yield rope.rope(bf16, (8, 32, 8, rows(4096), 128), "bhsd")
    yield rope.rope(f16, (8, 16, 16, rows(4096), 128), "bshd", interleaved=True)
    yield rope.rope(bf16, (8, 32, 32, rows(4096), 80), "bshd", width=32)
    for tokens in (rows(32768), 32):
        yield rope.rope_at(tokens, 32, 8, 128)
        yield rope.rope_append(tokens, 32, 8, 128)
    yield rope.append_kv(rows(65536), 8, 128)

    for m, n in [
        (2097152, 32),
        (524288, 197),
        (131072, 1024),
        (32768, 4096),
        (4096, 32768),
        (4096, 50257),
        (1024, 131072),
    ]:
        yield softmax.softmax(bf16, (rows(m), n))
    for shape in [(rows(512), 262144), (1, 151936), (32, 151936)]:
        yield softmax.softmax(f32, shape)
    yield softmax.softmax(f32, (rows(64), 256, 4096), axis=1)
    yield softmax.masked_softmax((rows(8), 16, 1024, 1024))
    yield softmax.log_softmax((rows(1024), 128256))
    yield softmax.logsumexp((rows(1024), 128256))
    yield softmax.softmax_backward((rows(32768), 4096))
    yield softmax.softmax_backward((rows(1024), 131072))
    yield softmax.softmax_partials((rows(32768), 4096))
    yield softmax.softmax_finalize((rows(256), 32, 4096))
    yield softmax.softmax_finalize((1, 1024, 64))
    yield softmax.softmax_finalize_grouped(rows(262144))
    yield softmax.softmax_apply((rows(32768), 4096))
    yield softmax.merge_attention((8, rows(4096), 32, 128))
    yield softmax.merge_attention((64, 1, 32, 128))
    yield softmax.matmul_softmax(f16, rows(128), 1024, 1024, 64)
    yield softmax.matmul_softmax(bf16, rows(16), 4096, 4096, 128)
    yield softmax.matmul_softmax(bf16, rows(16), 4096, 4096, 128, masked=True)

    for m, n in [(32768, 4096), (2097152, 64), (4096, 50257), (8192, 768)]:
        yield sums.column_sum(bf16, (rows(m), n))
    yield sums.column_sum(f32, (rows(16777216), 3))
    yield sums.add(bf16, (rows(32768), 4096))
    yield sums.add(bf16, (rows(32768), 4096), bias=True)
    yield sums.add(f16, (rows(2**27),), offset=1)
    yield sums.add(bf16, (32, 4096))

    yield move.concat(bf16, (rows(256), 0, 128), 1, (4095, 1))
    yield move.concat(bf16, (rows(4096), 128, 0), 2, (128, 64))
    yield move.concat(f32, (rows(8388608), 0), 1, (3, 1, 4))
    for dtype in (u8, bf16, f32):
        yield move.permute(dtype, (rows(16384), 8192), (1, 0))
    yield move.permute(bf16, (rows(16384) - 1, 8193), (1, 0))
    yield move.permute(bf16, (8, rows(4096), 32, 128), (0, 2, 1, 3))
    yield move.permute(bf16, (8, rows(4096), 3, 16, 64), (2, 0, 3, 1, 4))
    yield move.permute(f16, (rows(128), 256, 56, 56), (0, 2, 3, 1))
    yield move.permute(u8, (rows(256), 512, 512, 3), (0, 3, 1, 2))
    yield move.permute(f32, (rows(32), 15, 15, 32, 15, 15), (5, 4, 3, 2, 1, 0))
    yield move.permute_matrix(rows(32768), 4096, 8, 16)
    yield move.convert(bf16, (rows(2**27),), e4m3)

    for shape in [(4096, 4096), (14336, 4096), (4096, 14336), (rows(128256), 4096)]:
        yield blas.gemv(bf16, shape)
    yield blas.gemv(bf16, (14336, 4096), transposed=True)
    yield blas.gemv(e4m3, (14336, 4096))
    yield blas.gemv(e4m3, (rows(128256), 4096))
    for transposed in (False, True):
        yield blas.gemv(f32, (rows(16384), 8192), transposed)
        yield blas.gemv(f64, (rows(2097152), 30), transposed)
    for dtype, n in [(e4m3, rows(2**28)), (bf16, rows(2**27)), (f64, rows(2**26)), (f32, 2**16)]:
        yield from blas.level_one(dtype, n)

    for count, k in [(1, 1), (1, 50), (rows(512), 1), (rows(512), 50), (rows(64), 2048)]:
        yield select.top_k((count, 128256), k)
    yield select.top_k((rows(262144), 256), 8)
    for count in (1, rows(64)):
        yield select.sample((count, 128256), 50, 0.9)
        yield select.sample((count, 151936), 0, 0.95)
    yield select.take((rows(128256), 4096), rows(32768))

    up, down = (128 * rows(224), 4096), (128 * rows(32), 14336)
    for count in (1, 16, 64):
        yield linear.linear(bf16, count, up)
        for code in linear.FORMATS:
            yield linear.small_linear(code, count, up)
    yield linear.linear(bf16, 16, down)
    yield linear.small_linear("uint4", 1, down)
    yield linear.linear(f32, 8, (rows(16384), 8192))
    for tokens in (1, 32):
        yield linear.expert_linear(tokens, (128, rows(1536), 2048), 8)
    yield linear.quantize((rows(16384), 7168), 128)
    yield linear.dequantize("uint4", (rows(28672), 4096))

    yield norm.rms_norm((rows(32768), 4096))
    for shape in [(rows(32768), 4096), (rows(131072), 768)]:
        yield norm.layer_norm(shape)
        yield norm.backward("layer_norm", shape)
    for m, n in [(32768, 4096), (8192, 2880), (1048576, 128)]:
        yield norm.backward("rms_norm", (rows(m), n))
    yield gate.swiglu((rows(32768), 4096))
    yield gate.backward("swiglu", (rows(8192), 14336))
    yield gate.backward("geglu", (rows(8192), 14336))
    yield gate.geglu((rows(8192), 14336), "tanh")
    yield gate.geglu((rows(8192), 14336), "none")
    yield loss.cross_entropy((rows(2048), 128256), gradient=False)
    for m, n in [(2048, 128256), (1024, 262144), (4096, 50257)]:
        yield loss.cross_entropy((rows(m), n), gradient=True)
    yield attention.decode_attention(rows(32), 4096)
    yield attention.decode_attention(1, 4096)
    yield attention.paged_attention([rows(32768) // rank for rank in range(1, 33)])
    yield attention.paged_attention([2048] * rows(64))
    yield attention.paged_attention([4096] * rows(64), heads=(64, 4))
    yield attention.paged_attention([8192] * rows(16), queries=16)


def drawn(seed: int, shrink: int) -> Iterator[Workload]:
    """Random shapes, to find cliffs between the listed ones."""
    rng, elements, floats = random.Random(seed), 2**27 // shrink, (bf16, f16, f32)

    def size(low: int, high: int) -> int:
        """Log-uniform, and a multiple of 8 half of the time."""
        n = round(math.exp(rng.uniform(math.log(low), math.log(high))))
        return n if rng.random() < 0.5 else math.ceil(n / 8) * 8

    def matrix(fewest: int, most: int) -> tuple[int, int]:
        columns = size(fewest, most)
        return elements // columns, columns

    for _ in range(4):
        yield softmax.softmax(rng.choice(floats), matrix(8, 200_000))
        yield sums.column_sum(rng.choice(floats), matrix(2, 200_000))
        yield blas.gemv(rng.choice(floats), matrix(16, 200_000), transposed=rng.random() < 0.5)
        shape = [size(2, 200) for _ in range(rng.randint(1, 3))]
        shape.insert(rng.randint(0, len(shape)), max(2, elements // math.prod(shape)))
        axes = list(range(len(shape)))
        while axes == sorted(axes):
            rng.shuffle(axes)
        yield move.permute(rng.choice((u8, bf16, f32)), shape, axes)
    for _ in range(2):
        widths = [size(1, 2000) for _ in range(rng.randint(2, 5))]
        yield move.concat(rng.choice(floats), (elements // sum(widths), 0), 1, widths)
        rows = matrix(3, 50_000)
        yield sums.add(rng.choice(floats), rows, bias=True)
        dim, k_heads = rng.choice((40, 64, 72, 96, 128, 256)), rng.choice((1, 2, 3, 8))
        q_heads = k_heads * rng.choice((1, 4, 7))
        heads = (4, q_heads, k_heads, elements // (4 * dim * (q_heads + k_heads)), dim)
        layout, interleaved = rng.choice(("bhsd", "bshd")), rng.random() < 0.5
        yield rope.rope(rng.choice(floats), heads, layout, rng.choice((0, dim // 2)), interleaved)


def square(elements: int) -> tuple[int, int]:
    rows = 2 ** int(math.log2(elements) / 2)
    return rows, elements // rows


# Each makes a bf16 workload that moves about so many bytes. Both sides of a matrix grow, so plans change.
SWEPT: dict[str, Callable[[int], Workload]] = {
    "add": lambda moved: sums.add(bf16, (moved // 6 // 8 * 8,)),
    "transpose": lambda moved: move.permute(bf16, square(moved // 4), (1, 0)),
    "column_sum": lambda moved: sums.column_sum(bf16, square(moved // 2)),
    "softmax, square": lambda moved: softmax.softmax(bf16, square(moved // 4)),
    "softmax, 8 rows": lambda moved: softmax.softmax(bf16, (8, moved // 32)),
    "rope": lambda moved: rope.rope(bf16, (1, 6, 2, moved // 4096, 128), "bshd"),
    "gemv": lambda moved: blas.gemv(bf16, square(moved // 2)),
    "dot": lambda moved: blas.level_one(bf16, moved // 4)[0],
}
