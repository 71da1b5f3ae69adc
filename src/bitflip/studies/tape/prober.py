"""Following a search along one tape: evaluate the prefixes that it asks for, up to a verdict."""

from typing import Any

import numpy as np

from bitflip.backends.storage import damaged
from bitflip.engine.cursor import TapeCursor
from bitflip.engine.evaluator import Evaluator
from bitflip.engine.outcomes import Changes
from bitflip.studies.tape.search import Probe, Search
from bitflip.studies.tape.summary import Fate
from bitflip.tasks.base import Evaluation


class Prober:
    """It goes on from `earlier` probes, which the search already has, and collects the `new`."""

    def __init__(
        self, evaluator: Evaluator, cursor: TapeCursor, search: Search, earlier: int
    ) -> None:
        self.new: list[Probe] = []
        self._earlier = earlier
        self._evaluator = evaluator
        self._task, self._criterion = evaluator.baseline.task, evaluator.baseline.criterion
        self._cursor = cursor
        self._search = search
        self._whole: dict[int, Evaluation] = {0: evaluator.baseline.clean}
        self._estimates: dict[int, Evaluation] = {}

    def run(self, most: int) -> Fate | None:
        while step := self._search.next_step():
            if len(self.new) >= most:
                return None
            self._measure(*step, whole=False)
        low, high = self._search.last_alive, self._search.first_dead
        for side in filter(None, (high, low)):
            if side.is_estimate and self._measure(side.flips, side.load) != side.critical:
                return None  # The estimate was wrong, so the search goes on.
        return self._fate(self._search.last_alive, self._search.first_dead)

    def _measure(
        self, flips: int, load: float, is_look_back: bool = False, *, whole: bool = True
    ) -> bool:
        result = self._evaluate(flips, whole)
        critical = bool(self._criterion.is_critical(result.score))
        self.new.append(
            Probe(flips, load, result.score, critical, result.is_estimate, is_look_back)
        )
        self._search.add(self.new[-1])
        return critical

    def _evaluate(self, flips: int, whole: bool = True) -> Evaluation:
        self._cursor.seek(flips)
        try:
            result = self._evaluator.evaluate_as_it_is(
                until_settled=not whole, estimate=self._estimates.pop(flips, None)
            )
        except Exception as error:
            error.add_note(f"This happened after {flips} flips of seed {self._cursor.tape.seed}.")
            raise
        if result.is_estimate:
            self._estimates[flips] = result
        elif self._task.has_examples:
            self._whole[flips] = result
        return result

    def _fate(self, low: Probe, high: Probe | None) -> Fate:
        tape, is_proven = self._cursor.tape, self._search.is_proven
        last = high or low
        return Fate(
            seed=tape.seed,
            flips=last.flips,
            strikes=tape.strikes_in(high.flips) if high else tape.length,
            outlived=high is None,
            score_before=low.score if high else None,
            score_after=last.score,
            first_proven=is_proven,
            evidence="exact" if is_proven else "sampled",
            evaluations=self._earlier + len(self.new),
            **(self._fatal_flip(high.flips) if high else {}),
        )

    def _fatal_flip(self, flips: int) -> dict[str, Any]:
        flip = self._cursor.tape.flip(flips - 1)
        tensor, example = self._evaluator.storage[flip.tensor], None
        if self._task.has_examples:
            sides = (self._whole.get(n) or self._evaluate(n) for n in (flips - 1, flips))
            example = self._task.example(*sides)
        self._cursor.seek(flips - 1)
        change = Changes.of(tensor, np.array([flip.index]), np.array([flip.bit]))
        self._cursor.seek(0)
        with damaged(change.damage(0)):
            alone = self._evaluator.evaluate_as_it_is(until_settled=True)
        fatal_alone = bool(self._criterion.is_critical(alone.score))
        is_presumed = fatal_alone and alone.is_estimate and flips > 1
        return flip._asdict() | {
            "field": tensor.layout.fields[flip.bit],
            "old_word": int(change.old_word[0]),
            "new_word": int(change.new_word[0]),
            "old_value": change.old_value[0],
            "new_value": change.new_value[0],
            "fatal_alone": fatal_alone,
            "fatal_alone_evidence": "sampled" if is_presumed else "exact",
            "example": example,
        }
