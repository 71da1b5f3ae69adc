"""The forward hooks of a monitor."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.nn import functional

from bitflip.engine.watchers import Watcher
from bitflip.locks import ForkSafeLock
from bitflip.torch_internals import forward_hooks, skip_hook_guards_setting

_LOCK = ForkSafeLock()
_earlier_settings: list[Any] = []


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, values: torch.Tensor) -> Self:
        """One pass finds the extremes, and any NaN or infinity with them."""
        low, high = (values if values.element_size() > 1 else values.float()).detach().aminmax()
        return cls(float(low), float(high))

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    def holds(self, other: "Range") -> bool:
        return self.low <= other.low and other.high <= self.high

    def widened(self, margin: float) -> "Range":
        reach = margin * (self.high - self.low)
        return Range(self.low - reach, self.high + reach)

    def __str__(self) -> str:
        return f"{self.low:.4g} to {self.high:.4g}"


def activations_in(output: Any) -> torch.Tensor | None:
    """A layer's output or its tuple's first item, if that is a plain tensor of floats."""
    first = output[0] if type(output) in (tuple, list) and output else output
    if not isinstance(first, torch.Tensor) or first.is_nested or first.layout != torch.strided:
        return None
    return first if first.is_floating_point() else None


class Hook(Watcher):
    """Shows a module's output to `observe`, and then clamps it if it has a `clamp`."""

    def __init__(self, observe: Callable[[Any], None], clamp: Range | None = None) -> None:
        self._observe: Callable[[Any], None] | None = observe
        self.clamp = clamp

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model, such as a worker's, keeps its clamps and reports to nobody."""
        return {"_observe": None, "clamp": self.clamp}

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._observe and not self.pauses:
            # If it were traced, its locks and counters would be compiled again on every call.
            is_traced = torch.compiler.is_dynamo_compiling()
            (torch.compiler.disable(self._observe) if is_traced else self._observe)(output)
        if self.clamp is None or (values := activations_in(output)) is None:
            return None
        largest = torch.finfo(values.dtype).max
        low, high = max(self.clamp.low, -largest), min(self.clamp.high, largest)
        clamped = functional.hardtanh(values, low, high)  # The clamp that the fast paths know.
        return clamped if values is output else type(output)([clamped, *output[1:]])


@contextmanager
def hooked(model: nn.Module, hooks: Mapping[str, Hook]) -> Iterator[None]:
    """Attach each hook to the layer of its name. The model itself has the empty name."""
    with ExitStack() as stack:
        for name, hook in hooks.items():
            module = model.get_submodule(name)
            if hook.clamp:  # It shows in the repr, so that a run can tell the two models apart.
                stack.callback(_restore_repr, module)
                vars(module)["extra_repr"] = partial(_with_clamps, module)
            stack.enter_context(module.register_forward_hook(hook))
        if hooks:
            stack.enter_context(_recompiling())
        yield


@contextmanager
def _recompiling() -> Iterator[None]:
    """Compiled code ignores hooks that came after it, so all of it is dropped, at both ends."""
    setting = skip_hook_guards_setting()
    if setting is None:  # Nothing has been compiled.
        yield
        return
    # Modules of one class share compiled code, so one with hooks would run the code of one
    # without, unless that code checks for hooks. Assigning the setting reaches only this thread.
    with _LOCK:
        _earlier_settings.append(setting.default)
        setting.default = False
    try:
        torch.compiler.reset()
        yield
    finally:
        with _LOCK:
            setting.default = _earlier_settings.pop()
        torch.compiler.reset()


def _restore_repr(module: nn.Module) -> None:
    if not _clamps_on(module):
        vars(module).pop("extra_repr", None)


def _clamps_on(module: nn.Module) -> list[Range]:
    return [hook.clamp for hook in forward_hooks(module) if isinstance(hook, Hook) and hook.clamp]


def _with_clamps(module: nn.Module) -> str:
    clamps = [f"clamped from {clamp}" for clamp in _clamps_on(module)]
    return ", ".join(filter(None, [type(module).extra_repr(module), *clamps]))
