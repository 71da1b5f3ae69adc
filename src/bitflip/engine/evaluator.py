"""Given faults, their results on a task, by the fastest path that is right."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from bitflip.backends.storage import Damage, Storage, damaged
from bitflip.backends.stored import StoredTensor
from bitflip.engine.baseline import Baseline, Settings, measure_baseline, running
from bitflip.engine.deployed.shortcut import FileShortcut
from bitflip.engine.fast.sampler import InputSampler, RecordsIn, Settled
from bitflip.engine.graph.replays import WILD
from bitflip.engine.graph_shortcut import GraphShortcut
from bitflip.engine.head import Head
from bitflip.engine.language.shortcut import LanguageShortcut
from bitflip.engine.lookup import LookupShortcut, is_lookup_network
from bitflip.engine.outcomes import NoShortcut
from bitflip.engine.path import Path, Shortcut
from bitflip.engine.plain import CRASHED, PlainLoop, run_task, unless_it_crashes
from bitflip.faults.streams import Stream
from bitflip.tasks.base import Evaluation, Task, Units
from bitflip.tasks.metrics import Records


@dataclass
class _Cache:
    """A shortcut is kept for single flips and for several, or the reason why there is none."""

    shortcuts: dict[bool, Shortcut | str] = field(default_factory=dict)
    paths: dict[tuple[StoredTensor, bool], Path] = field(default_factory=dict)
    head: Head | None = None
    latest: tuple[bytes | None, Evaluation] | None = None


class Evaluator:
    """One model in one format, on one task. Evaluate inside `running`.

    Attributes:
        scanned: The tensors whose single flips will be asked for, so that they share gradients.
    """

    def __init__(
        self, storage: Storage, task: Task, settings: Settings, progress: bool | None = False
    ) -> None:
        self.storage = storage
        self.settings = settings
        self.scanned: Sequence[StoredTensor] = ()
        self._task = task
        self._progress = progress
        self._is_running = False
        self._cache = _Cache()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_running": False, "_progress": False, "_cache": _Cache()}

    @cached_property
    def baseline(self) -> Baseline:
        with self.running():
            return measure_baseline(self.storage, self._task, self.settings, self._progress)

    @cached_property
    def seconds_per_pass(self) -> float:
        """It sizes the shards, so a run that resumes sets it to what it was at first."""
        return self.baseline.seconds

    @contextmanager
    def running(self) -> Iterator[None]:
        """The model computes in this evaluator's format. Blocks can be nested."""
        if self._is_running:
            yield
            return
        with running(self.storage):
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False

    def free_memory(self) -> None:
        self._cache = _Cache()

    def evaluate(self, damage: Sequence[Damage]) -> Evaluation:
        """All inputs, with all of these flips at once."""
        if not damage:
            return self.baseline.clean
        cache, digest = self._cache, _digest(damage)  # At a rate of 1, every trial is the same.
        if digest is None or cache.latest is None or cache.latest[0] != digest:
            cache.latest = digest, self._evaluate(damage)
        return cache.latest[1]

    def settle(self, damage: Sequence[Damage], stream: Stream) -> Settled:
        """Like `evaluate`, but only on as many random inputs as the verdict takes."""
        baseline, sampler = self.baseline, self.sampler
        if damage and not isinstance(sampler, str):
            with suppress(NoShortcut):
                self._shortcut(for_single_flips=False).prepare_for_samples()
            with damaged(damage):
                if records_in := self._on_samples(damage):
                    work = partial(sampler.settle, records_in, stream, partial(_is_wild, damage))
                    settled = unless_it_crashes(baseline.backend, work)
                    return settled or Settled.exactly(CRASHED, baseline)
        return Settled.exactly(self.evaluate(damage), baseline)

    @cached_property
    def sampler(self) -> InputSampler | str:
        """Or why `settle` runs every input."""
        try:
            check = partial(InputSampler(self.baseline).checked, self._plain_records_in)
            with self.running():
                sampler = unless_it_crashes(self.baseline.backend, check)
        except NoShortcut as reason:
            return str(reason)
        return sampler or "the model fails on a sample of the inputs"

    def evaluate_as_it_is(
        self, *, until_settled: bool = False, estimate: Evaluation | None = None
    ) -> Evaluation:
        """With flips that the caller has put into the model, and so by the plain loop."""
        return run_task(self.baseline, until_settled=until_settled, estimate=estimate)

    def path_for(self, tensor: StoredTensor, *, exact: bool) -> Path:
        """For the flips of a tensor, each alone."""
        if (tensor, exact) not in self._cache.paths:
            self._cache.paths[tensor, exact] = self._choose_path(tensor, exact)
        return self._cache.paths[tensor, exact]

    def describe_path(self, *, samples: bool = False) -> str:
        """The one that `evaluate` takes, or with `samples` the one that `settle` does."""
        if reason := self.why_plain():
            return f"{PlainLoop.name}: {reason}"
        shortcut = self._shortcut(for_single_flips=False)
        return shortcut.description_on_samples if samples else shortcut.description

    def why_plain(self) -> str | None:
        """Why this model and task have no shortcut at all, if they have none."""
        try:
            self._shortcut(for_single_flips=False)
        except NoShortcut as reason:
            return str(reason)
        return None

    def _evaluate(self, damage: Sequence[Damage]) -> Evaluation:
        with suppress(NoShortcut):
            shortcut = self._shortcut(for_single_flips=False)
            with damaged(damage):
                return shortcut.evaluate(damage)
        with damaged(damage):
            return self.evaluate_as_it_is()

    def _on_samples(self, damage: Sequence[Damage]) -> RecordsIn | None:
        with suppress(NoShortcut):
            return self._shortcut(for_single_flips=False).on_samples(damage)
        return self._plain_records_in

    def _plain_records_in(self, units: Units) -> Records:
        baseline = self.baseline
        return baseline.task.records_in(baseline.backend, baseline.settings.batch_size, units)

    def _choose_path(self, tensor: StoredTensor, exact: bool) -> Path:
        baseline = self.baseline
        if baseline.in_last_layer(tensor):
            exact = True  # It costs so little.
            with suppress(NoShortcut):
                self._cache.head = self._cache.head or Head(baseline)
                return self._cache.head
        try:
            if exact and baseline.backend.deployed:
                raise NoShortcut(baseline.backend.why_opaque)
            return self._shortcut(for_single_flips=True).path_for(tensor, exact=exact)
        except NoShortcut as reason:
            return self._plain_loop(str(reason))

    def _plain_loop(self, reason: str) -> PlainLoop:
        return PlainLoop(self.baseline, reason, self.seconds_per_pass)

    def _shortcut(self, *, for_single_flips: bool) -> Shortcut:
        known = self._cache.shortcuts
        if for_single_flips not in known:
            try:
                known[for_single_flips] = self._make_shortcut(for_single_flips)
            except NoShortcut as reason:
                known[for_single_flips] = str(reason)
        if isinstance(shortcut := known[for_single_flips], str):
            raise NoShortcut(shortcut)
        return shortcut

    def _make_shortcut(self, for_single_flips: bool) -> Shortcut:
        baseline = self.baseline
        task, clean = baseline.task.batched, baseline.clean.outputs
        if for_single_flips and (windows := baseline.task.windows):
            return LanguageShortcut(baseline, windows, self.scanned, self._progress)
        if task is None or clean is None:
            raise NoShortcut("the task can only run whole")
        if is_lookup_network(network := baseline.backend.module):
            return LookupShortcut(baseline, network, task, clean)
        if for_single_flips and (file := baseline.backend.deployed):
            subject = baseline, file, task, clean
            return FileShortcut(*subject, self.scanned, self._progress, self._plain_loop)
        scanned = self.scanned if for_single_flips else None
        return GraphShortcut(baseline, task, clean, scanned, self._progress)


def _is_wild(damage: Sequence[Damage]) -> bool:
    """Of damage that has been applied. Dense damage is taken to be, without a look."""
    return any(
        isinstance(where, slice) or not (abs(t.values(where, t.read(where))) < WILD).all()
        for t, where, _ in damage
    )


def _digest(damage: Sequence[Damage]) -> bytes | None:
    """Only of dense damage, since sparse damage hardly ever repeats."""
    if not all(isinstance(part.where, slice) for part in damage):
        return None
    digest = hashlib.sha256()
    for part in damage:
        digest.update(part.tensor.name.encode())
        digest.update(np.ascontiguousarray(part.masks).data)
    return digest.digest()
