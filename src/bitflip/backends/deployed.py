"""What the backends for deployed files share: weights in memory, and a runtime that computes."""

import math
import threading
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from bitflip.backends.base import Backend, Copy, InputSpec
from bitflip.backends.left_out import LeftOut
from bitflip.backends.ports import Port, in_order, named_outputs
from bitflip.backends.roles import Operation, Role
from bitflip.backends.runtimes.process import Crashed, RuntimeProcess
from bitflip.backends.runtimes.session import Arrays
from bitflip.backends.storage import Damage, damaged
from bitflip.backends.twin.module import Twin
from bitflip.backends.weight import Weight
from bitflip.errors import BitflipError
from bitflip.files import sha256_of
from bitflip.formats.packed import Packed


class Wiring(NamedTuple):
    """The operators of a file's main graph in order, with each value under a name of its own."""

    operations: Sequence[Operation]
    inputs: Sequence[str]
    outputs: Sequence[str]


class DeployedBackend(Backend):
    """The file is read once, and never written. The backend is its own callable `model`."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    fixed_batch: int | None
    class_names: Sequence[str] = ()
    has_channels_last = False
    seconds_per_load: float
    """A rough cost, by no clock, so that every machine plans alike."""

    def __init__(self, path: Path, runtime: str) -> None:
        self.name = path.name
        self.path = path.absolute()
        self.model = self
        self.weights: list[Weight] = []
        self.left_out: list[LeftOut] = []
        self.unreachable = {}
        self._roles: dict[Weight, Role] = {}
        self._file_digest = sha256_of(path) if path.is_file() else ""
        self.runtime = f"bitflip.backends.runtimes.{runtime}"
        self._process = RuntimeProcess(self.runtime)
        self._processes: dict[int, RuntimeProcess] = {}
        self._stored: dict[Weight, int] = {}
        self._is_loaded = False

    @abstractmethod
    def store(self, weight: Weight) -> None:
        """Copy a weight's words into the model in memory."""

    @abstractmethod
    def serialised(self) -> bytes:
        """The model as a file, with the words that were last stored."""

    @abstractmethod
    def twin(self) -> Twin:
        """Of the weights as they are now. It raises `Lacking`, here or when it runs."""

    @abstractmethod
    def wiring(self) -> Wiring: ...

    @abstractmethod
    def part(
        self, operations: Sequence[int], inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> tuple[Any, ...]:
        """As `for_runtime`, with only these operations. `inputs` has an array for each."""

    def for_runtime(self) -> tuple[Any, ...]:
        """The arguments with which the runtime's session loads the model."""
        return (self.serialised(),)

    def corrupted(self, damage: Sequence[Damage], out: Path) -> dict[Path, Copy]:
        with damaged(damage):
            return self.copies([part.tensor.weight for part in damage], out)

    def copies(self, flipped: Sequence[Weight], out: Path) -> dict[Path, Copy]:
        """The files that make up the model as it is now, if its own is to be `out`."""
        self._store_what_was_written()
        return {out: Copy(self.path, self.serialised())}

    def add(self, weight: Weight, role: Role) -> None:
        self.weights.append(weight)
        self._roles[weight] = role

    def roles(self) -> dict[Weight, Role]:
        return self._roles

    def input_spec(self) -> InputSpec:
        if len(self.inputs) != 1:
            return InputSpec(class_names=self.class_names)
        (port,) = self.inputs
        shape = port.shape[1:] if port.shape else None
        return InputSpec(shape, port.dtype, class_names=self.class_names)

    def evaluating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def structure(self) -> str:
        return self._file_digest

    @property
    def deployed(self) -> Self:
        return self

    def run(self, *args: Any, **kwargs: Any) -> Any:
        arrays = self.accepted(args, kwargs)
        self.load()
        return self.released(self._process.call("run", arrays, self.fixed_batch))

    __call__ = run

    def load(self) -> None:
        """Hand the runtime the model, unless it has it just as it is now."""
        self._store_what_was_written()
        if self._process.is_fresh or not self._is_loaded:
            self._is_loaded = False
            self._process.call("load", torch.get_num_threads(), *self.for_runtime())
            self._is_loaded = True

    def snapshot(self) -> "Snapshot":
        """The model as it is now, whatever is flipped later."""
        self._store_what_was_written()
        return Snapshot(self, self.for_runtime())

    def run_apart(self, model: tuple[Any, ...] | None, *args: Any, **kwargs: Any) -> Any:
        """On one core, in this thread's own process. With no `model`, on the one that it has."""
        arrays, thread = self.accepted(args, kwargs), threading.get_ident()
        process = self._processes.setdefault(thread, RuntimeProcess(self.runtime))
        return self.released(process.call("load_and_run", model, arrays, self.fixed_batch))

    def accepted(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arrays:
        given = zip(self.inputs, in_order(self.inputs, args, kwargs), strict=True)
        return [port.accept(value) for port, value in given]

    def released(self, arrays: Arrays) -> Any:
        results = zip(self.outputs, arrays, strict=True)
        return named_outputs({p.name: p.release(a) for p, a in results if a.dtype.kind in "fiub"})

    def _store_what_was_written(self) -> None:
        for weight in self.weights:
            if self._stored.get(weight, 0) != weight.writes:
                self._is_loaded = False
                self.store(weight)
                self._stored[weight] = weight.writes

    def check_that_it_loads(self, path: Path) -> None:
        try:
            self.load()
        except Crashed as error:
            raise unreadable(path, f"the runtime cannot load it: {error}") from None


class Snapshot:
    """Use it up on one thread, before the next one. Other threads can run others meanwhile."""

    def __init__(self, backend: DeployedBackend, to_load: tuple[Any, ...]) -> None:
        self.model = self
        self._backend = backend
        self._to_load: tuple[Any, ...] | None = to_load

    def run(self, *args: Any, **kwargs: Any) -> Any:
        to_load, self._to_load = self._to_load, None
        return self._backend.run_apart(to_load, *args, **kwargs)


def unreadable(path: Path, cause: str) -> BitflipError:
    return BitflipError(
        f"{path} is truncated, damaged or not supported ({cause}). Copy or export it again."
    )


def weight_from(
    name: str, content: bytes | memoryview, dtype: torch.dtype | Packed, shape: tuple[int, ...]
) -> Weight:
    if isinstance(dtype, Packed):
        words = torch.from_numpy(dtype.unpack(content, math.prod(shape)))
        return Weight(name, words.reshape(shape), packing=dtype)
    return Weight(name, torch.frombuffer(bytearray(content), dtype=dtype).reshape(shape))


def content_of(weight: Weight) -> bytes:
    """The bytes that a file holds for the weight."""
    words = weight.read()
    return weight.packing.pack(words) if weight.packing else words.tobytes()
