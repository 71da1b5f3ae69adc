"""Keeping alarms and repairs away from a model while a study flips its bits on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self

from torch import nn

from bitflip.backends.undo import undoing
from bitflip.locks import ForkSafeLock
from bitflip.torch_internals import forward_hooks

_COUNTING = ForkSafeLock()
_PATROLS: list["Patrol"] = []
_STUDIED: dict[object, set[int]] = {}
"""The identities of the tensors and their modules in each `unwatched` block that is open."""


class Watcher:
    """A forward hook. While it has `pauses`, it neither reads values nor reports."""

    pauses = 0


class Patrol:
    """A thread's access to a model's weights, which it takes in turns inside a `with` block."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._turn = ForkSafeLock()

    def __enter__(self) -> Self:
        _PATROLS.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _PATROLS.remove(self)

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Whether the weights are free of studies. If so, none starts before the block ends."""
        with self._turn:
            yield not any(map(self._covers, _STUDIED.copy().values()))

    def finish_turn_at(self, parts: set[int]) -> None:
        if self._covers(parts):
            with self._turn:
                pass

    def _covers(self, parts: set[int]) -> bool:
        """A study may be given a piece of the model, or a wrapper around it."""
        return not parts.isdisjoint(_parts_of(self._model))


@contextmanager
def unwatched(model: object) -> Iterator[None]:
    """Pause the watchers that the model has at this moment, and every patrol of its weights."""
    if not isinstance(model, nn.Module):
        yield
        return
    hooks = [hook for module in model.modules() for hook in forward_hooks(module)]
    block, parts = object(), set(_parts_of(model))
    with undoing() as later:
        later(partial(_STUDIED.pop, block, None))
        _STUDIED[block] = parts
        for patrol in _PATROLS.copy():
            patrol.finish_turn_at(parts)
        for hook in hooks:
            if isinstance(hook, Watcher):
                _add_pauses(hook, 1)
                later(partial(_add_pauses, hook, -1))
        yield


def _parts_of(model: nn.Module) -> Iterator[int]:
    """Its tensors, and the modules that hold them: capturing a graph swaps the tensors out."""
    for module in model.modules():
        if tensors := [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            yield from map(id, (module, *tensors))


def _add_pauses(watcher: Watcher, count: int) -> None:
    with _COUNTING:
        watcher.pauses += count
