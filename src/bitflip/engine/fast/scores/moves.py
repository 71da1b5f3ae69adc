"""How far a model's outputs can move before a score suffers, found by moving the clean ones."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch

from bitflip.backends.stored import Values
from bitflip.engine.baseline import Baseline
from bitflip.engine.fast.differences import Differences
from bitflip.engine.fast.gauge import golden_order
from bitflip.engine.outcomes import Changes
from bitflip.faults.flips import Index
from bitflip.faults.streams import Stream
from bitflip.tasks.base import BatchedTask
from bitflip.tasks.metrics import Records

FEWEST_CALIBRATED, MOST_CALIBRATED, ROWS_OF_EACH = 16, 64, 4
MOST_HALVINGS = 40
SAFETY = 2
"""Flips move the outputs in other ways than the few that are tried."""
WIDEST_STEP = 100
"""In typical weights. A wider one can ruin a rare input, which no sample would show."""


class Moves:
    """A move is the fourth-power mean of the change in a row's output.

    Unlike the root mean square, that notices when the few values change that an answer rests on.

    Attributes:
        inputs: All of the task's, so that every prefix is a fair sample of their records.
        calibration: Rows of the first inputs.
        is_bounded: Whether there is a limit to the harm that one input can do, even with NaN.
        tolerated_share: Of the inputs: so many may do the metric's `leverage` of harm.
    """

    def __init__(
        self, baseline: Baseline, task: BatchedTask, outputs: torch.Tensor, records: Records
    ) -> None:
        self.baseline, self.task, self.records = baseline, task, records
        self.outputs = outputs.cpu() if outputs.is_floating_point() else outputs.cpu().float()
        self.width = outputs[0].numel()
        self.differences = Differences(task.metric, records, task.unit_sizes())
        count = self.differences.units
        self.rows_per_input = len(task) // count
        answers = records["answer"]
        self.answers_are_classes = answers.ndim == 1 and answers.dtype == torch.int64
        self.has_range = math.isfinite(task.metric.range[1] - task.metric.range[0])
        self.is_bounded = self.has_range and self._survives_one_nan()
        self.tolerated_share = self.differences.share_that_reaches(baseline.criterion.threshold)

        columns = [column.double().numpy() for column in records.values() if column.ndim == 1]
        columns.sort(key=lambda column: -len(np.unique(column)))  # The last one sorts first.
        fair = np.lexsort(columns)[golden_order(count)]
        self.inputs = np.arange(count) if task.runs_in_order else fair
        first = self.inputs[: min(max(count // 4, FEWEST_CALIBRATED), MOST_CALIBRATED)]
        self.calibration = self.rows_of(first)[:: max(self.rows_per_input // ROWS_OF_EACH, 1)]

    def rows_of(self, inputs: Index) -> Index:
        return self.task.rows_in(inputs).numpy()

    def clean_records(self, inputs: Index) -> Records:
        return self.differences.take(self.records, inputs)

    def of(self, outputs: torch.Tensor, rows: Index) -> Values:
        """For outputs `[*rows.shape, ...]`, or with one more axis before those."""
        change = (outputs - self.outputs[torch.from_numpy(rows)]).float()
        change = change.reshape(*change.shape[: change.ndim - self.outputs.ndim + 1], -1)
        moves = change.square_().square_().mean(-1).nan_to_num_(torch.inf, torch.inf) ** 0.25
        return moves.double().numpy()

    @cached_property
    def safe(self) -> float:
        """The largest move, in steps of two, at which no way of moving harms the score enough."""
        size = float(self.outputs.float().square().mean().sqrt()) or 1.0
        smallest, is_critical = size / 2**MOST_HALVINGS, self.baseline.criterion.is_critical
        for pattern in self._patterns():
            while size > smallest and is_critical(
                self.task.judge(self._moved(pattern, size)).score
            ):
                size /= 2
        return size / SAFETY if size > smallest else 0.0

    def share_changed(self, moves: Values) -> Values:
        """Of the answers, if every value moves at random by so much."""
        return np.interp(moves, *self._changes_by_move, left=0)

    @cached_property
    def _changes_by_move(self) -> tuple[Values, list[float]]:
        inputs = self.inputs[:FEWEST_CALIBRATED]
        rows, clean = self.task.rows_in(inputs), self.clean_records(inputs)
        sizes, signs = self.safe * np.geomspace(1e-4, 1, 9), random_signs(0, self.outputs.shape[1:])
        moved = ([(rows, self.outputs[rows] + size * signs)] for size in sizes.tolist())
        changed = (self.task.changed(self.task.records_of(batches), clean) for batches in moved)
        return sizes, [float(own.double().mean()) for own in changed]

    def _survives_one_nan(self) -> bool:
        rows = self.task.rows_in(np.zeros(1, np.int64))
        first = self.task.records_of([(rows, self.outputs[rows] * torch.nan)])
        records = {name: torch.cat([first[name], own[1:]]) for name, own in self.records.items()}
        return math.isfinite(self.task.metric.score(records))

    def _moved(self, pattern: torch.Tensor, size: float) -> torch.Tensor:
        return self.outputs.add(pattern.to(self.outputs), alpha=size)

    def _patterns(self) -> Iterator[torch.Tensor]:
        """Noise, a shift and a change of scale: both ways, on every input or on half of them."""
        outputs, count = self.outputs.float(), len(self.inputs)
        each = random_signs(1, (count,)).repeat_interleave(self.rows_per_input)
        each = each.view(-1, *[1] * (outputs.ndim - 1))
        noise = random_signs(0, outputs.shape[1:])
        yield noise * each
        yield noise * (each > 0)
        yield each
        if self.answers_are_classes and outputs.ndim == 2 and self.rows_per_input == 1:
            yield torch.where(outputs == outputs.amax(1, keepdim=True), -1, 1)  # Against the top.
        for shape in torch.ones(()), outputs / outputs.square().square().mean() ** 0.25:
            yield shape.nan_to_num()
            yield -shape.nan_to_num()


def are_wide(changes: Changes) -> np.ndarray:
    """Whether each step is beyond `WIDEST_STEP`, or not finite."""
    with np.errstate(all="ignore"):
        step = abs(changes.new_value - changes.old_value)
    weight = changes.tensor.weight.tensor
    if changes.tensor.is_qparam:
        return np.asarray(~(step <= WIDEST_STEP * abs(changes.old_value)))
    return np.asarray(~(step <= WIDEST_STEP * float(weight.float().norm()) / weight.numel() ** 0.5))


def random_signs(key: int, shape: tuple[int, ...]) -> torch.Tensor:
    return (
        torch.from_numpy(np.sign(Stream(0, key).uniform(math.prod(shape)) - 0.5))
        .float()
        .view(shape)
    )
