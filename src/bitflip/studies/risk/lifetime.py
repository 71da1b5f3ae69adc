"""From the chance of having failed to a mean time, with or without scrubbing.

Time is counted as a dose: the mean number of upsets that each bit has had since the memory was
clean, which is the upset rate times the time. A hazard is the cumulative hazard of survival
analysis: minus the log of the chance to survive a dose. It keeps tiny chances precise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betainc

from bitflip.studies.risk.summary import Risk, Scenario, UpsetRate

Numbers = NDArray[np.float64]
Hazard = Callable[[Numbers], Numbers]

LEAST_DOSE, MOST_DOSE = 1e-20, 1e6
STEPS = 2**13


def struck_share(dose: Numbers) -> Numbers:
    return -np.expm1(-dose)


def hazard_of(chance: Numbers) -> Numbers:
    """Also the dose that strikes this share of the bits."""
    with np.errstate(divide="ignore"):
        return -np.log1p(-np.minimum(chance, 1))


def at_least(count: int, bits: float, dose: Numbers) -> Numbers:
    """The chance that so many of these bits have been struck."""
    if bits < count:
        return np.zeros_like(dose)
    return np.asarray(betainc(count, bits - count + 1, struck_share(dose)), np.float64)


@dataclass(frozen=True)
class Hazards:
    """The lower bound, estimate and upper bound of one memory's hazard.

    `likely` is None where it supports no estimate.
    """

    least: Hazard
    likely: Hazard | None
    most: Hazard
    is_worst_case: bool = False


@dataclass(frozen=True)
class Device:
    rate: UpsetRate
    scrub_hours: float | None = None
    mission_hours: float | None = None

    @property
    def upsets_per_bit_hour(self) -> float:
        return self.rate.per_bit_hour

    def risk(self, **found: Any) -> Risk:
        return Risk(
            upset_rate=self.rate,
            scrub_hours=self.scrub_hours,
            mission_hours=self.mission_hours,
            **found,
        )

    @property
    def dose_between_scrubs(self) -> float:
        return self.upsets_per_bit_hour * (self.scrub_hours or math.inf)

    def scenarios(
        self, format: str, hazards: Callable[[float], Hazards], *, secded: bool
    ) -> list[Scenario]:
        """Without scrubs, and with them if it has any. `hazards` takes the dose between two."""
        devices = [replace(self, scrub_hours=None), *([self] if self.scrub_hours else [])]
        return [d.scenario(format, hazards(d.dose_between_scrubs), secded=secded) for d in devices]

    def scenario(self, format: str, hazards: Hazards, *, secded: bool) -> Scenario:
        shortest, most_broken = self._time_to_failure(hazards.most)
        longest, least_broken = self._time_to_failure(hazards.least)
        hours, broken = self._time_to_failure(hazards.likely) if hazards.likely else (math.inf, 0.0)
        # The bounds cross only where a run contradicts the assumptions.
        shortest, longest = sorted([shortest, longest])
        least_broken, most_broken = sorted([least_broken, most_broken])
        is_estimated, scrubbed = math.isfinite(hours), self.scrub_hours is not None
        broken = min(max(broken, least_broken), most_broken)
        return Scenario(
            format=format,
            secded=secded,
            scrubbed=scrubbed,
            hours=min(max(hours, shortest), longest) if is_estimated else None,
            hours_interval=(shortest, longest),
            worst_case_hours=shortest if hazards.is_worst_case else None,
            broken_share=broken if scrubbed and is_estimated else None,
            broken_share_interval=(least_broken, most_broken) if scrubbed else None,
            **self._over_the_mission(hazards, is_estimated),
        )

    def _over_the_mission(self, hazards: Hazards, is_estimated: bool) -> dict[str, Any]:
        if not (hours := self.mission_hours):
            return {}
        scrubs, rest = divmod(hours, self.scrub_hours or math.inf)
        spans = [
            (count, span)
            for count, span in ((scrubs, self.scrub_hours), (1, rest))
            if count and span
        ]

        def chance(hazard: Hazard) -> float:
            doses = self.upsets_per_bit_hour * np.array([span for _, span in spans])
            return float(struck_share(hazard(doses) @ np.array([count for count, _ in spans])))

        least, most = sorted(map(chance, (hazards.least, hazards.most)))
        likely = (
            min(max(chance(hazards.likely), least), most)
            if hazards.likely and is_estimated
            else None
        )
        return {"mission_failure": likely, "mission_failure_interval": (least, most)}

    def _time_to_failure(self, hazard: Hazard) -> tuple[float, float]:
        """The mean hours to the first failure, and the share of all time that is spent broken.

        Each scrub starts afresh, so the mean is the time survived in one interval over the chance
        of failing in it. No scrub is the same as one that comes too late to matter.
        """
        period = self.dose_between_scrubs
        end = min(period, MOST_DOSE)
        edges = np.geomspace(min(LEAST_DOSE, end * 1e-8), end, STEPS)
        widths, hazards = np.diff(edges), hazard(np.append((edges[:-1] + edges[1:]) / 2, end))
        failed = -np.expm1(-hazards)
        if not failed[-1]:
            return math.inf, 0.0
        if np.isinf(hazards[0]):  # All that would be summed is the time before the first step.
            return 0.0, 1.0
        survived = float(edges[0] + np.exp(-hazards[:-1]) @ widths)
        broken = float(failed[:-1] @ widths) / end if end == period else 1 - survived / period
        return survived / float(failed[-1]) / self.upsets_per_bit_hour, broken
