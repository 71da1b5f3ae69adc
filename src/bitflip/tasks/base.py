"""What every task provides: a record for each input, a metric, and when an answer has changed."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from bitflip.errors import BitflipError, BitflipWarning
from bitflip.progress import progress_bar
from bitflip.spelling import option
from bitflip.tasks.criterion import Criterion
from bitflip.tasks.inputs import Inputs
from bitflip.tasks.logits import OutputReader, read_logits
from bitflip.tasks.metrics import Metric, Records
from bitflip.tasks.scenes import Scene

if TYPE_CHECKING:
    from bitflip.tasks.language.generation import Generated

Rows = slice | torch.Tensor
Batch = tuple[Rows, torch.Tensor]
"""Some rows of the inputs, and the model's outputs for them."""

Units = NDArray[np.int64]
"""Rising numbers of units. A unit is the least that can run on its own: an image, a clip or a
window of text. It gives one or more neighbouring records."""

DENSE = 64
VALUES_PER_USE = 32
"""A convolution uses its weights again for about each so many values of an image."""


class Runnable(Protocol):
    model: Any

    def run(self, *args: Any, **kwargs: Any) -> Any: ...


@dataclass(frozen=True)
class Evaluation:
    """A score and, unless it is an estimate or the task has no inputs, the records behind it.

    Only the clean model's evaluation keeps the `outputs`.
    """

    score: float
    records: Records | None = None
    outputs: torch.Tensor | None = None
    crashed: bool = False
    is_estimate: bool = False

    @property
    def inputs(self) -> int | None:
        return None if self.records is None else len(self.records["finite"])

    @property
    def nonfinite(self) -> float:
        return np.nan if self.records is None else _share(~self.records["finite"])


class Example(NamedTuple):
    """What a model wrote for one prompt, before and after some flips."""

    name: str
    prompt: str
    before: str
    after: str


