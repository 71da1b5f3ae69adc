"""Not running a model's blocks again where neither their inputs nor their weights have changed."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from bitflip.backends.undo import undoing


class _Call(NamedTuple):
    block: nn.Module
    inputs: list[torch.Tensor]
    output: Any


class BlockCache:
    """The blocks are the members of the model's largest `ModuleList`, if it has one.

    What is cached first stays, since the first tokens are those that every flip needs.
    """

    def __init__(self, model: nn.Module, memory: int) -> None:
        lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        self.blocks = list(dict.fromkeys(max(lists, key=_size_of, default=[])))
        self._room = memory
        self._calls: dict[Hashable, list[_Call]] = {}

    def owners_of(self, weight: torch.Tensor) -> list[nn.Module]:
        memory = weight.untyped_storage().data_ptr()
        return [
            block
            for block in self.blocks
            if any(own.untyped_storage().data_ptr() == memory for own in block.parameters())
        ]

    def wants(self, key: Hashable) -> bool:
        return bool(self.blocks) and self._room > 0 and key not in self._calls

    @contextmanager
    def recording(self, key: Hashable) -> Iterator[None]:
        """Around one pass of the clean model."""
        calls = []

        def record(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            calls.append(_Call(block, list(_tensors_in((args, kwargs))), _copy_of(output)))
            self._room -= 2 * sum(tensor.nbytes for tensor in _tensors_in(output))
            return output

        with self._running_through(record):
            yield
        self._calls[key] = calls

    def replaying(self, key: Hashable, damaged: list[nn.Module]) -> AbstractContextManager[None]:
        calls = iter(self._calls.get(key, ()))

        def replay(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            clean, given = next(calls, None), list(_tensors_in((args, kwargs)))
            is_known = clean and clean.block is block and len(clean.inputs) == len(given)
            if clean and is_known and block not in damaged:
                is_clean = all(map(torch.equal, given, clean.inputs))
                return _copy_of(clean.output) if is_clean else forward(*args, **kwargs)
            return forward(*args, **kwargs)

        return self._running_through(replay)

    @contextmanager
    def _running_through(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        with undoing() as later:
            for block in self.blocks:
                own = vars(block)
                if "forward" in own:
                    later(partial(own.update, forward=block.forward))
                else:
                    later(partial(own.pop, "forward", None))
                own["forward"] = partial(wrapper, block, block.forward)
            yield


def _size_of(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(part)


def _copy_of(output: Any) -> Any:
    """The next block may work in place."""
    if type(output) in (tuple, list):
        return type(output)(map(_copy_of, output))
    return output.clone() if isinstance(output, torch.Tensor) else output
