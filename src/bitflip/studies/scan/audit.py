"""A fast scan's check on its own verdicts, and what it does about the misses that it finds."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from bitflip.engine.baseline import Baseline
from bitflip.engine.outcomes import Stratum
from bitflip.engine.path import Estimator
from bitflip.engine.rules import NAMES, Rule
from bitflip.studies.scan import bound, strata, verdicts
from bitflip.studies.scan.cells import Cells
from bitflip.studies.scan.ledger import Ledger
from bitflip.studies.scan.pair_sample import PairSample
from bitflip.studies.scan.plan import Planner, ScanShard, split
from bitflip.studies.scan.request import ScanRequest
from bitflip.studies.scan.sampling import Sampler
from bitflip.studies.scan.shares import OutcomeCounts
from bitflip.studies.scan.summary import Audit, AuditedStratum, Tightening

LOOSE_BOUND = 0.02
SHARE_FOR_FALSE_ALARMS = 0.015
SHORTEST_SCAN = 5.4
"""A shorter one gets as long an audit. No clock has a say, so that a scan is the same every time:
the seconds are as the paths reckon them."""
FEWEST_CRITICAL, MOST_CRITICAL = 3, 50
MOST_ROUNDS = 5


class Miss(NamedTuple):
    """A critical flip that `rule` had cleared. It stands for `like_it` bits, itself included."""

    tensor: str
    rule: Rule
    weight: float
    exposures: int = 0
    like_it: float = 0.0


class Auditor:
    """Call `run` once the flips are in, and again if more are scanned after that."""

    def __init__(
        self, request: ScanRequest, baseline: Baseline, planner: Planner, ledger: Ledger
    ) -> None:
        self.outcomes: OutcomeCounts | None = None
        self.tightenings: list[Tightening] = []
        self._request = request
        self._inputs = baseline.clean.inputs or 0
        self._planner = planner
        self._ledger = ledger
        self._strata: list[AuditedStratum] = []
        self._totals: Counter[str] = Counter()
        self._likely_missed = self._most_missed = 0.0
        self._seconds_asked_for = 0.0

    def run(self, sampler: Sampler | None) -> Audit | None:
        """None if no verdict is an estimate."""

        def cells() -> Cells:
            tensors = [self._planner.storage[name] for name in self._planner.rules]
            return Cells(tensors, self._ledger.counts, sampler)

        if not (now := cells()).where(~verdicts.WAS_ALWAYS_EXACT).any():
            return None
        seconds, self.outcomes = self._seconds_of_the_scan(), None
        if not self._strata:
            self._rescan(self._check_strata(now, seconds), now)
        scope: Collection[str] | None = None
        for round in range(1, MOST_ROUNDS + 1):
            misses = self._check_pairs(now := cells(), scope, seconds)
            if not misses or round == MOST_ROUNDS:
                break
            before = _critical_in(cells())
            scope = self._rescan(misses, now)
            after = _critical_in(cells())
            self._likely_missed = max(self._likely_missed - (after - before), 0)
            # The bound still holds, since a rescan only looks again at flips that were cleared.
            if self._most_missed > LOOSE_BOUND * (self._most_missed + after):
                scope = None
        critical = _critical_in(cells())
        likely, most = min(self._likely_missed, self._most_missed), self._most_missed
        return Audit(
            strata=self._strata,
            missed_share=likely / max(likely + critical, 1),
            missed_share_bound=most / max(most + critical, 1),
            large_step_bound=most / max(most + critical, 1),
            missed_flips=likely,
            missed_flips_bound=most,
            **{name: self._totals[name] for name in ("pairs", "followed_up", "misses_found")},
        )

    def _seconds_of_the_scan(self) -> float:
        """Of the inputs that it has run, and of those that its worst flips will."""
        seconds = 0.0
        for sheet in self._ledger.sheets():
            if estimator := self._planner.estimator_for(sheet.shard.tensor):
                seconds += max(sheet.shard.seconds, sheet.pairs_run * estimator.seconds_per_pair)
        worst = self._ledger.worst(exact=False)
        estimators = filter(None, (self._planner.estimator_for(row["tensor"]) for row in worst))
        return seconds + self._inputs * sum(path.seconds_per_pair for path in estimators)

    def _check_strata(self, cells: Cells, seconds: float) -> list[Miss]:
        ledger, seed, asked = self._ledger, self._request.seed, self._request.audit
        wanted = dict.fromkeys(strata.NAMES, asked or 1)
        if asked is None:
            critical = Stratum.SAMPLED_CRITICAL
            most = strata.shards_from(ledger, self._planner, {critical: MOST_CRITICAL}, seed)
            share = SHARE_FOR_FALSE_ALARMS * seconds / max(sum(s.seconds for s in most), 1e-9)
            wanted[critical] = max(FEWEST_CRITICAL, int(MOST_CRITICAL * min(share, 1)))
        shards = split(strata.shards_from(ledger, self._planner, wanted, seed))
        self._seconds_asked_for = sum(shard.seconds for shard in shards) if asked else 0.0
        results = list(zip(shards, ledger.complete(shards, "Auditing"), strict=True))
        audited, wrong = Counter[int](), Counter[int]()
        for _, notes in results:
            before, after = notes["before"], verdicts.unpacked(notes["verdicts"])
            is_wrong = verdicts.IS_CRITICAL[before] != verdicts.IS_CRITICAL[after]
            audited.update(verdicts.STRATUM[before].tolist())
            wrong.update(verdicts.STRATUM[before[is_wrong]].tolist())
        sizes = np.bincount(verdicts.STRATUM, cells.counts.sum(0)).astype(np.int64)
        self._strata = [
            AuditedStratum(name=name, flips=sizes[at], audited=audited[at], wrong=wrong[at])
            for at, name in strata.NAMES.items()
            if sizes[at]
        ]
        return self._misses_in(results, cells)

    def _check_pairs(
        self, cells: Cells, scope: Collection[str] | None, seconds: float
    ) -> list[Miss]:
        """Of some tensors, or of all. Only a round over all of them gives a new bound."""
        planner, ledger, totals = self._planner, self._ledger, self._totals
        path = next(filter(None, map(planner.estimator_for, planner.rules)))
        least_lost = path.exposure(path.least_lost)
        doubt, is_first = bound.doubt_in(totals["whole rounds"]), self.outcomes is None
        wanted = path.wanted_bound * _critical_in(cells)
        rates = bound.pairs_per_flip(wanted, cells.weights, least_lost, doubt)
        # A sample has too few critical flips for a tight bound, however long its audit.
        share = (Estimator if cells.tail else path).share_for_the_audit
        budget = max(share * max(seconds, SHORTEST_SCAN), self._seconds_asked_for)
        budget *= math.log(doubt, bound.FIRST_DOUBT)
        sample = PairSample.planned(cells, planner, rates, budget, self._inputs, others=is_first)
        tensors, seed, round = scope or planner.rules, self._request.seed, totals["rounds"]
        shards = split(sample.shards(ledger, planner, tensors, seed, round, self._inputs))
        results = list(zip(shards, ledger.complete(shards, "Auditing"), strict=True))

        totals["rounds"] += 1
        totals["whole rounds"] += scope is None
        totals["pairs"] += sum(len(shard.positions) for shard in shards)
        totals["followed_up"] += sum(notes["followed_up"] for _, notes in results)
        if is_first:  # Later rounds come about only through misses, and so would be biased.
            self.outcomes = OutcomeCounts(cells, sample)
            for shard, notes in results:
                self.outcomes.add(shard, notes["counts"])

        cleared = sample.flips[:, 1]
        rates = sample.pairs[:, 1] / np.maximum(cleared, 1)
        misses = self._misses_in(results, cells, rates)
        if scope is None:
            exposures, some = sum(miss.exposures for miss in misses), cleared > 0
            most = bound.most_missed(exposures, rates[some], cells.weights[some], least_lost, doubt)
            most = most if cells.tail else math.floor(most)
            self._most_missed = min(most, float(cleared @ cells.weights))
            self._likely_missed = sum(miss.like_it for miss in misses)
        found = sum(miss.weight for miss in misses)
        self._most_missed = max(self._most_missed - found, 0)
        self._likely_missed = max(self._likely_missed - found, 0)
        return misses

    def _misses_in(
        self,
        results: Iterable[tuple[ScanShard, dict[str, Any]]],
        cells: Cells,
        rates: np.ndarray | None = None,
    ) -> list[Miss]:
        misses = []
        for shard, notes in results:
            before, after = notes["before"], verdicts.unpacked(notes["verdicts"])
            missed = np.flatnonzero(verdicts.IS_CLEARED[before] & verdicts.IS_CRITICAL[after])
            if not len(missed):
                continue
            rows = self._ledger.runner.rows_of(shard).take(missed).to_pylist()
            for at, row in zip(missed.tolist(), rows, strict=True):
                cell = cells.of_tensor[shard.tensor].start + row["bit"]
                miss = Miss(shard.tensor, Rule(verdicts.RULE[before[at]]), cells.weights[cell])
                if rates is not None:
                    times, path = notes["exposures"][at], self._planner.estimator_for(shard.tensor)
                    assert path
                    lost = path.share_lost(row["score"], row["changed"] or 0)
                    like_it = times * miss.weight / (rates[cell] * path.exposure(lost))
                    miss = miss._replace(exposures=times, like_it=like_it)
                misses.append(miss)
        self._totals["misses_found"] += len(misses)
        return misses

    def _rescan(self, misses: list[Miss], cells: Cells) -> list[str]:
        """What a rule has cleared in the tensors where it missed, or in all if it missed many."""
        planner, ledger, many = self._planner, self._ledger, LOOSE_BOUND / 2 * _critical_in(cells)
        again: dict[str, Any] = {}
        for rule in sorted({miss.rule for miss in misses}):
            own = [miss for miss in misses if miss.rule is rule]
            is_common = len(own) > 2 and sum(miss.like_it for miss in own) > many
            names = None if is_common else list(dict.fromkeys(miss.tensor for miss in own))
            self.tightenings.append(Tightening(shortcut=NAMES[rule], after="audit", tensors=names))
            for name in names or planner.rules:
                planner.rules[name] = planner.rules[name].stricter(rule).stricter(Rule.TWIN)
            were_cleared = verdicts.IS_CLEARED & np.equal(verdicts.RULE, rule)
            for name in names or ledger.counts:
                again[name] = again.get(name, False) | were_cleared
        flips = {name: ledger.flips_where(name, is_wanted) for name, is_wanted in again.items()}
        wholes = (planner.whole("rescan", name, *own) for name, own in flips.items() if len(own[0]))
        ledger.complete(split(wholes), "Scanning again, more strictly")
        return list(again)


def _critical_in(cells: Cells) -> float:
    return float(cells.where(verdicts.IS_CRITICAL) @ cells.weights)