class Task(ABC):
    """The attributes say what the task can do, so that nobody needs to ask for its class."""

    metric: Metric
    answers_are_classes = False
    """Whether each answer is the place of the largest output."""
    has_examples = False
    can_explain = False
    scenes_shown = 0
    """How many inputs a page shows for one flip."""
    fixes_batch_size = False
    prefers_float32 = False
    """Whether a half-precision model should compute in float32, where that is faster."""

    @abstractmethod
    def evaluate(self, model: Runnable, batch_size: int) -> Evaluation:
        """Run the whole task on the model as it is at this moment."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What a run records of the task. Two different tasks must not record the same."""

    def user_code(self) -> dict[str, object]:
        """The functions that it was given. A run records what they do."""
        return {}

    @property
    def score_name(self) -> str:
        return self.metric.name

    @property
    def higher_is_better(self) -> bool:
        return self.metric.higher_is_better

    @property
    def batched(self) -> "BatchedTask | None":
        """The task, if any of its inputs can run together. Every fast path needs that."""
        return None

    @property
    def windows(self) -> Sequence[torch.Tensor]:
        """Rows of tokens, if its records are the `predictions` for those, in order."""
        return ()

    @property
    def openings(self) -> Sequence[list[int]]:
        """The tokens of each prompt, if its answers are the `continuation` of those."""
        return ()

    def continuation(self, model: Runnable, number: int) -> tuple["Generated", str]:
        """The tokens and the text that the model writes for one prompt, which runs alone."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """Roughly how often one evaluation uses each weight."""
        return 1000

    def default_batch_size(self) -> int:
        return 1

    def unit_sizes(self) -> NDArray[np.int64] | None:
        """How many records each unit gives, or None if the task can only run whole."""
        return None

    def records_in(self, model: Runnable, batch_size: int, units: Units) -> Records:
        raise NotImplementedError

    def changed(self, records: Records, clean: Records) -> torch.Tensor:
        """For each input, whether its answer differs from the clean model's."""
        return records["answer"] != clean["answer"]

    def changed_share(self, result: Evaluation, clean: Evaluation) -> float:
        if result.records is None or clean.records is None:
            return np.nan
        return _share(self.changed(result.records, clean.records))

    def baseline(
        self, model: Runnable, batch_size: int, progress: bool | None
    ) -> tuple[Self, Evaluation]:
        """The task with whatever it keeps of the clean model, and the clean evaluation."""
        return self, self.evaluate(model, batch_size)

    def own_threshold(self, tolerance: float) -> float | None:
        """The line for a tolerance, where a share of the clean score would mean nothing."""
        return None

    def check_baseline(self, clean: float, criterion: Criterion, *, strict: bool) -> None:
        """Warn of a clean score against which flips can hardly be judged, or refuse it."""
        if clean <= 0 and criterion.is_relative:
            message = (
                f"The clean model's {self.score_name} is {clean}, but `critical` is relative and "
                f"needs a positive one. Check the labels, set {option('threshold')}, or give a "
                "loss as bf.Score(loss, higher_is_better=False)."
            )
            if strict:
                raise BitflipError(message)
            warnings.warn(message, BitflipWarning, stacklevel=2)

    def misfit(self, error: str) -> str | None:
        """What to tell a user whose clean model raised this error, if the inputs are to blame."""
        return None

    def verdict(self, model: Runnable, batch_size: int, criterion: Criterion) -> Evaluation:
        """Like `evaluate`, but it may stop early with an estimate.

        An estimate that is not critical is a proof. A critical one may be only a presumption.
        """
        return self.evaluate(model, batch_size)

    def completed(self, model: Runnable, batch_size: int, estimate: Evaluation) -> Evaluation:
        """Like `evaluate`, after `verdict` has given an estimate for the very same model."""
        return self.evaluate(model, batch_size)

    def by_class(self, result: Evaluation) -> dict[str, Any]:
        """The score on each class, and the class that is answered most, if there are classes."""
        return {}

    def example(self, before: Evaluation, after: Evaluation) -> Example | None:
        return None

    def scenes(self, model: Runnable, batch_size: int) -> list[Scene]:
        """A few inputs that the model, as it is now, answers otherwise than the clean one."""
        return []

    def explain(self, model: Runnable, batch_size: int, clean: Evaluation) -> pa.Table:
        """A row for each input, which compares the model as it is now with the clean one."""
        raise NotImplementedError


