"""What generation_config.json says of the choice of tokens.

How to sample and how many tokens to make are for the command line to say, and are not read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model_folder.files import JsonFile, is_count, is_counts, note

PLAIN: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "encoder_no_repeat_ngram_size": (0,),
    "token_healing": (False,),
    "constraints": (),
    "dola_layers": (),
    "exponential_decay_length_penalty": (),
    "force_words_ids": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "sequence_bias": (),
    "stop_strings": ([],),
    "watermarking_config": (),
}


@dataclass(frozen=True)
class Rules:
    """The tokens that end a text, and what changes the logits. The names are those of the file."""

    ends: Sequence[int] = ()
    repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int | None = None
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[list[int]] = ()

    def banned(self, tokens: list[int], made: int) -> list[int]:
        """What may not follow these tokens, of which the last `made` are new."""
        banned = [*self.suppress_tokens, *(() if made else self.begin_suppress_tokens)]
        if len(tokens) < self.min_length if self.min_new_tokens is None else made < self.min_new_tokens:
            banned += self.ends
        phrases = [phrase for phrase in self.bad_words_ids if len(phrase) > 1 or phrase[0] not in self.ends]
        if size := self.no_repeat_ngram_size:
            phrases += [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
        for *start, last in phrases:
            if len(start) < len(tokens) and tokens[len(tokens) - len(start) :] == start:
                banned.append(last)
        return banned

    @property
    def change_logits(self) -> bool:
        return self != Rules(self.ends)

    def apply(self, logits: Tensor, tokens: list[int], made: int) -> None:
        """Changes the logits that follow these tokens."""
        if (penalty := self.repetition_penalty) != 1:
            seen = torch.tensor(tokens, device=logits.device)
            logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if banned := [token for token in self.banned(tokens, made) if token < len(logits)]:
            logits[banned] = -torch.inf


def read_rules(folder: Path) -> Rules:
    """config.json stands in for the whole file, and never for one of its fields."""
    try:
        file = JsonFile.read(folder / "generation_config.json")
    except (FileNotFoundError, ValueError) as error:
        if isinstance(error, ValueError):
            note(f"{error}. Like transformers, going by config.json")
        file = JsonFile.read(folder / "config.json")
    file.allow_only(PLAIN)
    # Some old configs say -1 for no end token.
    ends = file.get("eos_token_id", "a token or a list of them", lambda it: type(it) is int or is_counts(it))
    file.number("repetition_penalty")
    fields = {
        "ends": [ends] if is_count(ends) else ends if isinstance(ends, list) else None,
        "repetition_penalty": file.get("repetition_penalty", "positive", lambda it: it > 0),
        **{name: file.count(name) for name in ("no_repeat_ngram_size", "min_length", "min_new_tokens")},
        **{
            name: file.get(name, "a list of tokens", is_counts)
            for name in ("suppress_tokens", "begin_suppress_tokens")
        },
        "bad_words_ids": file.get(
            "bad_words_ids",
            "a list of lists of tokens",
            lambda it: isinstance(it, list) and all(phrase and is_counts(phrase) for phrase in it),
        ),
    }
    return Rules(**{name: value for name, value in fields.items() if value is not None})
