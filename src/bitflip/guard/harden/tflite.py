"""Hardening a TFLite file."""

import copy
import io
import math
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bitflip.backends.roles import Operation
from bitflip.backends.tflite import TFLiteBackend, packed
from bitflip.backends.tflite_constants import Contents, name_of, shape_of
from bitflip.guard.harden.editor import CEILING, MARK, MEAN, SPARE, Candidate, Plan
from bitflip.guard.harden.files import FileEditor
from bitflip.guard.harden.limits import Limit
from bitflip.guard.harden.sites import CONVOLUTIONS, KEEPING_CHANNELS, PRODUCTS

FLOAT32, INT8, BOOL = schema.TensorType.FLOAT32, schema.TensorType.INT8, schema.TensorType.BOOL
LAST_SHORT_CODE = 127
MEMORY_PLAN = b"OfflineMemoryAllocation"


class TFLiteEditor(FileEditor):
    _file: TFLiteBackend

    def __init__(self, file: TFLiteBackend) -> None:
        super().__init__(file)
        contents, last, self.candidates = file.contents(), self._layers.in_last_layers, {}
        tensors = dict(zip(contents.names(), contents.main.tensors, strict=True))
        for layer in self._wiring.operations:
            if layer.plain_kind not in CONVOLUTIONS | PRODUCTS - {"batchmatmul"}:
                continue
            computes_in = contents.type_of(tensors[str(layer.outputs[0])])
            for name in map(str, filter(None, layer.inputs[1:])):
                own, dtype = tensors[name], contents.type_of(tensors[name])
                is_integer_bias = dtype in ("int32", "int64")
                is_plain = contents.data_in(own.buffer) is not None and not own.sparsity
                if is_plain and (is_integer_bias or dtype == computes_in):
                    is_last = name in last and dtype == "float32"  # An int8 weight moves little.
                    words = math.prod(shape_of(own))
                    self.candidates[name] = Candidate(words, len(shape_of(own)) == 1, is_last)

    def hardened(self, plan: Plan) -> bytes:
        contents = self._file.contents()
        graph = _Graph(contents, self._wiring.operations)
        numbers = {name: number for number, name in enumerate(contents.names())}
        for name in sorted(plan.tripled):
            graph.triple(numbers[name])
        for name, limit in plan.limits.items():
            graph.hold(numbers[name], limit, plan.triples_limits)
        model = contents.model
        for number, buffer in enumerate(model.buffers):
            buffer.data, buffer.offset, buffer.size = contents.data_in(number), 0, 0
        model.metadata = [own for own in model.metadata or () if own.name != MEMORY_PLAN]
        model.description = f"{(model.description or b'').decode()} ({MARK})".strip()
        return _with_the_files_of(self._file.serialised(), packed(model))


class _Graph:
    def __init__(self, contents: Contents, operations: Sequence[Operation]) -> None:
        self._contents, self._model, self._graph = contents, contents.model, contents.main
        self._place = 0
        pairs = zip(self._graph.operators, operations, strict=True)
        self._keeping_channels = [
            own for own, wired in pairs if wired.plain_kind in KEEPING_CHANNELS
        ]
        for operator in self._graph.operators:
            ends = operator.inputs, operator.outputs
            operator.inputs, operator.outputs = ([] if e is None else e.tolist() for e in ends)
        contents.clear_stray_axes()

    def triple(self, a: int) -> None:
        tensor, operators = self._graph.tensors[a], self._graph.operators
        readers, data = (
            [o for o in operators if a in o.inputs],
            self._contents.data_in(tensor.buffer),
        )
        self._place = operators.index(readers[0])
        b, c = (self._like(a, f"{SPARE}{n}", data) for n in (1, 2))
        vote = self._like(a, "vote")
        if tensor.type == FLOAT32:  # A median would let NaN through.
            agree = self._add("EQUAL", [a, b], self._like(a, "agree", type=BOOL))
            self._add("SELECT_V2", [agree, a, c], vote)
        else:
            plain = {} if tensor.type == INT8 else {"quantization": None}  # It takes much room.
            low = self._add("MINIMUM", [a, b], self._like(a, "low", **plain))
            high = self._add("MAXIMUM", [a, b], self._like(a, "high", **plain))
            capped = self._add("MINIMUM", [high, c], self._like(a, "capped", **plain))
            self._add("MAXIMUM", [low, capped], vote)
        for reader in readers:
            reader.inputs = [vote if own == a else own for own in reader.inputs]

    def hold(self, value: int, limit: Limit, is_tripled: bool) -> None:
        """The limited value takes the tensor's place, so that the model's outputs get it."""
        raw = self._like(value, "unlimited")
        for place, operator in enumerate(self._graph.operators):
            if operator in self._keeping_channels:
                operator.inputs = [raw if own == value else own for own in operator.inputs]
            if value in operator.outputs:
                operator.outputs, self._place = [raw], place + 1
        vector = {"shape": [len(limit.mean)], "shapeSignature": None}
        ceiling = self._like(value, CEILING, limit.ceiling.numpy(), **vector)
        mean = self._like(value, MEAN, limit.mean.numpy(), **vector)
        size = self._add("ABS", [raw], self._like(value, "size"))
        is_inside = self._add("LESS", [size, ceiling], self._like(value, "inside", type=BOOL))
        self._add("SELECT_V2", [is_inside, raw, mean], value)
        if is_tripled:
            self.triple(ceiling)

    def _like(self, number: int, ending: str, data: np.ndarray | None = None, **fields: Any) -> int:
        tensor = copy.copy(self._graph.tensors[number])
        name = f"{ending}/{number}" if data is None else name_of(tensor) + ending
        tensor.name, tensor.buffer = name.encode(), len(self._model.buffers)
        if quantization := tensor.quantization:
            tensor.quantization = quantization = copy.copy(quantization)
            quantization.min = quantization.max = None
        vars(tensor).update(fields)
        self._model.buffers.append(buffer := schema.BufferT())
        buffer.data = None if data is None else data.view(np.uint8)
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def _add(self, kind: str, inputs: Sequence[int], output: int) -> int:
        codes, builtin = self._model.operatorCodes, getattr(schema.BuiltinOperator, kind)
        if builtin not in (known := [max(c.builtinCode, c.deprecatedBuiltinCode) for c in codes]):
            codes.append(code := schema.OperatorCodeT())
            code.builtinCode, code.deprecatedBuiltinCode = builtin, min(builtin, LAST_SHORT_CODE)
        operator = schema.OperatorT()
        operator.opcodeIndex = [*known, builtin].index(builtin)
        operator.inputs, operator.outputs = list(inputs), [output]
        self._graph.operators.insert(self._place, operator)
        self._place += 1
        return output


def _with_the_files_of(original: bytes, content: bytearray) -> bytes:
    """Labels and vocabularies ride behind a model, as a zip archive."""
    file = io.BytesIO(content)
    if zipfile.is_zipfile(source := io.BytesIO(original)):
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(file, "a") as new:
            for entry in old.infolist():
                new.writestr(entry.filename, old.read(entry))
    return file.getvalue()
