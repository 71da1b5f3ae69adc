"""What the fast method must know of a score: how far outputs may move, and how a flip settles."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from bitflip.backends.stored import Values
from bitflip.engine.graph.replays import PairRunner
from bitflip.engine.outcomes import Changes, Outcomes
from bitflip.engine.pairs import OUTPUT_VALUES_AT_ONCE
from bitflip.engine.path import PairResults
from bitflip.engine.rules import Rule, Rules
from bitflip.faults.flips import Index
from bitflip.faults.streams import Stream

Mask = NDArray[np.bool_]

FIRST_ROUND, PROBES = 4, 2
EARLY_DOUBT, LATE_DOUBT, LATE = 0.005, 0.025, 50
"""The chance, in a round, that a flip at the threshold is settled on a given side of it. Few flips
reach the late rounds, and those cost the most."""
ALL_BUT_THE_LAST = 10**6
"""As a number of rounds."""
SHARE_LEFT, FEWEST_LEFT = 0.04, 12
"""Of the inputs, for that last round."""
NEAR_THE_END = 1.2
FAR_OFF = 2
"""Times the safe move. The gradients have promised a quarter of it."""


class Gauge(ABC):
    """An input of the task can be several rows of the model's, as a clip has several windows.

    Attributes:
        order: All rows, so that every prefix is a fair sample.
        calibration: Some early rows, which size up each flip.
        safe: No flip is critical that moves each output by less.
        least_lost: The least share of the inputs that `run_pairs` calls lost to a critical flip.
        follow_up_cost: In pairs, on average, for a flip that was cleared on some of the inputs.
    """

    order: Index
    calibration: Index
    safe: float
    least_lost: float
    follow_up_cost: float
    rounds_of_a_try: int
    rows_per_input = 1

    def may_screen(self, changes: Changes) -> Mask:
        """Which flips it is safe to clear on the calibration rows alone."""
        return np.ones(len(changes), bool)

    @abstractmethod
    def objective(self, row: int, output: torch.Tensor) -> torch.Tensor:
        """A number whose gradient is as large as the move that a weight causes."""

    @abstractmethod
    def expected(self, moves: Values) -> tuple[Values, Values]:
        """The score, and the share of answers changed, if outputs move at random by so much."""

    @abstractmethod
    def settle(
        self, runner: PairRunner, changes: Changes, rules: Rules, most_rounds: int | None
    ) -> tuple[Outcomes, Mask]:
        """The outcomes, and which are still open. With `most_rounds`, the last one never runs."""

    @abstractmethod
    def run_pairs(
        self, runner: PairRunner, changes: Changes, flips: Index, inputs: Index
    ) -> PairResults: ...

    @abstractmethod
    def share_lost(self, score: float, changed: float) -> float:
        """About how many of a critical flip's pairs `run_pairs` calls lost."""

    @abstractmethod
    def may_be_critical(self, runner: PairRunner, changes: Changes, stream: Stream) -> Index:
        """Those that fresh random inputs cannot clear. It rests on no rule that can be off."""

    @abstractmethod
    def fails_trial(self, rule: Rule, runner: PairRunner, decided: Changes) -> bool:
        """Whether any flip that the rule has decided looks otherwise on a fair sample of inputs."""


def rounds(inputs: int, fewest: int, growth: int = 1) -> Iterator[int]:
    """How many inputs have run at the end of each round. A runner may want the `fewest` a call."""
    count = min(max(fewest // 2, FIRST_ROUND), 2 * FIRST_ROUND)
    while count * NEAR_THE_END < inputs:
        yield count
        count = max(
            count * 2 if count < 16 else count * 3 // 2,
            count + min(2 * fewest, LATE),
            count * growth,
        )
    yield inputs


def first_rounds(stops: list[int], most_rounds: int | None) -> list[int]:
    """Who may not finish passes the open flips on, at a high price, and so creeps up on the end."""
    if most_rounds is None:
        return stops
    *early, inputs = stops
    while early and (left := inputs - early[-1]) > max(SHARE_LEFT * inputs, FEWEST_LEFT):
        early.append(inputs - left // 2)
    return early[:most_rounds]


def doubt_after(seen: int, inputs: int, rules: Rules) -> float:
    """The last few inputs are what the order had left over, and so are no fair sample."""
    return (LATE_DOUBT if LATE <= seen < inputs / NEAR_THE_END else EARLY_DOUBT) / rules.caution


def sized_up(
    runner: PairRunner, changes: Changes, flips: Index, rows: Index
) -> Iterator[tuple[Index, Values, Index]]:
    """Some flips at a time: the size of each one's patch on each row, and the rows hit hardest."""
    size = max(1, OUTPUT_VALUES_AT_ONCE // (8 * len(rows)))
    for start in range(0, len(flips), size):
        own = flips[start : start + size]
        sizes = runner.sizes(changes, own.repeat(len(rows)), np.tile(rows, len(own)))
        ranked = np.argsort(-sizes.reshape(len(own), -1), axis=1, kind="stable")
        yield own, sizes.reshape(len(own), -1), rows[ranked[:, np.arange(PROBES) % len(rows)]]


def golden_order(count: int) -> Index:
    """The numbers below `count`, so that every prefix is spread evenly over them."""
    return np.argsort(np.argsort((0.5 + np.arange(count) * (5**0.5 - 1) / 2) % 1))
