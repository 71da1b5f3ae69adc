"""The roles of a module's tensors: by its exported graph, or by the layers that hold them."""

from collections.abc import Hashable, Sequence
from operator import attrgetter

import torch
from torch import fx, nn

from bitflip.backends.roles import Dataflow, Operation, Role, SlotRoles, is_vector
from bitflip.backends.weight import Weight
from bitflip.torch_internals import uncompiled_name

CONVOLUTIONS = [f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)]
SLOTS: SlotRoles = {
    **{name: {1: "weight", 2: "bias"} for name in ("linear", "convolution", *CONVOLUTIONS)},
    **{name: {0: "embedding"} for name in ("embedding", "embedding_bag")},
    **{name: {2: "norm", 3: "norm"} for name in ("layer_norm", "native_layer_norm", "group_norm")},
    **{
        name: {1: "norm", 2: "norm"}
        for name in (
            "batch_norm",
            "instance_norm",
            "native_group_norm",
            "_native_batch_norm_legit_no_training",
        )
    },
    "rms_norm": {2: "norm"},
    "addmm": {0: "bias"},
}


def roles_in(model: nn.Module, weights: Sequence[Weight]) -> dict[Weight, Role]:
    layers = {uncompiled_name(path): m for path, m in model.named_modules(remove_duplicate=False)}
    by_use = _roles_by_use(model)
    roles: dict[Weight, Role] = {}
    for weight in weights:
        found = [_role_by_layer(name, weight, layers) for name in (weight.name, *weight.aliases)]
        by_layer = "embedding" if "embedding" in found else found[0]  # Also if the head shares it.
        roles[weight] = by_layer if weight.is_buffer else by_use.get(id(weight.tensor), by_layer)
    return roles


def _role_by_layer(name: str, weight: Weight, layers: dict[str, nn.Module]) -> Role:
    # Parametrizations and tensor subclasses put parts of their own after the tensor's name.
    path, _, own = name.replace("parametrizations.", "").rpartition(".")
    while path not in layers:
        path, _, outer = path.rpartition(".")
        own = f"{outer}.{own}"
    layer, own = layers[path], own.lower()
    kinds = [getattr(layer, "original_name", ""), *(kind.__name__ for kind in type(layer).__mro__)]
    held = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
    is_quantized = "." in own or any(
        "zero_point" in key or (_has_narrow_codes(tensor) and tensor.ndim > 1)
        for key, tensor in held.items()
    )
    if is_quantized and ("zero_point" in own or own.endswith("zeros")):
        return "zero_point"
    if is_quantized and "scale" in own:
        return "scale"
    if weight.is_buffer and not ("weight" in own and _has_narrow_codes(weight.tensor)):
        return "buffer"
    is_flat = is_vector(weight.shape)
    if any(k.endswith("Norm") or (is_flat and "Norm" in k and "Linear" not in k) for k in kinds):
        return "norm"
    if "bias" in own:
        return "bias"
    if "embed" in own or {"Embedding", "EmbeddingBag"} & set(kinds):
        return "embedding"
    is_beside_a_matrix = len(weight.shape) == 1 and any(
        tensor.ndim > 1 and weight.size in tensor.shape for tensor in held.values()
    )
    return "bias" if is_beside_a_matrix and "weight" not in own else "weight"


def _has_narrow_codes(tensor: torch.Tensor) -> bool:
    return tensor.element_size() == 1 and tensor.dtype != torch.bool


def _roles_by_use(model: nn.Module) -> dict[int, Role]:
    """By each tensor's id. An exported graph has no layers left, but its operators tell."""
    holder = model if isinstance(model, fx.GraphModule) else vars(model).get("graph")
    if not isinstance(holder, fx.GraphModule):
        return {}
    tensors = {n: attrgetter(n.target)(holder) for n in holder.graph.find_nodes(op="get_attr")}
    operations = [
        Operation(
            getattr(node.target, "__name__", "").partition(".")[0],
            [argument if isinstance(argument, fx.Node) else None for argument in node.args],
            [node],
        )
        for node in holder.graph.nodes
        if node.op == "call_function"
    ]
    shapes: dict[Hashable, Sequence[int]] = {
        node: tensor.shape for node, tensor in tensors.items() if torch.is_tensor(tensor)
    }
    flow = Dataflow(operations, shapes, SLOTS)
    return {id(tensor): role for node, tensor in tensors.items() if (role := flow.role_of(node))}
