"""Running the part of a graph that lies between given values and wanted ones."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import fx

from bitflip.engine.graph.graph import (
    CONVOLUTIONS,
    Graph,
    aten,
    batch_norm,
    batch_norm_in_place,
    bytes_in,
    example,
    is_size,
    kind,
    seconds_for,
    shape_of,
    size_at,
    upstream,
    varying_axes,
)
from bitflip.engine.graph.nan import NanExtent, doomed_rows

Supply = Callable[[fx.Node, torch.Tensor | None], Any]
"""A given value, for the rows of the batch that are still alive, or for all of them."""

FRESH = CONVOLUTIONS | {aten.linear, aten.add, aten.relu, batch_norm}
IN_PLACE: dict[Any, Any] = {
    aten.relu.default: torch.relu_,
    aten.silu.default: aten.silu_.default,
    aten.add.Tensor: aten.add_.Tensor,
    batch_norm: batch_norm_in_place,
}
# Their kernels for the two layouts overflow differently, so they get the model's own.
LAYOUT_MATTERS = {aten.group_norm, aten.instance_norm}
HEAVY = CONVOLUTIONS | {aten.linear}


class Plan:
    def __init__(
        self,
        graph: Graph,
        wanted: Collection[fx.Node],
        given: Collection[fx.Node],
    ) -> None:
        self._graph = graph
        self._wanted = wanted
        involved = upstream(wanted, stop=given)
        nodes = [node for node in graph.nodes if node in involved]
        self.given = [node for node in nodes if node in given]
        self.steps = [
            node
            for node in nodes
            if node not in given and node not in graph.constants and not is_size(node)
        ]
        self._released = self._last_uses(lambda step: step.all_input_nodes)
        self._in_place = {s: IN_PLACE[s.target] for s in self.steps if self._can_overwrite(s)}
        batched = [node for node in nodes if node in graph.batched]
        self.widest = max(map(bytes_in, batched), default=1)
        self.seconds = sum(seconds_for(step) for step in self.steps if step in graph.batched)

    @classmethod
    def after(
        cls,
        graph: Graph,
        changed: set[fx.Node],
        given: Collection[fx.Node] = (),
    ) -> "Plan":
        """Computes the output where `changed` values are new, and others can come from a cache."""
        clean = (node for node in graph.nodes if node not in changed and graph.is_cacheable(node))
        return cls(graph, [graph.output], {*given, *clean})

    def values(
        self, supply: Supply, rows: int, constants: Mapping[fx.Node, Any] | None = None
    ) -> list[Any]:
        """The wanted values. `constants` stand in for the graph's own."""
        batch = Run(self._graph, supply, rows, dict(constants or {}))
        for step in self.steps:
            self._execute(step, batch)
        return [batch.value(node) for node in self._wanted]

    def output(
        self, supply: Supply, rows: int, fatal: Mapping[fx.Node, NanExtent] | None
    ) -> torch.Tensor:
        """The graph's output. With `fatal`, a row leaves the batch once it can only end as NaN."""
        graph = self._graph
        batch = Run(graph, supply, rows, {})
        for step in self.steps:
            # Looking for NaN makes a GPU wait, which costs it more than the rows do.
            if fatal and kind(step) in HEAVY and example(step).is_cpu:
                operand = step.all_input_nodes[0]
                batch.drop_doomed(operand, fatal[operand])
                if not batch.rows:
                    break
            self._execute(step, batch)
        if batch.alive is None:
            return batch.value(graph.output)  # type: ignore[no-any-return]
        shape, dtype = (rows, *shape_of(graph.output)[1:]), example(graph.output).dtype
        outputs = torch.full(shape, torch.nan, dtype=dtype, device=batch.alive.device)
        if batch.rows:
            outputs[batch.alive] = batch.value(graph.output)
        return outputs

    def _last_uses(
        self, operands_of: Callable[[fx.Node], list[fx.Node]]
    ) -> dict[fx.Node, list[fx.Node]]:
        """The values that are no longer needed after each step."""
        released: dict[fx.Node, list[fx.Node]] = {step: [] for step in self.steps}
        last_user = {operand: step for step in self.steps for operand in operands_of(step)}
        for operand, step in last_user.items():
            if operand not in self._wanted:
                released[step].append(operand)
        return released

    def _execute(self, step: fx.Node, batch: "Run") -> None:
        batch.values[step] = self._compute(step, batch)
        for operand in self._released[step]:
            batch.values.pop(operand, None)

    def _compute(self, step: fx.Node, batch: "Run") -> Any:
        args: Any = fx.node.map_arg(step.args, batch.value)
        function: Any = step.target
        if step in self._in_place and not torch.is_grad_enabled():
            function = self._in_place[step]
        elif kind(step) in LAYOUT_MATTERS:
            if example(step).is_contiguous():
                args = (args[0].contiguous(), *args[1:])
        elif kind(step) is aten.conv2d and args[0].ndim == 4 and args[0].is_cpu:  # Much faster so.
            args = (args[0].contiguous(memory_format=torch.channels_last), *args[1:])
        return function(*args, **fx.node.map_arg(step.kwargs, batch.value))

    def _can_overwrite(self, step: fx.Node) -> bool:
        if step.target not in IN_PLACE:
            return False
        operand = step.all_input_nodes[0]
        is_own = kind(operand) in FRESH and operand not in (*self.given, *self._wanted)
        fits = (shape_of(operand), example(operand).dtype) == (shape_of(step), example(step).dtype)
        alone = len(self._graph.users[operand]) == 1 and step.args[0] is operand
        if step.target is batch_norm:  # Only some of its kernels can, and not in mixed precision.
            alone &= example(step).is_cpu and example(step).dtype == torch.float32
            alone &= kind(operand) is aten.conv2d
        return is_own and fits and alone and varying_axes(operand) == varying_axes(step)


class Run:
    """The values of one run of a plan."""

    def __init__(self, graph: Graph, supply: Supply, rows: int, values: dict[fx.Node, Any]) -> None:
        self._graph = graph
        self._supply = supply
        self.rows = rows
        self.values = values
        self.alive: torch.Tensor | None = None

    def value(self, node: fx.Node) -> Any:
        if node in self.values:
            return self.values[node]
        if node in self._graph.constants:
            return self._graph.constants[node]
        if is_size(node):
            return size_at(example(node).node.expr, self.rows)
        return self.values.setdefault(node, self._supply(node, self.alive))

    def drop_doomed(self, node: fx.Node, extent: NanExtent) -> None:
        axis = self._graph.axis
        if extent == NanExtent.UNKNOWN or node not in axis:
            return
        doomed = doomed_rows(self.value(node), axis[node], extent)
        if doomed is None or any(varying_axes(n) and n not in axis for n in self.values):
            return
        kept = (~doomed).nonzero()[:, 0]
        self.rows = len(kept)
        self.alive = kept if self.alive is None else self.alive[kept]
        for held, value in self.values.items():
            if held in axis:
                self.values[held] = pick_rows(value, axis[held], kept)


def pick_rows(value: torch.Tensor, axis: int, rows: torch.Tensor) -> torch.Tensor:
    """A copy of some rows. Unlike `index_select` alone, it keeps channels last where they are."""
    if axis == 0 and value.ndim > 2 and value.stride(1) == 1 and not value.is_contiguous():
        return value.movedim(1, -1).index_select(0, rows).movedim(-1, 1)
    return value.index_select(axis, rows)
