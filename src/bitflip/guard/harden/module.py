"""Hardening a module: a copy of it, in which each layer is a small graph under its own name."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from bitflip.backends.base import Backend
from bitflip.backends.roles import is_vector
from bitflip.guard.harden.editor import Candidate, Editor, Plan
from bitflip.guard.harden.fx_edits import hold, triple
from bitflip.guard.harden.limits import Profile
from bitflip.tasks.base import Runnable
from bitflip.torch_internals import has_hooks, tree_map

BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
ENDS = "input", "output"


class ModuleEditor(Editor):
    def __init__(self, backend: Backend) -> None:
        assert backend.module is not None
        self._backend, self._model = backend, backend.module
        self.candidates = {}
        self._layers = {
            path: layer
            for path, layer in self._model.named_modules()
            if _floats_of(layer) and not any(layer.children()) and not has_hooks(layer)
        }
        self._called: dict[str, None] = {}
        self._irregular: set[str] = set()
        self._before_batch_norms: set[str] = set()
        self._latest: tuple[str, torch.Tensor | None] = "", None

    @contextmanager
    def observed(self, profile: Profile) -> Iterator[Runnable]:
        with ExitStack() as hooks:
            for path, layer in self._layers.items():
                see = partial(self._see, profile, path)
                hooks.enter_context(layer.register_forward_hook(see, with_kwargs=True))
            yield self._backend
        regular = [path for path in self._called if path not in self._irregular]
        self._layers = {p: self._layers[p] for p in regular if _graph_of(self._layers[p])}
        self.in_layers = self.candidates = {
            _joined(path, name): Candidate(own.numel(), is_vector(own.shape), path == self._last)
            for path, layer in self._layers.items()
            for name, own in _floats_of(layer).items()
        }

    def needless(self, tripled: Collection[str]) -> set[str]:
        """Only the last layer's input gets a limit, which stops what went round the others."""
        sites = {f"{path}:input" for path in self._called if path != self._last}
        sites |= {f"{path}:output" for path in self._before_batch_norms}
        sites |= {f"{path}:{end}" for path in self._called.keys() - self._layers for end in ENDS}
        last = (name for name, own in self.candidates.items() if own.is_in_a_last_layer)
        return sites | ({f"{self._last}:output"} if all(n in tripled for n in last) else set())

    def hardened(self, plan: Plan) -> nn.Module:
        copies = _Copies()
        for path, layer in self._layers.items():
            copies.made[id(layer)] = _as_a_graph(copies.of(layer), path, plan)
        model: nn.Module = copies.of(self._model)
        for module in model.modules():  # Their fused kernels read weights without calling a layer.
            if isinstance(module, nn.TransformerEncoderLayer):
                module.activation_relu_or_gelu = 0
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
        return model.eval()

    @property
    def _last(self) -> str | None:
        matrices = (p for p in reversed(self._called) if p in self._layers)
        return next((path for path in matrices if _rank_of(self._layers[path]) > 1), None)

    def _see(
        self, profile: Profile, path: str, layer: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        self._called.pop(path, None)
        self._called[path] = None
        if kwargs or len(args) != 1 or not all(map(torch.is_tensor, (*args, output))):
            self._irregular.add(path)
        elif (is_norm := isinstance(layer, BATCH_NORMS)) or _rank_of(layer) > 1:
            if is_norm and args[0] is self._latest[1]:
                self._before_batch_norms.add(self._latest[0])
            self._latest = path, output
            for end, value in zip(ENDS, (args[0], output), strict=True):
                profile.see(f"{path}:{end}", value, 1 if is_norm or _rank_of(layer) > 2 else -1)


class _Copies:
    """New modules and tensors, tied as the old ones are. Whatever else they hold is shared."""

    def __init__(self) -> None:
        self.made: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        if id(value) in self.made:
            return self.made[id(value)]
        if isinstance(value, nn.Module):
            copy = self.made[id(value)] = object.__new__(type(value))
            vars(copy).update(tree_map(self.of, dict(vars(value))))
            return copy
        if isinstance(value, torch.Tensor):
            tensor, is_parameter = value.detach().clone(), isinstance(value, nn.Parameter)
            tensor = nn.Parameter(tensor, value.requires_grad) if is_parameter else tensor
            return self.made.setdefault(id(value), tensor)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.of(value.__self__))
        return value.copy() if isinstance(value, set) else value


class _OneInput(fx.Tracer):
    """It leaves a layer's other arguments at their defaults."""

    proxy_buffer_attributes = True

    def create_args_for_root(
        self, root_fn: Callable[..., Any], is_module: bool, concrete_args: Any = None
    ) -> tuple[Callable[..., Any], list[Any]]:
        forward = _batch_norm if root_fn in [own.forward for own in BATCH_NORMS] else root_fn
        return forward, [self.root, self.create_proxy("placeholder", "input", (), {})]


def _batch_norm(layer: nn.BatchNorm1d, x: torch.Tensor) -> torch.Tensor:
    """Its own checks of the input cannot be traced."""
    statistics, is_by_batch = (layer.running_mean, layer.running_var), not layer.track_running_stats
    return functional.batch_norm(
        x, *statistics, layer.weight, layer.bias, is_by_batch, 0, layer.eps
    )


def _graph_of(layer: nn.Module) -> fx.Graph | None:
    try:
        traced, graph = _OneInput().trace(_Copies().of(layer).eval()), fx.Graph()
    except Exception:
        return None
    held = dict(layer.named_parameters()) | dict(layer.named_buffers())
    if any(node.target not in held for node in traced.find_nodes(op="get_attr")):
        return None  # Tracing has made a constant, which would hide from faults.
    graph.output(graph.graph_copy(traced, {}))  # The traced one would pickle its tracer's name.
    return graph


def _as_a_graph(layer: nn.Module, path: str, plan: Plan) -> nn.Module:
    graph = _graph_of(layer)
    assert graph is not None
    module = fx.GraphModule(layer, graph, type(layer).__name__)
    for name, value in vars(layer).items():  # Its parent may read any of them.
        if name not in vars(nn.Module()) or name.endswith(("parameters", "buffers", "buffers_set")):
            vars(module)[name] = value
    for name in _floats_of(layer):
        if _joined(path, name) in plan.tripled:
            triple(module, name)
    ends = graph.find_nodes(op="placeholder")[0], graph.output_node().all_input_nodes[0]
    for end, node in zip(ENDS, ends, strict=True):
        if limit := plan.limits.get(f"{path}:{end}"):
            hold(module, node, limit, end, is_tripled=plan.triples_limits)
    module.recompile()
    return module


def _floats_of(layer: nn.Module) -> dict[str, torch.Tensor]:
    held = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in held if tensor.is_floating_point()}


def _rank_of(layer: nn.Module) -> int:
    return max(tensor.ndim for tensor in _floats_of(layer).values())


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
