"""Hardening a `.pt2` file, and writing a hardened module as one."""

import io
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import fx, nn

from bitflip.backends.exported import NODES, ExportedBackend, load_program, module_of, stand_ins_of
from bitflip.backends.roles import Operation, is_vector
from bitflip.errors import BitflipError, brief
from bitflip.guard.harden.editor import MARK, Candidate, Editor, Plan
from bitflip.guard.harden.fx_edits import hold, triple
from bitflip.guard.harden.limits import Profile
from bitflip.guard.harden.sites import KEEPING_CHANNELS, Layers
from bitflip.progress import silenced
from bitflip.tasks.base import Runnable
from bitflip.tasks.inputs import Inputs
from bitflip.torch_internals import tree_flatten


class ExportedEditor(Editor):
    def __init__(self, backend: ExportedBackend) -> None:
        self._path = backend.path
        self._program = load_program(self._path)
        self._module = module = module_of(self._program)
        graph = module.graph
        operations = [_operation_of(node) for node in graph.nodes if node.op == "call_function"]
        inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        self._layers = Layers(operations, inputs, _operation_of(graph.output_node()).inputs)
        read = (str(node.target) for node in graph.find_nodes(op="get_attr") if node.users)
        held = {name: attrgetter(name)(module) for name in read}
        self.in_layers, last = self._layers.weights, self._layers.in_last_layers
        self.candidates = {
            name: Candidate(own.numel(), is_vector(own.shape), name in last)
            for name, own in held.items()
            if torch.is_tensor(own) and own.is_floating_point()
        }

    @contextmanager
    def observed(self, profile: Profile) -> Iterator[Runnable]:
        backend, sites = ExportedBackend(str(self._path)), self._layers.sites()
        backend.show_layers()
        with backend.evaluating(), ExitStack() as hooks:
            for name, site in sites.items():

                def see(*call: Any, name: str = str(name), axis: int = site.axis) -> None:
                    profile.see(name, call[-1], axis)

                layer = backend.model.get_submodule(f"{NODES}.{name}")
                hooks.enter_context(layer.register_forward_hook(see))
            yield backend

    def needless(self, tripled: Collection[str]) -> set[str]:
        return self._layers.needless(tripled)

    def hardened(self, plan: Plan) -> bytes:
        module, program = self._module, self._program

        def bypasses(reader: fx.Node) -> bool:
            return _operation_of(reader).plain_kind in KEEPING_CHANNELS

        for node in list(module.graph.nodes):
            if limit := plan.limits.get(node.name):
                hold(
                    module,
                    node,
                    limit,
                    node.name,
                    is_tripled=plan.triples_limits,
                    bypasses=bypasses,
                )
        for name in sorted(plan.tripled):
            triple(module, name)
        module.recompile()
        free = [
            [axis for axis, length in enumerate(own.shape) if not isinstance(length, int)]
            for own in stand_ins_of(program)
        ]
        args, kwargs = program.example_inputs
        return _saved(module, args, kwargs, free)


def as_a_file(model: nn.Module, examples: Inputs) -> bytes:
    """For a batch of any size."""
    return _saved(model, examples.args, examples.kwargs, [[0]] * len(examples.tensors))


def _saved(model: nn.Module, args: Any, kwargs: Any, free_axes: list[list[int]]) -> bytes:
    shapes: Any = torch.export.ShapesCollection()
    file = io.BytesIO()
    tensors = filter(torch.is_tensor, tree_flatten((args, kwargs))[0])
    for tensor, axes in zip(tensors, free_axes, strict=True):
        shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    try:
        with silenced():
            program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False)
            torch.export.save(program, file, extra_files={"bitflip": MARK})
    except Exception as error:
        raise BitflipError(
            f"torch.export cannot write the hardened model ({brief(error)}). Harden the module in "
            "Python, and keep the result with torch.save."
        ) from error
    return file.getvalue()


def _operation_of(node: fx.Node) -> Operation:
    """A stored tensor goes by its own name."""
    inputs = [str(own.target) if own.op == "get_attr" else own.name for own in node.all_input_nodes]
    return Operation(getattr(node.target, "__name__", "").partition(".")[0], inputs, [node.name])
