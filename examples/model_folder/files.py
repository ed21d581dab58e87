"""Finds a folder, and reads its JSON files."""

import json
import math
import reprlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError


def find(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"]))
    except HFValidationError:
        raise ValueError("this is neither a folder nor a name on the Hugging Face hub") from None


def note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)


def unreadable(path: Path, error: Exception) -> ValueError:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return ValueError(f"{path.name} is only a git-lfs pointer: fetch the file with `git lfs pull`")
    return ValueError(f"{path.name} cannot be read: {error}")


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_counts(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_count, value))


class JsonFile:
    """A JSON object. Each method checks a field and gives it, or None for one that is absent or null."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.name, self.fields = name, fields

    @classmethod
    def read(cls, path: Path, optional: bool = False) -> "JsonFile":
        if optional and not path.exists():
            return cls(path.name, {})
        try:
            fields = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise unreadable(path, error) from None
        if not isinstance(fields, dict):
            raise ValueError(f"{path.name} must hold a JSON object, got {reprlib.repr(fields)}")
        return cls(path.name, fields)

    def get(self, name: str, expected: str, fits: Callable[[Any], bool]) -> Any:
        value = self.fields.get(name)
        if value is not None and not fits(value):
            raise ValueError(f"{name} in {self.name} must be {expected}, got {reprlib.repr(value)}")
        return value

    def count(self, name: str, least: int = 0) -> Any:
        return self.get(name, f"a whole number, at least {least}", lambda it: is_count(it) and it >= least)

    def number(self, name: str) -> Any:
        return self.get(
            name, "a number, at least 0", lambda it: is_count(it) or (type(it) is float and 0 <= it < math.inf)
        )

    def flag(self, name: str) -> Any:
        return self.get(name, "true or false", lambda it: it in (False, True))

    def text(self, name: str) -> Any:
        return self.get(name, "a string", lambda it: isinstance(it, str))

    def mapping(self, name: str) -> Any:
        return self.get(name, "a JSON object", lambda it: isinstance(it, dict))

    def require(self, *names: str) -> None:
        for name in names:
            if self.fields.get(name) is None:
                raise ValueError(f"{self.name} must have the field {name}")

    def allow_only(self, allowed: dict[str, tuple[Any, ...]]) -> None:
        """Refuses fields that transformers would act on, unless they are null or have a value listed."""
        for name, values in allowed.items():
            if self.fields.get(name) not in (None, *values):
                raise ValueError(f"{name}={reprlib.repr(self.fields[name])} in {self.name} is not supported")
