from __future__ import annotations

import functools
import json
import operator
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from eaves import _config
from eaves._dispatch import run
from eaves._native import Frequencies
from eaves._table import Arguments, Array, DType, Result, operation

if TYPE_CHECKING:
    import numpy as np


class RopeFrequencies:
    """The inverse frequency of each rotating pair, and an amplitude that multiplies cos and sin.

    By default pair i has the frequency `base ** (-2 * i / rotary_dim)`. Instances are immutable.
    """

    def __init__(self, rotary_dim: int, base: float = 10000.0) -> None:
        self._hold(Frequencies(_config.int32("rotary_dim", operator.index(rotary_dim)), float(base)))

    @classmethod
    def from_values(cls, values: Iterable[float], amplitude: float = 1.0) -> RopeFrequencies:
        """From R/2 inverse frequencies, in a sequence or an array."""
        return cls._of(Frequencies.from_values([float(value) for value in values], float(amplitude)))

    @classmethod
    def from_config(
        cls, config: Any, *, layer_type: str | None = None, length: int | None = None
    ) -> RopeFrequencies:
        """From a Hugging Face config: a dict, a config object, or the path of config.json or of its folder.

        Knows default, linear, dynamic, llama3, yarn, longrope, proportional and multimodal sections.
        A missing or damaged field, an unknown kind or an unsupported model type is a ValueError that names it.
        An unknown model type, rotary field or option gives a UserWarning that names it.

        Args:
            layer_type: Such as "sliding_attention"; required where the model's layers differ.
            length: The sequence length; required for dynamic and longrope.
        """
        native, doubts = _config.frequencies(config, layer_type, length)
        for doubt in doubts:
            warnings.warn(doubt, UserWarning, stacklevel=2)
        return cls._of(native)

    @property
    def values(self) -> np.ndarray:
        """A copy of the R/2 inverse frequencies, in float64."""
        import numpy as np

        return np.array(self._native.values())

    @property
    def amplitude(self) -> float:
        """What cos and sin are multiplied by."""
        return self._amplitude

    @property
    def rotary_dim(self) -> int:
        """R, the number of features that rotate."""
        return self._rotary_dim

    @property
    def sections(self) -> tuple[int, ...] | None:
        """How many pairs follow the time, height and width positions, or None."""
        return self._sections

    def table(self, positions: Array, *, dtype: DType = "float32") -> tuple[Array, Array]:
        """(cos, sin) for `rope`, each of shape `positions.shape + (R/2,)`, less the leading 3 with sections."""
        return rope_table(self, positions, dtype)

    def __repr__(self) -> str:
        return f"<RopeFrequencies R={self.rotary_dim} amplitude={self.amplitude} sections={self.sections}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (self._encoded,)

    @staticmethod
    def _decode(encoded: str) -> RopeFrequencies:
        return decode(encoded)

    @classmethod
    def _of(cls, native: Frequencies) -> RopeFrequencies:
        self = cls.__new__(cls)
        self._hold(native)
        return self

    def _hold(self, native: Frequencies) -> None:
        # torch.compile cannot call into the native object, so what it may read is kept in plain attributes.
        values, sections = native.values(), native.sections()
        self._native = native
        self._amplitude = native.amplitude()
        self._rotary_dim = 2 * len(values)
        self._sections = None if sections is None else tuple(sections)
        self._encoded = json.dumps([values, self._amplitude, sections, native.sections_interleaved()])


def tables(a: Arguments) -> list[Result]:
    tokens = a.positions.shape[1 if a.frequencies.sections else 0 :]
    return [Result([*tokens, a.frequencies.rotary_dim // 2], a.dtype or "float32")] * 2


@operation(tables)
def rope_table(frequencies: RopeFrequencies, positions: Array, dtype: DType) -> tuple[Array, Array]:
    return run("rope_table", frequencies, positions, dtype)


@functools.lru_cache(maxsize=64)
def decode(encoded: str) -> RopeFrequencies:
    """Frequencies from the text that stands for them in a pickle or a compiled graph."""
    values, amplitude, sections, interleaved = json.loads(encoded)
    native = Frequencies.from_values(values, amplitude)
    return RopeFrequencies._of(native if sections is None else native.with_sections(sections, interleaved))
