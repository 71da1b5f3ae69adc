"""Early settling: give each flip more inputs only while its verdict is in doubt."""

from collections.abc import Iterator

import numpy as np
import torch

from bitflip.backends.stored import Values
from bitflip.engine.fast.classes.margins import Margins
from bitflip.engine.fast.gauge import (
    FIRST_ROUND,
    LATE,
    PROBES,
    Mask,
    doubt_after,
    first_rounds,
    rounds,
    sized_up,
)
from bitflip.engine.graph.replays import PairRunner
from bitflip.engine.outcomes import Changes, Evidence, Outcomes
from bitflip.engine.pairs import grids
from bitflip.engine.rules import Rule, Rules
from bitflip.faults.flips import Index
from bitflip.statistics import exact_interval

MILD = 6
"""A move is mild if it could cost at most this many times the tolerance, on every input."""
OVERWHELMING = 100
"""A patch this many times a typical channel, or a move this many times a typical margin."""


class SequentialTest:
    """Runs some flips on more and more inputs, and keeps the evidence on each."""

    def __init__(
        self, margins: Margins, runner: PairRunner, changes: Changes, rules: Rules
    ) -> None:
        self._rules = rules
        self._margins = margins
        self._runner = runner
        self._changes = changes
        count = len(changes)
        self._right_among = np.append(0, np.cumsum(margins.is_right[margins.order]))
        self._seen = np.zeros(count, np.int64)
        self._lost, self._gained, self._changed = np.zeros((3, count), np.int64)
        self._nonfinite, self._silent = np.zeros((2, count), np.int64)
        self._rule = np.full(count, Rule.COUNTS, np.int8)
        # The sum and the sum of squares of each margin's drop, as a share of answers at risk.
        self._risk, self._risk_squared = np.zeros((2, count))
        self._largest_spread = np.zeros(count)
        self._probes = np.zeros((count, PROBES), np.int64)
        self._was_probed = np.zeros(count, bool)
        self._overwhelmed = np.zeros(count)
        self.is_open = np.ones(count, bool)
        self._ran_roughly = np.zeros(count, bool)

    def run(self, most_rounds: int | None) -> Outcomes:
        stops, rules = (
            list(rounds(len(self._margins.order), self._runner.fewest_inputs)),
            self._rules,
        )
        if self._runner.can_measure and len(stops) > 2:
            if Rule.COLLAPSE in rules or Rule.PROBE in rules:
                self._size_up()
            if Rule.COLLAPSE in rules:
                self._confirm_collapses()
            if Rule.PROBE in rules:
                self._probe(np.flatnonzero(self.is_open))
        for stop in first_rounds(stops, most_rounds):
            if stop == stops[-1]:  # These rows will be called exact.
                self._start_again(self.is_open & self._ran_roughly)
            for seen in np.unique(self._seen[self.is_open & (self._seen < stop)]):
                self._run_round(self.is_open & (self._seen == seen), stop)
        return self._outcomes()

    def _size_up(self) -> None:
        """Patching the calibration inputs is cheap, and shows how many are hit, and which most."""
        flips, calibration = np.arange(len(self._changes)), self._margins.calibration
        for own, sizes, probes in sized_up(self._runner, self._changes, flips, calibration):
            self._probes[own] = probes
            self._overwhelmed[own] = (sizes > OVERWHELMING).mean(1)

    def _confirm_collapses(self) -> None:
        """If the patch overwhelms most inputs, two of different classes settle the matter."""
        margins = self._margins
        first = margins.order[:2]
        if not margins.is_right[first].all() or len(set(margins.labels[first])) < 2:
            return
        # Even if fewer are hit, and all those are given the commonest label, it must be critical.
        at_least = (self._overwhelmed - 0.25) * (margins.right - np.bincount(margins.labels).max())
        suspects = at_least > margins.allowed
        rough = self._runner.roughly()
        self._ran_roughly = suspects & (rough is not self._runner)
        self._run_round(suspects, 2, rough)
        went_wild = self._largest_spread > OVERWHELMING * np.median(margins.margin)
        self._close(suspects & (self._lost == 2) & went_wild, Rule.COLLAPSE)
        self._run_round(suspects & self.is_open, FIRST_ROUND, rough)

    def _start_again(self, flips: Mask) -> None:
        outcomes = self._lost, self._gained, self._changed, self._nonfinite, self._silent
        for counts in (self._seen, *outcomes):
            counts[flips] = 0

    def _run_round(self, chosen: Mask, stop: int, runner: PairRunner | None = None) -> None:
        flips, margins = np.flatnonzero(chosen), self._margins
        if not len(flips):
            return
        inputs = margins.order[self._seen[flips[0]] : stop]
        was_right = margins.is_right[inputs]
        for own, outputs in self._outputs(runner or self._runner, flips, inputs):
            answers, is_finite = outputs.argmax(2).numpy(), outputs.isfinite().all(2).numpy()
            is_right = answers == margins.labels[inputs]
            changed = answers != margins.answers[inputs]
            self._lost[own] += (was_right & ~is_right).sum(1)
            self._gained[own] += (~was_right & is_right).sum(1)
            self._changed[own] += changed.sum(1)
            self._nonfinite[own] += (~is_finite).sum(1)
            self._silent[own] += (changed & is_finite).sum(1)
            risk = self._watch_logits(own, inputs, outputs) * was_right
            self._risk[own] += risk.sum(1)
            self._risk_squared[own] += (risk**2).sum(1)
        self._seen[flips] = stop
        doubt = doubt_after(stop, len(margins.order), self._rules)
        (low, high), limit = self._loss_bounds(flips, doubt), margins.allowed + 0.5
        self.is_open[flips] = (low < limit) & (limit < high)
        if Rule.MARGIN_DROPS in self._rules:
            are_small = self.is_open[flips] & self._drops_are_small(flips, stop)
            self._close(flips[are_small], Rule.MARGIN_DROPS)

    def _close(self, flips: Index | Mask, rule: Rule) -> None:
        self.is_open[flips], self._rule[flips] = False, rule

    def _probe(self, flips: Index) -> None:
        """Run the inputs that each flip hits hardest. If even they barely move, none does."""
        self._was_probed[flips] = True
        for own, outputs in self._outputs(self._runner, flips, self._probes[flips]):
            self._watch_logits(own, self._probes[own], outputs)
        self._close(flips[self._largest_spread[flips] < self._margins.safe], Rule.PROBE)

    def _outputs(
        self, runner: PairRunner, flips: Index, inputs: Index
    ) -> Iterator[tuple[Index, torch.Tensor]]:
        classes = self._margins.logits.shape[1]
        for part, outputs in grids(runner, self._changes, flips, inputs, classes):
            yield flips[part], outputs.cpu()  # The one wait for a GPU.

    def _watch_logits(self, flips: Index, inputs: Index, outputs: torch.Tensor) -> Values:
        """Notes how far logits moved. Returns the share of answers that each drop would cost."""
        margins = self._margins
        logits = margins.as_logits(outputs)
        moves = logits - margins.logits[torch.from_numpy(inputs)]
        spread = (moves.amax(2) - moves.amin(2)).nan_to_num(torch.inf).amax(1).numpy()
        self._largest_spread[flips] = np.maximum(self._largest_spread[flips], spread)
        return margins.share_below(margins.drops(inputs, logits))

    def _drops_are_small(self, flips: Index, seen: int) -> Mask:
        """Drops tell more than lost answers do, but only the probes rule out a rare collapse."""
        count = self._right_among[seen]
        if count < max(len(self._margins.calibration) // 5, 2):
            return np.zeros(len(flips), bool)
        # One more input, as bad as any could be, keeps a run of lucky ones from looking certain.
        worst = self._margins.share_below(self._largest_spread[flips])
        mean = (self._risk[flips] + worst) / (count + 1)
        squares = (self._risk_squared[flips] + worst**2) / (count + 1)
        error = np.sqrt(np.maximum(squares - mean**2, 0) / count)
        tolerated = self._margins.allowed / self._margins.right
        is_mild = worst < min(MILD * tolerated, 0.9)
        is_mild &= self._was_probed[flips] & (self._lost[flips] <= count * tolerated / 2)
        return np.asarray(is_mild & (mean + 3 * error < tolerated))

    def _groups(self, flips: Index) -> list[tuple[Index, Index, int]]:
        """Of the correct inputs, then of the wrong ones: how many turned, ran, and there are."""
        right, total = self._margins.right, len(self._margins.order)
        ran = self._right_among[self._seen[flips]]
        return [
            (self._lost[flips], ran, right),
            (self._gained[flips], self._seen[flips] - ran, total - right),
        ]

    def _net_loss(self, flips: Index) -> Values:
        lost, gained = (k * total / np.maximum(n, 1) for k, n, total in self._groups(flips))
        return np.asarray(lost - gained)

    def _loss_bounds(self, flips: Index, tail: float) -> tuple[Values, Values]:
        """Bounds on the correct answers lost, net, from each group's own (Newcombe's method)."""
        reaches = []
        for turned, ran, total in self._groups(flips):
            cases, case = np.unique(turned * (total + 1) + ran, return_inverse=True)
            low, high = (b[case] for b in exact_interval(*np.divmod(cases, total + 1), tail))
            share = turned / np.maximum(ran, 1)
            unseen = np.sqrt(total * (total - ran))
            reaches.append(((share - low) * unseen, (high - share) * unseen))
        (fewer_lost, more_lost), (fewer_gained, more_gained) = reaches
        loss = self._net_loss(flips)
        return loss - np.hypot(fewer_lost, more_gained), loss + np.hypot(more_lost, fewer_gained)

    def _outcomes(self) -> Outcomes:
        margins, flips = self._margins, np.arange(len(self._changes))
        total, seen, by_probes = len(margins.order), self._seen, self._rule == Rule.PROBE
        has_collapsed = self._rule == Rule.COLLAPSE
        loss = np.where(seen == total, self._lost - self._gained, self._net_loss(flips))
        # A few inputs that are all lost suggest a fall to chance, and not to zero.
        to_chance = (margins.right - margins.chance * total) * seen / (seen + 0.5)
        loss = np.where(
            seen < min(LATE, total),
            np.minimum(loss, np.maximum(to_chance, margins.allowed + 1)),
            loss,
        )
        changed = self._changed / np.maximum(seen, 1)
        # The hardest-hit inputs are no fair sample, so their movement gives the estimate.
        loss[by_probes], moved = margins.expected(self._largest_spread[by_probes] / 4)
        changed[by_probes] = moved / total
        overwhelmed = self._overwhelmed[has_collapsed]
        loss[has_collapsed] = overwhelmed * (margins.right - margins.chance * total)
        changed[has_collapsed] = overwhelmed * (1 - margins.chance)

        outcomes = Outcomes.blank(len(flips))
        outcomes.score[:] = (margins.right - loss) / total
        outcomes.changed[:] = changed
        outcomes.nonfinite[:] = self._nonfinite / np.maximum(seen, 1)
        outcomes.silent[:] = self._silent / np.maximum(seen, 1)
        outcomes.rule[seen < total] = self._rule[seen < total]
        extra = self._was_probed[:, None] & (
            np.argsort(margins.order)[self._probes] >= seen[:, None]
        )
        outcomes.inputs_run[:] = seen + extra.sum(1)
        outcomes.evidence[seen < total] = Evidence.SAMPLED
        least, most = self._loss_bounds(flips, 0.025)
        outcomes.score_low[:] = np.clip((margins.right - most) / total, 0, outcomes.score)
        outcomes.score_high[:] = np.clip((margins.right - least) / total, outcomes.score, 1)
        outcomes.score_low[seen == total] = outcomes.score_high[seen == total] = np.nan
        return outcomes
