"""Every number that a TFLite model stores, and whether it is a weight, a scale or structure."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bitflip.backends.left_out import (
    OF_AN_ACTIVATION,
    SCALAR,
    SETTING,
    SPARSE_INDEX,
    UNKNOWN_TYPE,
    UNUSED,
    Reason,
)
from bitflip.backends.roles import Dataflow, Operation, Role, SlotRoles
from bitflip.formats.packed import INT2, INT4, UINT4, Packed

DTYPES: dict[str, torch.dtype | Packed] = {
    **{
        name: getattr(torch, name)
        for name in ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
    },
    **{
        name: getattr(torch, name)
        for name in ("int8", "int16", "int32", "int64", "uint8", "uint16")
    },
    **{format.name: format for format in (INT4, UINT4, INT2)},
}
LSTM: dict[int, Role] = {
    **dict.fromkeys((12, 13, 14, 15, 17), "bias"),
    **dict.fromkeys((20, 21, 22, 23), "norm"),
}
SLOTS: SlotRoles = {
    **{op: {2: "bias"} for op in ("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")},
    **{op: {3: "bias"} for op in ("CONV_3D_TRANSPOSE", "RNN", "SVDF", "TRANSPOSE_CONV")},
    "UNIDIRECTIONAL_SEQUENCE_RNN": {3: "bias"},
    "BIDIRECTIONAL_SEQUENCE_RNN": {3: "bias", 7: "bias"},
    "LSTM": LSTM,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": LSTM,
    "BIDIRECTIONAL_SEQUENCE_LSTM": dict.fromkeys((12, 13, 14, 15, 17, 29, 30, 31, 32, 34), "bias"),
    "GATHER": {0: "embedding"},
    "EMBEDDING_LOOKUP": {1: "embedding"},
}

RANGE = Reason("calibration ranges", "it is a range from calibration, which the runtime ignores")
SHARED = Reason(SETTING.kind, "the file stores it once, for a shape or a setting too")
STATE = Reason("initial state", "it is state, which the runtime resets before each input")


@dataclass
class Constant:
    """`data` is a view of the file's bytes. With a `reason`, it is left out."""

    name: str
    data: NDArray[Any]
    dtype: str
    shape: tuple[int, ...]
    role: Role = "buffer"
    reason: Reason | None = None
    qparam_of: str | None = None

    @property
    def address(self) -> int:
        return int(self.data.ctypes.data)


