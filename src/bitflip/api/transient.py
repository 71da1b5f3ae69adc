"""How often a passing fault in an activation changes the answer."""

import os
from pathlib import Path
from typing import Literal, Unpack

from bitflip.api.models import ModelSource
from bitflip.api.options import (
    File,
    SharedOptions,
    checked_choice,
    checked_seed,
    checked_share,
    with_shared_options,
)
from bitflip.api.run import Run
from bitflip.api.run_study import run_study
from bitflip.errors import BitflipError, checked_count
from bitflip.faults.lists import read_transients
from bitflip.faults.patterns import GPU, PATTERNS
from bitflip.faults.transient import TransientList, Transients
from bitflip.files import explaining_os_errors
from bitflip.spelling import option
from bitflip.studies.transient.study import TransientRequest, TransientStudy
from bitflip.studies.transient.summary import TransientSummary
from bitflip.tasks.base import Task
from bitflip.text import joined

MARGIN, LEAST_MARGIN = 0.002, 2e-5


@with_shared_options
@explaining_os_errors()
def transient(
    model: ModelSource,
    task: Task,
    *,
    margin: float | None = None,
    samples: int | None = None,
    flips: TransientList | File | None = None,
    pattern: Literal["single", "strided", "block", "channel", "gpu"] = "single",
    seed: int = 0,
    **shared: Unpack[SharedOptions],
) -> Run[TransientSummary]:
    """Strike one activation in one inference, many times, and count what becomes of the answers.

    Here `tensors` are globs of activations, such as "layer1.*", "input" or "cache:*".

    Args:
        model: A module, or anything that names one. It comes back as it went in.
        task: One with an answer for each input, such as `Classification`.
        margin: Sample until each share is known to within this much, at 95%. By default 0.002,
            which is 0.2 points.
        samples: In its place: so many faults, with every exposed bit equally likely.
        flips: In its place: addresses `(input, tensor, index, bit)`, or a CSV of them.
        pattern: The values in which the bit flips: one, some at a stride, a block across several
            channels, or a whole channel. "gpu" mixes them as faults in real GPUs do.
        seed: Fixes the faults.
    """
    ways = {"margin": margin, "samples": samples, "flips": flips}
    if len(given := [option(name) for name, value in ways.items() if value is not None]) > 1:
        raise BitflipError(f"{joined(given)} each choose the faults. Give one of them.")
    if margin is not None and (margin := checked_share(margin, "margin", "0.002")) < LEAST_MARGIN:
        raise BitflipError(f"A margin of {margin:g} takes too long. Give {LEAST_MARGIN:g} or more.")
    if isinstance(flips, str | os.PathLike):
        flips = read_transients(Path(flips))
    request = TransientRequest(
        flips=None if flips is None else Transients.of(flips),
        samples=None if samples is None else checked_count(samples, "samples"),
        margin=margin if given else MARGIN,
        pattern=checked_choice(pattern, "pattern", (*PATTERNS, GPU)),
        seed=checked_seed(seed, "seed"),
    )
    return run_study(TransientStudy, request, model, task, **shared)
