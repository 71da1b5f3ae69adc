"""What guides a search: the health of the model as it is now, after each of some more flips."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from bitflip.backends.storage import Damage, damaged
from bitflip.backends.stored import StoredTensor, Values
from bitflip.engine.attack.objectives import KeptAnswers, Nearness
from bitflip.engine.baseline import Baseline, blaming_the_inputs
from bitflip.engine.fast.screen import leaves_for
from bitflip.engine.graph.captured import Captured
from bitflip.engine.graph.plan import Plan
from bitflip.engine.graph.replays import PairRunner
from bitflip.engine.outcomes import Changes, NoShortcut
from bitflip.engine.pairs import grids
from bitflip.engine.plain import run_task, unless_it_crashes
from bitflip.faults.flips import Index
from bitflip.tasks.base import BatchedTask

Gradients = dict[StoredTensor, torch.Tensor]


class Guide(ABC):
    """Make it while the model is running and clean."""

    inputs = 1
    description: str

    @contextmanager
    def after(self, damage: Sequence[Damage]) -> Iterator[None]:
        """The other methods are for the length of this block."""
        with damaged(damage):
            yield

    def gradients(self, tensors: Sequence[StoredTensor]) -> Gradients:
        """Of the health, for those that have one."""
        return {}

    @abstractmethod
    def health(self, changes: Changes, inputs: Index) -> Values:
        """With each flip alone, summed over those of the search's inputs."""


class ByScore(Guide):
    """For a task that can only run whole."""

    description = "the widest steps, tried on the whole task"

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline

    def health(self, changes: Changes, inputs: Index) -> Values:
        scores = []
        for flip in range(len(changes)):
            with damaged(changes.damage(flip)):
                scores.append(run_task(self._baseline).score)
        return self._baseline.criterion.health(scores)


class ByOutputs(Guide):
    """The `task` has the search's inputs, and only reads the model's outputs."""

    def __init__(self, baseline: Baseline, task: BatchedTask) -> None:
        self._backend, self._task, self.inputs = baseline.backend, task, len(task)
        self._batch_size = baseline.settings.batch_size
        with blaming_the_inputs(task), self._backend.keeping_state():
            clean = self._outputs(torch.arange(len(task)))
        self._width, self._device = clean[0].numel(), clean.device
        has_classes = task.answers_are_classes and clean.shape[1] > 1
        self._objective = KeptAnswers(clean) if has_classes else Nearness(clean)
        self._clean: Captured | None = None
        self._now: Captured | None = None
        self._runners: dict[StoredTensor, PairRunner | None] = {}
        try:
            self._clean = Captured(replace(baseline, task=task), task, clean, None)
            self.description = "gradients, and then real tries from cached activations"
        except NoShortcut as reason:
            self.description = f"the widest steps, tried by the plain loop: {reason}"

    @contextmanager
    def after(self, damage: Sequence[Damage]) -> Iterator[None]:
        with damaged(damage):
            self._now, self._runners = self._clean and self._clean.as_it_is_now(), {}
            yield

    def gradients(self, tensors: Sequence[StoredTensor]) -> Gradients:
        if (captured := self._now) is None:
            return {}
        graph, activations = captured.graph, captured.activations
        sources = {source: t for t in tensors if (source := captured.only_source_of(t))}
        plan = Plan(graph, [graph.output], graph.inputs)
        with torch.inference_mode(False), torch.enable_grad(), suppress(RuntimeError, ValueError):
            leaves = leaves_for(graph, sources)
            for block in activations.blocks():
                inputs = {n: x.clone() for n, x in activations.get(plan.given, block).items()}
                rows = torch.from_numpy(activations.inputs_in(block)).to(self._device)
                (outputs,) = plan.values(lambda n, _: inputs[n], len(rows), leaves)  # noqa: B023
                self._objective.health(outputs, rows).sum().backward()
            found = ((sources[source], leaf.grad) for source, leaf in leaves.items())
            return {t: g.to_dense().nan_to_num(0) for t, g in found if g is not None}
        return {}  # Some operator has no derivative.

    def health(self, changes: Changes, inputs: Index) -> Values:
        rows = torch.from_numpy(inputs).to(self._device)
        if runner := self._runner_for(changes.tensor):
            parts = grids(runner, changes, np.arange(len(changes)), inputs, self._width)
            each = (outputs for part in parts for outputs in part.outputs)
            return np.array([float(self._objective.health(own, rows).sum()) for own in each])
        healths = np.zeros(len(changes))
        for flip in range(len(changes)):
            with damaged(changes.damage(flip)):
                outputs = unless_it_crashes(self._backend, partial(self._outputs, rows.cpu()))
            healths[flip] = 0 if outputs is None else self._objective.health(outputs, rows).sum()
        return healths

    def _runner_for(self, tensor: StoredTensor) -> PairRunner | None:
        if self._now and tensor not in self._runners:
            self._runners[tensor] = None
            with suppress(NoShortcut):
                self._runners[tensor], _ = self._now.runner_for(tensor)
        return self._runners.get(tensor)

    def _outputs(self, rows: torch.Tensor) -> torch.Tensor:
        batches = rows.split(self._batch_size)
        return torch.cat([self._task.output_for(self._backend, own) for own in batches])
