"""The values that a model computes, and a way to see and change those of a module."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from bitflip.formats.layout import Layout
from bitflip.formats.plain import LAYOUTS
from bitflip.torch_internals import tree_flatten, tree_unflatten, write_count

INPUT, OUTPUT = "input", ":output"

See = Callable[[str, torch.Tensor], torch.Tensor | None]
"""It is given an activation's name and value, and may return another value."""


@dataclass(frozen=True)
class Activation:
    """`shape` is for a batch of one, and `spread` a power of two near that of its clean values.

    One that `is_stored` has memory of its own, which makes it exposed by default.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    channel_axis: int
    spread: float
    is_stored: bool

    @classmethod
    def of(
        cls, name: str, value: torch.Tensor, *, is_stored: bool = True, channels_last: bool = False
    ) -> Self:
        spread = float(value.double().nan_to_num(0, 0, 0).std(correction=0))
        spread = 2.0 ** round(math.log2(spread)) if 0 < spread < math.inf else 1.0
        axis = 1 if value.ndim > 3 and not channels_last else -1
        return cls(name, tuple(value.shape), value.dtype, axis, spread, is_stored)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.dtype]


def has_plain_bits(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.dtype in LAYOUTS
        and value.layout == torch.strided
        and not value.is_nested
    )


@contextmanager
def watched(model: nn.Module, see: See) -> Iterator[None]:
    """Show the inputs of the model's next call, and the first tensor that each module gives."""
    calls: Counter[str] = Counter()

    def seen(name: str, structure: Any, most: int | None) -> Any:
        leaves, layout = tree_flatten(structure)
        is_changed = False
        for at in [at for at, leaf in enumerate(leaves) if has_plain_bits(leaf)][:most]:
            new = see(f"{name}:{calls[name]}" if calls[name] else name, leaves[at])
            calls[name] += 1
            if new is not None:
                leaves[at], is_changed = new, True
        return tree_unflatten(leaves, layout) if is_changed else None

    def after(path: str, module: nn.Module, args: Any, output: Any) -> Any:
        if module is model:
            hooks.close()
        return seen(path + OUTPUT, output, 1)

    def before(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return seen(INPUT, (args, kwargs), None)

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(before, with_kwargs=True))
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(after, path)))
        yield


class Recorder:
    """A `See` that keeps a copy of each value, and notes which only hand on an earlier one."""

    def __init__(self, wanted: Callable[[str], bool] = bool) -> None:
        self.values: dict[str, torch.Tensor] = {}
        self.stored: set[str] = set()
        self._wanted = wanted
        # The tensors are held, so that no later one gets their address.
        self._seen: dict[tuple[int, int, int], torch.Tensor] = {}

    def __call__(self, name: str, value: torch.Tensor) -> None:
        if self._wanted(name) and value.numel():
            self.values[name] = value.detach().clone()
            if (memory := (value.data_ptr(), value.numel(), write_count(value))) not in self._seen:
                self._seen[memory] = value
                self.stored.add(name)
