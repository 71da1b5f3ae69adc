"""Rewrites of a captured graph that keep every value, and leave fewer kinds of node to know."""

import operator
from typing import Any

import torch
from torch import fx, nn

from bitflip.engine.graph.graph import arguments, aten, batch_norm, example, kind, shape_of
from bitflip.torch_internals import BATCH_NORM_WITH_STATISTICS, UNSAFE_VIEW


def simplify(graph: fx.Graph, module: nn.Module) -> None:
    for node in list(graph.nodes):
        if node.target in (aten.view.default, UNSAFE_VIEW):
            node.target = aten.reshape.default  # Replayed values may lie otherwise in memory.
        elif kind(node) is aten.squeeze:
            _spare_the_batch_axis(node)
        elif _is_identity(node):
            node.replace_all_uses_with(node.args[0])
        elif _is_batch_norm_output(node):
            node.target, node.args = batch_norm, node.args[0].args
        elif source := _input_of_silu(node):
            node.target, node.args = aten.silu.default, (source,)
        elif _is_fused_attention(node, module):
            mask = arguments(node)["attn_mask"]
            node.target, node.args, node.kwargs = fused_attention, (*node.args[:3], mask), {}
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    for node in list(graph.nodes):
        if kind(node) is aten.linear and len(node.users) == 1:
            _unflatten_before(node, next(iter(node.users)))


def _spare_the_batch_axis(squeeze: fx.Node) -> None:
    """As the model wrote it, a squeeze would also drop the axis of a batch of one."""
    source = squeeze.all_input_nodes[0]
    shape = example(source).shape
    named: Any = squeeze.args[1] if len(squeeze.args) > 1 else range(len(shape))
    named = [named] if isinstance(named, int) else named
    axes = [axis for axis in named if shape and isinstance(shape[axis], int) and shape[axis] == 1]
    if not axes:
        squeeze.replace_all_uses_with(source)
    elif len(axes) < len(named):
        squeeze.target, squeeze.args = aten.squeeze.dims, (source, axes)


def _is_batch_norm_output(node: fx.Node) -> bool:
    is_first = node.target is operator.getitem and node.args[1:] == (0,)
    return is_first and kind(node.all_input_nodes[0]) is BATCH_NORM_WITH_STATISTICS


def _input_of_silu(node: fx.Node) -> fx.Node | None:
    """Files spell it as `x * sigmoid(x)`, which is twice the work. Half precision rounds twice."""
    if node.target is not aten.mul.Tensor or len(operands := node.all_input_nodes) != 2:
        return None
    x, gate = sorted(operands)
    is_gated = kind(gate) is aten.sigmoid and gate.args == (x,)
    return x if is_gated and example(x).dtype == torch.float32 else None


def _is_identity(node: fx.Node) -> bool:
    is_idle_dropout = kind(node) in (aten.dropout, aten.feature_dropout) and not node.args[2]
    return is_idle_dropout or kind(node) in (aten.clone, aten.contiguous, aten.alias)


def _unflatten_before(linear: fx.Node, after: fx.Node) -> None:
    """Attention flattens inputs and positions for a linear layer, which hides each input's rows."""
    if kind(after) is not aten.reshape or shape_of(after)[-1:] != shape_of(linear)[-1:]:
        return
    features: Any = linear.args[0]
    lengths: Any = after.args[1]
    if len(lengths) <= len(shape_of(linear)):
        return
    width = shape_of(features)[-1]
    with linear.graph.inserting_before(after):
        unflat = linear.graph.call_function(
            aten.reshape.default, (features, [*lengths[:-1], width])
        )
    unflat.meta["val"] = example(after).new_empty((*example(after).shape[:-1], width))
    after.target, after.args, after.kwargs = (
        linear.target,
        (unflat, *linear.args[1:]),
        linear.kwargs,
    )
    linear.graph.erase_node(linear)


def _is_fused_attention(node: fx.Node, module: nn.Module) -> bool:
    """torch runs batch-first self-attention in a fused kernel, which it does not export."""
    if kind(node) is not aten.scaled_dot_product_attention or not node.meta.get("nn_module_stack"):
        return False
    given = arguments(node)
    try:
        owner = module.get_submodule([*node.meta["nn_module_stack"].values()][-1][0])
    except AttributeError:
        return False
    is_plain = not (given["is_causal"] or given["dropout_p"] or given["scale"])
    is_self = shape_of(given["query"]) == shape_of(given["key"])
    return isinstance(owner, nn.MultiheadAttention) and owner.batch_first and is_plain and is_self


def fused_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    """In the fused kernel's order, which scales first and so overflows later."""
    scores: torch.Tensor = (query * query.shape[-1] ** -0.5) @ key.mT
    return (scores if mask is None else scores + mask).softmax(-1) @ value
