"""A vote and a limit, written into one of torch's graphs."""

from collections.abc import Callable
from operator import attrgetter

import torch
from torch import fx, nn

from bitflip.guard.harden.editor import CEILING, MEAN, SPARE
from bitflip.guard.harden.limits import Limit


def triple(module: fx.GraphModule, name: str) -> None:
    """One flip leaves two copies equal. Unlike a median, this vote also outvotes NaN."""
    graph, tensor = module.graph, attrgetter(name)(module)
    nodes = [node for node in graph.find_nodes(op="get_attr") if node.target == name]
    if any(_writes(user, node) for node in nodes for user in node.users):
        return  # It is state, which the spares would soon outvote.
    names = [_add(module, f"{name}{SPARE}{n}", tensor) for n in (1, 2)]
    for node in nodes:
        with graph.inserting_before(node.next):
            first, second = map(graph.get_attr, names)
            agree = graph.call_function(torch.eq, (node, first))
            vote = graph.call_function(torch.where, (agree, node, second))
        node.replace_all_uses_with(vote, lambda user: user not in (agree, vote))  # noqa: B023


def hold(
    module: fx.GraphModule,
    node: fx.Node,
    limit: Limit,
    name: str,
    *,
    is_tripled: bool,
    bypasses: Callable[[fx.Node], bool] = lambda _: False,
) -> None:
    """Only outliers read the mean, so a flip in that alone does nothing."""
    graph, readers = module.graph, [user for user in node.users if not bypasses(user)]
    device = next(iter(module.state_dict().values())).device
    names = [
        _add(module, name + end, nn.Parameter(values.to(device), requires_grad=False))
        for end, values in ((CEILING, limit.ceiling), (MEAN, limit.mean))
    ]
    with graph.inserting_before(node.next):
        ceiling, mean = map(graph.get_attr, names)
        if limit.trailing:
            shape = -1, *[1] * limit.trailing
            ceiling, mean = (graph.call_method("view", (own, shape)) for own in (ceiling, mean))
        is_inside = graph.call_function(
            torch.lt, (graph.call_function(torch.abs, (node,)), ceiling)
        )
        held = graph.call_function(torch.where, (is_inside, node, mean))
    for reader in readers:
        reader.replace_input_with(node, held)
    if is_tripled:
        triple(module, names[0])


def _writes(user: fx.Node, node: fx.Node) -> bool:
    name = getattr(user.target, "__name__", str(user.target)).partition(".")[0]
    return name.endswith("_") and user.args[0] is node


def _add(module: nn.Module, name: str, like: torch.Tensor) -> str:
    path, _, own = name.rpartition(".")
    owner, copy = module.get_submodule(path), like.detach().clone()
    if isinstance(like, nn.Parameter):
        owner.register_parameter(own, nn.Parameter(copy, requires_grad=False))
    else:
        owner.register_buffer(own, copy)
    return name
