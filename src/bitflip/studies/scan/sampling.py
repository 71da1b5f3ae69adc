"""A sample of the bits that gives the critical share to a chosen precision.

Every bit position of every tensor is a cell. Cells whose flips are about equally large form a tier.
Within a tier the sample is spread evenly over bits and tensors, and between tiers it goes where it
narrows the interval most.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitflip.backends.stored import StoredTensor
from bitflip.engine.outcomes import Changes
from bitflip.faults.flips import Flips, Index
from bitflip.faults.streams import Stream
from bitflip.statistics import stratified_share

# A cell's tier: how many of these its typical step exceeds, in units of a typical weight.
TIER_STEPS = (0.5, 100.0, 1e6)
TINY_STEP, TINY = 0.004, 4
"""The tier below all those."""
# Tiny steps are screened, large ones probed, and huge ones run until they settle.
TIER_COSTS = np.array([1.0, 4.0, 30.0, 30.0, 0.05])
TIERS = len(TIER_COSTS)
WEIGHTS_LOOKED_AT = 512
PILOT = 48
MOST_GROWTH = 6


@dataclass(frozen=True)
class Precision:
    margin: float
    confidence: float

    @property
    def tail(self) -> float:
        return (1 - self.confidence) / 2


def tiers_of(tensor: StoredTensor, edition: int) -> Index:
    """The tier of each bit position. The first edition lacked the highest and the lowest."""
    index = np.linspace(0, tensor.size - 1, min(tensor.size, WEIGHTS_LOOKED_AT)).astype(np.int64)
    bits = np.arange(tensor.layout.bits)
    changes = Changes.of(tensor, np.tile(index, len(bits)), bits.repeat(len(index)))
    with np.errstate(all="ignore"):
        typical = np.sqrt(np.mean(changes.old_value**2)) or 0.01
        steps = np.nan_to_num(abs(changes.new_value - changes.old_value) / typical, nan=np.inf)
    high = np.quantile(steps.reshape(len(bits), -1), 0.9, axis=1, method="lower")
    if edition == 1:
        return np.digitize(high, TIER_STEPS[:2])
    return np.where(high < TINY_STEP, TINY, np.digitize(high, TIER_STEPS))


class Sampler:
    """Draws rounds of distinct flips. `tiers[t][b]` is the tier of bit b of tensor t."""

    def __init__(
        self,
        sizes: dict[str, int],
        tiers: Sequence[Index],
        precision: Precision,
        seed: int,
    ) -> None:
        self.precision = precision
        self._names = tuple(sizes)
        self._seed = seed
        self._round = 0
        self.tiers = dict(zip(sizes, tiers, strict=True))
        cells = sorted(
            (tier, bit, number, size)
            for number, (name, size) in enumerate(sizes.items())
            for bit, tier in enumerate(self.tiers[name].tolist())
        )
        tier, self._bit, self._tensor, size = np.array(cells, np.int64).T
        self._starts = np.cumsum(size) - size
        self.sizes = np.array([size[tier == number].sum() for number in range(TIERS)])
        self._drawn = np.empty(0, np.int64)

    def next_round(self, hits: Index, trials: Index) -> Flips | None:
        """More flips, given the counts of each tier so far. None once they are precise enough."""
        if not self._round:
            wanted = np.minimum(PILOT, self.sizes)
        elif self._width(hits, trials) <= self.precision.margin:
            return None
        else:
            wanted = np.minimum(self.allocation(hits, trials), MOST_GROWTH * trials)
        first = np.cumsum(self.sizes) - self.sizes
        places = [
            first[tier] + self._draw(tier, wanted[tier], trials[tier]) for tier in range(TIERS)
        ]
        new = np.setdiff1d(np.concatenate(places), self._drawn)
        self._drawn = np.concatenate([self._drawn, new])
        self._round += 1
        cell = np.searchsorted(self._starts, new, side="right") - 1
        return Flips(self._names, self._tensor[cell], new - self._starts[cell], self._bit[cell])

    def allocation(self, hits: Index, trials: Index) -> Index:
        """The cheapest counts that would be precise enough, if each tier keeps its share."""
        share, counts = hits / np.maximum(trials, 1), trials
        while (width := self._width(share * counts, counts)) > 0.97 * self.precision.margin:
            more = np.minimum(counts // 8 + 1, self.sizes - counts)
            options = counts + np.diag(more)
            gains = np.array([width - self._width(share * option, option) for option in options])
            worth = np.where(more > 0, gains / (np.maximum(more, 1) * TIER_COSTS), -np.inf)
            counts = options[worth.argmax()]
        return counts

    def _width(self, hits: np.ndarray, trials: Index) -> float:
        share, low, high = stratified_share(hits, trials, self.sizes, self.precision.tail)
        return max(share - low, high - share)

    def _draw(self, tier: int, wanted: int, done: int) -> Index:
        size, count = self.sizes[tier], wanted - done
        if 2 * wanted > size:
            return np.arange(size)
        # One from each of `count` equal stretches, which run through the tier bit by bit.
        offsets = np.arange(count) + Stream(self._seed, self._round, tier).uniform(count)
        return np.asarray(np.minimum(offsets * size / max(count, 1), size - 1), np.int64)
