"""What bit error rate a model survives, in which number format."""

import numbers
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, Unpack

from bitflip.api.models import ModelSource
from bitflip.api.options import (
    SharedOptions,
    checked_choice,
    checked_share,
    with_shared_options,
)
from bitflip.api.run import Run
from bitflip.api.run_study import run_study
from bitflip.api.settings import checked_format
from bitflip.api.shields import ShieldSource, shield_from
from bitflip.backends.chosen_bits import Bits, bit_list
from bitflip.errors import BitflipError, checked_count, checked_list
from bitflip.faults.models import fault_model_named
from bitflip.spelling import option, option_name
from bitflip.studies.sweep.request import SweepRequest
from bitflip.studies.sweep.study import Sweep
from bitflip.studies.sweep.summary import FEWEST_TRIALS_FOR_A_BOUND, SweepSummary
from bitflip.tasks.base import Task
from bitflip.tasks.score import ScoreFunction

DECADES = (1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0)


@with_shared_options
def sweep(
    model: ModelSource,
    task: Task | ScoreFunction,
    *,
    formats: str | Iterable[str] | None = None,
    rates: float | Iterable[float] | Literal["auto"] | None = None,
    counts: int | Iterable[int] | None = None,
    trials: int = 100,
    seed: int = 0,
    faults: str = "flip",
    bits: Bits | None = None,
    shield: ShieldSource | None = None,
    method: Literal["exact", "fast"] = "exact",
    **shared: Unpack[SharedOptions],
) -> Run[SweepSummary]:
    """Strike stored bits at random, at each rate and in each format, and score every trial.

    Args:
        model: A module, or anything that names one. It comes back as it went in.
        task: A task such as `Classification`, or a function from model to score.
        formats: How the weights are stored, one curve each. By default, as they are.
        rates: The chance that a bit is struck. By default, every decade from 1e-8 to 1. With
            "auto", a search finds the tolerated rate to within a factor of 1.5.
        counts: Exactly how many bits are struck, in place of `rates`.
        trials: For each format and rate. A search takes more where it needs them.
        seed: Fixes the faults.
        faults: What a strike does: "flip", "stuck-at-0", "stuck-at-1", "burst-N" or "secded".
        bits: The bits of each word that can be struck, by number or field. By default, all.
        shield: Bits that cannot be struck, likewise. Also a dict of those by tensor, or the plan
            of `bf.risk`.
        method: "exact" scores each trial on every input. "fast" draws the same faults, and stops
            a trial once random inputs have settled its verdict.
    """
    fault_model_named(faults)
    if rates is not None and counts is not None:
        both = f"{option_name('rates')} and {option_name('counts')}"
        raise BitflipError(f"{both} both say how many bits are struck. Give one of them.")
    rates = DECADES if rates is None and counts is None else rates
    is_auto = isinstance(rates, str) and rates == "auto"
    request = SweepRequest(
        formats=_each(formats, "formats", checked_format),
        rates="auto" if is_auto else _each(rates, "rates", _checked_rate),
        counts=_each(counts, "counts", partial(checked_count, option="counts", least=0)),
        trials=checked_count(trials, "trials"),
        seed=checked_count(seed, "seed", 0),
        faults=faults,
        bits=bit_list(bits, "bits"),
        shield=shield_from(shield),
        is_fast=checked_choice(method, "method", ("exact", "fast")) == "fast",
    )
    return run_study(Sweep, request, model, task, **shared)


def rates_to_show(
    required: float, rates: list[float] | str | None, counts: list[int] | None, trials: int
) -> list[float] | str:
    """The rates for a sweep that must be able to show that `required` is tolerated."""
    checked_share(required, "min_tolerated_rate", "1e-6")
    if counts is not None:
        raise BitflipError(
            f"{option('min_tolerated_rate')} needs a sweep of rates. Leave out {option('counts')}."
        )
    if isinstance(rates, str):
        return rates
    if trials < FEWEST_TRIALS_FOR_A_BOUND:
        raise BitflipError(
            f"With {option('trials', trials)} no rate can be shown to be tolerated. "
            f"Give {FEWEST_TRIALS_FOR_A_BOUND} or more."
        )
    return sorted({*(rates or DECADES), required})


def _each(given: Any, name: str, check: Callable[[Any], Any]) -> list[Any] | None:
    """One or several values, checked. A repeated rate or count is dropped."""
    if given is None:
        return None
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    items = checked_list(given, name) if is_several else [given]
    if not items:
        raise BitflipError(f"{option_name(name)} is empty. Give at least one, or leave it out.")
    checked = list(map(check, items))
    return checked if name == "formats" else list(dict.fromkeys(checked))


def _checked_rate(rate: Any) -> float:
    rate = rate.item() if hasattr(rate, "item") else rate
    if not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= 1:
        raise BitflipError(
            f"The rate {rate!r} is no probability. Give rates from 0 to 1, such as 1e-6, or 'auto'."
        )
    return abs(float(rate))
