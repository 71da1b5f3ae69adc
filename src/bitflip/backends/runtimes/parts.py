"""Several models in one process, such as the parts of a file."""

from collections.abc import Hashable
from importlib import import_module
from typing import Any

from bitflip.backends.runtimes.session import Arrays, BaseSession


class Session:
    def __init__(self) -> None:
        self._sessions: dict[Hashable, BaseSession] = {}

    def load(self, key: Hashable, runtime: str, threads: int, *model: Any) -> None:
        self._sessions[key] = import_module(runtime).Session()
        self._sessions[key].load(threads, *model)

    def run(self, key: Hashable, inputs: Arrays, fixed_batch: int | None) -> Arrays:
        return self._sessions[key].run(inputs, fixed_batch)

    def invoke(self, key: Hashable, inputs: Arrays) -> Arrays:
        return self._sessions[key].invoke(inputs)