class Contents:
    """Of a model that the schema's object API has read. The first subgraph is the one that runs."""

    def __init__(self, schema: Any, model: Any, content: bytearray) -> None:
        self.model, self._content = model, content
        self._types = {code: name.lower() for name, code in _members(schema.TensorType)}
        names = {code: name for name, code in _members(schema.BuiltinOperator)}
        self._kinds = [
            names.get(max(code.builtinCode, code.deprecatedBuiltinCode), "")
            for code in model.operatorCodes or ()
        ]
        self._running = self._called_from(0)
        each_time = self._called_from(0, skipping="CALL_ONCE")
        self.has_variables = any(
            tensor.isVariable for n in self._running for tensor in model.subgraphs[n].tensors
        )
        self.has_resources = any(o.kind == "ASSIGN_VARIABLE" for o in self._operations(each_time))
        shapes: dict[Hashable, Sequence[int]] = {
            place: shape_of(tensor) for place, tensor, data in self._tensors() if data is not None
        }
        self._flow = Dataflow(self._operations(self._running), shapes, SLOTS)

    @property
    def main(self) -> Any:
        return self.model.subgraphs[0]

    def names(self) -> list[str]:
        """Of the main subgraph's tensors. One that is empty or not alone gets its number too."""
        names = list(map(name_of, self.main.tensors))
        counts = Counter(["", *names])
        return [name if counts[name] == 1 else f"{name}#{n}" for n, name in enumerate(names)]

    def clear_stray_axes(self) -> None:
        """Only TFLite Micro accepts a vector whose scales name an axis that it lacks."""
        for tensor in self.main.tensors:
            if tensor.quantization and len(shape_of(tensor)) == 1:
                tensor.quantization.quantizedDimension = 0

    def kind_of(self, operator: Any) -> str:
        return str(self._kinds[operator.opcodeIndex])

    def type_of(self, tensor: Any) -> str:
        return self._types.get(tensor.type, "unknown")

    def constants(self) -> list[Constant]:
        """In the file's order. Several can share their bytes."""
        constants: list[Constant] = []
        names: set[str] = set()
        # Constants keep their names, whatever the activations are called.
        for place, tensor, data in sorted(self._tensors(), key=lambda found: found[2] is None):
            name = name_of(tensor)
            while not name or name in names:
                name += f"#{place[1]}"
            names.add(name)
            constants += self._parts(name, place, tensor, data)
        # The converter stores equal constants once, so a weight can share its bytes with a shape.
        structural = {c.address for c in constants if c.reason in (SETTING, SCALAR)}
        shared = {c.name for c in constants if c.reason is None and c.address in structural}
        for constant in constants:
            if shared & {constant.name, constant.qparam_of}:
                constant.reason = SHARED
        described = {entry.buffer for entry in self.model.metadata or ()}
        claimed = {constant.address for constant in constants}
        for number in range(len(self.model.buffers)):
            data = self.data_in(number)
            if data is not None and number not in described and data.ctypes.data not in claimed:
                constants.append(_array(f"buffer#{number}", data, "buffer", UNUSED))
        return [constant for constant in constants if constant.dtype != "string"]

    def _parts(
        self, name: str, place: tuple[int, int], tensor: Any, data: NDArray[Any] | None
    ) -> Iterator[Constant]:
        """A tensor's values, and the numbers that describe them."""
        reason = OF_AN_ACTIVATION if data is None else self._why_left_out(place, tensor)
        if data is not None:
            dtype, shape = self.type_of(tensor), shape_of(tensor)
            is_structure = reason in (SETTING, SCALAR, STATE)
            role = "buffer" if is_structure else self._flow.role_of(place) or "weight"
            if tensor.sparsity:
                yield from _sparse_indices(name, tensor.sparsity)
                held = DTYPES.get(dtype, torch.uint8)
                bits = held.layout.bits if isinstance(held, Packed) else 8 * held.itemsize
                name, shape = f"{name}:values", (8 * data.nbytes // bits,)
            if qparam := self._block_qparam(place):
                yield Constant(name, data, dtype, shape, qparam[1], None, qparam[0])
            else:
                yield Constant(name, data, dtype, shape, role, reason)
        if quantization := tensor.quantization:
            if scales_of(tensor) is None:
                reason = reason or OF_AN_ACTIVATION
            qparams: list[tuple[str, Any, Role, Reason | None]] = [
                ("scale", quantization.scale, "scale", reason),
                ("zero_point", quantization.zeroPoint, "zero_point", reason),
                ("min", quantization.min, "buffer", RANGE),
                ("max", quantization.max, "buffer", RANGE),
            ]
            for suffix, values, own_role, own_reason in qparams:
                if values is not None and len(values):
                    yield _array(f"{name}:{suffix}", values, own_role, own_reason, name)

    def _why_left_out(self, place: tuple[int, int], tensor: Any) -> Reason | None:
        graph, dtype = self.model.subgraphs[place[0]], self.type_of(tensor)
        if place[0] not in self._running:
            signatures = self.model.signatureDefs or ()
            keys = [s.signatureKey for s in signatures if s.subgraphIndex == place[0]]
            name = _text(keys[0] if keys else graph.name) or place[0]
            return Reason(
                f"the subgraph {name}, which never runs",
                f"it belongs to the subgraph {name}, and only the file's first one is run",
            )
        if tensor.isVariable:
            return STATE
        if not (self._flow.uses[place] or place[1] in graph.outputs):
            return UNUSED
        is_in_blocks = tensor.quantization and tensor.quantization.details
        if "float" not in dtype and scales_of(tensor) is None and not is_in_blocks:
            return SETTING
        if not shape_of(tensor):
            return SCALAR
        return None if dtype in DTYPES else UNKNOWN_TYPE

    def _block_qparam(self, place: tuple[int, int]) -> tuple[str, Role] | None:
        """Weights that are quantized in blocks keep their scales in tensors of their own."""
        if place[0] in self._running and not self._flow.uses[place]:
            for tensor in self.model.subgraphs[place[0]].tensors:
                details = tensor.quantization and tensor.quantization.details
                if getattr(details, "scales", None) == place[1]:
                    return name_of(tensor), "scale"
                if getattr(details, "zeroPoints", None) == place[1]:
                    return name_of(tensor), "zero_point"
        return None

    def _tensors(self) -> Iterator[tuple[tuple[int, int], Any, NDArray[np.uint8] | None]]:
        for number, graph in enumerate(self.model.subgraphs):
            for index, tensor in enumerate(graph.tensors):
                data = self.data_in(tensor.buffer)
                yield (number, index), tensor, data if math.prod(shape_of(tensor)) else None

    def data_in(self, number: int) -> NDArray[np.uint8] | None:
        buffer = self.model.buffers[number]
        if buffer.offset > 1:  # Large models keep their data behind the flatbuffer.
            return np.frombuffer(self._content, np.uint8, buffer.size, buffer.offset)
        return None if buffer.data is None or not len(buffer.data) else np.asarray(buffer.data)

    def _operations(self, subgraphs: set[int]) -> Iterator[Operation]:
        for number in sorted(subgraphs):
            for operator in self.model.subgraphs[number].operators or ():
                inputs, outputs = (
                    [(number, int(index)) for index in (() if ends is None else ends)]
                    for ends in (operator.inputs, operator.outputs)
                )
                yield Operation(self.kind_of(operator), inputs, outputs)

    def _called_from(self, first: int, skipping: str | None = None) -> set[int]:
        called = [first]
        for number in called:
            for operator in self.model.subgraphs[number].operators or ():
                if self.kind_of(operator) != skipping:
                    called += {*_subgraphs_of(operator)} - {*called}
        return set(called)


def name_of(tensor: Any) -> str:
    return _text(tensor.name)


def shape_of(tensor: Any) -> tuple[int, ...]:
    return () if tensor.shape is None else tuple(map(int, tensor.shape))


def scales_of(tensor: Any) -> NDArray[np.float32] | None:
    scales = tensor.quantization.scale if tensor.quantization else None
    return scales if scales is not None and len(scales) else None


def _subgraphs_of(operator: Any) -> Iterator[int]:
    """Loops, branches and composites name them in their options."""
    for options in filter(None, (operator.builtinOptions, operator.builtinOptions2)):
        for key, value in vars(options).items():
            if ("subgraph" in key.lower() or key == "calledComputations") and value is not None:
                yield from np.atleast_1d(value).tolist()


def _sparse_indices(name: str, sparsity: Any) -> Iterator[Constant]:
    for axis, layout in enumerate(sparsity.dimMetadata or ()):
        for part, array in (("segments", layout.arraySegments), ("indices", layout.arrayIndices)):
            if array is not None and array.values is not None:
                yield _array(f"{name}:{part}{axis}", array.values, "buffer", SPARSE_INDEX)


def _array(
    name: str, values: NDArray[Any], role: Role, reason: Reason | None, owner: str | None = None
) -> Constant:
    return Constant(name, values, values.dtype.name, values.shape, role, reason, owner)


def _members(enumeration: type) -> list[tuple[str, int]]:
    return [(name, code) for name, code in vars(enumeration).items() if isinstance(code, int)]


def _text(content: bytes | None) -> str:
    return (content or b"").decode(errors="replace")
