"""One step of a batch: its inputs go to the device in one copy, and it gives a token for each scored row."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import eaves
from batch_engine.layers import Batch
from batch_engine.model import PAGE, CachedModel


@dataclass(frozen=True)
class Sampling:
    """The options of eaves.sample."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __post_init__(self) -> None:
        self(torch.zeros(1), torch.zeros(()))  # refuses bad options before a model is loaded

    def __call__(self, logits: Tensor, uniform: Tensor) -> Tensor:
        return eaves.sample(logits, uniform, **asdict(self))


@dataclass
class Feed:
    """What one sequence brings to a step. The last `scored` of its tokens get a successor."""

    tokens: list[int]
    start: int
    scored: int
    pages: np.ndarray
    prompt_length: int


class Step:
    """Serves any batch with these numbers of tokens, sequences and scored tokens."""

    def __init__(self, model: CachedModel, sampling: Sampling, sizes: tuple[int, int, int], pages: int) -> None:
        tokens, sequences, scored = sizes
        self.model, self.sampling = model, sampling
        counts = [tokens, tokens, tokens, sequences, sequences * pages, sequences + 1, scored, scored]
        self.staging = torch.zeros(sum(counts), dtype=torch.int64, pin_memory=model.device.type == "cuda")
        self.inputs = self.staging.to(model.device)
        self.staged = [part.numpy() for part in self.staging.split(counts)]
        ids, positions, slots, lengths, table, offsets, rows, uniform = self.inputs.split(counts)
        self.batch = Batch(
            ids,
            positions,
            slots,
            lengths,
            table.view(sequences, pages),
            offsets if tokens > sequences else None,
            rows if tokens > scored else None,
        )
        self.uniform = uniform.view(torch.float64)
        self.spans = model.rotation.spans([1])
        self.graph: torch.cuda.CUDAGraph | None = None

    def load(self, feeds: Sequence[Feed], draws: np.ndarray) -> None:
        """`draws` has a uniform number for each position."""
        ids, positions, slots, lengths, table, offsets, rows, uniform = self.staged
        ends = list(itertools.accumulate(len(feed.tokens) for feed in feeds))
        ids[:] = [token for feed in feeds for token in feed.tokens]
        positions[:] = [feed.start + i for feed in feeds for i in range(len(feed.tokens))]
        lengths[:] = [feed.start + len(feed.tokens) for feed in feeds]
        offsets[1:] = ends
        rows[:] = [row for feed, end in zip(feeds, ends, strict=True) for row in range(end - feed.scored, end)]
        table[:] = np.concatenate([feed.pages for feed in feeds])
        owners = np.repeat(np.arange(len(feeds)), np.diff(offsets))
        slots[:] = table.reshape(len(feeds), -1)[owners, positions // PAGE] * PAGE + positions % PAGE
        uniform.view(np.float64)[:] = draws[positions[rows]]
        self.inputs.copy_(self.staging)
        if self.model.rotation.stretches:  # As in transformers, a prompt goes by its whole length.
            prompts = np.array([feed.prompt_length for feed in feeds])
            self.spans = self.model.rotation.spans(np.maximum(positions + 1, prompts[owners]).tolist())

    def capture(self, pool: Any) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, pool):
            self.launch()

    def run(self) -> None:
        """Does not wait for a GPU."""
        (self.launch if self.graph is None else self.graph.replay)()

    def launch(self) -> None:
        self.logits = self.model.logits(self.batch, self.spans)
        self.logprobs = eaves.log_softmax(self.logits)
        self.choice = self.choose()

    def choose(self) -> tuple[Tensor, Tensor]:
        tokens = self.sampling(self.logits, self.uniform)
        with contextlib.suppress(ValueError):  # The CPU refuses a token of -1, which result() reports.
            return tokens, eaves.take(self.logprobs.T, tokens).diagonal()
        return tokens, tokens

    def result(self, change: Callable[[Tensor], None] | None = None) -> list[tuple[int, float]]:
        """Each scored row's token and its logprob. With `change`, it is chosen anew from the changed logits."""
        if change is not None:
            change(self.logits)
        tokens, logprobs = (part.tolist() for part in (self.choice if change is None else self.choose()))
        if -1 in tokens:
            raise ValueError(
                "no token can be chosen, since the logits hold NaN or only -inf: try another --dtype"
            )
        return list(zip(tokens, logprobs, strict=True))
