"""A new format, fault model, task, backend and study, with no edit to the source."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch

import bitflip as bf
from bitflip.api.run_study import run_study
from bitflip.backends.base import Backend
from bitflip.backends.weight import Weight
from bitflip.engine.outcomes import Changes
from bitflip.faults.base import Draw, FaultModel, Hits
from bitflip.faults.models import MODELS
from bitflip.formats import FORMATS
from bitflip.formats.base import CODES, Format
from bitflip.formats.layout import Layout
from bitflip.runs.shards import Result
from bitflip.studies.base import Study, StudyResult
from bitflip.studies.summary import Summary
from bitflip.tasks.base import BatchedTask
from bitflip.tasks.inputs import Inputs
from bitflip.tasks.metrics import Metric


class Quarters(Format):
    """Unsigned fixed point, from 0 to 3.75."""

    name = "quarters"
    layout = Layout.integer(4, signed=False)

    def encode(self, values):
        return {CODES: (values * 4).round().clamp(0, 15).reshape(-1).numpy().astype(np.uint8)}

    def decode(self, words):
        return torch.from_numpy(words[CODES] / 4)


class WordLoss(FaultModel):
    """A strike clears its whole word."""

    reads_words = True

    def draw(self, targets, level, stream, read):
        struck = level.strike(targets, stream).items()
        return Draw({target: Hits(where, read(target, where)) for target, (where, _) in struck})


class Nearness(BatchedTask):
    """The mean distance from the targets. An answer is the nearest whole number."""

    metric = Metric("distance", higher_is_better=False, range=(0, math.inf))

    def record(self, outputs, rows):
        return {"answer": outputs.round(), "score": (outputs - self.targets[rows]).abs()}


class Polynomial(Backend):
    """NumPy evaluates it."""

    name = "polynomial"
    model = None

    def __init__(self, coefficients):
        self.weights = [Weight("coefficients", torch.tensor([coefficients]))]
        self.unreachable = {}

    def evaluating(self):
        return nullcontext()

    def run(self, x):
        return torch.from_numpy(np.polyval(self.weights[0].tensor.numpy()[0], x.numpy()))


@dataclass(frozen=True)
class Request:
    format: str
    bit: int


class OneBitSummary(Summary):
    critical: int

    def headline(self):
        return f"That bit is critical in {self.critical} words."


class OneBit(Study):
    """The same bit of each word of the first tensor."""

    name = "one-bit"
    summary_type = OneBitSummary

    def run(self, runner):
        words = range(self.evaluator.storage.exposed()[0].size)
        shards = [SimpleNamespace(name=f"word-{n}", seconds=0.1, index=n) for n in words]
        runner.complete(shards, "Flipping")
        table = pa.concat_tables(map(runner.rows_of, shards))
        critical = self.evaluator.baseline.criterion.is_critical(table["score"]).sum()
        summary = OneBitSummary.of(self.evaluator, critical=critical)
        return StudyResult(summary, table.schema, [table])

    def run_shard(self, shard):
        tensor, bit = self.evaluator.storage.exposed()[0], self.request.bit
        with self.evaluator.running():
            flip = Changes.of(tensor, np.array([shard.index]), np.array([bit]))
            result = self.evaluator.evaluate(flip.damage(0))
        row = {"tensor": tensor.name, "index": shard.index, "bit": bit, "score": result.score}
        changed = self.evaluator.baseline.changed_share(result)
        return Result(pa.Table.from_pylist([row | {"changed": changed}]))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FORMATS, "quarters", Quarters())
    monkeypatch.setitem(MODELS, "word-loss", WordLoss())


def subject():
    """x² + 2x + 0.25 at 0 and 2 is 0.25 and 8.25, and so 1 and 3 short of the targets."""
    task = Nearness(Inputs.of(torch.tensor([0.0, 2.0])), torch.tensor([1.25, 11.25]))
    return Polynomial([1.0, 2.0, 0.25]), task


def one_bit(**shared):
    return run_study(OneBit, Request("quarters", 2), *subject(), **shared)


# Bit 2 is worth 1. It takes the first coefficient to 0, the second to 3 and the last to 1.25.
SCORES, CHANGED = [(1 + 7) / 2, (1 + 1) / 2, (0 + 2) / 2], [0.5, 0.5, 1.0]


def test_the_study_gives_the_scores_that_follow_by_hand():
    run = one_bit()
    assert run.table["score"].to_pylist() == SCORES
    assert run.table["changed"].to_pylist() == CHANGED
    assert str(run).startswith("That bit is critical in 1 words.")
    assert run.faults(1) == [("coefficients", 1, 2)]


def test_the_study_resumes_and_gets_a_page(tmp_path, interrupt_after):
    stored = interrupt_after(2)
    with pytest.raises(KeyboardInterrupt):
        one_bit(out=tmp_path)
    one_bit(out=tmp_path)

    assert stored == ["word-0", "word-1", "word-2"]
    assert bf.load(tmp_path).table["score"].to_pylist() == SCORES
    assert bf.verify(tmp_path) == []
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<h1>That bit is critical in 1 words.</h1>" in page
    assert "polynomial on 2 inputs" in page
    together = bf.report([tmp_path, one_bit()], out=tmp_path / "both.html")
    assert "bitflip report of 2 runs" in together.read_text(encoding="utf-8")


def test_the_study_runs_on_workers():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert one_bit(executor=pool).table["score"].to_pylist() == SCORES


def test_the_built_in_studies_take_the_new_parts():
    scan = bf.scan(*subject(), format="quarters")
    assert scan.table["score"].to_pylist()[2::4] == SCORES

    sweep = bf.sweep(*subject(), formats="quarters", faults="word-loss", counts=1, trials=30)
    lost = {0: (1 + 7) / 2, 1: (1 + 7) / 2, 2: (1.25 + 3.25) / 2}
    expected = [lost[sweep.faults(row)[0].index] for row in range(30)]
    assert sweep.table["score"].to_pylist() == expected
    assert len(set(expected)) == 2

    tape = bf.tape(*subject(), format="quarters", seeds=0, length=50, method="exact")
    assert tape.table["score_after"][0].as_py() > 2.2
