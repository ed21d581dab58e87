"""Which files hold a folder's tensors, and the tensors as they were saved."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_folder.files import JsonFile, unreadable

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


class Tensors(Mapping[str, Tensor]):
    """Reads the files' headers at once, and maps a tensor when it is asked for."""

    def __init__(self, folder: Path, config: JsonFile) -> None:
        named = named_files(folder, config)
        self.paths = named or sorted(folder.glob("*.safetensors"))
        if not self.paths:
            raise ValueError(f"the folder has no {WHOLE}, nor {INDEX}")
        self.places: dict[str, tuple[Path, str]] = {}
        for path in self.paths:
            try:
                with safe_open(path, "pt") as file:
                    keys = file.keys()
            except (OSError, SafetensorError) as error:
                raise unreadable(path, error) from None
            for key in keys:
                # A model saved without its head has no "model." before its names.
                name = key if key.startswith(("model.", HEAD)) else f"model.{key}"
                if name in self.places and not named:
                    earlier = self.places[name][0]
                    raise ValueError(
                        f"{earlier.name} and {path.name} both hold {key}, and no {INDEX} says which"
                    )
                self.places[name] = path, key
        if config.flag("tie_word_embeddings"):  # Either may be the one that was saved.
            for name, other in (EMBEDDING, HEAD), (HEAD, EMBEDDING):
                if f"{other}.weight" in self.places:
                    self.places.setdefault(f"{name}.weight", self.places[f"{other}.weight"])

    def __getitem__(self, name: str) -> Tensor:
        # Mapping the file anew for each tensor keeps the pages already copied from staying resident.
        path, key = self.places[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)

    def source(self, name: str) -> str:
        """The file that holds a tensor, or those that might have."""
        if name in self.places:
            return self.places[name][0].name
        return self.paths[0].name + (" and the others" if len(self.paths) > 1 else "")

    def head_is_embedding(self) -> bool:
        names = f"{HEAD}.weight", f"{EMBEDDING}.weight"
        if self.places.get(names[0]) == self.places.get(names[1]):
            return True
        head, embedding = (self[name] for name in names)
        return head.dtype == embedding.dtype and torch.equal(head, embedding)
