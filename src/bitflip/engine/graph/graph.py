"""A model as a list of pure operations, and what is known about each value in it."""

import math
import operator
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import fx

from bitflip.backends.weight import span_of
from bitflip.torch_internals import declared_arguments

aten = torch.ops.aten

CONVOLUTIONS = {aten.conv1d, aten.conv2d, aten.conv3d}
PRODUCTS = {aten.linear, aten.matmul, aten.bmm, aten.mm}
TENSORS = (torch.Tensor, torch.nn.Parameter)

# Rough rates, which only size shards and batches. They are fixed so that every machine plans alike.
SECONDS_PER_MULTIPLY = 1.5e-11
SECONDS_PER_VALUE = 3e-10


class Graph:
    """`constants` holds the live weights, so the graph computes with whatever they hold.

    A value is `batched` if it depends on the inputs. Where one of its axes has exactly one entry
    for each input, `axis` names it, and the value can be cached and its rows picked. `taps` are the
    values that were marked as the model was captured.
    """

    def __init__(
        self,
        output: fx.Node,
        inputs: list[fx.Node],
        constants: Mapping[fx.Node, Any],
        taps: Mapping[str, fx.Node],
    ) -> None:
        self.taps = taps
        self.output = output
        self.inputs = inputs
        self.constants = constants
        live = upstream([output], stop=())
        self.nodes = [node for node in output.graph.nodes if node in live]
        self.users = {node: [u for u in node.users if u in live] for node in self.nodes}
        self.batched = self.downstream(inputs)
        self.axis = {node: axis for node in self.nodes if (axis := _batch_axis(node)) is not None}

    def downstream(self, sources: Iterable[fx.Node]) -> set[fx.Node]:
        reached = set(sources)
        for node in self.nodes:
            if not is_size(node) and not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
        return reached

    def is_cacheable(self, node: fx.Node) -> bool:
        return node in self.batched and node in self.axis

    def sources_of(self, tensor: torch.Tensor) -> list[fx.Node]:
        """The constants whose memory overlaps the tensor's, whether they are used or not."""
        start, stop = _memory_range(tensor)
        ranges = {n: _memory_range(c) for n, c in self.constants.items() if type(c) in TENSORS}
        return [node for node, (low, high) in ranges.items() if low < stop and start < high]


def batch_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    return torch.batch_norm(x, weight, bias, mean, variance, False, momentum, eps, False)


def batch_norm_in_place(x: torch.Tensor, *settings: Any) -> torch.Tensor:
    weight, bias, mean, variance, momentum, eps = settings
    out = x, mean.new_empty(0), mean.new_empty(0)
    return torch.native_batch_norm(x, weight, bias, mean, variance, False, momentum, eps, out=out)[
        0
    ]


def upstream(targets: Iterable[fx.Node], stop: Iterable[fx.Node]) -> set[fx.Node]:
    """The targets and all that they are computed from, up to and including `stop`."""
    ends, reached, waiting = set(stop), set(), list(targets)
    while waiting:
        node = waiting.pop()
        if node not in reached:
            reached.add(node)
            if node not in ends and not is_size(node):
                waiting += node.all_input_nodes
    return reached


def kind(node: fx.Node) -> Any:
    """The operator without its overload, such as `aten.add`."""
    return getattr(node.target, "overloadpacket", node.target)


def arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, defaults included."""
    schema = declared_arguments(node.target)
    given = dict(zip((argument.name for argument in schema), node.args, strict=False))
    return {argument.name: argument.default_value for argument in schema} | given | node.kwargs


def is_size(node: fx.Node) -> bool:
    """Whether the value is a number that follows from the batch size alone."""
    return isinstance(node.meta.get("val"), torch.SymInt)


@cache
def size_at(expression: Any, rows: int) -> int:
    return int(expression.subs(dict.fromkeys(expression.free_symbols, rows)))


def example(node: fx.Node) -> Any:
    """A stand-in with the value's shape and dtype. Of several values, the first."""
    value = node.meta.get("val")
    return value[0] if isinstance(value, tuple | list) and value else value


def shape_of(node: fx.Node) -> tuple[int, ...]:
    """The shape that the value has for a batch of one."""
    lengths = getattr(example(node), "shape", ())
    return tuple(n if isinstance(n, int) else size_at(n.node.expr, 1) for n in lengths)


def values_in(node: fx.Node) -> int:
    return math.prod(shape_of(node))


def bytes_in(node: fx.Node) -> int:
    value = example(node)
    return values_in(node) * value.dtype.itemsize if isinstance(value, torch.Tensor) else 0


def varying_axes(node: fx.Node) -> list[int]:
    lengths = enumerate(getattr(example(node), "shape", ()))
    return [axis for axis, n in lengths if isinstance(n, torch.SymInt) and n.node.expr.free_symbols]


def seconds_for(node: fx.Node) -> float:
    """A rough cost of computing the value for one input."""
    if node.op != "call_function" or node.target is operator.getitem:
        return 0.0
    operands: Any = node.args
    terms = 0
    if kind(node) in CONVOLUTIONS:
        terms = math.prod(shape_of(operands[1])[1:])
    elif kind(node) in PRODUCTS:
        terms = shape_of(operands[0])[-1]
    elif kind(node) is aten.scaled_dot_product_attention:
        terms = 2 * shape_of(operands[1])[-2]
    return values_in(node) * (SECONDS_PER_VALUE + terms * SECONDS_PER_MULTIPLY)


def _batch_axis(node: fx.Node) -> int | None:
    value, axes = node.meta.get("val"), varying_axes(node)
    if isinstance(value, torch.Tensor) and len(axes) == 1 and shape_of(node)[axes[0]] == 1:
        return axes[0]
    return None


def _memory_range(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span_of(tensor) * tensor.element_size()
