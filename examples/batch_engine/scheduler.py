"""Which tokens each step takes: prompts in chunks, and drafts to verify, for the sequences that have pages."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from batch_engine.model import PAGE, CachedModel, Model
from batch_engine.step import Feed, Sampling, Step
from model_folder import Rules

KEPT_STEPS = 32
"""Each holds on to its logits."""


@dataclass(eq=False)
class Text:
    """A prompt and what has followed it. An end token is not kept."""

    prompt: list[int]
    most: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ended: bool = False
    cached: int = 0

    @property
    def capacity(self) -> int:
        """The last token is never fed."""
        return len(self.prompt) + self.most - 1

    @property
    def pages_needed(self) -> int:
        return -(-self.capacity // PAGE)


def guess(history: list[int], count: int) -> list[int]:
    """What followed the last time that the text ended as it does now, by up to three tokens."""
    for size in (3, 2, 1) if count else ():
        ending = history[-size:]
        for end in range(len(history) - 1, size - 1, -1):
            if history[end - size : end] == ending:
                return history[end : end + count]
    return []


class Engine:
    """Continues the texts, `batch` at a time. The others wait for the pages of those that end."""

    def __init__(
        self,
        model: Model,
        texts: Sequence[Text],
        rules: Rules,
        sampling: Sampling,
        *,
        seed: int = 0,
        chunk: int = 256,
        draft: int = 0,
        batch: int = 64,
    ) -> None:
        self.rules, self.sampling, self.chunk, self.draft, self.batch = rules, sampling, chunk, draft, batch
        needs, longest = (
            sorted(text.pages_needed for text in texts)[-batch:],
            max(text.capacity for text in texts),
        )
        self.model = CachedModel(model, sum(needs), longest)
        self.free_pages, self.table_width = list(range(sum(needs))), needs[-1]
        self.draws = np.random.default_rng(seed % 2**64).random(longest)  # one for each position
        self.waiting = collections.deque(texts)
        self.running: dict[Text, np.ndarray] = {}  # each with its row of the page table
        self.steps: dict[tuple[int, int, int], Step] = {}
        # A graph would keep the frequencies that it was captured with.
        captures = self.model.device.type == "cuda" and not self.model.rotation.stretches
        self.pool = torch.cuda.graph_pool_handle() if captures else None

    def tokens_of(self, text: Text) -> Iterator[int]:
        """Advances the whole batch for as long as this text needs."""
        given = 0
        while given < len(text.tokens) or not text.ended:
            if given == len(text.tokens):
                self.advance()
                continue
            yield text.tokens[given]
            given += 1

    def advance(self) -> None:
        feeds = self.schedule()
        step = self.step_for(list(feeds.values()))
        step.run()

        def apply_rules(logits: Tensor) -> None:
            rows = iter(logits)
            for text, feed in feeds.items():
                for guessed in range(feed.scored):
                    history = text.prompt + text.tokens + feed.tokens[1 : 1 + guessed]
                    self.rules.apply(next(rows), history, len(history) - len(text.prompt))

        choices = iter(step.result(apply_rules if self.rules.change_logits else None))
        for text, feed in feeds.items():
            self.accept(text, feed, [next(choices) for _ in range(feed.scored)])

    def schedule(self) -> dict[Text, Feed]:
        while self.waiting and len(self.running) < self.batch:
            text = self.waiting.popleft()
            taken = [self.free_pages.pop() for _ in range(text.pages_needed)]
            self.running[text] = np.array(taken + [-1] * (self.table_width - len(taken)))
        feeds, room = {}, self.chunk
        for text, pages in self.running.items():
            if text.tokens:
                most = min(self.draft, text.most - len(text.tokens) - 1)
                tokens = text.tokens[-1:] + (guess(text.prompt + text.tokens, most) if most else [])
                scored = len(tokens)
            else:
                tokens = text.prompt[text.cached : text.cached + room]
                scored = int(text.cached + len(tokens) == len(text.prompt))
                room -= len(tokens)
            if tokens:
                feeds[text] = Feed(tokens, text.cached, scored, pages, len(text.prompt))
        return feeds

    def step_for(self, feeds: Sequence[Feed]) -> Step:
        """Loaded with the feeds. Small steps with no prompt recur, so they are kept, on a GPU as graphs."""
        sizes = sum(len(feed.tokens) for feed in feeds), len(feeds), sum(feed.scored for feed in feeds)
        if (step := self.steps.get(sizes)) is None:
            step = Step(self.model, self.sampling, sizes, self.table_width)
            if sizes[0] <= self.batch and all(feed.start >= feed.prompt_length for feed in feeds):
                if self.pool is not None:
                    step.capture(self.pool)
                self.steps = dict([*self.steps.items(), (sizes, step)][-KEPT_STEPS:])
        step.load(feeds, self.draws)
        return step

    def accept(self, text: Text, feed: Feed, choices: list[tuple[int, float]]) -> None:
        """A choice stands if the guesses before it were right. Wrong ones are overwritten in the cache."""
        text.cached += len(feed.tokens) - feed.scored
        guesses = feed.tokens[len(feed.tokens) - feed.scored + 1 :]
        for (token, logprob), guessed in zip(choices, [*guesses, None], strict=False):
            text.cached += 1
            if token not in self.rules.ends:
                text.tokens.append(token)
                text.logprobs.append(logprob)
            text.ended = token in self.rules.ends or len(text.tokens) == text.most
            if text.ended or token != guessed:
                break
        if text.ended:
            self.free_pages += self.running.pop(text)[: text.pages_needed].tolist()
