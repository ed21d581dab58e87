"""Which files hold a folder's weights, and the weights themselves."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_folder.files import JsonFile, unreadable

Weights = Callable[[str], Tensor]
"""Gives a new copy of a weight by its name, on the device and in the type to run with."""

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def within(folder: Path, name: object, source: str) -> Path:
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{source} must name a file within the folder, got {name!r}")
    if not (folder / name).is_file():
        raise ValueError(f"{source} names {name}, which is missing")
    return folder / name


def named_files(folder: Path, config: JsonFile) -> list[Path]:
    """The files that transformers would open, in its order. Others may be left from an earlier save."""
    if (folder / "adapter_config.json").exists():
        raise ValueError("an adapter (adapter_config.json) is not supported: merge it into the weights")
    if chosen := config.text("transformers_weights"):
        entry = within(folder, chosen, f"transformers_weights in {config.name}")
    elif present := [name for name in (WHOLE, INDEX) if (folder / name).is_file()]:
        entry = folder / present[0]
    elif pickled := sorted(folder.glob("pytorch_model.bin*")):
        raise ValueError(f"{pickled[0].name} is not supported: save the model as {WHOLE}")
    else:
        return []
    if entry.suffix != ".json":
        return [entry]
    index = JsonFile.read(entry)
    index.require("weight_map")
    return sorted({within(folder, name, index.name) for name in index.mapping("weight_map").values()})


class WeightFiles:
    """Reads the files' headers at once, and a weight when it is asked for."""

    def __init__(self, folder: Path, config: JsonFile) -> None:
        named = named_files(folder, config)
        self.paths = named or sorted(folder.glob("*.safetensors"))
        if not self.paths:
            raise ValueError(f"the folder has no {WHOLE}, nor {INDEX}")
        self.places: dict[str, tuple[Path, str, list[int]]] = {}
        for path in self.paths:
            try:
                with safe_open(path, "pt") as file:
                    shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise unreadable(path, error) from None
            for key, shape in shapes.items():
                # A model saved without its head has no "model." before its names.
                name = key if key.startswith(("model.", HEAD)) else f"model.{key}"
                if name in self.places and not named:
                    earlier = self.places[name][0]
                    raise ValueError(
                        f"{earlier.name} and {path.name} both hold {key}, and no {INDEX} says which"
                    )
                self.places[name] = path, key, shape
        if config.flag("tie_word_embeddings"):  # Either may be the one that was saved.
            for name, other in (EMBEDDING, HEAD), (HEAD, EMBEDDING):
                if f"{other}.weight" in self.places:
                    self.places.setdefault(f"{name}.weight", self.places[f"{other}.weight"])

    def place(self, name: str) -> tuple[Path, str, list[int]]:
        if f"{name}.weight" not in self.places:
            files = self.paths[0].name + (" and the others" if len(self.paths) > 1 else "")
            raise ValueError(f"{name}.weight is missing from {files}")
        return self.places[f"{name}.weight"]

    def shape(self, name: str, *expected: int | None, by: str = "the other weights") -> list[int]:
        """The weight's shape, which must be as expected. None stands for any size."""
        path, key, shape = self.place(name)
        fits = [
            size == want or (want is None and size > 0) for size, want in zip(shape, expected, strict=False)
        ]
        if len(shape) != len(expected) or not all(fits):
            wanted = ", ".join("any" if size is None else str(size) for size in expected)
            raise ValueError(f"{key} in {path.name} must have the shape [{wanted}] to fit {by}, got {shape}")
        return shape

    def mapped(self, name: str) -> Tensor:
        # Mapping the file anew for each weight keeps the pages already copied from staying resident.
        path, key, _ = self.place(name)
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        if not tensor.is_floating_point():
            raise ValueError(f"{key} in {path.name} must hold floats, got {tensor.dtype}")
        return tensor

    def head_is_embedding(self) -> bool:
        if self.place(HEAD) == self.place(EMBEDDING):
            return True
        head, embedding = self.mapped(HEAD), self.mapped(EMBEDDING)
        return head.dtype == embedding.dtype and torch.equal(head, embedding)


def read_weights(folder: Path, device: str, dtype: torch.dtype) -> Weights:
    files = WeightFiles(folder, JsonFile.read(folder / "config.json"))
    return lambda name: files.mapped(name).to(device, dtype, copy=True)
