"""Choosing the path for each tensor of a language model."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import torch

from bitflip.backends.storage import Damage
from bitflip.backends.stored import StoredTensor
from bitflip.engine.baseline import Baseline
from bitflip.engine.fast.gauge import Gauge
from bitflip.engine.fast.gauges import gauge_for
from bitflip.engine.fast.path import FastPath
from bitflip.engine.language.prefixes import EveryToken, Prefixes, Text
from bitflip.engine.language.screen import Screen, screen_for
from bitflip.engine.outcomes import NoShortcut
from bitflip.engine.path import Path, Shortcut
from bitflip.tasks.base import Evaluation, joined
from bitflip.tasks.language.predictions import ByToken


class LanguageShortcut(Shortcut):
    def __init__(
        self,
        baseline: Baseline,
        windows: Sequence[torch.Tensor],
        scanned: Sequence[StoredTensor],
        progress: bool | None,
    ) -> None:
        backend = baseline.backend
        if backend.why_opaque:
            raise NoShortcut(backend.why_opaque)
        if backend.habits.rewritten or (backend.habits.attributes and len(windows) > 1):
            raise NoShortcut("the model changes its own state as it runs")
        self._baseline = baseline
        self._scanned = scanned
        self._progress = progress
        self._text = Text(baseline, windows)

    def path_for(self, tensor: StoredTensor, *, exact: bool) -> Path:
        weight = tensor.weight.tensor
        if tensor.weight.is_buffer or not weight.is_floating_point():
            raise NoShortcut("it is no trained weight")
        if exact or (gauge := self._gauge) is None:
            return EveryToken(self._baseline, Prefixes(self._text, weight, None))
        runner = Prefixes(self._text, weight, self._screen.reach.get(id(weight)))
        sensitivity = None if tensor.is_qparam else self._screen.sensitivity.get(id(weight))
        return FastPath(EveryToken(self._baseline, runner), runner, gauge, sensitivity)

    def evaluate(self, damage: Sequence[Damage]) -> Evaluation:
        raise NoShortcut("the task can only run whole")

    @cached_property
    def _gauge(self) -> Gauge | None:
        text = self._text
        with text.backend.keeping_state():
            clean = joined(text.predicted(*own, nullcontext()) for own in enumerate(text.sizes))
        task, outputs = ByToken(text.windows), torch.stack([clean["loss"], clean["lead"]], 1)
        own = replace(task.judge(outputs), score=self._baseline.clean.score, outputs=outputs)
        return gauge_for(replace(self._baseline, task=task, clean=own))

    @cached_property
    def _screen(self) -> Screen:
        weights = (own.weight.tensor for own in self._scanned if not own.is_qparam)
        with self._text.backend.keeping_state():
            floats = [weight for weight in weights if weight.is_floating_point()]
            return screen_for(self._text, floats, self._progress)
