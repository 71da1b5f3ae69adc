"""Capturing a model with `torch.export`, and checking that its inputs do not mix."""

import operator
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from bitflip.backends.base import Backend
from bitflip.backends.undo import keeping_random_state
from bitflip.engine.graph.graph import Graph, aten, example, is_size, kind, varying_axes
from bitflip.engine.graph.rewrites import simplify
from bitflip.engine.graph.taps import untapped
from bitflip.engine.outcomes import NoShortcut
from bitflip.errors import brief
from bitflip.progress import silenced
from bitflip.tasks.base import BatchedTask
from bitflip.torch_internals import CASTS, is_assertion

# An odd size, so that it is mistaken for no other length in the model.
EXAMPLE_ROWS = 3
# These raise on a matrix that a flip has made singular or not finite.
FACTORISATIONS = re.compile(r"aten\.(linalg_)?(cholesky|inv|solve|eig|svd|pinv|lstsq|lu_factor)")
LOOKUPS = re.compile(r"aten\.(index|embedding|gather|scatter|take|one_hot)")
Tapped = Callable[[], AbstractContextManager[None]]
_ONE_AT_A_TIME = threading.Lock()  # Exporting changes torch's global state.


class _Outputs(nn.Module):
    """The model, from a flat list of tensors to the one tensor that the task reads."""

    def __init__(self, model: nn.Module, task: BatchedTask) -> None:
        super().__init__()
        self.model = model
        self._task = task

    def forward(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        batch = self._task.inputs.holding(tensors)
        return self._task.read(self.model(*batch.args, **batch.kwargs))


def capture(backend: Backend, model: nn.Module, task: BatchedTask, tapped: Tapped) -> Graph:
    """The export runs inside `tapped`, whose hooks may mark values with `tap`."""
    if rewritten := backend.habits.rewritten:
        raise NoShortcut(f"the model changes its own state as it runs ({min(rewritten)})")
    module = _Outputs(model, task)
    rows = torch.arange(EXAMPLE_ROWS) % len(task)
    tensors = [backend.admit(tensor) for tensor in task.inputs[rows].tensors]
    try:
        # A failed export prints pages of advice, and here it only means a slower path.
        with _ONE_AT_A_TIME, keeping_random_state(), silenced(), _refusing_padding(model):
            shapes = ([{0: torch.export.Dim.DYNAMIC} for _ in tensors],)
            with tapped():
                program = torch.export.export(
                    module, (tensors,), dynamic_shapes=shapes, strict=False
                )
            _check_that_no_flip_can_raise(program)  # The next step drops some assertions.
            program = program.run_decompositions({})  # Leaves no operation that works in place.
    except NoShortcut:
        raise
    except Exception as error:
        if "DataDependent" in type(error).__name__:
            raise NoShortcut("the model's control flow depends on its data") from error
        if "Constraints violated" in str(error):
            raise NoShortcut("the model is tied to its batch size") from error
        raise NoShortcut(f"torch.export cannot capture the model ({brief(error)[:120]})") from error
    _check_that_no_flip_can_raise(program)  # It also lays open the blocks under `no_grad`.
    graph = _graph_of(program, module)
    _check_that_inputs_stay_apart(graph)
    return graph


@contextmanager
def _refusing_padding(model: nn.Module) -> Iterator[None]:
    """torch's encoder never reads padded positions, but its exported graph would."""

    def check(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")) is not None:
            raise NoShortcut(
                "its nn.TransformerEncoder skips padding, unless enable_nested_tensor=False"
            )

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                hooks.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
        yield


def _graph_of(program: torch.export.ExportedProgram, module: nn.Module) -> Graph:
    signature = program.graph_signature
    output_kinds = [spec.kind for spec in signature.output_specs]
    if set(output_kinds) - {OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION}:
        raise NoShortcut("the model changes its own state as it runs")
    simplify(program.graph, module)
    taps = untapped(program.graph)

    live: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    live |= dict(module.named_buffers(remove_duplicate=False))
    inputs: list[fx.Node] = []
    constants: dict[fx.Node, Any] = {}
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
        elif spec.target in live:
            constants[node] = live[spec.target].detach()
        elif spec.target in program.constants:
            constants[node] = program.constants[spec.target]
        else:
            raise NoShortcut(f"the captured graph needs {spec.target}, which the model lacks")
    for node in program.graph.nodes:
        if node.op == "get_attr":
            constants[node] = operator.attrgetter(node.target)(program.graph_module)
    outputs: Any = program.graph.output_node().args[0]
    return Graph(outputs[output_kinds.index(OutputKind.USER_OUTPUT)], inputs, constants, taps)


def _check_that_no_flip_can_raise(program: torch.export.ExportedProgram) -> None:
    """A replay would skip an assertion, and could not tell whose flip a failed lookup was."""
    signature = program.graph_signature
    stored = {*signature.inputs_to_parameters, *signature.inputs_to_buffers}
    faulty: set[fx.Node] = set()
    unbounded: set[fx.Node] = set()  # Integers that were rounded from faulty floats.
    for node in program.graph.nodes:
        operands, name = node.all_input_nodes, str(node.target)
        if node.name in stored and example(node).is_floating_point():
            faulty.add(node)
        if faulty.isdisjoint(operands) or kind(node) is aten.sym_size:
            continue
        faulty.add(node)
        if is_assertion(node.target) or FACTORISATIONS.match(name):
            raise NoShortcut("the model checks its values, so a flip can make it raise")
        if LOOKUPS.match(name) and not unbounded.isdisjoint(operands[1:] or operands):
            raise NoShortcut("the model computes indices, so a flip can make it raise")
        if getattr(example(node), "dtype", None) in (torch.int32, torch.int64):
            is_cast = kind(node) in CASTS and example(operands[0]).is_floating_point()
            if is_cast or not unbounded.isdisjoint(operands):
                unbounded.add(node)


def _check_that_inputs_stay_apart(graph: Graph) -> None:
    batch = {example(node).shape[0].node.expr for node in graph.inputs}
    if graph.axis.get(graph.output) != 0 or graph.output not in graph.batched:
        raise NoShortcut("the model's output does not have a row for each input")
    for node in graph.nodes:
        value = example(node)
        lengths = [value] if is_size(node) else getattr(value, "shape", ())
        if any(n.node.expr.free_symbols - batch for n in lengths if isinstance(n, torch.SymInt)):
            raise NoShortcut("the shapes in the model depend on its data")
        if kind(node) in (aten.as_strided, aten.as_strided_scatter):
            raise NoShortcut("the model depends on how its values lie in memory")
        if node in graph.batched and len(varying_axes(node)) != 1:
            raise NoShortcut("the inputs of a batch affect each other")
