"""A `.pt2` file, as `torch.export.save` writes it."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind

from bitflip.backends.base import InputSpec, check_shape
from bitflip.backends.devices import moved
from bitflip.backends.module_weights import weights_of
from bitflip.backends.own_state import OwnState
from bitflip.backends.pytorch import TorchBackend
from bitflip.backends.undo import keeping_random_state
from bitflip.errors import BitflipError, brief
from bitflip.files import sha256_of
from bitflip.torch_internals import (
    CALL_LAYOUTS,
    REGISTRIES,
    clear_hooks,
    declared_arguments,
    tree_flatten,
    tree_map,
    tree_unflatten,
)

Shape = tuple[int | None, ...]
NODES = "nodes"
RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.reshape.default)
# These kernels trust that their first state fits the batch, and write past its end if it does not.
RECURRENT = re.compile(r"aten\.\w*(lstm|gru|rnn)")


class Exported(nn.Module):
    """An exported graph that takes batches of any size, under its tensors' original names."""

    graph: fx.GraphModule

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        graph = module_of(program)
        _free_first_lengths(graph)
        vars(self).update({name: vars(graph)[name] for name in REGISTRIES}, graph=graph)
        stand_ins = stand_ins_of(program)
        self.shapes = [
            tuple(n if isinstance(n, int) else None for n in tensor.shape) for tensor in stand_ins
        ]
        self.input_spec = InputSpec(self.shapes[0][1:] if len(self.shapes) == 1 else None)
        self.fixed_batch = self.shapes[0][0] if self.shapes and self.shapes[0] else None
        if self.fixed_batch and self._runs_on_any_batch(program):
            self.fixed_batch = None

    def __getstate__(self) -> dict[str, Any]:
        is_graph = isinstance(self.graph, fx.GraphModule)
        return vars(self) | ({"graph": _Code(self.graph)} if is_graph else {})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors, layout = tree_flatten((args, kwargs))
        if len(args) == len(self.shapes) == len(tensors):
            for tensor, shape in zip(tensors, self.shapes, strict=True):
                check_shape(tensor.shape, shape, "The model was exported for")
        if not (size := self.fixed_batch):
            return self.graph(*args, **kwargs)
        count, outputs = len(tensors[0]), []
        for start in range(0, count, size):
            rows = torch.arange(start, start + size).clamp(max=count - 1)
            args, kwargs = tree_unflatten([tensor[rows] for tensor in tensors], layout)
            outputs.append(self.graph(*args, **kwargs))
        return tree_map(lambda *parts: torch.cat(parts)[:count], *outputs)

    @torch.no_grad()
    def _runs_on_any_batch(self, program: torch.export.ExportedProgram) -> bool:
        """Most graphs only claim to need their batch size. Those that do not get the fast paths."""
        graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]
        is_recurrent = any(RECURRENT.match(str(node.target)) for g in graphs for node in g.nodes)
        if is_recurrent or program.graph_signature.buffers_to_mutate:
            return False
        random = torch.Generator().manual_seed(0)

        def varied(example: torch.Tensor) -> torch.Tensor:
            batch = example[torch.arange(2 * len(example) + 1) % len(example)]
            noise = torch.rand(batch.shape, generator=random)
            return batch + noise.to(batch) if batch.is_floating_point() else batch

        try:
            args, kwargs = tree_map(varied, program.example_inputs)
            state = OwnState(self, weights_of(self)[0], is_opaque=False)
            with state.kept():
                whole = self.graph(*args, **kwargs)
            with state.kept():
                in_parts = self(*args, **kwargs)
            torch.testing.assert_close(whole, in_parts, rtol=1e-3, atol=1e-4)
        except Exception:
            return False
        return True


class _Code(nn.Module):
    """A graph as it travels. Unpickling a real one would trace it again, and lose constants."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        for name, value in vars(module).items():
            if name in (*REGISTRIES, *CALL_LAYOUTS) or torch.is_tensor(value):
                vars(self)[name] = value
        code = module.graph.python_code("self")
        self._source, self._names = code.src, code.globals

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = dict(state["_names"])
        exec(state["_source"], names)
        vars(self).update(state, _function=names["forward"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": None}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_function"](self, *args, **kwargs)


class ExportedBackend(TorchBackend):
    suffix = ".pt2"
    is_defined_by_a_file = True

    model: Exported

    def __init__(self, name: str) -> None:
        self.path = path = Path(name)
        program = load_program(path)
        if _trains(program.graph):
            raise BitflipError(
                f"{path} was exported in training mode, with dropout or batch statistics. "
                "Export model.eval() instead."
            )
        super().__init__(Exported(program), path.name)
        self._file_digest = sha256_of(path)

    def structure(self) -> str:
        return self._file_digest

    def show_layers(self) -> None:
        """The graph has only operators left. Each gets a module under its own name."""
        module = self.model.graph
        for node in [] if hasattr(module, NODES) else list(module.graph.nodes):
            if node.op == "call_function" and torch.is_tensor(node.meta.get("val")):
                module.add_submodule(name := f"{NODES}.{node.name}", nn.Identity())
                with module.graph.inserting_after(node):
                    layer = module.graph.call_module(name)
                node.replace_all_uses_with(layer)
                layer.args = (node,)
        module.recompile()

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        graph, before = self.model.graph, self.device
        holders = [vars(module).values() for module in graph.modules()]
        constants = [value for values in holders for value in values if torch.is_tensor(value)]
        with super().on(device), moved(constants, device):
            try:
                _aim_at(graph, device)
                yield
            finally:
                _aim_at(graph, before)


def load_program(path: Path) -> torch.export.ExportedProgram:
    if not path.is_file():
        raise BitflipError(f"There is no file {path}. Check the path.")
    log = logging.getLogger("torch.export")
    was_disabled, log.disabled = log.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"), keeping_random_state():
            return torch.export.load(path)
    except Exception as error:
        raise BitflipError(
            f"{path} is truncated, or holds no exported program ({brief(error)}). Write it with "
            "torch.export.save, in this version of torch or an older one."
        ) from error
    finally:
        log.disabled = was_disabled


def module_of(program: torch.export.ExportedProgram) -> fx.GraphModule:
    try:
        module = program.module(check_guards=False)
    except TypeError:  # Older versions have no such guards.
        module = program.module()
    clear_hooks(module)  # They refuse any batch but the exported one.
    return module


def _free_first_lengths(module: fx.GraphModule) -> None:
    """`x.view(len(x), -1)` is exported with the batch size in it. This means the same without."""
    for node in module.graph.nodes:
        shape = getattr(node.meta.get("val"), "shape", ())
        if node.target in RESHAPES and shape and all(isinstance(n, int) and n for n in shape):
            node.args = node.args[0], [-1, *shape[1:]]
    module.recompile()


def stand_ins_of(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    values = [node.meta.get("val") for node, spec in pairs if spec.kind == InputKind.USER_INPUT]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _trains(graph: fx.Graph) -> bool:
    for node in graph.nodes:
        names = (argument.name for argument in declared_arguments(node.target))
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        drops = given.get("train") and (given.get("p") or given.get("dropout"))
        if drops or (given.get("training") and given.get("running_mean") is not None):
            return True
    return False


def _aim_at(module: fx.GraphModule, device: torch.device) -> None:
    """An exported graph names the device on which it was traced."""
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda a: device if isinstance(a, torch.device) else a
        )
    module.recompile()
