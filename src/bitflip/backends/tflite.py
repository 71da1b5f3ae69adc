"""A `.tflite` file, run by LiteRT."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bitflip.backends.deployed import DeployedBackend, Wiring, content_of, unreadable, weight_from
from bitflip.backends.left_out import LeftOut
from bitflip.backends.ports import Port
from bitflip.backends.roles import Operation
from bitflip.backends.runtimes.process import Crashed
from bitflip.backends.tflite_constants import (
    DTYPES,
    Constant,
    Contents,
    name_of,
    scales_of,
    shape_of,
)
from bitflip.backends.twin.tflite import TFLiteTwin
from bitflip.backends.weight import Weight
from bitflip.errors import brief
from bitflip.extras import import_extra
from bitflip.files import read_bytes

IDENTIFIER = b"TFL3"
INT8 = 9  # In the schema's TensorType.
QUANTIZED_DIMENSION = 16  # Its place in the vtable of the schema's QuantizationParameters.


class TFLiteBackend(DeployedBackend):
    """With `dequantize`, int8 weights of a model with float activations become float32."""

    suffix = ".tflite"
    has_channels_last = True

    def __init__(self, path: Path | str, *, dequantize: bool = False) -> None:
        path = Path(path)
        schema = import_extra("ai_edge_litert.schema_py_generated", "tflite")
        super().__init__(path, "litert")
        self._content = bytearray(read_bytes(path))
        if self._content[4:8] != IDENTIFIER:
            raise unreadable(path, "it does not start as a TFLite model does")
        self._offsets: dict[Weight, int] = {}
        try:
            if dequantize:
                self._content = _dequantized(_unpacked(schema, self._content))
            model = _unpacked(schema, self._content)
            contents = Contents(schema, model, self._content)
            self._take(contents.constants())
            self._stray_axes = _stray_axes(schema.Model.GetRootAs(self._content))
            main = model.subgraphs[0]
            self.inputs = [_port(main.tensors[n], contents) for n in main.inputs]
            self.outputs = [_port(main.tensors[n], contents) for n in main.outputs]
            own_batch = shape_of(main.tensors[main.inputs[0]])[0]
        except (
            struct.error,
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            RuntimeError,
        ) as error:
            raise unreadable(path, brief(error)) from error
        self.seconds_per_load = 5e-4 + 1e-9 * len(self._content)
        self._state = contents.has_variables, contents.has_resources
        self.check_that_it_loads(path)
        # The state has the file's batch size, and some kernels write past it on a larger batch.
        self.fixed_batch = own_batch if any(self._state) or not self._takes_any_batch() else None
        self._is_loaded = False  # A refused batch can leave the interpreter unusable.

    def structure(self) -> str:
        """A stored run that let state pass from input to input must not be resumed."""
        return super().structure() + (" from a fresh state" if any(self._state) else "")

    def store(self, weight: Weight) -> None:
        content, start = content_of(weight), self._offsets[weight]
        self._content[start : start + len(content)] = content

    def serialised(self) -> bytes:
        return bytes(self._content)

    def for_runtime(self) -> tuple[Any, ...]:
        content = self._content.copy() if self._stray_axes else self._content
        for start in self._stray_axes:
            content[start : start + 4] = bytes(4)
        return bytes(content), *self._state

    def contents(self) -> Contents:
        """A fresh reading, which may be edited and packed. Its arrays are views of the model."""
        schema = import_extra("ai_edge_litert.schema_py_generated", "tflite")
        return Contents(schema, _unpacked(schema, self._content), self._content)

    def wiring(self) -> Wiring:
        contents = self.contents()
        graph, names = contents.main, contents.names()

        def named(numbers: Any) -> list[str]:
            return [names[n] if n >= 0 else "" for n in (() if numbers is None else numbers)]

        operations = [
            Operation(contents.kind_of(own), named(own.inputs), named(own.outputs))
            for own in graph.operators
        ]
        return Wiring(operations, named(graph.inputs), named(graph.outputs))

    def part(
        self, operations: Sequence[int], inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> tuple[Any, ...]:
        contents = self.contents()
        graph, names = contents.main, contents.names()
        graph.operators = [graph.operators[number] for number in operations]
        graph.inputs, graph.outputs = (list(map(names.index, own)) for own in (inputs, outputs))
        for operator in graph.operators:  # It may be needed for one output, while another is given.
            operator.outputs = [] if operator.outputs is None else operator.outputs.tolist()
            for at, number in enumerate(operator.outputs):
                if number in graph.inputs:
                    operator.outputs[at] = len(graph.tensors)
                    graph.tensors.append(graph.tensors[number])
        contents.clear_stray_axes()
        contents.model.signatureDefs = None
        return bytes(packed(contents.model)), *self._state

    def twin(self) -> TFLiteTwin:
        contents = self.contents()
        start = np.frombuffer(self._content, np.uint8).ctypes.data
        weights = {start + offset: weight for weight, offset in self._offsets.items()}
        return TFLiteTwin(contents, weights, self.inputs, self.outputs)

    def _take(self, constants: list[Constant]) -> None:
        """Bytes that several constants share count once, and as a weight if one of them is."""
        start = np.frombuffer(self._content, np.uint8).ctypes.data
        owners: dict[int, Weight | None] = {}
        for constant in sorted(constants, key=lambda constant: constant.reason is not None):
            name, shape, address = constant.name, constant.shape, constant.address
            if constant.reason and address not in owners:
                owners[address], bits = None, 8 * constant.data.nbytes
                self.left_out.append(
                    LeftOut(name, shape, constant.dtype, bits, constant.role, constant.reason)
                )
            elif constant.reason is None:
                weight = weight_from(name, constant.data.data, DTYPES[constant.dtype], shape)
                weight.qparam_of = constant.qparam_of
                if (owner := owners.get(address)) is None:
                    owners[address], self._offsets[weight] = weight, address - start
                    self.add(weight, constant.role)
                elif owner.tensor.dtype == weight.tensor.dtype:
                    owner.aliases[name] = owner.tensor.view(shape)

    def _takes_any_batch(self) -> bool:
        """Many files say a batch of one, and yet give the same outputs for several at once."""
        random = np.random.default_rng(0)
        shapes = [[length or 1 for length in (port.shape or ())[1:]] for port in self.inputs]
        inputs = [
            random.integers(0, 2, (3, *shape)).astype(port.dtype)
            for port, shape in zip(self.inputs, shapes, strict=True)
        ]
        try:
            together = self._process.call("invoke", inputs)[0]
            alone = self._process.call("invoke", [array[2:] for array in inputs])[0]
        except Crashed:
            return False
        fits = together.shape == (3, *alone.shape[1:])
        return fits and np.allclose(together[2:], alone, rtol=1e-4, atol=1e-6)


def _unpacked(schema: Any, content: bytearray) -> Any:
    """Its arrays are views of `content`."""
    return schema.ModelT.InitFromPackedBuf(content)


def _stray_axes(model: Any) -> list[int]:
    """Where a vector's scales name an axis that it lacks, which only TFLite Micro accepts."""
    places = []
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            quantization = tensor.Quantization()
            if quantization and quantization.QuantizedDimension() and tensor.ShapeLength() == 1:
                table = quantization._tab  # noqa: SLF001 (Generated readers have no setters.)
                places.append(table.Pos + table.Offset(QUANTIZED_DIMENSION))
    return places


