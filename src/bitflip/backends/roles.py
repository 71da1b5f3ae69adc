"""What a tensor is for, as the operators that read it tell."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

Role = Literal["weight", "bias", "norm", "embedding", "scale", "zero_point", "buffer"]
ROLES: tuple[Role, ...] = get_args(Role)
SlotRoles = Mapping[str, Mapping[int, Role]]
"""For each operator, the roles of its inputs by position."""

# Operators that hand on their first input in another type or shape. Those of ONNX, TFLite and
# torch have the same names, but for case and underscores.
HANDING_ON = {"cast", "densify", "dequantize", "dequantizelinear", "expand", "identity", "permute"}
HANDING_ON |= {"quantize", "quantizelinear", "reshape", "squeeze", "t", "to", "transpose"}
HANDING_ON |= {"unsqueeze", "view"}
# These hand on one of their inputs, as in a vote among copies.
CHOOSING = {"maximum", "minimum", "selectv2", "split", "where"}


def is_vector(shape: Sequence[int]) -> bool:
    return sum(length > 1 for length in shape) <= 1


class Operation(NamedTuple):
    kind: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]

    @property
    def plain_kind(self) -> str:
        return self.kind.lower().replace("_", "")


class Dataflow:
    """Which operations make and read each value of a graph. `shapes` are its constants'."""

    def __init__(
        self,
        operations: Iterable[Operation],
        shapes: Mapping[Hashable, Sequence[int]],
        slots: SlotRoles,
    ) -> None:
        self._shapes, self._slots = shapes, slots
        self.makers: dict[Hashable, Operation] = {}
        self.uses: dict[Hashable, list[tuple[Operation, int]]] = defaultdict(list)
        for operation in operations:
            self.makers |= dict.fromkeys(operation.outputs, operation)
            for slot, value in enumerate(operation.inputs):
                self.uses[value].append((operation, slot))

    def role_of(self, constant: Hashable) -> Role | None:
        for operation, slot in self.final_uses(constant):
            if role := self._slots.get(operation.kind, {}).get(slot):
                return role
            if self._is_vector(constant) and operation.plain_kind in ("mul", "div", "sub"):
                return "norm"
            if self._is_vector(constant) and operation.plain_kind == "add":
                # A norm that was exported in pieces ends with a gain, and then this shift.
                return "norm" if any(map(self._follows_a_gain, operation.inputs)) else "bias"
        return None

    def final_uses(self, value: Hashable) -> Iterator[tuple[Operation, int]]:
        for operation, slot in self.uses[value]:
            if operation.plain_kind in (CHOOSING if slot else CHOOSING | HANDING_ON):
                for output in operation.outputs:
                    yield from self.final_uses(output)
            else:
                yield operation, slot

    def _follows_a_gain(self, value: Hashable) -> bool:
        maker = self.makers.get(value)
        return bool(maker and maker.plain_kind == "mul" and any(map(self._is_vector, maker.inputs)))

    def _is_vector(self, value: Hashable) -> bool:
        """Whether it is a constant with a number for each channel, in whatever type or shape."""
        while (maker := self.makers.get(value)) and maker.plain_kind in HANDING_ON:
            value = maker.inputs[0]
        shape = self._shapes.get(value)
        return bool(shape and is_vector(shape))
