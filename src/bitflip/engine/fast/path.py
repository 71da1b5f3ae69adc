"""The fast method: screen the flips, and settle on real runs those that the screen cannot clear."""

import copy
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch

from bitflip.backends.stored import Values
from bitflip.engine.fast.gauge import Gauge, Mask
from bitflip.engine.graph.replays import PairRunner
from bitflip.engine.outcomes import Changes, Evidence, Outcomes, Stratum
from bitflip.engine.path import Estimator, PairResults, Path
from bitflip.engine.rules import Rule, Rules
from bitflip.faults.flips import Index
from bitflip.faults.streams import Stream
from bitflip.tasks.base import Evaluation

SAFETY = 4
"""The screen clears a flip only if so many times its estimated move is still safe."""
SMALL, LARGE, HUGE = 0.003, 0.1, 10
"""Sizes of a patch against its layer's output: one that needs no gradient to be cleared, one of
which a gradient says nothing, and one that swamps the layer."""
INPUTS_TO_SETTLE = 14
CANDIDATES_PER_TRY = 4


class _Screen(NamedTuple):
    """For each flip: how far it should move an output, the size of its patch, and an alarm that is
    1 or more, or NaN, where it needs a real run."""

    move: Values
    size: Values
    alarm: Values


class FastPath(Estimator):
    def __init__(
        self, exact: Path, runner: PairRunner, gauge: Gauge, sensitivity: torch.Tensor | None
    ) -> None:
        super().__init__(exact.baseline, exact.reason)
        self.name = exact.name
        self.gauge = gauge
        inputs = runner.inputs_per_lone_pair
        self.least_lost, self.follow_up_cost = gauge.least_lost, gauge.follow_up_cost / inputs
        self._seconds_per_input = runner.seconds_per_pair * gauge.rows_per_input
        self.seconds_per_draw = inputs * self._seconds_per_input + runner.seconds_per_call
        self.seconds_per_pair = self.seconds_per_draw / inputs
        self._exact = exact
        self.runner = runner
        self._sensitivity = sensitivity
        self.rules = Rules()
        self._shared: dict[str, torch.Tensor] = {}  # With its copies under other rules.

    def estimator(self, rules: Rules) -> Self:
        path = copy.copy(self)
        path.rules = rules
        return path

    def evaluations(self, changes: Changes) -> Iterator[Evaluation]:
        return self._exact.evaluations(changes)

    def seconds_per_flip(self, sample: Changes) -> float:
        runner, is_probed = self.runner, self.runner.can_measure and Rule.PROBE in self.rules
        inputs = INPUTS_TO_SETTLE if is_probed else len(self.gauge.calibration)
        settling = inputs * self._seconds_per_input + 5 * runner.seconds_per_call + 2e-5
        return 5e-7 + settling * self._unclear_in(sample) / len(sample)

    def share_unclear(self, sample: Changes) -> float:
        return self._unclear_in(sample) / len(sample)

    def evaluate(self, changes: Changes) -> Outcomes:
        return self.estimate(changes, None)[0]

    def estimate(self, changes: Changes, most_rounds: int | None) -> tuple[Outcomes, Mask]:
        """The outcomes, and which of them are still open after so many rounds."""
        move, size, alarm = self._screen(changes, self.rules)
        outcomes = Outcomes.blank(len(changes))
        outcomes.score[:], outcomes.changed[:] = self.gauge.expected(np.nan_to_num(move))
        outcomes.nonfinite[:] = 0
        outcomes.evidence[:] = Evidence.SCREENED
        outcomes.stratum[:] = Stratum.SCREENED_TINY + np.digitize(alarm, [0.01, 0.3])
        outcomes.rule[:] = self.rules.screen

        unclear = np.flatnonzero(~(alarm < 1))
        huge = ~(size[unclear] < HUGE)
        is_open = np.zeros(len(changes), bool)
        settled, is_open[unclear] = self.gauge.settle(
            self.runner, changes[unclear], self.rules, most_rounds
        )
        is_sampled = settled.evidence == Evidence.SAMPLED
        critical = self.baseline.criterion.is_critical(settled.score)
        stratum = np.where(critical, Stratum.SAMPLED_CRITICAL, Stratum.SAMPLED_LARGE + huge)
        settled.stratum[is_sampled] = stratum[is_sampled]
        outcomes[unclear] = settled
        return outcomes, is_open

    def run_pairs(self, changes: Changes, flips: Index, inputs: Index) -> PairResults:
        return self.gauge.run_pairs(self.runner, changes, flips, inputs)

    def share_lost(self, score: float, changed: float) -> float:
        return self.gauge.share_lost(score, changed)

    def may_be_critical(self, changes: Changes, stream: Stream) -> Index:
        return self.gauge.may_be_critical(self.runner, changes, stream)

    def worth_a_try(self, sample: Changes, tries: int) -> Index:
        """Some that the screen barely clears, and some that it does not."""
        alarm = self._screen(sample, self.rules).alarm
        unclear = np.flatnonzero(~(alarm < 1))[: CANDIDATES_PER_TRY * tries]
        return np.append(_boldest(alarm, tries), unclear)

    def failing_rules(self, sample: Changes, tries: int) -> list[Rule]:
        """The screens get the flips nearest to their limit. The sample must be in random order."""
        gauge, rules, failed = self.gauge, self.rules, list[Rule]()

        def fails(rule: Rule, decided: Changes) -> bool:
            return len(decided) > 0 and gauge.fails_trial(rule, self.runner, decided)

        while True:
            alarm, screen = self._screen(sample, rules).alarm, rules.screen
            if not fails(screen, sample[_boldest(alarm, tries)]):
                break
            rules, failed = rules.stricter(screen), [*failed, screen]
        unclear = sample[np.flatnonzero(~(alarm < 1))[: CANDIDATES_PER_TRY * tries]]
        decided = gauge.settle(self.runner, unclear, rules, gauge.rounds_of_a_try)[0].rule
        for rule in Rule.PROBE, Rule.COLLAPSE, Rule.MARGIN_DROPS:
            if fails(rule, unclear[np.flatnonzero(decided == rule)[:tries]]):
                failed.append(rule)
        return failed

    def _unclear_in(self, sample: Changes) -> int:
        return int(np.count_nonzero(~(self._screen(sample, self.rules).alarm < 1))) + 1

    def _screen(self, changes: Changes, rules: Rules) -> _Screen:
        def each(values: torch.Tensor) -> Values:
            values = torch.atleast_1d(values)
            place = tuple(map(torch.from_numpy, np.unravel_index(changes.index, values.shape)))
            return np.asarray(values[place].cpu().numpy())

        with np.errstate(all="ignore"):
            step = abs(changes.new_value - changes.old_value)
            if changes.tensor.is_qparam or not changes.tensor.weight.tensor.is_floating_point():
                size = step / abs(changes.old_value)
            else:
                size = step * each(self._reach(changes.tensor.weight.tensor))
            move = np.full(len(changes), np.nan)
            if self._sensitivity is None or rules.screen not in rules:
                return _Screen(move, size, move)
            size[~self.gauge.may_screen(changes)] = np.inf
            if rules.screen is Rule.STEP_SCREEN:
                return _Screen(np.zeros(len(changes)), size, size / SMALL)
            move = step * each(self._sensitivity)
            return _Screen(move, size, np.maximum(SAFETY * move / self.gauge.safe, size / LARGE))

    def _reach(self, weight: torch.Tensor) -> torch.Tensor:
        """For each weight: the size of its patch for a step of 1."""
        if "reach" not in self._shared:
            reach = self.runner.reach(self.gauge.calibration)
            # A weight among equals moves its layer by step / norm. Allow for unequal ones.
            reach = SAFETY / weight.detach().float().norm() if reach is None else reach
            self._shared["reach"] = reach.expand(weight.shape)
        return self._shared["reach"]


def _boldest(alarm: Values, count: int) -> Index:
    cleared = np.flatnonzero(alarm < 1)
    return np.sort(cleared[np.argsort(-alarm[cleared], kind="stable")[:count]])
