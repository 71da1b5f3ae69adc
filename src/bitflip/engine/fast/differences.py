"""What some faults do to a score, estimated from a random sample of the task's units.

It takes the difference from the clean model on the same units, which varies far less than the
score itself does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtri, stdtrit

from bitflip.faults.flips import Index
from bitflip.tasks.metrics import Metric, Records

JACKKNIFE_GROUPS, FEW_GROUPS = 12, 8


class Difference(NamedTuple):
    """From the clean model, on so many `units`. For a metric with terms, it is of their mean."""

    value: Any
    variance: Any
    degrees_of_freedom: Any
    units: Any


class Differences:
    def __init__(self, metric: Metric, clean: Records, unit_sizes: Index) -> None:
        self.units = len(unit_sizes)
        self._metric = metric
        self._clean = clean
        self._sizes = unit_sizes
        self._starts = np.cumsum(unit_sizes) - unit_sizes
        self._records_per_unit = float(unit_sizes.mean())
        self._terms = metric.terms_in(clean)
        self._base = metric.score(clean) if self._terms is None else float(self._terms.mean())
        self._leverage = metric.leverage_in(clean)
        self.has_terms = self._terms is not None

    def rows_in(self, units: Index) -> torch.Tensor:
        """Of the records."""
        sizes = self._sizes[units]
        shifts = (self._starts[units] - (np.cumsum(sizes) - sizes)).repeat(sizes)
        return torch.from_numpy(shifts + np.arange(len(shifts)))

    def on(self, units: Index, records: Records) -> Difference:
        """`units` are in random order. `records` are whole, and only those units' are read."""
        if (terms := self._metric.terms_in(records)) is None or self._terms is None:

            def score(kept: Index) -> float:
                return self._metric.score(self.take(records, units[kept]))

            return self._by_jackknife(units, score, JACKKNIFE_GROUPS)
        each = np.add.reduceat(terms - self._terms, self._starts)[units] / self._records_per_unit
        return Difference(each.mean(), each.var(ddof=1) / len(units), len(units) - 1, len(units))

    def of_each(self, units: Index, records: Records) -> Difference:
        """For several faults, from their records of these units alone, `[faults, units, ...]`."""
        faults = len(records["finite"])
        if (clean := self._metric.terms_in(self.take(self._clean, units))) is not None:
            terms = self._metric.terms_in({n: c.flatten(0, 1) for n, c in records.items()})
            assert terms is not None
            each = terms.reshape(faults, -1) - clean
            return Difference(
                each.mean(1), each.var(1, ddof=1) / len(units), len(units) - 1, len(units)
            )

        def scores(kept: Index) -> Any:
            return self._metric.score_each({n: column[:, kept] for n, column in records.items()})

        return self._by_jackknife(units, scores, FEW_GROUPS)

    def share_that_reaches(self, score: float) -> float:
        """Of the units: so many must each move as far as any can, to bring the score there."""
        shares = np.geomspace(1e-6, 1, 300)
        sign = -1 if self._metric.higher_is_better else 1
        falls_short = sign * self.score_after(sign * shares * self._leverage) <= sign * score
        return float(shares[falls_short].max(initial=0))

    def score_after(self, difference: Any) -> Any:
        return self._metric.from_mean(self._base + difference)

    def bounds(self, found: Difference, tail: float, severity: Any = 1) -> tuple[Any, Any]:
        """The worst and the best score. Either is passed with a chance of about `tail`.

        Damage may be rare and unseen. So the sample counts as if one more unit had moved as far
        as any can, and on the worse side with the skew of Poisson's bound (Gehrels, 1986).
        `severity` scales how far that is.
        """
        z, t = -ndtri(tail), -stdtrit(found.degrees_of_freedom, tail)
        step, unseen = severity * self.step_in(found.units), np.sqrt(1 - found.units / self.units)
        better = np.sqrt(t**2 * found.variance + (z * step) ** 2) * unseen
        worse = better + (z**2 + 2) / 3 * step * unseen
        up = 1 if self._metric.higher_is_better else -1
        worst, best = found.value - up * worse, found.value + up * better
        return self.score_after(worst), self.score_after(best)

    def severity_of(self, found: Difference) -> Any:
        """For `bounds`, if a unit can at best be spared the harm that the others have shown."""
        return np.fmin(abs(found.value) / self._leverage, 1)

    def step_in(self, units: Any) -> Any:
        """The most that one unit, whose records can fail together, moves a difference."""
        return self._leverage / units

    def take(self, records: Records, units: Index) -> Records:
        rows = self.rows_in(units)
        return {name: column[rows] for name, column in records.items()}

    def _by_jackknife(
        self, units: Index, faulty_score: Callable[[Index], Any], groups: int
    ) -> Difference:
        """`faulty_score` is given places among the `units`."""

        def among(kept: Index) -> Any:
            after = faulty_score(kept)
            before = self._metric.score(self.take(self._clean, units[kept]))
            if self._metric.is_linear:
                return after - before
            # Such a sample scores too low or too high. In proportion, a fall to zero stays one.
            return self._base * (after / before - 1) if before else after * np.nan

        groups, places = min(groups, len(units)), np.arange(len(units))
        without_each = [among(places[places % groups != left_out]) for left_out in range(groups)]
        variance = (groups - 1) * np.var(without_each, axis=0)
        return Difference(among(places), variance, groups - 1, len(units))
