from collections.abc import Callable, Sequence
from typing import Any

version: str

# By name: (arguments, guarded) -> result. A guarded call gives NotImplemented, with nothing written,
# if it has to go through PyTorch's dispatcher.
operations: dict[str, Callable[[tuple[Any, ...], bool], Any]]

def system_info() -> dict[str, Any]: ...

class Frequencies:
    def __init__(self, rotary_dim: int, base: float, /) -> None: ...
    @staticmethod
    def from_values(values: Sequence[float], amplitude: float, /) -> Frequencies: ...
    @staticmethod
    def linear(rotary_dim: int, base: float, factor: float, /) -> Frequencies: ...
    @staticmethod
    def dynamic(rotary_dim: int, base: float, factor: float, longest: int, length: int, /) -> Frequencies: ...
    @staticmethod
    def proportional(head_dim: int, base: float, partial: float, factor: float, /) -> Frequencies: ...
    @staticmethod
    def llama3(
        rotary_dim: int, base: float, factor: float, low: float, high: float, original: int, /
    ) -> Frequencies: ...
    @staticmethod
    def yarn(
        rotary_dim: int,
        base: float,
        factor: float,
        original: int,
        beta_fast: float,
        beta_slow: float,
        truncate: bool,
        attention_factor: float | None,
        mscale: float,
        mscale_all_dim: float,
        /,
    ) -> Frequencies: ...
    @staticmethod
    def longrope(
        rotary_dim: int,
        base: float,
        short_factor: Sequence[float],
        long_factor: Sequence[float],
        factor: float,
        original: int,
        attention_factor: float | None,
        length: int,
        /,
    ) -> Frequencies: ...
    def with_sections(self, sections: Sequence[int], interleaved: bool, /) -> Frequencies: ...
    def values(self) -> list[float]: ...
    def amplitude(self) -> float: ...
    def sections(self) -> list[int] | None: ...
    def sections_interleaved(self) -> bool: ...
