"""A scan from start to end: try the rules, evaluate the flips, audit, confirm the worst, sum up."""

import hashlib
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from bitflip.backends.stored import StoredTensor
from bitflip.errors import BitflipError, BitflipWarning
from bitflip.faults.flips import Flips
from bitflip.runs.shards import Result, Runner
from bitflip.spelling import option
from bitflip.studies.base import Study, StudyResult
from bitflip.studies.scan.audit import Auditor
from bitflip.studies.scan.cells import Cells
from bitflip.studies.scan.forecast import forecaster, refuse_if_endless
from bitflip.studies.scan.ledger import Ledger
from bitflip.studies.scan.plan import Planner, ScanShard, split
from bitflip.studies.scan.request import ScanRequest
from bitflip.studies.scan.rows import SCHEMA, TARGET_COLUMNS, Row, check_rows
from bitflip.studies.scan.sampling import Precision, Sampler, tiers_of
from bitflip.studies.scan.shard import run_shard
from bitflip.studies.scan.summarise import summarise
from bitflip.studies.scan.summary import Audit, ScanSummary, Tightening
from bitflip.studies.scan.trial import try_rules
from bitflip.studies.scan.verdicts import IS_CRITICAL
from bitflip.studies.setup import Setup
from bitflip.text import percent

ALARMING_SHARE_MISSED = 0.05
MOST_ROWS_KEPT = 10_000_000
FLIPS_TIMES_MARGIN_SQUARED = 0.05
"""Roughly, for a sample of a usual model."""


