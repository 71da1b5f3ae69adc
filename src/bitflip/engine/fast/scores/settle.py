"""Early settling for any score: more inputs only while its distance from the line is in doubt."""

from collections.abc import Iterator

import numpy as np
import torch

from bitflip.backends.stored import Values
from bitflip.engine.fast.differences import Difference
from bitflip.engine.fast.gauge import PROBES, Mask, doubt_after, first_rounds, rounds, sized_up
from bitflip.engine.fast.scores.moves import Moves, are_wide
from bitflip.engine.graph.replays import PairRunner
from bitflip.engine.outcomes import Changes, Evidence, Outcomes
from bitflip.engine.pairs import grids
from bitflip.engine.rules import Rule, Rules
from bitflip.faults.flips import Index
from bitflip.tasks.metrics import Records

BYTES_OF_RECORDS = 2**26
EVEN, FEWEST_TO_BE_EVEN = 4, 8
"""Damage is even if no move is over so many times the mean, on at least so many inputs."""
SHARE_UNSEEN_IF_EVEN = 0.2
"""Of the allowance for harm that the sample has not shown."""
SEEN = 4
"""So many of the calibration rows, on average, show a flip that harms the tolerated share."""
NEARLY_ALL = 0.75
BEYOND_MENDING = 3
"""Times the tolerated harm, from the inputs that ran alone."""


