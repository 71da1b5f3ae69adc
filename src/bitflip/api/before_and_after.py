"""Measuring a model and its hardened copy in the same way."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bitflip.api.run import Run
from bitflip.api.scan import scan
from bitflip.backends.base import Backend
from bitflip.engine.baseline import blaming_the_inputs
from bitflip.faults.flips import Flips
from bitflip.faults.streams import Stream
from bitflip.guard.harden.editor import Plan
from bitflip.guard.harden.split import Split
from bitflip.studies.hardening import Hardening, Measured
from bitflip.studies.scan.summary import ScanSummary
from bitflip.tasks.base import Evaluation, Task

MOST_TIMINGS, SECONDS_OF_TIMING = 7, 6
MOST_RETRIED = 60


class Comparison:
    """A task without labels keeps the original's answers as the right ones for both."""

    def __init__(
        self, backend: Backend, task: Task, batch_size: int, progress: bool | None
    ) -> None:
        self.backend, self.task, self.progress = backend, task, progress
        self._batch_size = batch_size
        with self.running(backend):
            self.task, _ = task.baseline(backend, batch_size, progress)

    @contextmanager
    def running(self, backend: Backend) -> Iterator[None]:
        with backend.evaluating(), backend.keeping_state(), blaming_the_inputs(self.task):
            yield

    def to(
        self, hardened: Backend, plan: Plan, split: Split, margin: float | None, seed: int
    ) -> Hardening:
        both, metric = (self.backend, hardened), self.task.metric
        evaluations, seconds = self._timed(both)
        scores, held_out = [own.score for own in evaluations], None
        if (rows := split.held_out) is not None and evaluations[0].records:
            records = [{n: c[rows] for n, c in (own.records or {}).items()} for own in evaluations]
            scores, held_out = list(map(metric.score, records)), len(records[0]["finite"])
        runs = [self._scan(own, margin=margin, seed=seed) if margin else None for own in both]
        before, after = (
            Measured(
                score=score,
                seconds=time,
                stored_bytes=_size_of(backend),
                scan=run.summary if run else None,
            )
            for backend, score, time, run in zip(both, scores, seconds, runs, strict=True)
        )
        return Hardening(
            model=self.backend.name,
            score_name=metric.name,
            higher_is_better=metric.higher_is_better,
            is_percentage=metric.is_percentage,
            profiled=split.profiled,
            held_out=held_out,
            limited=len(plan.limits),
            tripled=sorted(plan.tripled),
            unprotected=list(plan.unprotected),
            before=before,
            after=after,
            **(self._retried(runs[0], hardened, seed) if runs[0] else {}),
        )

    def _timed(self, backends: tuple[Backend, ...]) -> tuple[list[Evaluation], list[float]]:
        """Taking turns, and each one's best time, keeps a busy moment from deciding."""
        times: list[float] = []
        while not times or (sum(times) < SECONDS_OF_TIMING and len(times) < 2 * MOST_TIMINGS):
            evaluations = []
            for backend in backends:
                with self.running(backend):
                    start = time.perf_counter()
                    evaluations.append(self.task.evaluate(backend, self._batch_size))
                    times.append(time.perf_counter() - start)
        return evaluations, [min(times[0::2]), min(times[1::2])]

    def _scan(self, backend: Backend, **options: Any) -> Run[ScanSummary]:
        roles = backend.roles()
        is_counter = {w: roles[w] == "buffer" and not w.tensor.is_floating_point() for w in roles}
        everything = [w.name for w in backend.weights if not (w.is_qparam or is_counter[w])]
        shared: Any = {"batch_size": self._batch_size, "progress": self.progress}
        return scan(backend, self.task, tensors=everything, **shared, **options)

    def _retried(self, run: Run[ScanSummary], hardened: Backend, seed: int) -> dict[str, int]:
        critical = run.table.filter(run.table["critical"])
        chosen = Stream(seed).permutation(len(critical))[:MOST_RETRIED]
        if not len(chosen):
            return {}
        again = self._scan(hardened, flips=Flips.of(critical.take(chosen))).summary
        return {"retried": again.flips, "still_critical": again.critical}


def _size_of(backend: Backend) -> int:
    if backend.deployed:
        return len(backend.deployed.serialised())
    return sum(weight.tensor.nbytes for weight in backend.weights)
