"""Strikes through forward hooks. It works on any module, and the graph is an optimisation of it."""

from collections.abc import Collection, Iterator

import torch
from torch import nn

from bitflip.backends.activations import Activation, Recorder, See, watched
from bitflip.engine.baseline import Baseline
from bitflip.engine.transient.batched import BatchedStriker
from bitflip.engine.transient.striker import Strikes, invert_rows
from bitflip.errors import BitflipError
from bitflip.spelling import option
from bitflip.tasks.base import BatchedTask

SURVEYED = 3


class HookStriker(BatchedStriker):
    description = "whole passes with forward hooks, many faults in a batch"

    def __init__(self, baseline: Baseline, task: BatchedTask, module: nn.Module) -> None:
        super().__init__(baseline, task)
        self._module = module
        rows = torch.arange(SURVEYED) % len(task)
        self._run(rows[-1:], alone := Recorder())
        self._run(rows, together := Recorder())
        self.activations = {
            name: Activation.of(name, value, is_stored=name in alone.stored)
            for name, value in alone.values.items()
        }
        self._axes = {n: _batch_axis(together.values.get(n), v) for n, v in alone.values.items()}
        self._finite = {name for name, value in alone.values.items() if value.isfinite().all()}

    def clean_values(self, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        found: dict[str, list[torch.Tensor]] = {own.name: [] for own in self._exposed}
        for runs_alone in False, True:
            names = [name for name in found if (self._axes[name] is None) == runs_alone]
            for batch in self._batches(names, rows):
                self._run(batch, recorder := Recorder(set(names).__contains__))
                for name in names:
                    parts = self._by_input(name, recorder.values.get(name), len(batch))
                    found[name].append(parts.reshape(len(batch), -1))
        return {name: torch.cat(parts) for name, parts in found.items()}

    def outputs(self, activation: Activation, strikes: Strikes) -> torch.Tensor:
        batches = self._batches([activation.name], torch.arange(len(strikes)))
        return torch.cat([self._struck(activation, strikes[own.numpy()]) for own in batches])

    def _struck(self, activation: Activation, strikes: Strikes) -> torch.Tensor:
        def see(name: str, value: torch.Tensor) -> torch.Tensor | None:
            if name != activation.name:
                return None
            value = value.clone()
            invert_rows(self._by_input(name, value, len(strikes)), activation, strikes)
            return value

        return self._run(torch.from_numpy(strikes.input), see)

    def _batches(self, names: Collection[str], rows: torch.Tensor) -> Iterator[torch.Tensor]:
        runs_alone = any(self._axes[name] is None for name in names)
        if names:
            yield from rows.split(1 if runs_alone else self._baseline.settings.batch_size)

    def _run(self, rows: torch.Tensor, see: See) -> torch.Tensor:
        with self._backend.keeping_state(), watched(self._module, see):
            return self._task.output_for(self._backend, rows)

    def _by_input(self, name: str, value: torch.Tensor | None, count: int) -> torch.Tensor:
        if value is None or value.numel() != count * self.activations[name].size:
            raise BitflipError(
                f"{name} has another size for some inputs, or does not run for them, so its values "
                f"have no fixed addresses. Choose other activations with {option('tensors')}."
            )
        return value[None] if count == 1 else _split(value, self._axes[name] or 0, count)


def _split(value: torch.Tensor, axis: int, count: int) -> torch.Tensor:
    return torch.unflatten(value, axis, (count, -1)).movedim(axis, 0)


def _batch_axis(together: torch.Tensor | None, last: torch.Tensor) -> int | None:
    """The one along which each input has its own stretch, as the last one's values show."""
    if together is None or together.numel() != SURVEYED * last.numel():
        return None
    alone = last.flatten().double()
    reach = float(alone.nan_to_num(0, 0, 0).abs().max()) * (1e-3 if last.itemsize > 2 else 0.05)
    for axis, length in enumerate(together.shape):
        is_same_length = together.ndim == last.ndim and length == last.shape[axis]
        if length % SURVEYED == 0 and not is_same_length:
            own = _split(together, axis, SURVEYED)[-1].flatten().double()
            if torch.allclose(own, alone, 0, reach, equal_nan=True):
                return axis
    return None
