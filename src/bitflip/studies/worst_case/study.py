"""A search from start to end: keep a few sequences, extend each, and score the best on the task."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from bitflip.engine.attack.guides import ByOutputs, ByScore, Guide
from bitflip.engine.attack.step import most_harmful
from bitflip.engine.outcomes import Changes
from bitflip.errors import BitflipError
from bitflip.faults.flips import Flip, Flips
from bitflip.faults.streams import Stream
from bitflip.progress import progress_bar
from bitflip.runs.record import RECORD, TABLE
from bitflip.runs.shards import Result, Runner
from bitflip.spelling import option
from bitflip.studies.base import ReadFile, Row, Study, StudyResult
from bitflip.studies.setup import Setup
from bitflip.studies.summary import Exposure
from bitflip.studies.worst_case.summary import Step, WorstCaseSummary
from bitflip.tasks.inputs import Inputs

FLIPS = "flips.json"
OWN_INPUTS = 128

Sequences = list[list[Flip]]


@dataclass(frozen=True)
class WorstCaseRequest:
    format: str | None
    search_inputs: Inputs | None
    max_flips: int
    beam: int
    tries: int
    seed: int


@dataclass(frozen=True)
class SearchShard:
    """The best flips to add to the sequence at this place in the beam."""

    flips: Sequence[Flip]
    place: int
    seconds: float = 1.0

    @property
    def name(self) -> str:
        return f"extend-{len(self.flips)}-{self.place}"


class WorstCase(Study[WorstCaseRequest]):
    name = "worst_case"
    summary_type = WorstCaseSummary

    def __init__(self, request: WorstCaseRequest, setup: Setup) -> None:
        if request.search_inputs is not None and setup.task.batched is None:
            raise BitflipError(
                f"This task can only run whole, so it guides the search itself. Leave out "
                f"{option('search_inputs')}."
            )
        super().__init__(request, replace(setup, settings=replace(setup.settings, strict=True)))
        self.storage = self.evaluator.storage
        self.exposed = self.storage.exposed()
        self._guide: Guide | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_guide": None}

    def options(self) -> dict[str, Any]:
        inputs = self.request.search_inputs
        return vars(self.request) | {"search_inputs": inputs and inputs.fingerprint()}

    def run(self, runner: Runner) -> StudyResult:
        request = self.request
        with self.evaluator.running():
            best, method = self._search(runner)
            steps = self._steps_of(best)
        summary = WorstCaseSummary.of(
            self.evaluator,
            format=max(self.exposed, key=lambda tensor: tensor.bit_count).format.name,
            exposure=Exposure.of(self.storage, self.exposed),
            search_inputs=request.search_inputs and len(request.search_inputs),
            method=method,
            max_flips=request.max_flips,
            steps=steps,
        )
        words = {name: pa.uint64() for name in ("old_word", "new_word")}
        rows = [dict(step) for step in steps]
        table = pa.table({n: pa.array([r[n] for r in rows], words.get(n)) for n in rows[0]})
        return StudyResult(summary, table.schema, [table], {FLIPS: json.dumps(best).encode()})

    def run_shard(self, shard: SearchShard) -> Result:
        request = self.request
        with self.evaluator.running():
            guide = self._guide = self._guide or self._new_guide()
            with guide.after(self.storage.damage(shard.flips)):
                found = most_harmful(
                    guide,
                    self.exposed,
                    tries=request.tries,
                    count=request.beam,
                    besides=shard.flips,
                    stream=Stream(request.seed, len(shard.flips), shard.place),
                )
        rows = [flip._asdict() | {"health": health} for flip, health in found]
        return Result(pa.Table.from_pylist(rows), {"method": guide.description})

    @classmethod
    def faults(cls, row: Row, options: Mapping[str, Any], file: ReadFile) -> Flips:
        return Flips.of(map(tuple, json.loads(file(FLIPS))[: row["step"]]))

    @classmethod
    def check(cls, table: pq.ParquetFile, summary: WorstCaseSummary) -> list[str]:
        rows = [Step(**row).model_dump_json() for row in table.read().to_pylist()]
        is_same = rows == [step.model_dump_json() for step in summary.steps]
        return [] if is_same else [f"{TABLE} and {RECORD} differ on the flips."]

    def _new_guide(self) -> Guide:
        baseline = self.evaluator.baseline
        if (task := baseline.task.batched) is None:
            return ByScore(baseline)
        inputs = self.request.search_inputs or task.inputs
        # The first rounds take the first inputs, and data often comes sorted.
        order = Stream(self.request.seed).permutation(len(inputs))
        order = order if self.request.search_inputs else order[:OWN_INPUTS]
        return ByOutputs(baseline, task.reading(inputs[torch.from_numpy(order)]))

    def _search(self, runner: Runner) -> tuple[list[Flip], str]:
        """Only the sequence that leads on the search's inputs is ever scored on the task."""
        criterion, quiet = self.evaluator.baseline.criterion, replace(runner, progress=False)
        beam: Sequences = [[]]
        leaders: list[tuple[float, list[Flip]]] = []
        with progress_bar("Searching", self.request.max_flips, enabled=runner.progress) as advance:
            while beam and len(beam[0]) < self.request.max_flips:
                shards = [SearchShard(flips, place) for place, flips in enumerate(beam)]
                notes, *_ = quiet.complete(shards, "")
                if beam := self._best_of(shards, runner):
                    leaders.append((score := self._score(beam[0]), beam[0]))
                    beam = [] if criterion.is_critical(score) else beam
                advance(1)
        _, best = min(leaders, key=lambda leader: float(criterion.health(leader[0])))
        return best, notes["method"]

    def _best_of(self, shards: list[SearchShard], runner: Runner) -> Sequences:
        longer = [
            (row["health"], [*shard.flips, Flip(row["tensor"], row["index"], row["bit"])])
            for shard in shards
            for row in runner.rows_of(shard).to_pylist()
        ]
        distinct: dict[frozenset[Flip], list[Flip]] = {}
        for _, flips in sorted(longer, key=lambda own: own[0]):
            distinct.setdefault(frozenset(flips), flips)
        return list(distinct.values())[: self.request.beam]

    def _score(self, flips: Sequence[Flip]) -> float:
        return self.evaluator.evaluate(self.storage.damage(flips)).score

    def _steps_of(self, flips: list[Flip]) -> list[Step]:
        """It ends early if the start of the sequence, which never led, is enough."""
        steps = []
        for number, flip in enumerate(flips, 1):
            tensor = self.storage[flip.tensor]
            with self.storage.flipped(flips[: number - 1]):
                change = Changes.of(tensor, np.array([flip.index]), np.array([flip.bit]))
            names = "old_word", "new_word", "old_value", "new_value"
            values = flip._asdict() | {name: getattr(change, name).item() for name in names}
            score, field = self._score(flips[:number]), tensor.layout.fields[flip.bit]
            steps.append(Step(step=number, field=field, score=score, **values))
            if self.evaluator.baseline.criterion.is_critical(score):
                break
        return steps
