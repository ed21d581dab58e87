"""Opens a Hugging Face config, and checks each value as it is read."""

import json
import numbers
import os
import reprlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Values = dict[str, Any]

LARGEST_FILE = 64 << 20  # A config with a label for each of 20,000 classes has about 2 MB.


def refusal(problem: str) -> ValueError:
    return ValueError(f"RopeFrequencies.from_config: {problem}")


def bad_value(name: str, expected: str, value: Any) -> ValueError:
    too_long = isinstance(value, int) and value.bit_length() > 1024  # Python will not print the longest
    return refusal(f"{name} must be {expected}, got {'a vast number' if too_long else reprlib.repr(value)}")


def is_number(value: Any) -> bool:
    """Finite as a float, and no bool."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and abs(value if isinstance(value, int) else float(value)) <= sys.float_info.max


def whole(name: str, value: Any, least: int = 1) -> int:
    if not is_number(value) or value != int(value) or not least <= value <= 2**53:
        raise bad_value(name, f"a whole number from {least} to 2^53", value)
    return int(value)


def as_values(config: Any) -> Values | None:
    """The fields of a dict or of a config object."""
    if isinstance(config, Mapping):
        return dict(config)
    if hasattr(config, "__dict__"):
        return dict(config.to_dict() if hasattr(config, "to_dict") else vars(config))
    return None


def load(config: Any) -> Values:
    if isinstance(config, str | os.PathLike):
        return load_file(Path(config, "config.json") if Path(config).is_dir() else Path(config))
    if (values := as_values(config)) is None:
        raise TypeError(
            "RopeFrequencies.from_config: config must be a dict, a path or a config object, "
            f"got {type(config).__name__}"
        )
    return values


def load_file(path: Path) -> Values:
    if (size := path.stat().st_size) > LARGEST_FILE:
        raise refusal(f"{path} must be a config, got a file of {size} bytes")
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise refusal(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise bad_value(str(path), "a JSON object", values)
    return values


class Fields:
    """Named values, of which a null counts as absent."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.asked: set[str] = set()
        self.overruled: set[str] = set()  # asked for, and then found to have no say

    def get(self, name: str) -> Any:
        self.asked.add(name)
        return self.values.get(name)

    def unasked(self) -> Values:
        return {
            name: value for name, value in self.values.items() if name not in self.asked and value is not None
        }

    def first(self, *names: str) -> str | None:
        """The first of these synonyms that is set."""
        return next(iter([name for name in names if self.get(name) is not None]), None)

    def need(self, *names: str) -> str:
        if (name := self.first(*names)) is None:
            raise refusal(f"config must have the field {' or '.join(names)}, got a config without it")
        return name

    def number(self, name: str) -> float | None:
        value = self.get(name)
        if value is not None and not is_number(value):
            raise bad_value(name, "a finite number", value)
        return None if value is None else float(value)

    def positive(self, *names: str) -> float:
        value = self.values[name := self.need(*names)]
        if not is_number(value) or value <= 0:
            raise bad_value(name, "a positive, finite number", value)
        return float(value)

    def size(self, *names: str) -> int:
        name = self.need(*names)
        return whole(name, self.values[name])

    def flag(self, name: str) -> bool:
        if self.get(name) not in (None, False, True):
            raise bad_value(name, "true or false", self.values[name])
        return bool(self.get(name))

    def text(self, name: str) -> str:
        if not isinstance(self.get(name), str | None):
            raise bad_value(name, "a string", self.values[name])
        return self.get(name) or ""

    def mapping(self, name: str) -> Values:
        value = self.get(name) or {}
        if not isinstance(value, Mapping):
            raise bad_value(name, "a dictionary", value)
        return dict(value)

    def numbers(self, name: str) -> list[float]:
        values = self.get(name)
        if not isinstance(values, list | tuple) or not all(map(is_number, values)):
            raise bad_value(name, "a list of finite numbers", values)
        return [float(value) for value in values]

    def texts(self, name: str) -> list[str]:
        values = self.get(name) or []
        if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
            raise bad_value(name, "a list of strings", values)
        return list(values)
