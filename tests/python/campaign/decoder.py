"""Random rotations, writes to a cache, and attention over one."""

import itertools
import math

import torch

import eaves
import reference
from campaign.chance import F32, F64, Call, compute_type, draws, largest, name_of, tamed
from cases import E4M3, E5M2, FLOATS
from places import each_array

# The error that the manual allows cos and sin, over the slack of the compute type.
ANGLE_ERROR = {F32: 2e-6 / 3e-5, F64: 2e-9 / 1e-12}


def head_size(c):
    return c.pick(64, 128, 2 * c.size(160, 1), c.size(40, 2))


def any_frequencies(c, features, sections=True):
    pairs = c.pick(features // 2, c.size(features // 2, 1))
    if sections and pairs > 2 and c.one_in(4):
        height, width = c.randint(0, pairs // 2), c.randint(0, pairs // 2)
        scaling = {"type": "mrope", "mrope_section": [pairs - height - width, height, width]}
        return eaves.RopeFrequencies.from_config(dict(head_dim=2 * pairs, rope_theta=1e6, rope_scaling=scaling))
    drawn = eaves.RopeFrequencies.from_values(c.bulk.uniform(-1, 1, pairs), c.uniform(0.5, 2))
    return c.pick(drawn, eaves.RopeFrequencies(2 * pairs, c.pick(1e2, 1e4, 5e5)))


def any_positions(c, frequencies, shape, dtype):
    reach = c.pick(100, 2**20, 2**20 if dtype == F64 else 2**31 - 1)
    return c.integers([*[3] * bool(frequencies.sections), *shape], -reach * c.one_in(4), reach)


@draws("table")
def table(c):
    frequencies, dtype = any_frequencies(c, head_size(c)), c.choice(FLOATS)
    positions = any_positions(c, frequencies, c.shape(0, 1, 2, within=c.elements / 64), dtype)
    floors = dict.fromkeys((0, 1), ANGLE_ERROR[compute_type(dtype)])
    return Call(
        dict(frequencies=frequencies, positions=positions, dtype=name_of(dtype)), [dtype] * 2, floors=floors
    )


@draws("rope", "rope_at")
def rope(c, name):
    features, dtype, layout = head_size(c), c.choice(FLOATS), c.pick("bhsd", "bshd", "thd")
    batch, tokens, heads = c.shape(3, within=c.elements / features)
    batch, compute = 1 if layout == "thd" else batch, compute_type(dtype)

    def of(count):
        shapes = {"bhsd": [batch, count, tokens], "bshd": [batch, tokens, count], "thd": [tokens, count]}
        return c.floats([*shapes[layout], features], dtype)

    arrays = [of(heads), *[of(c.size(heads))] * (not c.one_in(3))]
    arguments = dict(
        q=arrays[0], k=[*arrays, None][1], layout=layout, **c.some(interleaved=True, backward=True)
    )
    shape, floors = c.pick([tokens], [1, tokens], [batch, tokens]), {}
    if name == "rope_at":
        frequencies = any_frequencies(c, features)
        arguments |= dict(frequencies=frequencies, positions=any_positions(c, frequencies, shape, dtype))
        floors = {index: largest(x) * 2 * ANGLE_ERROR[compute] for index, x in enumerate(arrays)}
    else:
        if features % 2 or c.one_in(2):
            arguments["rotary_dim"] = 2 * c.size(features // 2, 1)
        if c.one_in(2):
            arguments["positions"], shape = c.integers(shape, 0, 50), [50]
        shape, table_type = [*shape, arguments.get("rotary_dim", features) // 2], c.pick(dtype, compute)
        arguments |= dict(cos=c.floats(shape, table_type), sin=c.floats(shape, table_type))
    return Call(arguments, [dtype] * len(arrays), reuses={0: "q", 1: "k"}, floors=floors)


def any_caches(c, pages, page_size, heads, features, dtype):
    arguments = {}
    stored = c.pick(dtype, dtype, E4M3, E5M2)
    for name, width in ("k", features), ("v", c.pick(features, features, head_size(c))):
        arguments[f"{name}_cache"] = c.floats([pages, page_size, heads, width], stored, ()).contiguous()
        if stored != dtype and not c.one_in(3):
            arguments[f"{name}_scale"] = c.scalar(compute_type(dtype), positive=True)
    return arguments


@draws("append_kv", "rope_append")
def append(c, name):
    features, dtype = head_size(c), c.choice(FLOATS)
    pages, page_size, heads = c.shape(3, within=c.elements / features, least=1)
    arguments, room = any_caches(c, pages, page_size, heads, features, dtype), pages * page_size
    slots = torch.tensor(c.sample(range(-2, room), c.size(room)), dtype=c.pick(torch.int32, torch.int64))
    k, v = (c.floats([len(slots), *arguments[cache].shape[2:]], dtype) for cache in ("k_cache", "v_cache"))
    arguments |= dict(k=k, v=v, slots=slots)
    if name == "append_kv":
        return Call(arguments, [], written="k_cache v_cache")
    q, frequencies = c.floats([len(slots), c.size(4 * heads), features], dtype), any_frequencies(c, features)
    positions = any_positions(c, frequencies, [len(slots)], dtype)
    arguments |= dict(q=q, frequencies=frequencies, positions=positions, **c.some(interleaved=True))
    error, stored = 2 * ANGLE_ERROR[compute_type(dtype)], torch.zeros(pages, page_size, heads, 1, dtype=F64)
    reference.append_kv(largest(k), largest(k), torch.empty_like(stored), stored, slots)
    floors = {0: largest(q) * error, "k_cache": stored * error / arguments.get("k_scale", 1)}
    return Call(arguments, [dtype], "k_cache v_cache", {0: "q"}, floors)


@draws("decode_attention")
def decode_attention(c):
    features, dtype, paged = head_size(c), c.pick(*FLOATS, *FLOATS[:2]), not c.one_in(3)
    sequences, heads, group = c.size(6), c.size(3, 1), c.size(20, 1)
    longest = c.size(min(5000, 8 * c.elements / (features * heads * max(sequences, 1))), 1)
    page_size = c.pick(16, 64, c.size(100, 1)) if paged else longest
    width = -(-longest // page_size)
    arguments = any_caches(c, sequences * width + 1, page_size, heads, features, dtype)
    arguments["lengths"] = lengths = c.integers([sequences], -1, longest + 3)
    counts = [1] * sequences
    if c.one_in(2):
        counts = [c.size(c.pick(1, 4, 40)) for _ in range(sequences)]
        arguments["query_offsets"] = torch.tensor([0, *itertools.accumulate(counts)], dtype=lengths.dtype)
    rows = sum(counts) + c.pick(0, 2) * ("query_offsets" in arguments)
    arguments["q"] = c.floats([rows, heads * group, features], dtype)
    sinks = c.floats([heads * group], c.pick(dtype, compute_type(dtype)), (-math.inf,))
    arguments |= c.some(
        window=c.size(longest, 1), scale=c.number(), softcap=c.number(positive=True), sinks=sinks
    )
    gain = features * abs(arguments.get("scale", 1)) * arguments.get("k_scale", 1)
    arguments["q"] = tamed(arguments["q"], largest(arguments["k_cache"].flatten()) * gain)

    # What lies past a length may be anything, in the caches and in the table.
    table = torch.tensor(c.sample(range(sequences * width), sequences * width) if paged else range(sequences))
    table = table.view(sequences, width).to(lengths.dtype)
    unused = torch.arange(width * page_size).view(width, page_size) >= lengths[:, None, None]
    for name in "k_cache", "v_cache":
        cache = arguments[name].double()
        cache[table] = cache[table].masked_fill(unused[..., None, None], math.nan)
        arguments[name] = cache.to(arguments[name].dtype)
    if paged:
        arguments["page_table"] = table.masked_fill(unused[..., 0], c.pick(-1, 2**30))

    floors = {1: 1}
    if c.on_gpu and dtype.itemsize == 2:  # tensor cores take the weights with q's precision
        exact = each_array(arguments, lambda x: x.double() if x.is_floating_point() else x)
        terms, _ = reference.decode_attention(**exact | {"v_cache": exact["v_cache"].abs()})
        floors[0] = terms * torch.finfo(dtype).eps / 3e-5
    return Call(arguments, [dtype, compute_type(dtype)], floors=floors)
