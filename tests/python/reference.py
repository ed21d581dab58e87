"""Every operation in plain PyTorch, for float64 tensors. Options about result types are ignored."""

import math

import torch

from eaves import Quantized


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

    assert not inverse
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
        torch.as_tensor(it)[..., None] for it in (temperature, top_k, top_p, min_p)
    )
    ranked, order = logits.sort(descending=True, stable=True)
    beyond = (torch.arange(logits.shape[-1]) >= top_k) & (top_k > 0)
    shares = (ranked / temperature).masked_fill(beyond, -torch.inf).softmax(-1)
    shares = shares * (shares.cumsum(-1) - shares < top_p) * (shares >= min_p * shares[..., :1])
    return torch.zeros_like(shares).scatter(-1, order, shares / shares.sum(-1, keepdim=True))


def sample(logits, uniform, **options):
    return (kept_shares(logits, **options).cumsum(-1) <= uniform[..., None]).sum(-1)


def add(a, b):
    return a + b


def column_sum(x, dtype=None):
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).sum(0)


def scores_of(x, scale=1.0, mask=None, causal=False, lengths=None, dtype=None):
    scores, columns = scale * x, torch.arange(x.shape[-1])
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        rows = torch.arange(x.shape[-2])[:, None]
        scores = scores.where(columns <= rows + len(columns) - len(rows), -math.inf)
    return scores if lengths is None else scores.where(columns < lengths[..., None], -math.inf)


def logsumexp(x, axis=-1, **options):
    return scores_of(x, **options).logsumexp(axis)


def log_softmax(x, axis=-1, **options):
    scores = scores_of(x, **options)
    return scores.log_softmax(axis).where(scores > -math.inf, -math.inf)


def softmax(x, axis=-1, **options):
    return log_softmax(x, axis, **options).exp()


def softmax_backward(y, dy, axis=-1, scale=1.0):
    return scale * y * (dy - (y * dy).sum(axis, keepdim=True))


def softmax_partials(x, tile=128, scale=1.0):
    tiles = (scale * x).split(tile, -1)
    peaks = [t.amax(-1) for t in tiles]
    totals = [(t - peak[..., None]).exp().sum(-1) for t, peak in zip(tiles, peaks, strict=True)]
    return torch.stack(peaks, -2), torch.stack(totals, -2)


def softmax_finalize(peak, total):
    top = peak.amax(-2)
    return top, 1 / (total * (peak - top[..., None, :]).exp()).sum(-2)


def softmax_apply(x, peak, inverse, scale=1.0, dtype=None):
    return (scale * x - peak[..., None]).exp() * inverse[..., None]


def softmax_finalize_grouped(peak, total, sizes, peak_offsets, total_offsets, tile=128):
    for (m, n), p, t in zip(sizes.tolist(), peak_offsets.tolist(), total_offsets.tolist(), strict=True):
        count = math.ceil(n / tile) * m
        peak[p : p + m], total[t : t + m] = softmax_finalize(
            peak[p : p + count].view(-1, m), total[t : t + count].view(-1, m)
        )


def matmul_softmax(a, b, **options):
    return softmax(a @ b, **options)


def merge_attention(values, lse, base=math.e):
    values, natural = torch.stack(list(values)), torch.stack(list(lse)) * math.log(base)
    return (natural.softmax(0)[..., None] * values).sum(0), natural.logsumexp(0) / math.log(base)


def rope(q, k, cos, sin, layout, positions=None, rotary_dim=None, interleaved=False, backward=False):
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    turn = torch.complex(cos, -sin if backward else sin).unsqueeze(-3 if layout == "bhsd" else -2)
    width = 2 * cos.shape[-1]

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
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            where = divmod(slot, k_cache.shape[1])
            k_cache[where], v_cache[where] = k[token] / k_scale, v[token] / v_scale


def rope_append(q, k, v, frequencies, positions, k_cache, v_cache, slots, interleaved=False, **scales):
    q, k = rope_at(q, k, frequencies, positions, layout="thd", interleaved=interleaved)
    append_kv(k, v, k_cache, v_cache, slots, **scales)
    return q


def gemv(a, x, alpha=1.0, row_scale=1.0, dtype=None):
    return alpha * row_scale * (a @ x)


def dequantize(codes, scales, dtype=None):
    return codes * scales


def quantize(x, code, block):
    blocks = x.unflatten(-1, (-1, block[1]))
    scales = (blocks.abs().amax(-1) / 127).float().double()
    return Quantized((blocks / scales[..., None]).round().flatten(-2), scales, code, block)


def linear(x, weight=None, bias=0, dtype=None, **small):
    return x @ (dequantize(**small) if small else weight).T + bias


def expert_linear(x, weight, experts, bias=None, mix=None):
    rows = (weight[experts] @ x.reshape(len(x), -1, x.shape[-1], 1))[..., 0]
    rows = (rows if bias is None else rows + bias[experts]) * (experts >= 0)[..., None]
    return rows if mix is None else (rows * mix[..., None]).sum(1)


def dot(x, y):
    return x @ y


def nrm2(x):
    return x.square().sum().sqrt()


def axpy(alpha, x, y):
    return y.add_(alpha * x)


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
    gate = gate.clamp(max=limit)
    return gate * (slope * gate).sigmoid() * (up.clamp(-limit, limit) + up_offset)


def geglu(gate, up, approximate="none"):
    return torch.nn.functional.gelu(gate, approximate=approximate) * up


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
        gradient.copy_(alpha * pulled_back(losses, torch.ones_like(loss), logits)[0])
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
    for b, length in enumerate(lengths.tolist()):
        pages = [b] if page_table is None else page_table[b]
        for row in range(offsets[b], offsets[b + 1]):
            end = max(0, length - (offsets[b + 1] - 1 - row))
            seen = slice(max(0, end - (window or end)), end)
            k, v = (
                cache[pages].flatten(0, 1)[seen].repeat_interleave(q.shape[1] // cache.shape[2], 1)
                for cache in (k_cache * k_scale, v_cache * v_scale)
            )
            scores = torch.einsum("hd,thd->ht", q[row], k) * (scale or q.shape[-1] ** -0.5)
            if softcap:
                scores = softcap * (scores / softcap).tanh()
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None]], 1)
            values[row] = torch.einsum("ht,thd->hd", scores.softmax(-1)[:, : len(v)], v)
            sums[row] = scores.logsumexp(-1)
    return values, sums
