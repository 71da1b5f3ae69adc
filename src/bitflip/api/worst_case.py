"""How few chosen flips break a model."""

from typing import Any, Unpack

from bitflip.api.models import ModelSource
from bitflip.api.options import SharedOptions, checked_seed, with_shared_options
from bitflip.api.run import Run
from bitflip.api.run_study import run_study
from bitflip.api.settings import checked_format
from bitflip.errors import checked_count
from bitflip.studies.worst_case.study import WorstCase, WorstCaseRequest
from bitflip.studies.worst_case.summary import WorstCaseSummary
from bitflip.tasks.base import Task
from bitflip.tasks.inputs import Inputs
from bitflip.tasks.score import ScoreFunction


@with_shared_options
def worst_case(
    model: ModelSource,
    task: Task | ScoreFunction,
    *,
    search_inputs: Any = None,
    format: str | None = None,
    max_flips: int = 30,
    beam: int = 4,
    tries: int = 512,
    seed: int = 0,
    **shared: Unpack[SharedOptions],
) -> Run[WorstCaseSummary]:
    """Search for the shortest sequence of flips that brings the score past the line.

    The length is an upper bound. If `max_flips` are not enough, the run has the best that it found.

    Args:
        model: A module, or anything that names one. It comes back as it went in.
        task: A task such as `Classification`, or a function from model to score.
        search_inputs: Inputs like the task's, which guide the search and need no labels. By
            default, 128 of the task's own.
        format: How the weights are stored. By default, as the model's own dtype.
        max_flips: The longest sequence.
        beam: How many sequences are kept alive.
        tries: About how many flips are tried to extend each of them.
        seed: It fixes the order of the inputs, and the flips to try where there is no gradient.
    """
    request = WorstCaseRequest(
        format=checked_format(format),
        search_inputs=None if search_inputs is None else Inputs.of(search_inputs),
        max_flips=checked_count(max_flips, "max_flips"),
        beam=checked_count(beam, "beam"),
        tries=checked_count(tries, "tries"),
        seed=checked_seed(seed, "seed"),
    )
    return run_study(WorstCase, request, model, task, **shared)
