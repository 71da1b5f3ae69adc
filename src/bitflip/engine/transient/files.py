"""Strikes on a TFLite or ONNX file, whose own runtime computes all that follows the fault."""

from collections.abc import Sequence

import numpy as np
import torch

from bitflip.backends.activations import Activation
from bitflip.backends.deployed import DeployedBackend
from bitflip.backends.parts import Parts
from bitflip.engine.baseline import Baseline
from bitflip.engine.transient.batched import BatchedStriker
from bitflip.engine.transient.striker import Strikes, invert_rows
from bitflip.faults.flips import Index
from bitflip.tasks.base import BatchedTask


class FileStriker(BatchedStriker):
    description = "only what follows each fault, in the file's own runtime"

    def __init__(self, baseline: Baseline, task: BatchedTask, file: DeployedBackend) -> None:
        super().__init__(baseline, task)
        self._file = file
        examples = task.inputs[:2]
        self._parts = Parts(file, file.accepted(examples.args, examples.kwargs))
        self.activations, self.other_bits = self._parts.activations, self._parts.other_bits

    def expose(self, activations: Sequence[Activation]) -> None:
        super().expose(activations)
        self._cuts = {own.name: self._parts.cut_at(own.name) for own in activations}

    def clean_values(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        batch, names = self._task.inputs[rows], set(self._cuts).union(*self._cuts.values())
        values = self._parts.values(self._file.accepted(batch.args, batch.kwargs), sorted(names))
        return {name: torch.from_numpy(np.require(v, None, "W")) for name, v in values.items()}

    def outputs(self, activation: Activation, strikes: Strikes) -> torch.Tensor:
        given = self._given(activation, strikes.input)
        if activation.name in given:  # If not, no output depends on it.
            invert_rows(given[activation.name], activation, strikes)
        return self._from(given)

    def changed_and_due(self, activation: Activation, strikes: Strikes) -> np.ndarray:
        """A cut can undo one of the runtime's fusions. What that alone changes is no fault's."""
        marks = super().changed_and_due(activation, strikes)
        if len(changed := np.flatnonzero(marks[0] & ~marks[1])):
            rows, again = np.unique(strikes.input[changed], return_inverse=True)
            unstruck = self._judged(self._from(self._given(activation, rows)), rows)
            marks[0, changed] = ~unstruck[0, again]
        return marks

    def _given(self, activation: Activation, rows: Index) -> dict[str, torch.Tensor]:
        values, places = self.block_of(rows)
        return {name: values[name][places] for name in self._cuts[activation.name]}

    def _from(self, given: dict[str, torch.Tensor]) -> torch.Tensor:
        names = self._parts.wiring.outputs
        results = self._parts.run({name: value.numpy() for name, value in given.items()}, names)
        return self._task.read(self._file.released([results[name] for name in names]))