def _port(tensor: Any, contents: Contents) -> Port:
    signature = tensor.shapeSignature
    declared = shape_of(tensor) if signature is None or not len(signature) else signature.tolist()
    shape = tuple(length if length >= 0 else None for length in declared)
    name, dtype = name_of(tensor), np.dtype(contents.type_of(tensor))
    if (scales := scales_of(tensor)) is None:
        return Port(name, shape, dtype)
    zero_points = tensor.quantization.zeroPoint
    return Port(
        name, shape, dtype, float(scales[0]), 0 if zero_points is None else int(zero_points[0])
    )


def _dequantized(model: Any) -> bytearray:
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            buffer, quantization = model.buffers[tensor.buffer], tensor.quantization
            if tensor.type == INT8 and buffer.data is not None:
                codes = np.asarray(buffer.data).view(np.int8).reshape(tensor.shape)
                along = [1] * codes.ndim
                along[quantization.quantizedDimension] = -1
                values = (codes - quantization.zeroPoint.reshape(along)).astype(np.float32)
                buffer.data = (
                    (values * quantization.scale.reshape(along)).reshape(-1).view(np.uint8)
                )
                tensor.type, tensor.quantization = 0, None
    return packed(model)


def packed(model: Any) -> bytearray:
    builder = import_extra("flatbuffers", "tflite").Builder()
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytearray(builder.Output())
