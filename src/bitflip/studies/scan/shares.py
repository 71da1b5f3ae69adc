"""The shares of (flip, input) pairs that are masked, silently corrupted and detected.

Exact rows count as they are. The table's estimates are not used: random pairs of their flips are.
"""

from collections.abc import Mapping

import numpy as np

from bitflip.backends.stored import Values
from bitflip.statistics import exact_interval, stratified_share
from bitflip.studies.outcomes import OutcomeShares, Share
from bitflip.studies.scan.cells import EVERY, Cells, Chosen
from bitflip.studies.scan.pair_sample import PairSample
from bitflip.studies.scan.plan import ScanShard
from bitflip.studies.scan.sampling import TIERS
from bitflip.studies.scan.summary import ScanOutcomes

TAIL = 0.025


class OutcomeCounts:
    """`hits` counts the pairs of `sample` that were due, sdc and changed, `[3, cells, 2]`."""

    def __init__(self, cells: Cells, sample: PairSample | None = None) -> None:
        self.hits = np.zeros((3, len(cells.bits), 2))
        self._cells = cells
        self._flips = sample.flips if sample else np.zeros_like(self.hits[0])
        self._pairs = sample.pairs if sample else np.zeros_like(self.hits[0])
        self.pairs_run = 0

    def add(self, shard: ScanShard, counts: list[list[int]]) -> None:
        self.hits[:, self._cells.of_tensor[shard.tensor]] += np.reshape(counts, (3, -1, 2))
        self.pairs_run += len(shard.positions)

    def shares(self, exact_sums: Mapping[str, Values]) -> ScanOutcomes:
        cells, exact = self._cells, np.zeros(self.hits.shape[:2])
        for name, sums in exact_sums.items():
            exact[:, cells.of_tensor[name]] = sums
        has_flips = cells.flips > 0
        tensors = {name: own for name, own in cells.of_tensor.items() if has_flips[own].any()}
        bits = np.unique(cells.bits[has_flips]).tolist()
        return ScanOutcomes(
            **dict(self._shares_in(EVERY, exact)),
            pairs_drawn=self.pairs_run,
            by_tensor={name: self._shares_in(own, exact) for name, own in tensors.items()},
            by_bit={bit: self._shares_in(cells.bits == bit, exact) for bit in bits},
        )

    def _shares_in(self, chosen: Chosen, exact: Values) -> OutcomeShares:
        due, sdc, changed = (
            self._share(chosen, *own) for own in zip(exact, self.hits, strict=True)
        )
        either = self._share(chosen, exact[0] + exact[1], self.hits[0] + self.hits[1])
        return OutcomeShares.of(due, sdc, changed, either)

    def _share(self, chosen: Chosen, exact: Values, hits: Values) -> Share:
        """Each tier's cleared flips form a stratum, and so do its other estimates.

        A stratum has exact bounds for its effective number of pairs (Korn and Graubard), and the
        strata are joined as in `stratified_share`.
        """
        cells, flips, pairs = self._cells, self._flips[chosen], self._pairs[chosen]
        per_pair = np.divide(flips, pairs, out=np.zeros(pairs.shape), where=pairs > 0)
        in_tier = cells.tiers[chosen] == np.arange(TIERS)[:, None]
        size, found, spread = (
            in_tier @ (x * 1.0) for x in (flips, hits[chosen] * per_pair, flips * per_pair)
        )
        found = np.minimum(found, size)
        rate, effective = found / np.maximum(size, 1), size**2 / np.maximum(spread, 1e-300)
        low, high = exact_interval(rate * effective, effective, TAIL)

        tried = cells.by_tier(cells.flips, chosen)
        total = cells.by_tier(exact, chosen) + found.sum(1)
        bits = tried if cells.tail is None else cells.by_tier(cells.sizes, chosen)
        share, fewest, most = stratified_share(total, tried, bits, TAIL)
        weights = size * (bits / np.maximum(tried, 1) / bits.sum())[:, None]
        below = np.hypot(share - fewest, np.linalg.norm(weights * (rate - low)))
        above = np.hypot(most - share, np.linalg.norm(weights * (high - rate)))
        return Share.within(share, share - below, share + above)
