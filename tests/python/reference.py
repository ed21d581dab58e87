"""Every operation in plain PyTorch, for float64 tensors. Options about result types are ignored."""

import math

import torch

from eaves import Quantized

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
TOPS = {"float8_e4m3fn": 448, "int8": 127, "uint4": 7, "e2m1": 6}


def copy(x, dtype=None, alpha=None, bias=None, softcap=None):
    y = x if alpha is None else alpha * x
    y = y if bias is None else y + bias
    return y if softcap is None else softcap * torch.tanh(y / softcap)


def permute(x, axes):
    return x.permute(axes)


def permute_matrix(x, layout, sizes, inverse=False):
    def reshaped(t, shape):
        if layout.endswith("_row"):
            return t.reshape(shape)
        return t.permute(*reversed(range(t.ndim))).reshape(shape[::-1]).permute(*reversed(range(len(shape))))

    if inverse:  # each element goes back to where the layout took it from
        *batch, m, n = x.shape
        if layout.startswith("bmm"):
            before = (len(x) * sizes[0], *((m, n // sizes[0]) if "row" in layout else (m // sizes[0], n)))
        else:
            before = (*batch, m // sizes[1] * sizes[0], n // sizes[0] * sizes[1])
        sources = permute_matrix(torch.arange(x.numel()).view(before), layout, sizes)
        return x.flatten()[sources.flatten().argsort()].view(before)
    m, n = x.shape[-2:]
    if layout == "bmm0213_row":
        return x.unflatten(0, (-1, sizes[0])).transpose(1, 2).flatten(2)
    if layout == "bmm0321_column":
        return x.unflatten(0, (-1, sizes[0])).flatten(1, 2)
    if x.ndim > 2:
        return torch.stack([permute_matrix(matrix, layout, sizes) for matrix in x])
    view = (m // sizes[0], *sizes, n // math.prod(sizes[1:]))
    axes = [int(digit) for digit in layout.split("_")[0]]
    return reshaped(reshaped(x, view).permute(axes), (m // sizes[0] * sizes[1], n // sizes[1] * sizes[0]))


def concat(arrays, axis=0):
    return torch.cat(list(arrays), axis)


def take(x, indices):
    return x[indices]


def top_k(x, k):
    return tuple(part[..., :k] for part in x.sort(descending=True, stable=True))


def kept_shares(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    temperature, top_k, top_p, min_p = (
        torch.as_tensor(it, dtype=torch.float64)[..., None].nan_to_num(0).clamp(min=0)
        for it in (temperature, top_k, top_p, min_p)
    )
    ranked, order = logits.sort(descending=True, stable=True)
    rank, peak = torch.arange(logits.shape[-1]), ranked[..., :1]
    shares = ((ranked - peak) / temperature).masked_fill((rank >= top_k) & (top_k > 0), -math.inf).softmax(-1)
    kept = ((shares.cumsum(-1) - shares < top_p) | (top_p >= 1)) & (
        shares >= min_p.clamp(max=1) * shares[..., :1]
    )
    shares = (shares * (kept | (rank == 0))).where((temperature > 0) & (peak < math.inf), rank == 0)
    return torch.zeros_like(shares).scatter(-1, order, shares / shares.sum(-1, keepdim=True))


def sample(logits, uniform, **options):
    tokens = (kept_shares(logits, **options).cumsum(-1) <= uniform[..., None]).sum(-1)
    return tokens.where(logits.amax(-1) > -math.inf, -1)


def add(a, b):
    return a + b


def column_sum(x, dtype=None, accumulate=False, out=None):
    total = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).sum(0)
    return out.add_(total) if accumulate else total


def scores_of(x, scale=1.0, mask=None, causal=False, lengths=None, dtype=None):
    scores, columns = scale * x, torch.arange(x.shape[-1])
    if mask is not None:
        visible, added = (mask, 0) if mask.dtype == torch.bool else (mask != -math.inf, mask)
        scores = (scores + added).where(visible, -math.inf)
    if causal:
        rows = torch.arange(x.shape[-2])[:, None]
        scores = scores.where(columns <= rows + len(columns) - len(rows), -math.inf)
    return scores if lengths is None else scores.where(columns < lengths[..., None], -math.inf)


def logsumexp(x, axis=-1, **options):
    return scores_of(x, **options).logsumexp(axis)


def log_softmax(x, axis=-1, **options):
    scores = scores_of(x, **options)
    spoilt = ~(scores < math.inf).all(axis, keepdim=True)
    return scores.log_softmax(axis).where((scores > -math.inf) | spoilt, -math.inf)


def softmax(x, axis=-1, **options):
    return log_softmax(x, axis, **options).exp()


def softmax_backward(y, dy, axis=-1, scale=1.0):
    return scale * y * (dy - (y * dy).sum(axis, keepdim=True))


def below(scores, peak):
    """exp(scores - peak), which is 0 where both are -inf."""
    return (scores - peak).exp().where(peak != -math.inf, 0)


def softmax_partials(x, tile=128, scale=1.0):
    tile = min(tile, x.shape[-1])
    tiles = torch.nn.functional.pad(scale * x, (0, -x.shape[-1] % tile), value=-math.inf).unflatten(
        -1, (-1, tile)
    )
    peaks = tiles.amax(-1, keepdim=True)
    return peaks[..., 0].mT, below(tiles, peaks).sum(-1).mT


def softmax_finalize(peak, total):
    top = peak.amax(-2)
    whole = (total.where(peak != -math.inf, 0) * below(peak, top[..., None, :])).sum(-2)
    return top, (1 / whole).where(top != -math.inf, 0)


def softmax_apply(x, peak, inverse, scale=1.0, dtype=None):
    return below(scale * x, peak[..., None]) * inverse[..., None]


def softmax_finalize_grouped(peak, total, sizes, peak_offsets, total_offsets, tile=128):
    for (m, n), p, t in zip(sizes.tolist(), peak_offsets.tolist(), total_offsets.tolist(), strict=True):
        if count := math.ceil(n / tile) * m:
            peak[p : p + m], total[t : t + m] = softmax_finalize(
                peak[p : p + count].view(-1, m), total[t : t + count].view(-1, m)
            )


def matmul_softmax(a, b, **options):
    return softmax(a @ b, **options)


def merge_attention(values, lse, base=math.e):
    values, natural = torch.stack(list(values)), torch.stack(list(lse)) * math.log(base)
    values, natural = values.where(~natural.isinf()[..., None], 0), natural.where(~natural.isinf(), -math.inf)
    return (softmax(natural, 0)[..., None] * values).sum(0), natural.logsumexp(0) / math.log(base)


def rope(q, k, cos, sin, layout, positions=None, rotary_dim=None, interleaved=False, backward=False):
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    turn = torch.complex(cos, -sin if backward else sin).unsqueeze(-3 if layout == "bhsd" else -2)
    turn, width = turn[0] if turn.ndim > q.ndim else turn, 2 * cos.shape[-1]

    def rotated(x):
        head = x[..., :width]
        pair = turn * torch.complex(*((head[..., 0::2], head[..., 1::2]) if interleaved else head.chunk(2, -1)))
        return torch.cat(
            [torch.stack([pair.real, pair.imag], -1 if interleaved else -2).flatten(-2), x[..., width:]], -1
        )

    return rotated(q), None if k is None else rotated(k)


def table(frequencies, positions, dtype=None):
    angles = positions[..., None].double() * torch.from_numpy(frequencies.values)
    if frequencies.sections:
        runs = angles.split(list(frequencies.sections), -1)
        angles = torch.cat([run[axis] for axis, run in enumerate(runs)], -1)
    return frequencies.amplitude * angles.cos(), frequencies.amplitude * angles.sin()


def rope_at(q, k, frequencies, positions, **options):
    return rope(q, k, *table(frequencies, positions), **options)


def append_kv(k, v, k_cache, v_cache, slots, k_scale=1.0, v_scale=1.0):
    stored = slots >= 0
    where = slots[stored] // k_cache.shape[1], slots[stored] % k_cache.shape[1]
    k_cache[where], v_cache[where] = k[stored] / k_scale, v[stored] / v_scale


def rope_append(q, k, v, frequencies, positions, k_cache, v_cache, slots, interleaved=False, **scales):
    q, k = rope_at(q, k, frequencies, positions, layout="thd", interleaved=interleaved)
    append_kv(k, v, k_cache, v_cache, slots, **scales)
    return q


def gemv(a, x, alpha=1.0, beta=0.0, row_scale=1.0, dtype=None, out=None):
    y = alpha * row_scale * (a @ x) if alpha != 0 else a.new_zeros(len(a))
    y = y + beta * out if beta != 0 else y
    return y if out is None else out.copy_(y)


def by_element(blocks, block, shape):
    rows, columns = (torch.arange(size) // step for size, step in zip(shape[-2:], block, strict=True))
    return blocks[..., rows[:, None], columns]


def scales_of(weight):
    scales = weight.scales
    return (
        (scales.double() - 127).exp2().where(scales != 255, math.nan) if scales.dtype == torch.uint8 else scales
    )


def dequantize(weight=None, dtype=None, codes=None, scales=None):
    """Of a Quantized or a plain weight, or else of int8 codes with a scale each."""
    if not isinstance(weight, Quantized):
        return codes * scales if weight is None else weight
    codes, scales = weight.codes, scales_of(weight)
    if weight.code in ("uint4", "e2m1"):
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2).long()
    if weight.code == "e2m1":
        codes = torch.cat([E2M1, -E2M1])[codes]
    if weight.code == "uint4":
        codes = codes - (8 if weight.zeros is None else by_element(weight.zeros, weight.block, codes.shape))
    factor = torch.as_tensor(weight.factor, dtype=torch.float64)[..., None, None]
    return codes * by_element(factor * scales, weight.block, codes.shape)


def numbers_of(name):
    """The finite numbers of a narrow type, from +0 upwards, so that each lies at the index of its bits."""
    dtype = getattr(torch, name)
    bits = torch.arange(2 ** (8 * dtype.itemsize - 1)).to(torch.int8 if dtype.itemsize == 1 else torch.int16)
    numbers = bits.view(dtype).double()
    return numbers[numbers.isfinite()]


def nearest(numbers, x):
    """The index of the nearest to each x, and at a tie the even one."""
    middles = (numbers[:-1] + numbers[1:]) / 2
    lower, upper = (torch.bucketize(x.contiguous(), middles, right=right) for right in (False, True))
    return lower.where(lower % 2 == 0, upper)


def quantize(x, code, block, scale_dtype="float32", factor=1.0):
    height, width = (min(size, step) for size, step in zip(x.shape[-2:], block, strict=True))
    padded = torch.nn.functional.pad(x.abs(), (0, -x.shape[-1] % width, 0, -x.shape[-2] % height))
    largest = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).amax((-1, -3))
    divisor = torch.as_tensor(factor, dtype=torch.float64)[..., None, None]
    wanted = (largest / (TOPS[code] * divisor)).where(largest != 0, 1)
    if scale_dtype == "float32":
        scales = wanted.float().double().clamp(min=2.0**-149).nan_to_num(math.nan, math.nan)
    else:
        held = (
            torch.arange(-127.0, 128).double().exp2() if scale_dtype == "uint8" else numbers_of(scale_dtype)[1:]
        )
        index = torch.bucketize(wanted.nan_to_num(math.inf, math.inf).contiguous(), held)
        scales = torch.cat([held, held.new_full([1], math.nan)])[index]
    levels = (x / by_element(divisor * scales, block, x.shape)).nan_to_num(0)
    if code == "float8_e4m3fn":
        codes = numbers_of(code)[nearest(numbers_of(code), levels.abs())].copysign(levels)
    elif code == "e2m1":
        codes = nearest(E2M1, levels.abs()) + 8 * levels.signbit()
    else:
        codes = levels.round().clamp(-TOPS[code], TOPS[code]).long() + 8 * (code == "uint4")
    if code in ("uint4", "e2m1"):
        codes = codes[..., 0::2] + 16 * codes[..., 1::2]
    return Quantized(codes, scales, code, block, None, factor)


def linear(x, weight=None, bias=0, dtype=None, **small):
    return x @ dequantize(weight, **small).T + bias


def expert_linear(x, weight, experts, bias=None, mix=None, dtype=None):
    weight, x = dequantize(weight), x if x.ndim == 3 else x[:, None].expand(*experts.shape, -1)
    rows = x.new_zeros(*experts.shape, weight.shape[1])
    for expert, matrix in enumerate(weight):
        rows[experts == expert] = linear(x[experts == expert], matrix, 0 if bias is None else bias[expert])
    return rows if mix is None else (rows * mix.where(experts >= 0, 0)[..., None]).sum(1)


def dot(x, y):
    return x @ y


def nrm2(x):
    return x.square().sum().sqrt()


def axpy(alpha, x, y):
    return y.add_(alpha * x) if alpha != 0 else y


def scal(alpha, x):
    return x.mul_(alpha)


def rms_norm(x, weight, eps=1e-6, residual=None, weight_offset=0.0):
    x = x if residual is None else residual.add_(x)
    return (
        x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 if weight is None else weight + weight_offset)
    )


def layer_norm(x, weight=None, bias=None, eps=1e-5, residual=None):
    x = x if residual is None else residual.add_(x)
    return rms_norm(x - x.mean(-1, keepdim=True), weight, eps) + (0 if bias is None else bias)


def swiglu(gate, up, slope=1.0, limit=math.inf, up_offset=0.0):
    gate, up = gate.where(~(gate > limit), limit), up.where(~(up.abs() > limit), limit * up.detach().sign())
    return gate * (slope * gate).sigmoid() * (up + up_offset)


def geglu(gate, up, approximate="none"):
    """PyTorch's own gelu loses the negative tail."""
    if approximate == "tanh":
        return gate * (math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)).sigmoid() * up
    return gate * (-gate / math.sqrt(2)).erfc() / 2 * up


def pulled_back(function, dy, *arrays, **options):
    leaves = [None if x is None else x.detach().requires_grad_() for x in arrays]
    function(*leaves, **options).backward(dy)
    return tuple(None if leaf is None else leaf.grad for leaf in leaves)


def rms_norm_backward(dy, x, weight, **options):
    return pulled_back(rms_norm, dy, x, weight, **options)


def layer_norm_backward(dy, x, weight, **options):
    return pulled_back(layer_norm, dy, x, weight, weight, **options)


def swiglu_backward(dy, gate, up, **options):
    return pulled_back(swiglu, dy, gate, up, **options)


def geglu_backward(dy, gate, up, **options):
    return pulled_back(geglu, dy, gate, up, **options)


def cross_entropy(logits, targets, softcap=None, gradient=None, alpha=1.0, **options):
    def losses(x):
        rows = copy(x, softcap=softcap).reshape(-1, x.shape[-1])
        return torch.nn.functional.cross_entropy(
            rows, targets.flatten().long(), reduction="none", **options
        ).view(targets.shape)

    loss = losses(logits)
    if gradient is not None:
        counted = targets != options.get("ignore_index", -100)
        gradient.copy_(
            (alpha * pulled_back(losses, torch.ones_like(loss), logits)[0]).where(counted[..., None], 0)
        )
    return loss


def decode_attention(
    q,
    k_cache,
    v_cache,
    lengths,
    page_table=None,
    window=None,
    scale=None,
    k_scale=1.0,
    v_scale=1.0,
    query_offsets=None,
    softcap=None,
    sinks=None,
):
    offsets = range(len(q) + 1) if query_offsets is None else query_offsets.tolist()
    values, sums = q.new_zeros(*q.shape[:2], v_cache.shape[-1]), q.new_full(q.shape[:2], -torch.inf)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    for b, length in enumerate(lengths.tolist()):
        rows, pages = (
            slice(offsets[b], offsets[b + 1]),
            torch.tensor([b]) if page_table is None else page_table[b],
        )
        count, size = rows.stop - rows.start, k_cache.shape[1]
        length = max(0, min(length, len(pages) * size))
        ends = torch.arange(length - count + 1, length + 1)[:, None, None, None]
        starts = ends - (window or length)
        tokens = torch.arange(max(0, length - count + 1 - (window or length)) if count else length, length)
        k, v = (cache[pages[tokens // size], tokens % size] for cache in (k_cache, v_cache))
        scores = torch.einsum("nhgd,thd->nhgt", q[rows].unflatten(1, (k.shape[1], -1)), k * k_scale) * scale
        scores = copy(scores, softcap=softcap).where((starts <= tokens) & (tokens < ends), -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.reshape(*scores.shape[1:3], 1).expand(count, -1, -1, 1)], -1)
        values[rows] = torch.einsum("nhgt,thd->nhgd", softmax(scores)[..., : len(v)], v * v_scale).flatten(1, 2)
        sums[rows] = scores.logsumexp(-1).flatten(1)
    return values, sums
