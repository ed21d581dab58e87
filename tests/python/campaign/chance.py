"""Random shapes, types and values, and what describes one random call."""

import math
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from cases import E4M3, E5M2, FLOATS

F16, BF16, F32, F64 = FLOATS
ANY_FLOATS = [*FLOATS, E4M3, E5M2]
NAN, NOT_FINITE = (math.nan,), (math.nan, math.inf, -math.inf)
MOST_ELEMENTS = int(os.environ.get("EAVES_TEST_ELEMENTS", 2**18))
# Five such factors and a long sum stay within float32, outside which the rules promise nothing of a product.
FACTOR_EXPONENT = 20


@dataclass
class Call:
    """Each key of `floors` and `reuses` is the place of a result, or the name of a written argument."""

    arguments: dict
    types: list
    """Of each result."""
    written: str = ""
    reuses: dict = field(default_factory=dict)
    """The inputs that an `out` may be."""
    floors: dict = field(default_factory=dict)
    """The size of terms that may cancel on the way, where no change in the inputs would show them."""
    restated: dict = field(default_factory=dict)
    """Arguments that the reference gets instead, and that mean the same."""
    moves: bool = False
    """Whether the bits must arrive as they were."""
    verify: Callable | None = None
    """For choices, which are not right by being near."""


CALLS: dict[str, Callable[["Chance"], Call]] = {}


def draws(*operations):
    """Declares a function of a Chance, and of the operation's name if it serves several."""

    def declare(function):
        for name in operations:
            CALLS[name] = (lambda c, name=name: function(c, name)) if len(operations) > 1 else function
        return function

    return declare


def compute_type(*types):
    return F64 if F64 in types else F32


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def largest(x, axis=-1):
    """The largest finite magnitude along an axis, which is kept."""
    sizes = x.double().nan_to_num(0, 0, 0).abs()
    return sizes.amax(axis, keepdim=True) if sizes.numel() else sizes.sum(axis, keepdim=True)


def tamed(x, gain):
    """x, made smaller if need be, so that float32 still tells apart the scores that are `gain` times it."""
    excess = float(largest(x.flatten()) * gain) / 2**16
    return (x.double() / 2 ** math.ceil(math.log2(excess))).to(x.dtype) if excess > 1 else x


class Chance(random.Random):
    def __init__(self, seed, on_gpu=False):
        super().__init__(seed)
        self.on_gpu, self.bulk = on_gpu, np.random.default_rng(self.getrandbits(64))
        self.elements = int(MOST_ELEMENTS ** self.uniform(0.3, 1))
        self.gain = 1.0
        """What the factors drawn so far could make of a number that underflowed."""

    def one_in(self, count):
        return self.randrange(count) == 0

    def pick(self, *choices):
        return self.choice(choices)

    def some(self, **options):
        return {name: value for name, value in options.items() if self.one_in(2)}

    def size(self, most, least=0):
        """Often at or beside a multiple of a power of two, where kernels change their ways."""
        most = max(int(most), 1)
        size = int((most + 1) ** self.random() ** 0.5)
        step = 2 ** self.randrange(size.bit_length())
        size = self.pick(size, size // step * step, size // step * step, size // step * step + self.pick(-1, 1))
        return max(least, 0 if self.one_in(40) else max(1, min(size, most)))

    def shape(self, *ranks, within=None, least=0):
        sizes, room = [], self.elements if within is None else within
        rank = self.choice(ranks)
        for left in reversed(range(rank)):
            sizes.append(self.size(room ** self.uniform(0.2, 1) if left else room, least))
            room /= max(sizes[-1], 1)
        return self.sample(sizes, rank)

    def broadcastable(self, shape, any_rank=True):
        sizes = [1 if self.one_in(3) else size for size in shape]
        return sizes[self.randint(0, len(sizes)) :] if any_rank and self.one_in(2) else sizes

    def integers(self, shape, low, high, dtype=None):
        """From `low` to below `high`, by default as indices."""
        values = torch.from_numpy(self.bulk.integers(low, max(high, low + 1), shape))
        return values.to(dtype or self.pick(torch.int32, torch.int64))

    def bits(self, shape, dtype):
        count = math.prod(shape) * dtype.itemsize
        raw = self.bulk.integers(0, 2 if dtype == torch.bool else 256, count + 16, np.uint8)
        return torch.from_numpy(raw).view(dtype)[: math.prod(shape)].view(shape)

    def floats(self, shape, dtype, specials=NAN, whole_range=False):
        """Unless they may take the `whole_range` of their type, they are fit to be factors."""
        info, reach = torch.finfo(dtype), 480 if whole_range else FACTOR_EXPONENT
        top, bottom = min(info.max, 2.0**reach), max(info.tiny * info.eps, 2.0**-reach)
        exponents, normal = (math.log2(bottom), math.log2(top)), self.bulk.standard_normal(shape)
        values = self.pick(
            *[lambda: normal] * 5,
            lambda: normal * self.pick(0.02, 8, 40),
            lambda: normal * 2 ** self.uniform(*exponents),
            lambda: normal + self.pick(3, -100, 1e4),
            lambda: np.rint(normal * 2),
            lambda: normal * 2 ** self.bulk.uniform(*exponents, shape),
            lambda: np.sign(normal) * self.bulk.choice([0, bottom, max(info.tiny, bottom), 1, top], shape),
        )()
        values = np.array(values).clip(-top, top, out=np.empty(shape))
        if not whole_range:
            self.gain *= np.abs(values).max(initial=1)
        if specials and values.size and self.one_in(5):
            where = self.pick(
                tuple(self.randrange(size) for size in shape),
                tuple(self.randrange(size) for size in shape[:-1]),
                self.bulk.random(shape) < 0.3,
            )
            values[where] = self.choice(specials)
        return self.repeating(torch.from_numpy(values).to(dtype))

    def repeating(self, x):
        """Now and then, x with a stride of 0."""
        if x.numel() > 1 and self.one_in(12):
            return x.narrow(self.randrange(x.ndim), 0, 1).expand(x.shape)
        return x

    def number(self, positive=False):
        """One that float32 holds."""
        size = float(np.float32(self.pick(1, 0.125, self.uniform(0.1, 3), 2 ** self.uniform(-12, 12))))
        self.gain *= max(size, 1)
        return size if positive else self.pick(size, size, size, size, -size, 0.0)

    def scalar(self, compute, positive=False):
        number = self.number(positive)
        return self.pick(number, torch.tensor(number, dtype=compute), torch.tensor([number], dtype=compute))

    def result_type(self, usual, choices=ANY_FLOATS):
        """The type, and the options that ask for it."""
        dtype = self.choice(choices)
        return (dtype, {"dtype": name_of(dtype)}) if self.one_in(2) else (usual, {})
