"""Running the whole graph on any inputs, with damage in any of its weights."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import fx

from bitflip.engine.baseline import Baseline
from bitflip.engine.graph.captured import Captured
from bitflip.engine.graph.fused import FusedPlan
from bitflip.engine.graph.nan import NanExtent
from bitflip.engine.graph.plan import Plan
from bitflip.engine.threads import for_each
from bitflip.tasks.base import Batch
from bitflip.tasks.inputs import Inputs

FAR_FROM_OVERFLOW = 1e25


class WholeGraph:
    def __init__(self, captured: Captured, baseline: Baseline, inputs: Inputs) -> None:
        self._graph = graph = captured.graph
        self._fatal = captured.fatal
        self._batch_size = captured.activations.block_size
        self._backend = baseline.backend
        self._inputs = dict(zip(graph.inputs, inputs.tensors, strict=True))
        self._plain = Plan(graph, [graph.output], graph.inputs)
        self._fused = FusedPlan(graph, [graph.output], graph.inputs, captured.blocks)
        self.is_fused = self._fused.is_worth_it

    def with_damage(
        self, sources: Collection[fx.Node], is_wild: bool
    ) -> Callable[[torch.Tensor], list[Batch]]:
        """From rows to their outputs, for as long as the `sources` hold what they do now."""
        if is_wild or not self.is_fused:
            return partial(self._plainly, fatal=self._fatal if is_wild else None)
        return partial(self._in_fused_blocks, self._fused.refreshed(sources))

    def _plainly(
        self, rows: torch.Tensor, fatal: dict[fx.Node, NanExtent] | None = None
    ) -> list[Batch]:
        return [(own, self._run(self._plain, own, fatal)) for own in rows.split(self._batch_size)]

    def _in_fused_blocks(self, plan: FusedPlan, rows: torch.Tensor) -> list[Batch]:
        threads, outputs = torch.get_num_threads(), {}
        parts = rows.tensor_split(min(-(-len(rows) // self._batch_size) * threads, len(rows)))

        def fill(number: int) -> None:
            outputs[number] = self._run(plan, parts[number], None)

        for_each(fill, range(len(parts)))
        if all((own.abs() < FAR_FROM_OVERFLOW).all() for own in outputs.values()):
            return [(own, outputs[number]) for number, own in enumerate(parts)]
        return self._plainly(rows)

    def _run(
        self, plan: Plan, rows: torch.Tensor, fatal: dict[fx.Node, NanExtent] | None
    ) -> torch.Tensor:
        def supply(node: fx.Node, alive: torch.Tensor | None) -> torch.Tensor:
            return self._backend.admit(self._inputs[node][rows if alive is None else rows[alive]])

        return plan.output(supply, len(rows), fatal)
