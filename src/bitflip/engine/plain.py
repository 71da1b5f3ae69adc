"""The plain loop: flip, run everything, restore. Every other path is an optimisation of it."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch

from bitflip.backends.base import Backend
from bitflip.backends.runtimes.process import Crashed
from bitflip.backends.storage import damaged
from bitflip.engine.baseline import Baseline
from bitflip.engine.outcomes import Changes
from bitflip.engine.path import Path
from bitflip.errors import BitflipError
from bitflip.tasks.base import Evaluation

T = TypeVar("T")

CRASHED = Evaluation(math.nan, crashed=True)
# What torch says when a flip has reached a tensor of indices.
BAD_INDEX = re.compile(r"index.* out of (range|bounds)")
# Failures of the machine say nothing of the flip. After a GPU's error, every later pass fails too.
MACHINE_ERRORS = (MemoryError, OSError, torch.OutOfMemoryError)
MACHINE_FAILURE = re.compile(
    r"out of memory|not enough memory|can't allocate memory|bad_alloc|ALLOC_FAILED|CUDA error"
)


def is_crash(backend: Backend, error: Exception) -> bool:
    """Whether an error on a faulty model is that model's failure, and so a result."""
    if isinstance(error, Crashed):
        return True
    if isinstance(error, BitflipError) or _is_the_machines(error):
        return False
    is_bad_index = isinstance(error, IndexError | RuntimeError) and BAD_INDEX.search(str(error))
    return bool(is_bad_index) or backend.crashed_with(error)


def _is_the_machines(error: BaseException) -> bool:
    if isinstance(error, MACHINE_ERRORS) or MACHINE_FAILURE.search(str(error)):
        return True
    return error.__cause__ is not None and _is_the_machines(error.__cause__)


def unless_it_crashes(backend: Backend, work: Callable[[], T]) -> T | None:
    try:
        with backend.keeping_state():
            return work()
    except Exception as error:
        if not is_crash(backend, error):
            raise
        return None


def run_task(
    baseline: Baseline, *, until_settled: bool = False, estimate: Evaluation | None = None
) -> Evaluation:
    """On the model as it is at this moment: whole, or until its verdict is clear."""
    task, backend, size = baseline.task, baseline.backend, baseline.settings.batch_size
    whole = partial(task.evaluate, backend, size)
    whole = partial(task.completed, backend, size, estimate) if estimate else whole
    work = partial(task.verdict, backend, size, baseline.criterion) if until_settled else whole
    return unless_it_crashes(backend, work) or CRASHED


class PlainLoop(Path):
    name = "plain loop"
    is_timed = True

    def __init__(self, baseline: Baseline, reason: str, seconds_per_pass: float) -> None:
        super().__init__(baseline, reason)
        self._seconds_per_pass = seconds_per_pass

    def evaluations(self, changes: Changes) -> Iterator[Evaluation]:
        for row in range(len(changes)):
            with damaged(changes.damage(row)):
                try:
                    result = run_task(self.baseline)
                except Exception as error:
                    address = f"{changes.tensor.name}[{changes.index[row]}] bit {changes.bit[row]}"
                    error.add_note(f"This happened with one bit flipped: {address}.")
                    raise
            yield result

    def seconds_per_flip(self, sample: Changes) -> float:
        return self._seconds_per_pass + 1e-4
