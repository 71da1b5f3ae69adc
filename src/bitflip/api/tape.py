"""As flips pile up, which one kills a model."""

import numbers
from collections.abc import Iterable
from typing import Literal, Unpack

from bitflip.api.models import ModelSource
from bitflip.api.options import (
    SharedOptions,
    checked_choice,
    checked_seed,
    with_shared_options,
)
from bitflip.api.run import Run
from bitflip.api.run_study import run_study
from bitflip.api.settings import checked_format
from bitflip.api.shields import ShieldSource, shield_from
from bitflip.errors import BitflipError, checked_count, checked_list
from bitflip.spelling import option_name
from bitflip.studies.tape.study import TapeRequest, TapeStudy
from bitflip.studies.tape.summary import TapeSummary
from bitflip.tasks.base import Task
from bitflip.tasks.score import ScoreFunction


@with_shared_options
def tape(
    model: ModelSource,
    task: Task | ScoreFunction,
    *,
    seeds: int | Iterable[int] = range(7),
    length: int = 500_000,
    format: str | None = None,
    shield: ShieldSource | None = None,
    method: Literal["fast", "exact"] = "fast",
    look_back: int | None = None,
    **shared: Unpack[SharedOptions],
) -> Run[TapeSummary]:
    """Pile up random flips, and find for each seed the first after which the damage is critical.

    Args:
        model: A module, or anything that names one. It comes back as it went in.
        task: A task such as `Classification`, or a function from model to score.
        seeds: One for each tape.
        length: The strikes on a tape.
        format: How the weights are stored. By default, as the model's own dtype.
        shield: Bits whose strikes do nothing, by number or field. Also a dict of those by
            tensor, or the plan of `bf.risk`.
        method: "exact" tries every prefix, which proves that the answer is the first.
        look_back: The most evaluations for a seed to spend on earlier prefixes, where the score
            may have dipped and recovered. By default, about half a minute's worth.
    """
    request = TapeRequest(
        seeds=_seed_list(seeds),
        length=checked_count(length, "length"),
        format=checked_format(format),
        shield=shield_from(shield),
        method=checked_choice(method, "method", ("fast", "exact")),
        look_back=None if look_back is None else checked_count(look_back, "look_back", 0),
    )
    return run_study(TapeStudy, request, model, task, **shared)


def _seed_list(seeds: int | Iterable[int]) -> list[int]:
    given = [seeds] if isinstance(seeds, numbers.Number | str) else seeds
    if not isinstance(given, Iterable) or not (listed := checked_list(given, "seeds")):
        raise BitflipError(f"{option_name('seeds')} is {seeds!r}. Give at least one, such as 0.")
    return list(dict.fromkeys(checked_seed(seed, "seeds") for seed in listed))
