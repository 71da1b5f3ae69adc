"""Any `torch.nn.Module`."""

import inspect
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from bitflip.backends.base import Backend, Habits, InputSpec
from bitflip.backends.devices import moved
from bitflip.backends.module_left_out import left_out_of
from bitflip.backends.module_roles import roles_in
from bitflip.backends.module_weights import weights_of
from bitflip.backends.own_state import OwnState
from bitflip.backends.precision import full_precision
from bitflip.backends.roles import Role
from bitflip.backends.weight import Weight
from bitflip.digests import code_digest
from bitflip.errors import BitflipError
from bitflip.torch_internals import is_compiled


class TorchBackend(Backend):
    model: nn.Module
    is_defined_by_a_file = False

    def __init__(
        self, model: nn.Module, name: str | None = None, weights: list[Weight] | None = None
    ) -> None:
        """`weights` are for a model whose file has its own names."""
        self.model = self.module = model
        self.name = name or type(model).__name__
        self.weights, self.unreachable = (weights, {}) if weights else weights_of(model)
        self.left_out = left_out_of(model, self.weights, self.unreachable)
        self.device = self.weights[0].tensor.device if self.weights else torch.device("cpu")
        self._input_dtype: torch.dtype | None = None
        self._has_run = False
        self.why_opaque = _why_opaque(model)
        self.is_compiled = self.why_opaque is not None
        self._own_state = OwnState(model, self.weights, is_opaque=self.is_compiled)

    def roles(self) -> dict[Weight, Role]:
        return roles_in(self.model, self.weights)

    def input_spec(self) -> InputSpec:
        if isinstance(declared := getattr(self.model, "input_spec", None), InputSpec):
            return declared
        convolutions = (layer for layer in self.model.modules() if isinstance(layer, nn.Conv2d))
        return InputSpec(channels=next((layer.in_channels for layer in convolutions), None))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        precision = full_precision(self.device)
        with torch.no_grad(), self._own_state.in_evaluation_mode(), precision:
            yield

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        tensors = [*self.model.parameters(), *self.model.buffers()]
        is_plain = [type(t) in (torch.Tensor, nn.Parameter) for t in tensors]
        if (self.unreachable or not all(is_plain)) and any(t.device != device for t in tensors):
            raise BitflipError(
                f"{self.name} has tensors that only it can move. Call model.to('{device}') first."
            )
        tensors += [t for weight in self.weights for t in (weight.tensor, *weight.aliases.values())]
        before = self.device
        with moved(tensors, device):
            try:
                self.device = device
                yield
            finally:
                self.device = before

    def keeping_state(self, *, rehearsal: bool = False) -> AbstractContextManager[None]:
        return self._own_state.kept(rehearsal=rehearsal)

    @property
    def habits(self) -> Habits:
        return self._own_state.habits

    def lent(
        self, flipped: Sequence[Weight], flips: AbstractContextManager[None]
    ) -> AbstractContextManager[None]:
        return self._own_state.lent(flipped, flips)

    def crashed_with(self, error: Exception) -> bool:
        modules = set(map(id, self.model.modules()))
        frames = traceback.walk_tb(error.__traceback__)
        return any(id(frame.f_locals.get("self")) in modules for frame, _ in frames)

    def structure(self) -> str:
        layers = re.sub(r"0x[0-9a-fA-F]+", "", repr(self.model))  # Addresses differ between runs.
        kinds = dict.fromkeys(type(module) for module in self.model.modules())
        own = [kind for kind in kinds if not kind.__module__.startswith("torch.")]
        return layers + "".join(
            code_digest(inspect.getattr_static(kind, "forward")) for kind in own
        )

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            output = self._call(args, kwargs)
        except RuntimeError as error:
            # NumPy makes float64 unasked. Cast only for a model that cannot take it as it is.
            floats = [w.tensor.dtype for w in self.weights if w.tensor.is_floating_point()]
            if self._has_run or not floats:
                raise
            self._input_dtype = floats[0]
            try:
                output = self._call(args, kwargs)
            except RuntimeError:
                self._input_dtype = None
                raise error from None
        self._has_run = True
        return output

    def admit(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self._input_dtype if tensor.is_floating_point() else None
        return tensor.to(self.device, dtype or tensor.dtype, copy=True)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        keywords = {name: self.admit(value) for name, value in kwargs.items()}
        return self.model(*map(self.admit, args), **keywords)


def _why_opaque(model: nn.Module) -> str | None:
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            return "the model is TorchScript"
        if is_compiled(module):
            return "the model is compiled, and is studied as compiled"
    return None
