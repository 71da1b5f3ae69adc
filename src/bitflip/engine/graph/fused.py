"""Running a graph's small convolutions in our own kernels, each with the layers around it."""

import copy
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import fx

from bitflip.engine.graph import direct, winograd
from bitflip.engine.graph.graph import (
    Graph,
    arguments,
    aten,
    batch_norm,
    example,
    kind,
    seconds_for,
    shape_of,
)
from bitflip.engine.graph.plan import Plan, Run
from bitflip.engine.graph.simd import LANES, Floats
from bitflip.engine.graph.windows import Window

MOST_FILTERS = 128 * 128
"""Transformed filters are four times as large, and beyond this they crowd the cache."""
SHARE_WORTH_IT = 0.4
NO_ADDEND = np.empty((0, 0, 0, 0), np.float32)


class Block(NamedTuple):
    """A convolution, with any padding before it and any batch norm, addition and ReLU after it."""

    nodes: list[fx.Node]
    convolve: Callable[..., None]
    filters: Floats
    bias: Floats
    addend: fx.Node | None
    shape: tuple[int, ...]

    def run(self, run: Run) -> torch.Tensor:
        x = _channels_last(run.value(self.nodes[0].all_input_nodes[0]))
        addend = _channels_last(run.value(self.addend)) if self.addend else NO_ADDEND
        floor = 0.0 if kind(self.nodes[-1]) is aten.relu else -math.inf
        out = torch.empty((len(x), *self.shape), dtype=torch.float32, device="cpu")
        self.convolve(x, self.filters, self.bias, addend, floor, out.numpy())
        return out.permute(0, 3, 1, 2)


class FusedPlan(Plan):
    """For the weights that the blocks were made from.

    A huge value's rounding error spreads over its tile, so beside one the result is only rough.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Collection[fx.Node],
        given: Collection[fx.Node],
        blocks: list[Block],
    ) -> None:
        super().__init__(graph, wanted, given)
        steps = set(self.steps)
        self._blocks = {b.nodes[-1]: b for b in blocks if steps.issuperset(b.nodes)}
        fused = sum(seconds_for(node) for block in self._blocks.values() for node in block.nodes)
        self.is_worth_it = fused > SHARE_WORTH_IT * self.seconds
        inner = {node for block in self._blocks.values() for node in block.nodes[:-1]}
        self.steps = [step for step in self.steps if step not in inner]
        self._released = self._last_uses(self._operands_of)

    def refreshed(self, sources: Collection[fx.Node]) -> Self:
        """A copy for what these constants hold now."""
        plan = copy.copy(self)
        plan._blocks = self._blocks | {
            last: _with_weights(self._graph, block.nodes, block.addend)
            for last, block in self._blocks.items()
            if any(operand in sources for operand in self._operands_of(last))
        }
        return plan

    def _operands_of(self, step: fx.Node) -> list[fx.Node]:
        nodes = self._blocks[step].nodes if step in self._blocks else [step]
        return [operand for node in nodes for operand in node.all_input_nodes]

    def _compute(self, step: fx.Node, run: Run) -> Any:
        return self._blocks[step].run(run) if step in self._blocks else super()._compute(step, run)


def blocks_in(graph: Graph) -> list[Block]:
    """With the weights as they are now."""
    blocks, taken = [], set[fx.Node]()
    for node in graph.nodes:
        if _suits(graph, node):
            blocks.append(_block_from(graph, node, taken))
            taken.update(blocks[-1].nodes)
    return blocks


def _suits(graph: Graph, node: fx.Node) -> bool:
    if kind(node) is not aten.conv2d or graph.axis.get(node) != 0 or len(shape_of(node)) != 4:
        return False
    given = arguments(node)
    weight = graph.constants.get(given["weight"])
    if weight is None or given["groups"] != 1 or given["bias"] not in (None, *graph.constants):
        return False
    outputs, inputs = weight.shape[:2]
    return (
        all(axis.dilation == 1 for axis in Window.of(node).axes)
        and (weight.dtype, example(node).dtype, weight.is_cpu)
        == (torch.float32, torch.float32, True)
        and outputs % LANES == inputs % LANES == 0
        and outputs * inputs <= MOST_FILTERS
    )


def _suits_winograd(window: Window) -> bool:
    axes, tile = window.axes, winograd.TILE
    filled = math.prod(axis.length / (math.ceil(axis.length / tile) * tile) for axis in axes)
    return filled > 0.6 and all((a.taps, a.stride, a.padding) == (3, 1, 1) for a in axes)


def _is_its_padding(graph: Graph, node: fx.Node) -> bool:
    if kind(node) is not aten.pad or len(graph.users[node]) > 1:
        return False
    given = arguments(node)
    is_spatial = len(given["pad"]) == 4 and all(type(n) is int and n >= 0 for n in given["pad"])
    return is_spatial and given["mode"] == "constant" and not given["value"]


def _block_from(graph: Graph, convolution: fx.Node, taken: set[fx.Node]) -> Block:
    before, addend = convolution.all_input_nodes[0], None
    nodes = [before, convolution] if _is_its_padding(graph, before) else [convolution]

    def following(operation: Any) -> fx.Node | None:
        users = graph.users[nodes[-1]]
        is_next = len(users) == 1 and users[0].target is operation and users[0] not in taken
        return users[0] if is_next and not users[0].kwargs else None

    norm = following(batch_norm)
    if norm and all(operand in graph.constants for operand in norm.all_input_nodes[1:]):
        nodes.append(norm)
    if (add := following(aten.add.Tensor)) and len(add.all_input_nodes) == 2:
        (other,) = set(add.all_input_nodes) - {nodes[-1]}
        is_alike = (shape_of(other), graph.axis.get(other)) == (shape_of(convolution), 0)
        if is_alike and example(other).dtype == torch.float32:
            nodes, addend = [*nodes, add], other
    nodes += filter(None, [following(aten.relu.default)])
    return _with_weights(graph, nodes, addend)


def _with_weights(graph: Graph, nodes: list[fx.Node], addend: fx.Node | None) -> Block:
    """The batch norm is folded into the convolution."""
    is_padded = kind(nodes[0]) is aten.pad
    given, window = arguments(nodes[is_padded]), Window.of(nodes[is_padded])
    weight = graph.constants[given["weight"]]
    bias = graph.constants[given["bias"]] if given["bias"] else weight.new_zeros(len(weight))
    for norm in (node for node in nodes if node.target is batch_norm):
        settings: Any = fx.node.map_arg(norm.args[1:], graph.constants.get)
        scale, shift, mean, variance, _, eps = settings
        gain = (1 if scale is None else scale) / (variance + eps).sqrt()
        weight = weight * gain.view(-1, 1, 1, 1)
        bias = (bias - mean) * gain + (0 if shift is None else shift)
    if _suits_winograd(window) and not is_padded:
        convolve, filters = winograd.convolve, winograd.transformed_filters(weight)
    else:
        left, _, above, _ = arguments(nodes[0])["pad"] if is_padded else (0,) * 4
        down, across = window.axes
        steps = down.stride, across.stride, down.padding + above, across.padding + left
        convolve, filters = partial(direct.convolve, steps), direct.packed_filters(weight)
    shape = *(axis.outputs for axis in window.axes), len(weight)
    return Block(nodes, convolve, filters, bias.numpy().copy(), addend, shape)


def _channels_last(value: torch.Tensor) -> Floats:
    return value.permute(0, 2, 3, 1).contiguous().numpy()
