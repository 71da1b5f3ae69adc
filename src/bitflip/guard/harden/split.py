"""Which inputs give the profile, and which are held out to measure the cost."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from bitflip.faults.streams import Stream
from bitflip.tasks.base import Runnable, Task
from bitflip.tasks.inputs import Inputs
from bitflip.text import counted

FEWEST_UNITS, MOST_PROFILED = 4, 2000


class Split(NamedTuple):
    """Each of the `parts` runs a model. `held_out` picks records, unless nothing could be."""

    parts: Sequence[Callable[[Runnable], object]]
    held_out: torch.Tensor | slice | None
    profiled: str


def split_of(task: Task, others: Inputs | None, batch_size: int, seed: int) -> Split:
    if others is not None:
        halves = np.array_split(Stream(seed).permutation(len(others)), min(len(others), 2))
        parts = [[others[own] for own in torch.tensor(half).split(batch_size)] for half in halves]
        return Split(
            [partial(_run, own) for own in parts], slice(None), counted(len(others), "other input")
        )
    sizes = task.unit_sizes()
    if sizes is not None and len(sizes) >= FEWEST_UNITS:
        units = Stream(seed).permutation(len(sizes))[: min(len(sizes) // 2, MOST_PROFILED)]
        is_held_out = ~np.isin(np.arange(len(sizes)), units).repeat(sizes)
        runs = [
            partial(task.records_in, batch_size=batch_size, units=np.sort(half))
            for half in np.array_split(units, 2)
        ]
        return Split(runs, torch.from_numpy(is_held_out), f"{(~is_held_out).sum():,} of the task's")
    if (windows := task.windows) and len(windows[0]) >= FEWEST_UNITS:
        starts = [window[: len(window) // 2].tensor_split(2) for window in windows]
        parts = [[Inputs.of(s[None]) for s in own if len(s)] for own in zip(*starts, strict=True)]
        is_late = torch.cat([torch.arange(1, len(own)) >= len(own) // 2 for own in windows])
        return Split(
            [partial(_run, own) for own in parts], is_late, "the first half of each window"
        )
    return Split([partial(task.evaluate, batch_size=batch_size)], None, "the whole task")


def _run(batches: Sequence[Inputs], model: Runnable) -> None:
    for batch in batches:
        model.run(*batch.args, **batch.kwargs)
