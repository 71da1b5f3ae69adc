"""A file cut at its activations, so that its own runtime can give them, and start from them."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bitflip.backends.activations import Activation
from bitflip.backends.deployed import DeployedBackend
from bitflip.backends.roles import Operation
from bitflip.backends.runtimes.process import RuntimeProcess
from bitflip.backends.runtimes.session import Arrays
from bitflip.formats.plain import LAYOUTS

Values = dict[str, NDArray[Any]]

VIEWS = {"identity", "reshape", "flatten", "squeeze", "unsqueeze", "expanddims", "dropout"}
OF_SHAPES = {"shape", "size", "rank"}
MOST_LOADED, MOST_BYTES_LOADED = 96, 2**28


class Parts:
    """It runs one or two of the `examples`, to learn what the activations are like.

    Attributes:
        activations: Those with a row for each input.
        other_bits: Of the others, in one inference.
    """

    def __init__(self, file: DeployedBackend, examples: Arrays) -> None:
        self._file = file
        self.wiring = wiring = file.wiring()
        self._process = RuntimeProcess("bitflip.backends.runtimes.parts")
        self._loaded: dict[Hashable, Hashable] = {}
        self._bytes_loaded = 0
        computed = self.downstream(wiring.inputs, stop_at=OF_SHAPES)
        made = dict.fromkeys(name for own in wiring.operations for name in own.outputs)
        names = [str(name) for name in made if name in computed]

        batches = [file.fixed_batch] if file.fixed_batch else [1, 2]
        surveys = []
        for batch in batches:
            given = [own[np.arange(batch) % len(own)] for own in examples]
            inputs = dict(zip(wiring.inputs, given, strict=True))
            surveys.append(inputs | self.run(inputs, names, "invoke"))
        unstored = self._unstored()
        self.activations: dict[str, Activation] = {}
        self.other_bits = 0
        for name, value in surveys[0].items():
            shapes = [(batch, *value.shape[1:]) for batch in batches]
            has_rows = shapes == [own[name].shape for own in surveys] and value.size
            if has_rows and getattr(torch, value.dtype.name, None) in LAYOUTS:
                self.activations[name] = Activation.of(
                    name,
                    torch.tensor(value[:1]),
                    is_stored=name not in unstored,
                    channels_last=file.has_channels_last,
                )
            elif name not in unstored:
                self.other_bits += 8 * value.nbytes // batches[0]

    def values(self, inputs: Arrays, names: Sequence[str]) -> Values:
        """The inputs, and these activations."""
        given = dict(zip(self.wiring.inputs, inputs, strict=True))
        return given | self.run(given, names)

    def cut_at(self, name: str) -> list[str]:
        """The activations from which the outputs follow, if that one is to change."""
        changed = self.downstream([name]) - {name}
        clean = {n for n, own in self.activations.items() if own.is_stored and n not in changed}
        return self._between({name, *clean, *self.wiring.inputs}, self.wiring.outputs)[1]

    def run(self, given: Values, wanted: Sequence[str], method: str = "run") -> Values:
        if not (missing := [name for name in dict.fromkeys(wanted) if name not in given]):
            return {name: given[name] for name in wanted}
        key = tuple(given), tuple(missing)
        if self._process.is_fresh:
            self._loaded, self._bytes_loaded = {}, 0
        slot = key if key in self._loaded or self._has_room() else None
        if self._loaded.get(slot) != key:
            model = self._file.part(self._between(given, missing)[0], given, missing)
            self._loaded[slot] = None
            self._process.call("load", slot, self._file.runtime, torch.get_num_threads(), *model)
            self._loaded[slot], self._bytes_loaded = key, self._bytes_loaded + len(model[0])
        batch = [self._file.fixed_batch] * (method == "run")
        results = self._process.call(method, slot, list(given.values()), *batch)
        found = given | dict(zip(missing, results, strict=True))
        return {name: found[name] for name in wanted}

    def downstream(
        self, sources: Iterable[Hashable], stop_at: Collection[str] = ()
    ) -> set[Hashable]:
        reached = set(sources)
        for operation in self.wiring.operations:
            if operation.plain_kind not in stop_at and not reached.isdisjoint(operation.inputs):
                reached.update(operation.outputs)
        return reached

    def _has_room(self) -> bool:
        return len(self._loaded) < MOST_LOADED and self._bytes_loaded < MOST_BYTES_LOADED

    def _between(
        self, given: Collection[str] | Mapping[str, Any], wanted: Iterable[str]
    ) -> tuple[list[int], list[str]]:
        """The numbers of the operations that it takes, and which of the given they read."""
        needed: set[Hashable] = set(wanted)
        numbers = []
        for number, operation in reversed(list(enumerate(self.wiring.operations))):
            makes = (name in needed and name not in given for name in operation.outputs)
            if any(makes) or not operation.outputs:  # Those without keep the model's state.
                numbers.append(number)
                needed.update(operation.inputs)
        return numbers[::-1], sorted(name for name in given if name in needed)

    def _unstored(self) -> set[Hashable]:
        """Views, and the floats that only spell out what an integer kernel does."""
        operations = self.wiring.operations

        def ends(kind: str) -> list[Operation]:
            return [operation for operation in operations if operation.plain_kind == kind]

        decoded = [own.outputs[0] for own in ends("dequantizelinear")]
        to_encode = {own.inputs[0] for own in ends("quantizelinear")}
        for operation in reversed(operations):
            is_float = operation.plain_kind != "dequantizelinear"
            if is_float and not to_encode.isdisjoint(operation.outputs):
                to_encode.update(operation.inputs)
        between = to_encode & self.downstream(decoded, stop_at=["quantizelinear"])
        return between | {own.outputs[0] for own in operations if own.plain_kind in VIEWS}
