"""The gauge of any score that has a record for each input."""

import math

import numpy as np
import torch

from bitflip.backends.stored import Values
from bitflip.engine.fast.gauge import FAR_OFF, Gauge, Mask
from bitflip.engine.fast.scores.moves import Moves, are_wide, random_signs
from bitflip.engine.fast.scores.settle import ScoreTest
from bitflip.engine.graph.replays import PairRunner
from bitflip.engine.outcomes import Changes, Outcomes
from bitflip.engine.pairs import OUTPUT_VALUES_AT_ONCE, grids
from bitflip.engine.path import PairResults
from bitflip.engine.rules import Rule, Rules
from bitflip.faults.flips import Index
from bitflip.faults.streams import Stream

COUNTS_ALONE = Rules(frozenset({Rule.PROBE, Rule.COLLAPSE}), caution=5)
ROWS_OF_A_TRIAL = 8
SHARE_FOLLOWED_UP, SHARE_IF_UNBOUNDED = 0.1, 0.4


class ScoreGauge(Gauge):
    """An answer is lost if its output makes more than the safe move, or its class changes.

    Where the score has no bounds, a critical flip need not lose more than one.
    """

    rounds_of_a_try = 2

    def __init__(self, moves: Moves) -> None:
        self._moves, count = moves, len(moves.inputs)
        self.order, self.calibration = moves.rows_of(moves.inputs), moves.calibration
        self.safe, self.rows_per_input = moves.safe, moves.rows_per_input
        self.least_lost = max(moves.tolerated_share * moves.is_bounded, 1 / count)
        self.follow_up_cost = (
            SHARE_FOLLOWED_UP if moves.is_bounded else SHARE_IF_UNBOUNDED
        ) * count

    def objective(self, row: int, output: torch.Tensor) -> torch.Tensor:
        """A random projection gives the root mean square. A move may gather in fewer values."""
        width = self._moves.width
        signs = random_signs(row, (width,))
        gathering = max(1.0, math.sqrt(math.sqrt(width)) / 2)
        return output.flatten().float() @ signs.to(output.device) * gathering / math.sqrt(width)

    def may_screen(self, changes: Changes) -> Mask:
        return ~are_wide(changes)

    def expected(self, moves: Values) -> tuple[Values, Values]:
        score = np.full(len(moves), self._moves.baseline.clean.score)
        return score, self._moves.share_changed(moves)

    def settle(
        self, runner: PairRunner, changes: Changes, rules: Rules, most_rounds: int | None
    ) -> tuple[Outcomes, Mask]:
        test = ScoreTest(self._moves, runner, changes, rules, self._moves.inputs)
        test.run(most_rounds)
        return test.outcomes, test.is_open

    def run_pairs(
        self, runner: PairRunner, changes: Changes, flips: Index, inputs: Index
    ) -> PairResults:
        moves, each, found = self._moves, self.rows_per_input, []
        size = max(1, OUTPUT_VALUES_AT_ONCE // (moves.width * each))
        for start in range(0, len(flips), size):
            own, rows = inputs[start:][:size], moves.rows_of(inputs[start:][:size])
            outputs = runner.outputs(changes, flips[start:][:size].repeat(each), rows).cpu()
            records = moves.task.records_of([(torch.from_numpy(rows), outputs)])
            changed = moves.task.changed(records, moves.clean_records(own)).numpy()
            lost = moves.of(outputs, rows).reshape(-1, each).max(1) >= self.safe
            lost |= changed & moves.answers_are_classes
            found.append((changed, ~records["finite"].numpy(), lost))
        return PairResults(*np.hstack(found))

    def share_lost(self, score: float, changed: float) -> float:
        return float(np.fmax(changed, self.least_lost))

    def may_be_critical(self, runner: PairRunner, changes: Changes, stream: Stream) -> Index:
        moves, order = self._moves, np.argsort(stream.raw(len(self._moves.inputs)))
        # Within a range, only NaN lets one input ruin the score, and that takes a wide step.
        is_open = ~(moves.is_bounded | (moves.has_range & ~are_wide(changes)))
        if len(tried := np.flatnonzero(~is_open)):
            test = ScoreTest(moves, runner, changes[tried], COUNTS_ALONE, order)
            test.run(len(test.stops) - 1 if moves.tolerated_share * len(order) > 5 else 0)
            is_critical = moves.baseline.criterion.is_critical(test.outcomes.score)
            is_open[tried] = test.is_open | is_critical
        return np.flatnonzero(is_open)

    def fails_trial(self, rule: Rule, runner: PairRunner, decided: Changes) -> bool:
        """Only the rules that promise a small move are tried. The audit watches the others."""
        if rule in (Rule.COLLAPSE, Rule.MARGIN_DROPS):
            return False
        moves, rows = self._moves, self.order[-1 :: -self.rows_per_input][:ROWS_OF_A_TRIAL].copy()
        parts = grids(runner, decided, np.arange(len(decided)), rows, moves.width)
        mean_moves = (moves.of(part.outputs.cpu(), rows).mean(1) for part in parts)
        return any((own > FAR_OFF * self.safe).any() for own in mean_moves)
