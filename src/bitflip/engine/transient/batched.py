"""Strikes on a task whose inputs run in batches, so that each row can have its own fault."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from bitflip.backends.activations import Activation
from bitflip.engine.baseline import Baseline
from bitflip.engine.plain import is_crash
from bitflip.engine.transient.striker import Answers, Striker, Strikes
from bitflip.faults.flips import Index
from bitflip.formats.layout import Words
from bitflip.formats.plain import to_words
from bitflip.tasks.base import BatchedTask

BYTES_PER_BLOCK, BATCHES_PER_BLOCK = 2**29, 4


class BatchedStriker(Striker):
    """An input can take several inferences, as a clip does for its windows. Each is a row."""

    def __init__(self, baseline: Baseline, task: BatchedTask) -> None:
        assert baseline.clean.records and baseline.clean.outputs is not None  # noqa: PT018
        self._baseline, self._backend, self._task = baseline, baseline.backend, task
        self._records, self._outputs = baseline.clean.records, baseline.clean.outputs
        self.inputs = len(self._records["finite"])
        self._rows_per_input = len(task) // self.inputs
        self._faults_at_once = baseline.settings.batch_size
        self._exposed: Sequence[Activation] = ()
        self._held: tuple[int, dict[str, torch.Tensor]] = -1, {}

    @abstractmethod
    def clean_values(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        """At least of the exposed activations, each with the rows along its first axis."""

    @abstractmethod
    def outputs(self, activation: Activation, strikes: Strikes) -> torch.Tensor:
        """Here a strike's `input` is a row, and its `index` counts within that."""

    def expose(self, activations: Sequence[Activation]) -> None:
        """The blocks fix which faults a seed draws, so no setting may change them."""
        self._exposed = activations
        stored = (own for own in self.activations.values() if own.is_stored)
        fitting = BYTES_PER_BLOCK // sum(own.size * own.dtype.itemsize for own in stored)
        rows = min(BATCHES_PER_BLOCK * self._task.default_batch_size(), fitting)
        self.inputs_per_block = max(rows // self._rows_per_input, 1)

    def sizes(self, activation: Activation) -> Index:
        return np.full(self.inputs, self._rows_per_input * activation.size)

    def words(self, activation: Activation, inputs: Index, index: Index) -> Words:
        rows, index = self._in_rows(activation, inputs, index)
        return self._words_in_rows(activation, rows, index)

    def strike(self, activation: Activation, strikes: Strikes) -> Answers:
        rows, index = self._in_rows(activation, strikes.input, strikes.index)
        strikes, size = replace(strikes, input=rows, index=index), self._faults_at_once
        marks = np.zeros((2, len(strikes)), bool)
        for start in range(0, len(strikes), size):
            marks[:, start : start + size] = self._marks(activation, strikes[start : start + size])
        return Answers(*marks)

    def changed_and_due(self, activation: Activation, strikes: Strikes) -> np.ndarray:
        return self._judged(self.outputs(activation, strikes), strikes.input)

    def _judged(self, outputs: torch.Tensor, rows: Index) -> np.ndarray:
        """Of the inputs that these rows belong to, whose other rows stay clean."""
        inputs, place = np.divmod(rows, self._rows_per_input)
        every = self._task.rows_in(inputs)
        if self._rows_per_input > 1:
            faulty, outputs = outputs, self._outputs[every]
            outputs[np.arange(len(rows)) * self._rows_per_input + place] = faulty
        records = self._task.records_of([(every, outputs)])
        clean = {name: column[inputs] for name, column in self._records.items()}
        return np.stack([self._task.changed(records, clean), ~records["finite"]])

    def block_of(self, rows: Index) -> tuple[dict[str, torch.Tensor], Index]:
        """The clean values of their block, and their places in it."""
        size = self.inputs_per_block * self._rows_per_input
        if (start := int(rows[0]) // size * size) != self._held[0]:
            self._held = -1, {}
            every = torch.arange(start, min(start + size, len(self._task)))
            self._held = start, self.clean_values(every)
        return self._held[1], rows - start

    def _words_in_rows(self, activation: Activation, rows: Index, index: Index) -> Words:
        values, places = self.block_of(rows)
        return words_at(values[activation.name], places, index)

    def _in_rows(self, activation: Activation, inputs: Index, index: Index) -> tuple[Index, Index]:
        row, within = np.divmod(index, activation.size)
        return inputs * self._rows_per_input + row, within

    def _marks(self, activation: Activation, strikes: Strikes) -> np.ndarray:
        """A crash takes its whole batch with it, which is halved until the fault is alone."""
        try:
            return self.changed_and_due(activation, strikes)
        except Exception as error:
            if not is_crash(self._backend, error):
                raise
        if not (half := len(strikes) // 2):
            return np.ones((2, 1), bool)
        return np.hstack([self._marks(activation, own) for own in (strikes[:half], strikes[half:])])


def words_at(values: torch.Tensor, rows: Index, index: Index) -> Words:
    values = values[..., None]
    where = rows, *np.unravel_index(index, values.shape[1:])
    return to_words(values[tuple(torch.from_numpy(np.array(own)) for own in where)])
