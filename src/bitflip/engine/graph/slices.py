"""Single channels of activations, one for each (flip, input) pair.

A slice has the shape `[pairs, 1, ...]`: the rows first, then the channel, then the other axes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import fx

from bitflip.engine.graph.activations import Activations
from bitflip.engine.graph.graph import (
    CONVOLUTIONS,
    Graph,
    arguments,
    aten,
    batch_norm,
    example,
    kind,
    shape_of,
)
from bitflip.engine.graph.plan import pick_rows
from bitflip.engine.graph.windows import Window

SPATIAL = {
    aten.max_pool1d: 3,
    aten.max_pool2d: 4,
    aten.avg_pool1d: 3,
    aten.avg_pool2d: 4,
    aten.adaptive_avg_pool1d: 3,
    aten.adaptive_avg_pool2d: 4,
}
# Activations that torch does not tag as pointwise in every version.
POINTWISE = {
    aten.relu6,
    aten.hardtanh,
    aten.hardswish,
    aten.hardsigmoid,
    aten.leaky_relu,
    aten.gelu,
}


@dataclass(frozen=True)
class Pairs:
    """Pairs whose inputs lie in one block. `axis` is where the activations have their channels."""

    activations: Activations
    block: int
    clean: Mapping[fx.Node, torch.Tensor]
    axis: int
    rows: torch.Tensor
    channels: torch.Tensor

    def __getitem__(self, chosen: torch.Tensor) -> Self:
        return replace(self, rows=self.rows[chosen], channels=self.channels[chosen])

    def planes(self, node: fx.Node) -> torch.Tensor:
        """The block's clean value as `[rows, channels, ...]`, with each channel in one piece."""
        return self.activations.derived(
            (node, self.axis),
            self.block,
            lambda: self._arranged(node, self.clean[node]).contiguous(),
        )

    def typical(self, node: fx.Node) -> torch.Tensor:
        """The mean magnitude of the block's clean value."""
        return self.activations.derived(
            (node, "typical"), self.block, lambda: self.clean[node].abs().mean().clamp(min=1e-20)
        )

    def slice(self, node: fx.Node, channels: torch.Tensor | None = None) -> torch.Tensor:
        planes = self.planes(node)
        at = self.rows * planes.shape[1] + (self.channels if channels is None else channels)
        return planes.flatten(0, 1).index_select(0, at).unsqueeze(1)

    def whole(self, node: fx.Node, patch: torch.Tensor | None = None) -> torch.Tensor:
        """A copy of each pair's clean value, with its channel replaced by `patch`."""
        value = pick_rows(self.clean[node], self.activations.graph.axis[node], self.rows)
        if patch is not None:
            pairs = torch.arange(len(patch), device=patch.device)
            self._arranged(node, value)[pairs, self.channels] = patch[:, 0]
        return value

    def _arranged(self, node: fx.Node, value: torch.Tensor) -> torch.Tensor:
        return value.movedim((self.activations.graph.axis[node], self.axis), (0, 1))


def keeps_channels_apart(graph: Graph, node: fx.Node, axis: int, changed: set[fx.Node]) -> bool:
    """Whether a channel of the node's value follows from the same channel of its operands."""
    if node not in graph.axis or not example(node).is_floating_point():
        return False
    _, *others = operands = node.all_input_nodes
    if node.target is batch_norm:
        return axis == 1 and all(o in graph.constants and o not in changed for o in others)
    if kind(node) in SPATIAL:
        return (graph.axis[node], axis, len(shape_of(node))) == (0, 1, SPATIAL[kind(node)])
    if kind(node) is aten.pad:
        unpadded = len(shape_of(node)) - len(arguments(node)["pad"]) // 2
        return (graph.axis[node], axis) == (0, 1) and unpadded >= 2
    is_pointwise = (
        torch.Tag.pointwise in getattr(node.target, "tags", ()) or kind(node) in POINTWISE
    )

    def is_alike(operand: fx.Node) -> bool:
        if operand in graph.constants:
            return operand not in changed and axes_along(operand, node) in ([], [axis])
        own = shape_of(operand), graph.axis.get(operand)
        return graph.is_cacheable(operand) and own == (shape_of(node), graph.axis[node])

    return is_pointwise and all(map(is_alike, operands))


def axes_along(constant: fx.Node, node: fx.Node) -> list[int]:
    """The axes of the node's value along which a constant that is broadcast to it varies."""
    shape = shape_of(constant)
    return [axis for axis, n in enumerate(shape, len(shape_of(node)) - len(shape)) if n > 1]


def run_on_slices(
    node: fx.Node, pairs: Pairs, slices: Mapping[fx.Node, torch.Tensor]
) -> torch.Tensor:
    def value(operand: fx.Node) -> Any:
        if operand in slices:
            return slices[operand]
        constant = pairs.activations.graph.constants.get(operand)
        if constant is None:
            return pairs.slice(operand)
        if node.target is batch_norm:
            return constant[pairs.channels]
        own = constant.reshape(-1)[pairs.channels] if constant.numel() > 1 else constant
        return own.view(-1, *[1] * (len(shape_of(node)) - 1)) if constant.ndim else constant

    function: Any = normalise_slices if node.target is batch_norm else node.target
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
    return function(*args, **kwargs)  # type: ignore[no-any-return]


def normalise_slices(x: torch.Tensor, *settings: Any) -> torch.Tensor:
    """Batch norm with each pair as a channel, so that it overflows just as the real layer does."""
    return batch_norm(x.reshape(1, len(x), -1), *settings).view(x.shape)


Spread = Callable[[Pairs, torch.Tensor], torch.Tensor]


def spreader(graph: Graph, node: fx.Node, axis: int, changed: set[fx.Node]) -> Spread | None:
    """For a layer whose input changed in one channel: its output, from that change alone."""
    if kind(node) not in CONVOLUTIONS | {aten.linear} or node not in graph.axis:
        return None
    given = arguments(node)
    weight = graph.constants.get(given["weight"])
    if weight is None or changed & {given["weight"], given["bias"]} or not weight.isfinite().all():
        return None
    if kind(node) is aten.linear:
        if axis != len(shape_of(node)) - 1 or weight.ndim != 2:
            return None

        def through_linear(pairs: Pairs, change: torch.Tensor) -> torch.Tensor:
            value = pairs.whole(node)
            columns = weight.T.index_select(0, pairs.channels)
            columns = columns.view(len(change), *[1] * (value.ndim - 2), -1)
            value.movedim(graph.axis[node], 0).addcmul_(change[:, 0, ..., None], columns)
            return value

        return through_linear
    if (graph.axis[node], axis, given["groups"]) != (0, 1, 1):
        return None
    window = Window.of(node)
    by_channel = weight.flatten(2).permute(1, 2, 0).contiguous()

    def through_convolution(pairs: Pairs, change: torch.Tensor) -> torch.Tensor:
        value = pairs.whole(node).movedim(1, -1).contiguous()
        taps = window.view(change).reshape(len(change), by_channel.shape[1], -1)
        flat = value.view(len(change), -1, len(weight))
        flat.baddbmm_(taps.mT, by_channel.index_select(0, pairs.channels))
        return value.movedim(-1, 1)

    return through_convolution