class BatchedTask(Task):
    """A task in which each input gets its own output. A new one needs `record` and a `metric`."""

    output_keys: Sequence[str] = ()
    """Where else an output that has no logits may hold the tensor that matters."""
    runs_in_order = False
    """Whether an input costs as much as it does together with all before it."""

    def __init__(
        self,
        inputs: Inputs,
        targets: torch.Tensor | None = None,
        output: OutputReader | None = None,
    ) -> None:
        self.inputs = inputs
        self.targets = targets
        self._output = output

    def __len__(self) -> int:
        return len(self.inputs)

    @abstractmethod
    def record(self, outputs: torch.Tensor, rows: Rows) -> Records:
        """What the metric and `changed` need of the model's outputs for the inputs at `rows`."""

    @property
    def batched(self) -> Self:
        return self

    @property
    def size(self) -> int:
        values = sum(tensor.numel() for tensor in self.inputs.tensors)
        return max(len(self), values // VALUES_PER_USE)

    def describe(self) -> dict[str, Any]:
        targets = [] if self.targets is None else [self.targets]
        return {
            "kind": type(self).__name__.lower(),
            "inputs": len(self),
            "shape": self.inputs.describe(),
            "sha256": self.inputs.fingerprint(*targets),
        }

    def user_code(self) -> dict[str, object]:
        return {"output=": self._output}

    def default_batch_size(self) -> int:
        return self.inputs.default_batch_size()

    def unit_sizes(self) -> NDArray[np.int64]:
        return np.ones(len(self), np.int64)

    def rows_in(self, units: Units) -> torch.Tensor:
        """Of the inputs."""
        return torch.from_numpy(units)

    def records_in(self, model: Runnable, batch_size: int, units: Units) -> Records:
        batches = self.rows_in(units).split(batch_size)
        return self.records_of((rows, self.output_for(model, rows)) for rows in batches)

    def part(self, rows: torch.Tensor) -> Self:
        task = copy.copy(self)
        task.inputs = self.inputs[rows]
        task.targets = None if self.targets is None else self.targets[rows]
        return task

    def reading(self, inputs: Inputs) -> Self:
        """One that only runs other inputs, and reads the outputs as this one does."""
        task = copy.copy(self)
        task.inputs, task.targets = inputs, None
        return task

    def calibrated(self, clean: Sequence[Batch]) -> Self:
        """The task with whatever it takes from the clean model fixed."""
        return self

    def baseline(
        self, model: Runnable, batch_size: int, progress: bool | None
    ) -> tuple[Self, Evaluation]:
        return self.baseline_from(self.outputs(model, batch_size), progress)

    def baseline_from(
        self, outputs: Iterable[Batch], progress: bool | None
    ) -> tuple[Self, Evaluation]:
        batches = []
        with progress_bar("Running the clean model", len(self), enabled=progress) as advance:
            for batch in outputs:
                batches.append(batch)
                advance(len(batch[1]))
        task = self.calibrated(batches)
        batches = [(rows, task.standardised(out)) for rows, out in batches]
        return task, replace(task.judge(batches), outputs=torch.cat([out for _, out in batches]))

    def misfit(self, error: str) -> str:
        return (
            f"The model cannot run on inputs of {self.inputs.describe()} ({error}). "
            "Give them the shape, dtype and preprocessing that the model expects."
        )

    def evaluate(self, model: Runnable, batch_size: int) -> Evaluation:
        return self.judge(self.outputs(model, batch_size))

    def outputs(self, model: Runnable, batch_size: int) -> Iterator[tuple[slice, torch.Tensor]]:
        for rows in self.inputs.batches(batch_size):
            yield rows, self.output_for(model, rows)

    def output_for(self, model: Runnable, rows: Rows) -> torch.Tensor:
        batch = self.inputs[rows]
        output = model.run(*batch.args, **batch.kwargs)
        outputs = read_logits(output, self._output, self.output_keys)
        is_squeezed = len(batch) == 1 and outputs.shape[:1] != (1,)
        return self.standardised(outputs[None] if is_squeezed else outputs)

    def read(self, output: Any) -> torch.Tensor:
        """The tensor that matters in whatever the model returned."""
        return self.standardised(read_logits(output, self._output, self.output_keys))

    def standardised(self, outputs: torch.Tensor) -> torch.Tensor:
        """The outputs in the form that `record` takes. Doing it twice changes nothing."""
        return outputs

    def judge(self, outputs: Iterable[Batch] | torch.Tensor) -> Evaluation:
        """The score, from the outputs for all inputs in order: in batches, or as one tensor."""
        records = self.records_of([(slice(None), outputs)] if torch.is_tensor(outputs) else outputs)
        return Evaluation(self.metric.score(records), records)

    def records_of(self, batches: Iterable[Batch]) -> Records:
        return joined(
            {**self.record(outputs, rows), "finite": are_finite(outputs)}
            for rows, outputs in batches
        )


def are_finite(outputs: torch.Tensor) -> torch.Tensor:
    """For each input. A dense output's sum or extremes tell far sooner than all its values."""
    values = outputs.reshape(len(outputs), -1)
    if values.shape[1] < DENSE:
        return values.isfinite().all(1)
    if (finite := values.sum(1).isfinite()).all():
        return finite
    return values.amax(1).isfinite() & values.amin(1).isfinite()  # A sum can overflow.


def joined(parts: Iterable[Records]) -> Records:
    first, *rest = parts
    return {
        name: (torch.cat([column, *(part[name] for part in rest)]) if rest else column).cpu()
        for name, column in first.items()
    }


def _share(marks: torch.Tensor) -> float:
    return int(marks.sum()) / len(marks)