class Scan(Study[ScanRequest]):
    name = "scan"
    summary_type = ScanSummary
    edition = 2

    def __init__(self, request: ScanRequest, setup: Setup) -> None:
        super().__init__(request, setup)
        self.storage, flips = self.evaluator.storage, request.flips
        self.exposed = self.evaluator.scanned = self._tensors_to_scan(setup.tensors is not None)
        self._planner = Planner(self.evaluator, exact=request.exact)
        count = sum(tensor.bit_count for tensor in self.exposed) if flips is None else len(flips)
        rows = "all" if request.precision or count <= MOST_ROWS_KEPT else "critical"
        self.request = replace(request, rows=request.rows or rows)

    def options(self) -> dict[str, Any]:
        options, precision, flips = vars(self.request).copy(), self.request.precision, None
        if (listed := self.request.flips) is not None:
            digest = hashlib.sha256("\n".join(listed.names).encode())
            digest.update(np.array([listed.tensors, listed.indices, listed.bits], "<i8").tobytes())
            flips = {"count": len(listed), "sha256": digest.hexdigest()}
        del options["precision"]
        margin, confidence = (precision.margin, precision.confidence) if precision else (None, None)
        return options | {"flips": flips, "margin": margin, "confidence": confidence}

    def run(self, runner: Runner) -> StudyResult:
        request, baseline = self.request, self.evaluator.baseline
        ledger = Ledger(request, self.storage, baseline.criterion, runner)
        auditor, sampler = Auditor(request, baseline, self._planner, ledger), None
        with self.evaluator.running():
            wholes = self._wholes()
            if tightenings := self._try_rules(runner, wholes):
                wholes = self._wholes()
            if request.precision:
                sampler, audit = self._sample(ledger, auditor, request.precision)
            else:
                self._scan(ledger, wholes, "Scanning")
                audit = auditor.run(None)
            worst = self._confirm_worst(ledger)
            cells = Cells(self.exposed, ledger.counts, sampler)
            audited = {"audit": audit, "tightened": tightenings + auditor.tightenings}
            summary = summarise(
                self.evaluator, request, ledger, cells, worst, auditor.outcomes, **audited
            )
        _warn_of_misses(audit)
        has_targets = any(map(baseline.in_last_layer, self.exposed))
        left_out = ["position", *([] if has_targets else TARGET_COLUMNS)]
        schema = SCHEMA.empty_table().drop_columns(left_out).schema
        return StudyResult(summary, schema, (p.drop_columns(left_out) for p in ledger.pieces()))

    def run_shard(self, shard: ScanShard) -> Result:
        with self.evaluator.running():
            return run_shard(self.request, self._planner, shard)

    @classmethod
    def check(cls, table: pq.ParquetFile, summary: ScanSummary) -> list[str]:
        return check_rows(table, summary.criterion(summary.threshold), summary.critical)

    def _tensors_to_scan(self, are_chosen: bool) -> list[StoredTensor]:
        storage, flips = self.storage, self.request.flips
        if flips is None:
            return storage.exposed()
        hit = [storage[name] for name, _ in storage.resolve(flips).by_tensor()]
        allowed = storage.exposed() if are_chosen else hit
        for tensor in hit:
            if tensor not in allowed:
                raise BitflipError(
                    f"The flips name {tensor.name}, which {option('tensors')} leaves out. Drop "
                    f"that, or use {option('encode')} to choose what is stored in the format."
                )
        return allowed

    def _wholes(self) -> list[ScanShard]:
        """Of the user's flips, or of all."""
        if (flips := self.request.flips) is None:
            return self._planner.census()
        return self._planner.listed("scan", flips, np.arange(len(flips)))

    def _try_rules(self, runner: Runner, wholes: list[ScanShard]) -> list[Tightening]:
        share, precision = 1.0, self.request.precision
        if precision:
            flips = FLIPS_TIMES_MARGIN_SQUARED / precision.margin**2
            share = min(flips / sum(len(whole.addresses) for whole in wholes), 1)
        else:
            refuse_if_endless(self.request, wholes)
        return try_rules(self._planner, runner, wholes, share)

    def _scan(self, ledger: Ledger, wholes: list[ScanShard], description: str) -> None:
        # Before the split, since an endless scan has too many shards even to list.
        refuse_if_endless(self.request, wholes)
        shards = split(wholes)
        is_timed = all(self._planner.path_for(whole.tensor).is_timed for whole in wholes)
        forecast = forecaster(self.request, ledger.runner, shards, is_timed=is_timed)
        ledger.complete(shards, description, forecast)

    def _sample(
        self, ledger: Ledger, auditor: Auditor, precision: Precision
    ) -> tuple[Sampler, Audit | None]:
        """The audit can find critical flips, after which the sample may have to grow."""
        sizes, drawn = {tensor.name: tensor.size for tensor in self.exposed}, 0
        tiers = [tiers_of(tensor, self.edition) for tensor in self.exposed]
        sampler = Sampler(sizes, tiers, precision, self.request.seed)
        audit, audited = None, 0
        while True:
            cells = Cells(self.exposed, ledger.counts, sampler)
            hits, trials = cells.by_tier(cells.where(IS_CRITICAL)), cells.by_tier(cells.flips)
            if (flips := sampler.next_round(hits, trials)) is not None:
                flips = flips.take(np.lexsort((flips.bits, flips.indices, flips.tensors)))
                positions = np.arange(drawn, drawn := drawn + len(flips))
                shards = self._planner.listed("scan", flips, positions)
                self._scan(ledger, shards, f"Sampling up to {drawn:,} flips")
            elif audited < drawn:
                audit, audited = auditor.run(sampler), drawn
            else:
                return sampler, audit

    def _confirm_worst(self, ledger: Ledger) -> list[Row]:
        """Run the estimates that look worst on every input, and then count the worst by class."""
        by_class: dict[int, Row] = {}

        def run_again(rows: list[Row]) -> None:
            flips = Flips.of((row["tensor"], row["index"], row["bit"]) for row in rows)
            positions = np.array([row["position"] for row in rows], np.int64)
            shards = split(self._planner.listed("worst", flips, positions))
            all_notes = ledger.complete(shards, "Confirming the worst")
            for shard, notes in zip(shards, all_notes, strict=True):
                by_class.update(zip(map(int, shard.positions), notes["classes"], strict=True))

        run_again(ledger.worst(exact=False))
        while rows := [row for row in ledger.worst(exact=True) if row["position"] not in by_class]:
            run_again(rows)
        return [row | by_class[row["position"]] for row in ledger.worst(exact=True)]


def _warn_of_misses(audit: Audit | None) -> None:
    if audit and audit.missed_share > ALARMING_SHARE_MISSED:
        warnings.warn(
            f"The audit estimates that the fast method missed {percent(audit.missed_share)} of "
            f"this model's critical flips, even under stricter rules. "
            f"Use {option('method', 'exact')}.",
            BitflipWarning,
            stacklevel=2,
        )
