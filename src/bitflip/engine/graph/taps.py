"""Finding a module's values again in its captured graph."""

import torch
from torch import fx

from bitflip.engine.graph.graph import aten, is_size


@torch.library.custom_op("bitflip::tap", mutates_args=())
def tap(value: torch.Tensor, name: str) -> torch.Tensor:
    """A mark that lasts through the export."""
    return value.clone()


tap.register_fake(lambda value, name: torch.empty_like(value))


def untapped(graph: fx.Graph) -> dict[str, fx.Node]:
    """Take the marks out. Each name gets a node that just its later uses read."""
    nodes: dict[str, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=torch.ops.bitflip.tap.default):
        value, name = node.all_input_nodes[0], str(node.args[1])
        if all(user is node or is_size(user) for user in value.users):
            node.replace_all_uses_with(value)
            graph.erase_node(node)
            nodes[name] = value
        else:
            node.target, node.args, nodes[name] = aten.clone.default, (value,), node
    return nodes
