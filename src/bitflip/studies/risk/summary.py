"""The answer of a risk estimate, typed and in words."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable

from pydantic import Field, computed_field

from bitflip.spelling import option
from bitflip.studies.summary import Exposure, Part, Readable
from bitflip.text import columns, counted, listed, percent, printable

FIT_HOURS = 1e9
YEAR = 365.25 * 24
TENSORS_PRINTED = 12
WIDTH = 100


def in_figures(number: float) -> str:
    """
    >>> in_figures(12345), in_figures(0.012345), in_figures(1.2345e9)
    ('12,300', '0.0123', '1.23e+09')
    """
    return f"{float(f'{number:.3g}'):,.0f}" if 100 <= number < 1e6 else f"{number:.3g}"


def in_hours(hours: float) -> str:
    """
    >>> in_hours(0.5), in_hours(1), in_hours(1e6)
    ('30 minutes', '1 hour', '114 years')
    """
    units = {"year": YEAR, "day": 24, "hour": 1, "minute": 1 / 60, "second": 1 / 3600}
    unit = next((unit for unit, length in units.items() if hours >= length), "second")
    number = in_figures(hours / units[unit])
    return f"{number} {unit}{'' if number == '1' else 's'}"


class UpsetRate(Part):
    """`source` is the device and origin of a preset."""

    text: str
    source: str | None
    per_bit_hour: float


class Scenario(Part):
    """The mean time to a critical failure in one kind of memory.

    `hours` is None where the run supports only the interval, whose top may be infinite and
    whose bottom may be 0.
    `worst_case_hours`, from a scan, holds even if any two wrong bits break the model. It is also
    the interval's bottom. `mission_failure` is the chance of at least one failure in the mission.
    `broken_share` is the share of all time that a scrubbed model spends broken.
    """

    format: str
    secded: bool
    scrubbed: bool
    hours: float | None
    hours_interval: tuple[float, float]
    worst_case_hours: float | None
    broken_share: float | None
    broken_share_interval: tuple[float, float] | None
    mission_failure: float | None = None
    mission_failure_interval: tuple[float, float] | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fit(self) -> float | None:
        """Failures in a billion hours."""
        return None if self.hours is None else FIT_HOURS / self.hours

    @computed_field  # type: ignore[prop-decorator]
    @property
    def fit_interval(self) -> tuple[float, float]:
        shortest, longest = self.hours_interval
        return FIT_HOURS / longest, FIT_HOURS / shortest if shortest else math.inf

    @property
    def memory(self) -> str:
        parts = ["SECDED"] * self.secded + ["scrubbed"] * self.scrubbed
        return ", ".join(parts) or "unprotected"

    def show_time(self) -> str:
        return _estimate(self.hours, self.hours_interval, in_hours)

    def show_fit(self) -> str:
        return _estimate(self.fit, self.fit_interval)

    def lines(self) -> list[str]:
        rows = [("mean time", self.show_time()), ("FIT", self.show_fit())]
        if self.broken_share_interval:
            broken = _estimate(self.broken_share, self.broken_share_interval)
            broken = "not known" if self.broken_share_interval == (0, 1) else broken
            rows.append(("share of time broken", broken))
        if self.mission_failure_interval:
            chance = _estimate(self.mission_failure, self.mission_failure_interval)
            rows.append(("chance in the mission", chance))
        return [f"  {'' if n else self.memory:18}{a:23}{b}" for n, (a, b) in enumerate(rows)]


def _estimate(
    value: float | None, interval: tuple[float, float], show: Callable[[float], str] = in_figures
) -> str:
    """
    >>> [_estimate(None, (low, high)) for low in (0, 1) for high in (2, math.inf)]
    ['at most 2', 'not known', '1 to 2', 'at least 1']
    >>> _estimate(2, (1, 3)), _estimate(2, (2, 2))
    ('about 2 (1 to 3)', 'about 2')
    """
    low, high = interval
    if math.isinf(high):
        span = f"at least {show(low)}" if low else "not known"
    else:
        span = f"{show(low)} to {show(high)}" if low else f"at most {show(high)}"
    if value is None:
        return span
    return f"about {show(value)}" if show(low) == show(high) else f"about {show(value)} ({span})"


class Position(Part):
    """One bit of every word of a tensor: `bits` stored bits, of which `critical` are critical."""

    tensor: str
    bit: int
    bits: int
    critical: int


class Protection(Part):
    """The positions with the fewest stored bits that, if they never flip, meet the target.

    `met` says whether the estimate meets it, and `assured` whether the whole interval does,
    which allows for flips that pile up. If not, a scrub every `assuring_scrub_hours` may see to it.
    No set that leaves so few critical bits has under `fewest_possible_bits`.
    """

    target_hours: float
    positions: list[Position]
    bits: int
    fewest_possible_bits: int
    proven_smallest: bool
    met: bool
    assured: bool
    remaining: Scenario
    assuring_scrub_hours: float | None = None

    def lines(self) -> list[str]:
        goal = f"{in_hours(self.target_hours)} ({in_figures(FIT_HOURS / self.target_hours)} FIT)"
        chosen = f"{counted(len(self.positions), 'position')}, {counted(self.bits, 'stored bit')}"
        if not self.met:
            advice = (
                f"The flips that the fast scan probably missed rule out {goal}. Scan with "
                f"{option('method', 'exact')} to find them. Those that it found lie in {chosen}."
            )
        elif not self.positions:
            advice = f"For {goal}, single flips call for no protection."
        elif self.proven_smallest:
            advice = f"For {goal}, protect {chosen}. No set of fewer bits does it, by these counts."
        else:
            advice = (
                f"For {goal}, protect {chosen}. That is not proven smallest, but no set has "
                f"under {self.fewest_possible_bits:,}."
            )
        then = f"mean time {self.remaining.show_time()}."
        if self.met and not self.assured:
            then += " That is not assured, since flips that are harmless alone pile up."
            if self.assuring_scrub_hours:
                then += f" It would be with a scrub every {in_hours(self.assuring_scrub_hours)}."
            then += f" To measure it, sweep with this plan as {option('shield')}."
        return [*_labelled("Target", advice), *self._table(), *_labelled("Then", then)]

    def _table(self) -> list[str]:
        groups = defaultdict(list)
        for position in self.positions:
            groups[position.tensor].append(position)
        rows = [
            [name, ", ".join(str(p.bit) for p in own), f"{sum(p.critical for p in own):,}"]
            for name, own in groups.items()
        ]
        rest = len(rows) - TENSORS_PRINTED
        table = columns([["tensor", "bits", "critical"], *rows[:TENSORS_PRINTED]]) if rows else []
        return table + ([f"  and {counted(rest, 'more tensor')}"] if rest > 0 else [])


class Coverage(Part):
    """A defence's diagnostic coverage: the share of critical single flips that it notices.

    It rests on so many `critical_flips` of a drill. `undetected_fit` is for unprotected memory.
    """

    defence: str
    share: float
    interval: tuple[float, float]
    critical_flips: int
    undetected_fit: float | None

    def row(self) -> list[str]:
        fit = "not known" if self.undetected_fit is None else in_figures(self.undetected_fit)
        return [
            self.defence,
            "{} ({} to {})".format(*map(percent, (self.share, *self.interval))),
            fit,
        ]


class Risk(Readable):
    """`scenarios` go format by format: unprotected, scrubbed, SECDED, and both."""

    model: str
    study: str
    upset_rate: UpsetRate
    scrub_hours: float | None
    confidence: float
    exposure: dict[str, Exposure]
    scenarios: list[Scenario]
    protection: Protection | None = None
    mission_hours: float | None = None
    coverage: list[Coverage] = Field(default_factory=list)
    assumptions: list[str]

    def headline(self) -> str:
        first = self.scenarios[0]
        times = "; ".join(
            f"{scenario.show_time()} in {scenario.format}"
            for scenario in self.scenarios
            if scenario.memory == first.memory
        )
        memory = "with SECDED" if first.secded else "unprotected"
        text = f"At {self.upset_rate.text}, {memory}, the mean time to a failure is {times}."
        if broken := dict.fromkeys(s.format for s in self.scenarios if not s.hours_interval[0]):
            text += f" Every trial failed in {listed(broken)}: sweep lower rates for an estimate."
        return text

    def __str__(self) -> str:
        lines = [self.headline()]
        for format, exposure in self.exposure.items():
            own = (scenario for scenario in self.scenarios if scenario.format == format)
            lines += ["", f"{format}: {exposure}", *(line for s in own for line in s.lines())]
        if self.protection:
            lines += ["", *self.protection.lines()]
        if self.coverage:
            heading = ["defence", "diagnostic coverage", "FIT undetected, about"]
            lines += ["", *columns([heading, *(own.row() for own in self.coverage)])]
        rate, confidence = self.upset_rate, f"{100 * self.confidence:g}%"
        scrub = f"every {in_hours(self.scrub_hours)}" if self.scrub_hours else "no interval given"
        lines += [
            "",
            *_labelled("Run", f"a {self.study} of {self.model}; intervals at {confidence}"),
            *_labelled("Upsets", f"{rate.text}: {rate.source or 'as given'}"),
            *_labelled("Scrub", scrub),
            *(_labelled("Mission", in_hours(self.mission_hours)) if self.mission_hours else ()),
        ]
        for number, assumption in enumerate(self.assumptions):
            lines += _labelled("" if number else "Assumes", assumption)
        return printable("\n".join(lines))


def _labelled(label: str, text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=f"{label:10}", subsequent_indent=" " * 12)
