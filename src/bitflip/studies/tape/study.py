"""A tape from start to end: for each seed, search for the first flip that is fatal."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bitflip.backends.chosen_bits import Shield, shielded_targets
from bitflip.engine.cursor import TapeCursor, norm_of
from bitflip.faults.tape import Prefix, Tape
from bitflip.progress import announce, progress_bar
from bitflip.runs.shards import SECONDS_PER_SHARD, Result, Runner
from bitflip.studies.base import ReadFile, Row, Study, StudyResult
from bitflip.studies.setup import Setup
from bitflip.studies.summary import Exposure
from bitflip.studies.tape.prober import Prober
from bitflip.studies.tape.rows import SCHEMA, SCORES, check_rows, scores_file
from bitflip.studies.tape.search import Probe, Search
from bitflip.studies.tape.summary import Fate, TapeSummary, Trace
from bitflip.studies.targets import TARGETS, targets_file, targets_from
from bitflip.studies.word_format import WordFormat

SECONDS_PER_FLIP = 4e-6
"""To reach a prefix and rewind, which each shard does once."""
LONG = 5.0
MOST_TRACES, MOST_POINTS = 20, 300
MOST_WORD_FORMATS = 20
"""For each of them, its tape may have to be applied again."""
MULTIPLICATIONS_TO_LOOK_BACK, MOST_LOOKS_BACK = 10**12, 5000


@dataclass(frozen=True)
class TapeRequest:
    seeds: list[int]
    length: int
    format: str | None
    shield: Shield | None
    method: str
    look_back: int | None


@dataclass(frozen=True)
class TapeShard:
    """At `most` so many more probes of one seed."""

    seed: int
    probes: Sequence[Probe]
    most: int
    seconds: float = 1.0

    @property
    def name(self) -> str:
        return f"tape-{self.seed}-{len(self.probes)}"


class TapeStudy(Study[TapeRequest]):
    name = "tape"
    summary_type = TapeSummary

    def __init__(self, request: TapeRequest, setup: Setup) -> None:
        if request.look_back is None:
            work = setup.task.size * sum(weight.size for weight in setup.backend.weights)
            affordable = MULTIPLICATIONS_TO_LOOK_BACK // max(work, 1)
            request = replace(request, look_back=min(affordable, MOST_LOOKS_BACK))
        super().__init__(request, replace(setup, settings=replace(setup.settings, strict=True)))
        self.storage = self.evaluator.storage
        self.targets = shielded_targets(self.storage, request.shield)

    def run(self, runner: Runner) -> StudyResult:
        with self.evaluator.running():
            fates, probes = self._search(runner)
            deaths = [number for number, fate in enumerate(fates) if not fate.outlived]
            for number in deaths[:MOST_WORD_FORMATS]:
                fates[number] = self._with_word_format(fates[number])
        largest = max(self.targets, key=lambda target: target.size * target.width)
        summary = TapeSummary.of(
            self.evaluator,
            format=self.storage[largest.name].format.name,
            exposure=Exposure.of_targets(self.storage, self.targets),
            length=self.request.length,
            fates=fates,
            traces=[_trace(seed, probes[seed]) for seed in self.request.seeds[:MOST_TRACES]],
        )
        table = pa.Table.from_pylist([dict(fate) for fate in fates], SCHEMA)
        files = targets_file(self.targets) | {SCORES: scores_file(probes)}
        return StudyResult(summary, SCHEMA, [table], files)

    def run_shard(self, shard: TapeShard) -> Result:
        """Its rows are the new probes, and its notes have the seed's fate once that is known."""
        evaluator, request = self.evaluator, self.request
        with evaluator.running():
            cursor = TapeCursor(self.storage, self._tape(shard.seed), self._norms)
            exact, look_back = request.method == "exact", request.look_back or 0
            search = Search(
                cursor, evaluator.baseline, shard.probes, exact=exact, look_back=look_back
            )
            prober = Prober(evaluator, cursor, search, len(shard.probes))
            with cursor.rewinding():
                fate = prober.run(shard.most)
        rows = [probe._asdict() for probe in prober.new]
        return Result(pa.Table.from_pylist(rows), {"fate": fate and fate.model_dump_json()})

    @classmethod
    def faults(cls, row: Row, options: Mapping[str, Any], file: ReadFile) -> Prefix:
        targets = targets_from(json.loads(file(TARGETS)))
        return Prefix(Tape(targets, row["seed"], options["length"]), row["flips"])

    @classmethod
    def check(cls, table: pq.ParquetFile, summary: TapeSummary) -> list[str]:
        return check_rows(table, summary)

    @cached_property
    def _norms(self) -> dict[str, float]:
        return {target.name: norm_of(self.storage[target.name]) for target in self.targets}

    def _tape(self, seed: int) -> Tape:
        return Tape(self.targets, seed, self.request.length)

    def _search(self, runner: Runner) -> tuple[list[Fate], dict[int, list[Probe]]]:
        quiet, one_pass = replace(runner, progress=False), self.evaluator.seconds_per_pass
        probes: dict[int, list[Probe]] = {seed: [] for seed in self.request.seeds}
        fates: dict[int, Fate] = {}

        def shard_for(seed: int) -> TapeShard:
            reached = probes[seed][-1].flips if probes[seed] else 0
            seconds = max(SECONDS_PER_SHARD, 2 * SECONDS_PER_FLIP * reached)
            return TapeShard(seed, probes[seed], max(1, int(seconds / (one_pass + 1e-3))))

        with progress_bar("Playing tapes", len(probes), enabled=runner.progress) as advance:
            while waiting := [seed for seed in probes if seed not in fates]:
                shards = [shard_for(seed) for seed in (waiting if runner.workers else waiting[:1])]
                for shard, notes in zip(shards, list(quiet.complete(shards, "")), strict=True):
                    probes[shard.seed] += [
                        Probe(**row) for row in runner.rows_of(shard).to_pylist()
                    ]
                    if notes["fate"]:
                        fates[shard.seed] = Fate.model_validate_json(notes["fate"])
                        advance(1)
                    if one_pass > LONG:
                        line = fates.get(shard.seed) or _line(shard.seed, probes[shard.seed][-1])
                        announce(str(line), enabled=runner.progress)
        return [fates[seed] for seed in probes], probes

    def _with_word_format(self, fate: Fate) -> Fate:
        storage, tape = self.storage, self._tape(fate.seed)
        fatal = tape.flip(fate.flips - 1)
        # Earlier flips may have hit the scale that gives the fatal word its value.
        owner = storage[fatal.tensor].name
        may_be_hit = any(storage[target.name].qparam_of == owner for target in self.targets)
        with storage.flipped(Prefix(tape, fate.flips - 1)) if may_be_hit else nullcontext():
            word_format = WordFormat.of(storage, fatal.tensor, fatal.index)
        return fate.model_copy(update={"word_format": word_format})


def _line(seed: int, probe: Probe) -> str:
    return f"Seed {seed} is {'dead' if probe.critical else 'alive'} at flip {probe.flips:,}."


def _trace(seed: int, probes: list[Probe]) -> Trace:
    """A long one is thinned for the chart, evenly on its logarithmic axis."""
    latest = sorted({probe.flips: probe for probe in probes}.values())
    if len(latest) > MOST_POINTS:
        places = np.geomspace(1, len(latest), MOST_POINTS).round().astype(int) - 1
        latest = [latest[place] for place in np.unique(places)]
    return Trace(
        seed=seed,
        flips=[probe.flips for probe in latest],
        scores=[probe.score for probe in latest],
        are_estimates=[probe.is_estimate for probe in latest],
    )
