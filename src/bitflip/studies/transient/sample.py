"""A sample in two phases, which gives the outcome shares to a chosen precision.

The first reads many random words, and finds the tier of each of their bits. That costs little, and
tells how common each tier is. The second runs one random bit of some of those words, and more
often in the tiers where that narrows the interval most.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from bitflip.statistics import exact_interval
from bitflip.studies.outcomes import OutcomeShares, Share
from bitflip.studies.transient.tiers import FIRST_SHARES_RUN, TIERS

Numbers = NDArray[np.float64]

TAIL = 0.025
Z = float(ndtri(1 - TAIL))
SHARED_EQUALLY = 0.15
"""Of the words, so that small activations get some too. The rest goes by size."""
FIRST_WORDS_TIMES_MARGIN_SQUARED, FIRST_WORDS_PER_ACTIVATION = 0.002, 16
RUNS_PER_WORD = 0.004
"""What reading a word costs."""
AIM = 0.94
"""Of the margin. A little past it is cheaper than another round."""


@dataclass(frozen=True)
class Round:
    """How many words to read of each activation, and the share of each tier to run."""

    words: tuple[float, ...]
    shares_run: tuple[float, ...]


@dataclass(frozen=True)
class _Group:
    """For each tier. `rates` has a row for due, sdc, changed, and due or sdc."""

    weights: Numbers
    covariance: Numbers
    rates: Numbers
    runs: Numbers

    def bounds(self, runs: Numbers, times_the_words: float = 1) -> tuple[Numbers, Numbers]:
        """How far below and above each share may be, joined by the method of Zou and Donner."""
        low, high = exact_interval(self.rates * runs, runs, TAIL)
        of_weights = Z**2 * ((self.rates @ self.covariance) * self.rates).sum(1) / times_the_words
        below, above = (
            np.sqrt(((self.weights * gap) ** 2).sum(1) + of_weights.clip(0))
            for gap in (self.rates - low, high - self.rates)
        )
        return below, above

    def width(self) -> float:
        return float(np.max(self.bounds(self.runs)))


class TwoPhaseSample:
    """`bits` are all of each activation, and `widths` those of one of its words."""

    def __init__(self, bits: Sequence[int], widths: Sequence[int], margin: float) -> None:
        self._shares, self._widths = np.array(bits) / sum(bits), np.array(widths)
        self._mix = (1 - SHARED_EQUALLY) * self._shares + SHARED_EQUALLY / len(bits)
        self._margin = margin
        self._read = np.zeros((len(bits), TIERS, max(widths)))
        self._moments = np.zeros((len(bits), TIERS, TIERS))
        self._runs = np.zeros_like(self._read)
        self._hits = np.zeros((4, *self._read.shape))
        self._total = 0.0

    @staticmethod
    def notes_on(tiers: NDArray[np.int64]) -> dict[str, Any]:
        """What `add_words` needs of the tiers of some words' bits."""
        words, bits = tiers.shape
        by_bit = np.bincount((tiers * bits + np.arange(bits)).ravel(), minlength=TIERS * bits)
        by_word = tiers + TIERS * np.arange(words)[:, None]
        counts = np.bincount(by_word.ravel(), minlength=TIERS * words).reshape(words, TIERS) * 1.0
        return {"read": by_bit.tolist(), "moments": (counts.T @ counts).tolist()}

    def add_words(self, activation: int, notes: dict[str, Any]) -> None:
        self._read[activation, :, : self._widths[activation]] += np.reshape(
            notes["read"], (TIERS, -1)
        )
        self._moments[activation] += notes["moments"]

    def add_runs(self, cells: tuple[NDArray[np.int64], ...], marks: NDArray[np.bool_]) -> None:
        """`cells` are their activations, tiers and bits, and `marks` as a group's `rates`."""
        np.add.at(self._runs, cells, 1)
        for hits, own in zip(self._hits, marks, strict=True):
            np.add.at(hits, cells, own)

    def next_round(self) -> Round | None:
        """None once the shares are precise enough."""
        if not self._total:
            fewest = FIRST_WORDS_PER_ACTIVATION * len(self._mix) / SHARED_EQUALLY
            words = max(FIRST_WORDS_TIMES_MARGIN_SQUARED / self._margin**2, 2 / self._margin)
            return self._round(max(words, fewest), FIRST_SHARES_RUN * min(words / fewest, 1))
        group = self._group(slice(None), slice(None))
        if group.width() <= self._margin:
            return None
        runs, times = self._allocation(group)
        offered = self._efficiency() * np.maximum(group.weights, 1 / self._total)
        words = max(((runs - group.runs) / offered).max(), (times - 1) * self._total)
        return self._round(words, np.where(group.weights, (runs - group.runs) / offered / words, 1))

    def shares(self, activation: int | None = None, bit: int | None = None) -> OutcomeShares:
        activations, bits = (slice(n, None if n is None else n + 1) for n in (activation, bit))
        group = self._group(activations, bits)
        below, above = group.bounds(group.runs)
        # A tier of which nothing ran here has the widest bounds, and is guessed from elsewhere.
        elsewhere = self._group(slice(None), slice(None)).rates
        guessed = np.where(group.runs, group.rates, elsewhere) @ group.weights
        known = group.rates @ group.weights
        ends = zip(guessed, known - below, np.maximum(known + above, guessed), strict=True)
        return OutcomeShares.of(*(Share.within(*own) for own in ends))

    def weights(self, activations: NDArray[np.int64], tiers: NDArray[np.int64]) -> Numbers:
        """The share of all faults for which each run stands."""
        own = (self._shares / self._mix)[activations]
        of_tiers = self._group(slice(None), slice(None)).weights
        return np.asarray(own * of_tiers[tiers] / np.bincount(tiers, own, TIERS)[tiers])

    def _round(self, words: float, shares_run: Numbers) -> Round:
        self._total += words
        return Round(tuple((words * self._mix).tolist()), tuple(shares_run.tolist()))

    def _efficiency(self) -> float:
        """What a run is worth, given that they have unequal weights."""
        return float(1 / (self._shares**2 / self._mix).sum())

    def _allocation(self, group: _Group) -> tuple[Numbers, float]:
        """The cheapest runs, and multiple of the words, that would do if each rate stays."""
        plan = np.append(group.runs, self._total)
        costs = np.append(1 + RUNS_PER_WORD / np.maximum(group.weights, 1e-12), RUNS_PER_WORD)

        def excess(plan: Numbers) -> float:
            bounds = np.array(group.bounds(plan[:-1], plan[-1] / self._total))
            return float((bounds**2 - (AIM * self._margin) ** 2).clip(0).sum())

        while now := excess(plan):
            more = plan / 8 + 1
            options = plan + np.diag(more)
            gains = np.array([now - excess(option) for option in options])
            plan = options[(gains / (more * costs)).argmax()]
        return plan[:-1], float(plan[-1] / self._total)

    def _group(self, activations: slice, bits: slice) -> _Group:
        read, widths = self._read[activations], self._widths[activations]
        words = np.maximum(read[:, :, 0].sum(1), 1)
        counts = read[:, :, bits].sum(2)
        each = np.maximum(counts.sum(1), 1)
        mean = counts / each[:, None]
        sizes = self._shares[activations] * counts.sum(1) / (words * widths)
        sizes = sizes / (sizes.sum() or 1)
        if bits.start is None:
            moments = self._moments[activations] / (words * widths**2)[:, None, None]
        else:
            moments = mean[:, :, None] * np.eye(TIERS)
        spread = moments - mean[:, :, None] * mean[:, None]
        covariance = np.tensordot(sizes**2 / words, spread, 1)

        weight = (self._shares / self._mix)[activations]
        runs = self._runs[activations, :, bits].sum(2)
        total = weight @ runs
        rates = weight @ self._hits[:, activations, :, bits].sum(3) / np.maximum(total, 1e-300)
        effective = total**2 / np.maximum(weight**2 @ runs, 1e-300)  # Kish's.
        return _Group(sizes @ mean, covariance, rates.clip(0, 1), effective)
