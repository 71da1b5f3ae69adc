"""Drawing (flip, input) pairs from the flips whose rows are estimates."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from bitflip.backends.stored import Values
from bitflip.faults.flips import Index
from bitflip.faults.streams import Stream
from bitflip.studies.scan.cells import Cells
from bitflip.studies.scan.ledger import Ledger
from bitflip.studies.scan.plan import Planner, ScanShard, as_array
from bitflip.studies.scan.verdicts import IS_CLEARED, IS_SAMPLED, WAS_ALWAYS_EXACT

PAIRS_KEY = 0x9A125
IS_OTHER = ~IS_CLEARED & ~WAS_ALWAYS_EXACT
KIND = np.select([IS_OTHER, IS_CLEARED], [0, 1], 2)
PAIRS_OF_OTHERS = 5000
"""Most of those flips are critical. They decide how exact the shares of the outcomes are."""
SECONDS_AROUND_A_PAIR = 3e-6


@dataclass(frozen=True)
class PairSample:
    """Arrays of `[cells, 2]`: for the other estimates, and for those that were cleared.

    Attributes:
        flips: How many there were when the pairs were drawn.
        pairs: How many pairs each cell gets on average. A fraction is a chance of one more.
    """

    cells: Cells
    flips: Index
    pairs: Values

    @classmethod
    def planned(
        cls,
        cells: Cells,
        planner: Planner,
        rates: Values,
        seconds: float,
        inputs: int,
        *,
        others: bool,
    ) -> "PairSample":
        """With `rates` pairs for each cleared flip, or as many as the time allows."""
        flips = np.stack([cells.where(IS_OTHER), cells.where(IS_CLEARED)], 1)
        cost, follow_up = np.zeros((2, len(flips)))
        for name, own in cells.of_tensor.items():
            if estimator := planner.estimator_for(name):
                cost[own] = estimator.seconds_per_draw + SECONDS_AROUND_A_PAIR
                follow_up[own] = estimator.follow_up_cost / estimator.inputs_per_draw
        pairs = np.zeros(flips.shape)
        if others:
            stand_for = flips[:, 0] * cells.weights
            wanted = PAIRS_OF_OTHERS * stand_for / max(stand_for.sum(), 1)
            wanted = np.minimum(wanted, flips[:, 0] * inputs)
            wanted *= _affordable(seconds / 4, wanted * cost)
            pairs[:, 0] = np.ceil(wanted) if np.ceil(wanted) @ cost < seconds else wanted
        with_follow_ups = flips[:, 1] + follow_up * cells.where(IS_CLEARED & IS_SAMPLED)
        pairs[:, 1] = flips[:, 1] * rates * _affordable(seconds, rates * with_follow_ups * cost)
        return cls(cells, flips, pairs)

    def shards(
        self,
        ledger: Ledger,
        planner: Planner,
        tensors: Collection[str],
        seed: int,
        round: int,
        inputs: int,
    ) -> Iterator[ScanShard]:
        for number, (name, own) in enumerate(self.cells.of_tensor.items()):
            stream, flips = Stream(seed, PAIRS_KEY, round, number), self.flips[own].reshape(-1)
            counts = (self.pairs[own].reshape(-1) + stream.uniform(len(flips))).astype(np.int64)
            groups = np.arange(len(flips)).repeat(counts)
            estimator = planner.estimator_for(name) if name in tensors and len(groups) else None
            if estimator is None:
                continue
            ranks = (stream.uniform(len(groups)) * flips[groups]).astype(np.int64)
            addresses, positions = _flips_at(ledger, name, len(flips) // 2, groups, ranks)
            order = np.argsort(addresses, kind="stable")
            yield ScanShard(
                "pairs",
                name,
                addresses[order],
                positions[order],
                len(groups) * (estimator.seconds_per_draw + SECONDS_AROUND_A_PAIR),
                inputs=(stream.uniform(len(groups)) * inputs).astype(np.int64),
                cleared=groups[order] % 2 == 1,
                number=round,
            )


def _affordable(seconds: float, cost: Values) -> float:
    return min(1.0, seconds / max(float(cost.sum()), 1e-300))


def _flips_at(ledger: Ledger, tensor: str, bits: int, groups: Index, ranks: Index) -> Index:
    """Addresses and positions. A group is `2 * bit + kind`, and a rank counts through its flips."""
    found, ranks = np.zeros((2, len(groups)), np.int64), ranks.copy()
    for sheet in ledger.sheets(tensor):
        addresses, kinds = as_array(sheet.shard.addresses), KIND[sheet.codes]
        own = np.where(kinds < 2, addresses % bits * 2 + kinds, 2 * bits).astype(np.uint8)
        sizes = np.bincount(own, minlength=2 * bits)
        is_here = (ranks >= 0) & (ranks < sizes[groups])
        starts = sizes.cumsum() - sizes
        rows = np.argsort(own, kind="stable")[starts[groups[is_here]] + ranks[is_here]]
        found[:, is_here] = addresses[rows], as_array(sheet.shard.positions)[rows]
        ranks -= sizes[groups]
    return found
