"""Running the start of each window of a text, which in a causal model needs nothing of the rest."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import nn

from bitflip.backends.storage import damaged
from bitflip.engine.baseline import Baseline
from bitflip.engine.fast.gauge import Mask
from bitflip.engine.fast.path import LARGE
from bitflip.engine.graph.graph import SECONDS_PER_MULTIPLY
from bitflip.engine.graph.replays import PairRunner
from bitflip.engine.language.blocks import BlockCache
from bitflip.engine.outcomes import Changes, NoShortcut
from bitflip.engine.path import Path
from bitflip.engine.plain import CRASHED, unless_it_crashes
from bitflip.faults.flips import Index
from bitflip.tasks.base import Evaluation, joined
from bitflip.tasks.language.model import LanguageModel
from bitflip.tasks.language.predictions import predictions
from bitflip.tasks.metrics import Records

SHORTEST, GROWTH = 8, 6
"""A longer prefix starts from the first token again, so there are few lengths."""
TOKENS_PER_CALL = 16
"""Reading the weights takes as long as so many tokens do."""
ROUNDING, ROUNDING_OF_HALVES = 1e-3, 0.2
"""Of a token's loss."""


class Text:
    """The task's windows, and what the clean model made of them."""

    def __init__(self, baseline: Baseline, windows: Sequence[torch.Tensor]) -> None:
        assert baseline.backend.module and baseline.clean.records  # noqa: PT018
        self.backend, self.windows = baseline.backend, windows
        self.model = LanguageModel(baseline.backend.module)
        self.cache = BlockCache(baseline.backend.module, baseline.settings.memory)
        self.sizes = [len(window) - 1 for window in windows]
        self.starts = np.cumsum([0, *self.sizes])
        self._clean = baseline.clean.records
        if not self._is_as_clean(self.sizes[0], nullcontext(), ROUNDING):
            raise NoShortcut("its output for a window is random, or depends on the batch")
        short = self.length_for(0, 0)
        rounding = ROUNDING_OF_HALVES if self.model.is_half else ROUNDING
        if not self._is_as_clean(short, self.cache.recording((0, short)), rounding):
            raise NoShortcut("its output for a token depends on later ones")
        last_alone = self.cache.replaying((0, short), self.cache.blocks[-1:])
        if not self._is_as_clean(short, last_alone, rounding):
            self.cache.blocks = []  # They pass each other more than their outputs.

    def length_for(self, window: int, position: int) -> int:
        length = SHORTEST
        while length <= position:
            length *= GROWTH
        return min(length, self.sizes[window])

    def predicted(self, window: int, length: int, around: AbstractContextManager[None]) -> Records:
        tokens, start = self.windows[window][None, : length + 1], self.starts[window]
        with around:
            clean_answers = self._clean["answer"][start : start + length]
            return joined(predictions(self.model, tokens, clean_answers))

    def with_flip(
        self, changes: Changes, flip: int, owners: list[nn.Module], window: int, length: int
    ) -> Records | None:
        """None if the model crashed."""
        cache, key = self.cache, (window, length)
        if cache.wants(key):
            with self.backend.keeping_state():
                self.predicted(*key, cache.recording(key))
        with damaged(changes.damage(flip)):
            return unless_it_crashes(
                self.backend, lambda: self.predicted(*key, cache.replaying(key, owners))
            )

    def _is_as_clean(self, length: int, around: AbstractContextManager[None], atol: float) -> bool:
        found = unless_it_crashes(self.backend, lambda: self.predicted(0, length, around))
        return bool(found and torch.allclose(found["loss"], self._clean["loss"][:length], 0, atol))


class Prefixes(PairRunner):
    """For one tensor. An input is a token, and its output is as `ByToken` reads it."""

    name = "replay"
    fewest_inputs, growth = 2 * SHORTEST, GROWTH

    def __init__(self, text: Text, weight: torch.Tensor, reach: torch.Tensor | None) -> None:
        self._text = text
        self._reach = reach
        self._owners, blocks = text.cache.owners_of(weight), text.cache.blocks
        skipped = blocks[: blocks.index(self._owners[0])] if self._owners else []
        multiplies = sum(own.numel() for own in text.model.module.parameters())
        multiplies -= sum(own.numel() for block in skipped for own in block.parameters())
        self.seconds_per_pair = multiplies * SECONDS_PER_MULTIPLY + 1e-6
        self.seconds_per_call = TOKENS_PER_CALL * self.seconds_per_pair + 5e-4 * (len(blocks) + 1)
        self.inputs_per_lone_pair = text.sizes[0]

    def outputs(self, changes: Changes, flips: Index, inputs: Index) -> torch.Tensor:
        text, outputs = self._text, torch.full((len(flips), 2), torch.nan)
        windows = np.searchsorted(text.starts, inputs, "right") - 1
        positions, order = inputs - text.starts[windows], np.lexsort((windows, flips))
        ends = np.flatnonzero(np.diff(flips[order]) | np.diff(windows[order])) + 1
        for own in filter(len, np.split(order, ends)):
            window = int(windows[own[0]])
            length = text.length_for(window, positions[own].max())
            if found := text.with_flip(changes, flips[own[0]], self._owners, window, length):
                outputs[own] = torch.stack([found["loss"], found["lead"]], 1)[positions[own]]
        return outputs

    def reach(self, inputs: Index) -> torch.Tensor | None:
        return self._reach

    def are_erratic(self, changes: Changes) -> Mask:
        """A weight of the output layer can make an unlikely token win, at just a few places."""
        if self._reach is None:
            return super().are_erratic(changes)
        with np.errstate(all="ignore"):
            step = abs(changes.new_value - changes.old_value)
            if changes.tensor.is_qparam:
                return ~(step < LARGE * abs(changes.old_value))
            return np.asarray(~(step * self._reach.view(-1)[changes.index].cpu().numpy() < LARGE))

    def records(self, changes: Changes, flip: int) -> Records | None:
        windows = enumerate(self._text.sizes)
        parts = [self._text.with_flip(changes, flip, self._owners, *own) for own in windows]
        return joined(filter(None, parts)) if all(parts) else None


class EveryToken(Path):
    name = Prefixes.name

    def __init__(self, baseline: Baseline, runner: Prefixes) -> None:
        super().__init__(baseline, "the blocks before a flip need not run")
        self._runner = runner

    def evaluations(self, changes: Changes) -> Iterator[Evaluation]:
        score = self.baseline.task.metric.score
        for flip in range(len(changes)):
            records = self._runner.records(changes, flip)
            yield Evaluation(score(records), records) if records else CRASHED

    def seconds_per_flip(self, sample: Changes) -> float:
        runner, tokens = self._runner, self.baseline.clean.inputs or 0
        calls = tokens / runner.inputs_per_lone_pair
        return tokens * runner.seconds_per_pair + calls * runner.seconds_per_call
