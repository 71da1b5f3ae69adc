"""What a model's activations and predictions are like on clean inputs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from bitflip.backends.pytorch import TorchBackend
from bitflip.engine.watchers import unwatched
from bitflip.errors import BitflipError, brief
from bitflip.guard.collapse import predictions_in
from bitflip.guard.hooks import Hook, Range, activations_in, hooked
from bitflip.spelling import option
from bitflip.tasks.inputs import Inputs
from bitflip.tasks.loaders import LABEL_KEYS
from bitflip.tasks.logits import LOGIT_CUT, PROBABILITY_CUT, OutputReader, cut_for, read_logits
from bitflip.text import nearest
from bitflip.torch_internals import COMPILE_WRAPPED, uncompiled_name

OUTPUT = "(output)"
"""The name of the model's own output, among those of its layers."""


class Profile:
    """The range of each chosen layer and of the output, and how often each class wins.

    `cut` is set for a model with one output: above it, the output stands for class 1.
    """

    def __init__(
        self,
        model: nn.Module,
        globs: list[str],
        reader: OutputReader | None,
        batches: Iterable[Inputs],
    ) -> None:
        self.ranges: dict[str, Range] = {}
        self.wins: Counter[int] = Counter()
        self.classes = 0
        self.cut: float | None = None
        wins_by_cut = {cut: Counter[int]() for cut in (LOGIT_CUT, PROBABILITY_CUT)}
        chosen = {glob: _layers_matching(model, glob) for glob in globs}
        hooks = {name: Hook(partial(self._see, name)) for name in chain(*chosen.values())}
        backend = TorchBackend(model)
        with unwatched(model), backend.evaluating(), hooked(model, hooks):
            for batch in batches:
                with backend.keeping_state():
                    logits = _logits_for(backend, batch, reader)
                self._widen(OUTPUT, logits)
                if predictions := predictions_in(logits):
                    self.wins.update(predictions)
                    self.classes = max(self.classes, logits.shape[-1])
                for cut, wins in wins_by_cut.items():
                    wins.update(predictions_in(logits, cut))
        if OUTPUT not in self.ranges:
            raise BitflipError("The model gave no outputs to profile. Give at least one input.")
        if not self.classes and wins_by_cut[LOGIT_CUT]:
            self.cut = cut_for(self.ranges[OUTPUT].low, self.ranges[OUTPUT].high)
            self.wins, self.classes = wins_by_cut[self.cut], 2
        for glob, names in chosen.items():
            if self.ranges.keys().isdisjoint(names):
                raise BitflipError(
                    f"No layer that matches {glob!r} ran and returned a plain tensor of floats. "
                    f"Choose the layers around it or inside it, such as '{glob}.*'."
                )

    def _see(self, name: str, output: Any) -> None:
        if (values := activations_in(output)) is not None:
            self._widen(name, values)

    def _widen(self, name: str, values: torch.Tensor) -> None:
        if not values.numel():
            return
        seen = Range.of(values)
        if not seen.is_finite:
            raise BitflipError(
                f"{name} holds NaN or infinity on the clean inputs. Check the model and the data, "
                f"or leave such values out with {option('layers')} or output=."
            )
        known = self.ranges.get(name, seen)
        self.ranges[name] = Range(min(known.low, seen.low), max(known.high, seen.high))


def _logits_for(backend: TorchBackend, batch: Inputs, reader: OutputReader | None) -> torch.Tensor:
    try:
        return read_logits(backend.run(*batch.args, **batch.kwargs), reader)
    except BitflipError:
        raise
    except Exception as error:
        raise BitflipError(
            f"Cannot profile the model on inputs of {batch.describe()} ({brief(error)}). Give "
            "them the shape and dtype that it expects, and check any output= function."
        ) from error


def _layers_matching(model: nn.Module, glob: str) -> list[str]:
    """Under the names that they had before any compiling, though a glob may spell either."""
    modules = model.named_modules()
    found = {n: m for n, m in modules if n and n.rpartition(".")[2] != COMPILE_WRAPPED}
    layers = {uncompiled_name(name): module for name, module in found.items()}
    matching = (n for n in found if fnmatchcase(n, glob) or fnmatchcase(uncompiled_name(n), glob))
    names = [glob] if glob in layers else list(map(uncompiled_name, matching))
    if not names:
        known = nearest(glob, layers)
        fix = (
            f"Give a name or a glob for some of: {known}"
            if known
            else f"Leave out {option('layers')}"
        )
        raise BitflipError(f"No layer matches {glob!r}. {fix}.")
    if scripted := [name for name in names if isinstance(layers[name], torch.jit.ScriptModule)]:
        raise BitflipError(f"{scripted[0]} is TorchScript, which takes no hooks. Leave it out.")
    return names


def batches_of(source: Any, size: int | None) -> Iterator[Inputs]:
    if isinstance(source, DataLoader):
        yield from (Inputs.of(_without_labels(batch)) for batch in source)
        return
    inputs = Inputs.of(source)
    yield from (inputs[rows] for rows in inputs.batches(size or inputs.default_batch_size()))


def _without_labels(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key not in LABEL_KEYS}
    return tuple(batch[:-1] or batch) if isinstance(batch, tuple | list) else batch
