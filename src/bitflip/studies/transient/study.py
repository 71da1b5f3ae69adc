"""A transient study from start to end: choose the faults, strike, and count the outcomes."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bitflip.backends.activations import Activation
from bitflip.backends.selection import glob_list
from bitflip.engine.transient.striker import Striker, Strikes
from bitflip.engine.transient.strikers import check_strikable, striker_for
from bitflip.errors import BitflipError
from bitflip.faults.flips import Index
from bitflip.faults.transient import Transient, Transients
from bitflip.runs.record import RECORD, TABLE
from bitflip.runs.shards import SECONDS_PER_SHARD, Result, Runner
from bitflip.spelling import option
from bitflip.statistics import exact_interval
from bitflip.studies.base import ReadFile, Row, Study, StudyResult
from bitflip.studies.outcomes import GroupedShares, OutcomeShares, Share
from bitflip.studies.setup import Setup
from bitflip.studies.summary import Exposure
from bitflip.studies.transient.lists import named_faults, uniform_faults
from bitflip.studies.transient.rows import GROUP, marks_in
from bitflip.studies.transient.sample import TAIL, Round, TwoPhaseSample
from bitflip.studies.transient.shards import DrawnShard, ListedShard
from bitflip.studies.transient.summary import TransientSummary
from bitflip.studies.transient.tiers import SMALL_STEPS

TYPICAL_TIER_SHARES = (0.6, 0.35, 0.05)
"""Of the small tiers and of all the others, to guess what a shard will cost."""


@dataclass(frozen=True)
class TransientRequest:
    """Just one of `flips`, `samples` and `margin` is given."""

    flips: Transients | None
    samples: int | None
    margin: float | None
    pattern: str
    seed: int


class TransientStudy(Study[TransientRequest]):
    name = "transient"
    summary_type = TransientSummary

    def __init__(self, request: TransientRequest, setup: Setup) -> None:
        if setup.encode or setup.scales:
            raise BitflipError(
                f"A transient fault strikes no weight. Leave out {option('encode')} and "
                f"{option('scales')}, and choose activations with {option('tensors')}."
            )
        self._globs = glob_list(setup.tensors, "tensors")
        check_strikable(setup.backend, setup.task)
        setup.backend.show_layers()
        super().__init__(request, replace(setup, tensors=None))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_prepared"}

    def options(self) -> dict[str, Any]:
        flips = None
        if (named := self.request.flips) is not None:
            own = named.flips
            digest = hashlib.sha256("\n".join(own.names).encode())
            digest.update(np.array([named.inputs, own.tensors, own.indices, own.bits], "<i8").data)
            flips = {"count": len(own), "sha256": digest.hexdigest()}
        return vars(self.request) | {"flips": flips, "activations": self._globs}

    def run(self, runner: Runner) -> StudyResult:
        request = self.request
        with self.evaluator.running():
            striker, exposed = self._prepared
            if request.margin:
                rows, outcomes = self._sample(runner, request.margin)
            else:
                rows, outcomes = self._list(runner)
            summary = TransientSummary.of(
                self.evaluator,
                exposure=_exposure(striker, exposed),
                pattern=request.pattern,
                faults=len(rows),
                are_named=request.flips is not None,
                method=striker.description,
                outcomes=outcomes,
            )
        rows = rows.drop_columns([GROUP] + ["text"] * (not self.evaluator.baseline.task.openings))
        return StudyResult(summary, rows.schema, [rows])

    def run_shard(self, shard: ListedShard | DrawnShard) -> Result:
        with self.evaluator.running():
            return shard.run(*self._prepared)

    @classmethod
    def faults(cls, row: Row, options: Mapping[str, Any], file: ReadFile) -> Sequence[Any]:
        return [Transient(*map(row.__getitem__, Transient._fields))]

    @classmethod
    def check(cls, table: pq.ParquetFile, summary: TransientSummary) -> list[str]:
        rows = table.read()
        shares = marks_in(rows)[:3] @ rows["weight"].to_numpy()
        said = [own.share for own in map(vars(summary.outcomes).get, ("due", "sdc", "changed"))]  # type: ignore[union-attr]
        is_same = len(rows) == summary.faults and np.allclose(shares, said, 0, 1e-9)
        return [] if is_same else [f"The outcomes in {TABLE} do not give the shares of {RECORD}."]

    @cached_property
    def _prepared(self) -> tuple[Striker, list[Activation]]:
        striker, named = striker_for(self.evaluator.baseline), self.request.flips
        exposed = striker.matching(self._globs)
        if named is not None:
            hit = set(map(striker.named, named.flips.names))
            if self._globs and (outside := hit - set(exposed)):
                raise BitflipError(
                    f"The faults name {min(own.name for own in outside)}, which "
                    f"{option('tensors')} leaves out. Drop that."
                )
            exposed = [own for own in striker.activations.values() if own in hit]
        striker.expose(exposed)
        return striker, exposed

    @property
    def _seconds_per_fault(self) -> float:
        return self.evaluator.seconds_per_pass / self._prepared[0].inputs + 1e-6

    def _list(self, runner: Runner) -> tuple[pa.Table, GroupedShares]:
        request, (striker, exposed) = self.request, self._prepared
        drawing = striker, exposed, request.pattern, request.seed
        if request.flips is None:
            activations, strikes = uniform_faults(request.samples or 0, *drawing)
        else:
            activations, strikes = named_faults(request.flips, *drawing)
        shards = list(self._listed_shards(activations, strikes))
        runner.complete(shards, "Striking")
        rows = pa.concat_tables(map(runner.rows_of, shards)).sort_by(GROUP)
        marks = marks_in(rows)

        def shares(chosen: Any) -> OutcomeShares:
            hits, count = marks[:, chosen].sum(1), marks[:, chosen].shape[1]
            ends = [hits / count] * 2 if request.flips else exact_interval(hits, count, TAIL)
            return OutcomeShares.of(*map(Share.within, hits / count, *ends))

        outcomes = GroupedShares(
            **dict(shares(slice(None))),
            by_tensor={exposed[n].name: shares(activations == n) for n in np.unique(activations)},
            by_bit={bit: shares(strikes.bit == bit) for bit in np.unique(strikes.bit).tolist()},
        )
        return rows.append_column("weight", [np.full(len(rows), 1 / len(rows))]), outcomes

    def _listed_shards(self, activations: Index, strikes: Strikes) -> Iterator[ListedShard]:
        blocks, each = strikes.input // self._prepared[0].inputs_per_block, self._seconds_per_fault
        order, most = np.lexsort((activations, blocks)), max(int(SECONDS_PER_SHARD / each), 1)
        for own in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            for start in range(0, len(own), most):
                at, name = own[start : start + most], f"list-{blocks[own[0]]}-{start}"
                yield ListedShard(name, each * len(at), at, activations[at], strikes[at])

    def _sample(self, runner: Runner, margin: float) -> tuple[pa.Table, GroupedShares]:
        striker, exposed = self._prepared
        widths, names = [own.layout.bits for own in exposed], [own.name for own in exposed]
        bits = [int(striker.sizes(own).sum()) * own.layout.bits for own in exposed]
        sample, tables = TwoPhaseSample(bits, widths, margin), list[pa.Table]()
        numbers = partial(pc.index_in, value_set=pa.array(names))
        while plan := sample.next_round():
            shards = list(self._drawn_shards(len(tables), plan))
            for notes in runner.complete(shards, f"Sampling, round {len(tables) + 1}"):
                for number, own in notes.items():
                    sample.add_words(int(number), own)
            tables.append(rows := pa.concat_tables(map(runner.rows_of, shards)))
            cells = numbers(rows["tensor"]), rows[GROUP], rows["bit"]
            sample.add_runs(tuple(own.to_numpy() for own in cells), marks_in(rows))
        outcomes = GroupedShares(
            **dict(sample.shares()),
            by_tensor={name: sample.shares(activation=n) for n, name in enumerate(names)},
            by_bit={bit: sample.shares(bit=bit) for bit in range(max(widths))},
        )
        rows = pa.concat_tables(tables)
        weights = sample.weights(numbers(rows["tensor"]).to_numpy(), rows[GROUP].to_numpy())
        return rows.append_column("weight", [weights]), outcomes

    def _drawn_shards(self, round: int, plan: Round) -> Iterator[DrawnShard]:
        """Each activation of a block has its own stream, so the cuts change no fault."""
        request, (striker, exposed) = self.request, self._prepared
        shares_run = np.append(
            plan.shares_run[:SMALL_STEPS], np.mean(plan.shares_run[SMALL_STEPS:])
        )
        per_word = self._seconds_per_fault * float(np.dot(shares_run, TYPICAL_TIER_SHARES))
        sizes = np.array([striker.sizes(own) for own in exposed])
        density = np.array(plan.words) / sizes.sum(1)
        for number, block in enumerate(striker.blocks()):
            words = density * sizes[:, block.start : block.stop].sum(1)
            parts = (np.cumsum(words) - words) * per_word // SECONDS_PER_SHARD
            for own in np.split(np.arange(len(exposed)), np.flatnonzero(np.diff(parts)) + 1):
                yield DrawnShard(
                    f"round-{round}-{number}-{own[0]}",
                    float(words[own].sum()) * per_word,
                    (request.seed, round, number),
                    block,
                    dict(zip(own.tolist(), words[own].tolist(), strict=True)),
                    plan.shares_run,
                    request.pattern,
                )


def _exposure(striker: Striker, exposed: Sequence[Activation]) -> Exposure:
    def bits(activations: Any) -> int:
        return round(sum(striker.sizes(own).mean() * own.layout.bits for own in activations))

    others = (own for own in striker.activations.values() if own.is_stored and own not in exposed)
    left_out = {
        "other activations": bits(others),
        "values without a row for each input": striker.other_bits,
    }
    return Exposure(
        exposed_bits=bits(exposed), unexposed_bits={k: n for k, n in left_out.items() if n}
    )