class ScoreTest:
    """Runs some flips on the inputs in `order`, and fills in their `outcomes` as they settle."""

    def __init__(
        self, moves: Moves, runner: PairRunner, changes: Changes, rules: Rules, order: Index
    ) -> None:
        self._moves = moves
        self._runner = runner
        self._changes = changes
        self._rules = rules
        self._order = order
        fewest = runner.fewest_inputs // moves.rows_per_input
        self.stops = list(rounds(len(order), fewest, runner.growth))
        self.outcomes = Outcomes.blank(len(changes))
        self.outcomes.evidence[:] = Evidence.SAMPLED
        self.outcomes.rule[:] = Rule.COUNTS
        self.is_open = np.ones(len(changes), bool)
        self._largest, self._total = np.zeros((2, len(changes)))
        # Until they are sized up, these may ruin any input.
        self._is_wide = are_wide(changes) | runner.are_erratic(changes)

    def run(self, most_rounds: int | None) -> None:
        stops = self.stops
        if self._runner.can_measure and Rule.PROBE in self._rules and len(stops) > 1:
            # Most wide steps are ruin at once, and sizing them up would cost more than seeing it.
            self._run_in_groups(np.flatnonzero(self._is_wide), stops[:1])
            self._total[:] = 0
            self._probe_all()
        self._run_in_groups(np.flatnonzero(self.is_open), first_rounds(stops, most_rounds))

    def _run_in_groups(self, flips: Index, stops: list[int]) -> None:
        each = sum(column.nbytes for column in self._moves.records.values())
        for start in range(0, len(flips), size := max(1, BYTES_OF_RECORDS // each)):
            self._run_rounds(flips[start : start + size], stops)

    def _probe_all(self) -> None:
        """A wide step can ruin a rare input, so it is sized up on all where that could matter."""
        moves, flips = self._moves, np.flatnonzero(self.is_open)
        wide, rows = flips[self._is_wide[flips]], np.arange(len(moves.task))
        self._probe(np.setdiff1d(flips, wide), moves.calibration)
        if moves.is_bounded and moves.rows_per_input > 1:
            self._largest[:] = 0  # One row's move is lost in its input's mean.
            return  # Sizing up every row would cost as much as the rounds do.
        is_enough = moves.is_bounded and moves.tolerated_share * len(moves.calibration) > SEEN
        self._probe(wide, moves.calibration if is_enough else rows)
        self._is_wide[:] = False

    def _probe(self, flips: Index, rows: Index) -> None:
        moves, outcomes = self._moves, self.outcomes
        for own, _, probes in sized_up(self._runner, self._changes, flips, rows):
            for part, outputs in grids(self._runner, self._changes, own, probes, moves.width):
                moved = moves.of(outputs.cpu(), probes[part]).max(1)
                self._largest[own[part]] = np.maximum(self._largest[own[part]], moved)
        cleared = flips[self._largest[flips] < moves.safe]
        self.is_open[cleared], outcomes.rule[cleared] = False, Rule.PROBE
        outcomes.score[cleared] = moves.baseline.clean.score
        outcomes.changed[cleared] = moves.share_changed(self._largest[cleared] / PROBES)
        outcomes.silent[cleared], outcomes.nonfinite[cleared] = outcomes.changed[cleared], 0
        outcomes.score_low[cleared] = outcomes.score_high[cleared] = np.nan
        outcomes.inputs_run[cleared] = PROBES

    def _run_rounds(self, flips: Index, stops: list[int]) -> None:
        """`records` have a row for each flip that is open, and a column for each input so far."""
        records: Records = {}
        counts = np.zeros((3, len(flips)))
        for start, stop in zip([0, *stops], stops, strict=False):
            parts, found = zip(*self._records(flips, self._order[start:stop]), strict=True)
            new = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            records = {n: torch.cat([records[n], c], 1) if start else c for n, c in new.items()}
            counts = counts + np.hstack(found)
            outcomes = self.outcomes
            outcomes.changed[flips], outcomes.nonfinite[flips], outcomes.silent[flips] = (
                counts / stop
            )
            outcomes.inputs_run[flips] = stop
            (self._finish if stop == len(self._order) else self._judge)(flips, records, stop)
            if not (is_open := self.is_open[flips]).any():
                return
            flips, counts = flips[is_open], counts[:, is_open]
            records = {name: column[torch.from_numpy(is_open)] for name, column in records.items()}

    def _records(self, flips: Index, inputs: Index) -> Iterator[tuple[Records, Values]]:
        """Some flips at a time, with how many answers changed, are not finite, and are silent."""
        moves, rows = self._moves, self._moves.rows_of(inputs)
        for part, outputs in grids(self._runner, self._changes, flips, rows, moves.width):
            own, outputs = flips[part], outputs.cpu()
            moved = moves.of(outputs, rows).reshape(len(own), len(inputs), -1).mean(2)
            self._largest[own] = np.maximum(self._largest[own], moved.max(1))
            self._total[own] += moved.sum(1)
            batch = torch.from_numpy(np.tile(rows, len(own))), outputs.flatten(0, 1)
            records = moves.task.records_of([batch])
            changed = moves.task.changed(records, moves.clean_records(np.tile(inputs, len(own))))
            marks = torch.stack([changed, ~records["finite"], changed & records["finite"]])
            by_flip = {name: c.unflatten(0, (len(own), -1)) for name, c in records.items()}
            yield by_flip, marks.view(3, len(own), -1).sum(2).numpy()

    def _finish(self, flips: Index, records: Records, _: int) -> None:
        outcomes, score = self.outcomes, self._moves.task.metric.score
        as_given = torch.from_numpy(np.argsort(self._order))
        for row, flip in enumerate(flips):
            outcomes.score[flip] = score({name: c[row][as_given] for name, c in records.items()})
        outcomes.score_low[flips] = outcomes.score_high[flips] = np.nan
        outcomes.evidence[flips], outcomes.rule[flips] = Evidence.EXACT, Rule.EVERY_INPUT
        self.is_open[flips] = False

    @np.errstate(all="ignore")
    def _judge(self, flips: Index, records: Records, seen: int) -> None:
        moves, outcomes, rules = self._moves, self.outcomes, self._rules
        differences, is_critical = moves.differences, moves.baseline.criterion.is_critical
        found = differences.of_each(self._order[:seen], records)
        doubt = doubt_after(seen, len(self._order), rules)
        worst, _ = differences.bounds(found, doubt, np.fmax(self._severity(flips), 1))
        _, best = differences.bounds(found, doubt)
        may_clear = ~self._is_wide[flips] | moves.is_bounded
        is_known = ~np.isnan(found.value + found.variance)
        verdicts = {Rule.COUNTS: is_known & is_critical(best) & ~np.isnan(best)}
        verdicts[Rule.COUNTS] |= is_known & may_clear & ~is_critical(worst)
        if Rule.COLLAPSE in rules:
            verdicts[Rule.COLLAPSE] = self._have_collapsed(flips, found, doubt)
        if Rule.MARGIN_DROPS in rules and seen >= FEWEST_TO_BE_EVEN:
            is_even = self._largest[flips] <= EVEN * self._total[flips] / seen
            worst, best = differences.bounds(found, doubt, self._severity_if_even(flips))
            is_clear = may_clear & ~is_critical(worst)
            is_lost = is_critical(best) & ~np.isnan(best) & (found.variance > 0)
            verdicts[Rule.MARGIN_DROPS] = is_known & is_even & (is_clear | is_lost)
        for rule, are_settled in reversed(verdicts.items()):
            self.is_open[flips[are_settled]], outcomes.rule[flips[are_settled]] = False, rule
        self._estimate(flips, found)

    def _have_collapsed(self, flips: Index, found: Difference, doubt: float) -> Mask:
        """Nearly every answer has changed, or the inputs that ran are ruin enough alone."""
        differences = self._moves.differences
        is_critical = self._moves.baseline.criterion.is_critical
        _, best = differences.bounds(found, doubt, differences.severity_of(found))
        collapsed = is_critical(best) & ~np.isnan(best)
        collapsed &= self.outcomes.changed[flips] >= NEARLY_ALL
        if differences.has_terms:
            alone = found.value * found.units / len(self._order) / BEYOND_MENDING
            scores = map(differences.score_after, (alone, found.value))
            collapsed |= np.logical_and(*map(is_critical, scores))
        return np.asarray(collapsed)

    def _severity_if_even(self, flips: Index) -> Values:
        """A flip that moves all inputs alike is unlikely to ruin any single one."""
        moves, severity = self._moves, np.fmin(self._severity(flips), SHARE_UNSEEN_IF_EVEN)
        modest = np.sqrt(self._largest[flips] / (2 * moves.safe)) * moves.tolerated_share
        return np.where(self._is_wide[flips], severity, np.fmin(severity, modest))

    def _severity(self, flips: Index) -> Values:
        """The harm that an unseen input may do, as a share of the metric's leverage."""
        moves = self._moves
        times = self._largest[flips] / (2 * moves.safe)
        share = np.maximum(times, times**2) * moves.tolerated_share
        is_limited = moves.has_range & (np.isfinite(share) | moves.is_bounded)
        return np.where(is_limited, share.clip(max=1), share)

    def _estimate(self, flips: Index, found: Difference) -> None:
        differences, limits = self._moves.differences, self._moves.task.metric.range
        outcomes, bounds = self.outcomes, np.clip(differences.bounds(found, 0.025), *limits)
        outcomes.score[flips] = score = np.clip(differences.score_after(found.value), *limits)
        outcomes.score_low[flips] = np.fmin(np.fmin(*bounds), score)
        outcomes.score_high[flips] = np.fmax(np.fmax(*bounds), score)
