"""Hardening an ONNX file, in a form that ONNX Runtime's optimiser cannot fold away."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter

from bitflip.backends.deployed import DeployedBackend
from bitflip.backends.roles import is_vector
from bitflip.errors import BitflipError, brief
from bitflip.guard.harden.editor import CEILING, MARK, MEAN, SPARE, Candidate, Plan
from bitflip.guard.harden.files import FileEditor
from bitflip.guard.harden.limits import Limit
from bitflip.guard.harden.sites import KEEPING_CHANNELS

COMPARES_FLOATS, SPLIT_COUNTS_ITS_OUTPUTS, WEIGHTS_ARE_NO_INPUTS = 11, 18, 4
"""Two opsets, and a version of the file format."""
PREPACKED = ("Conv", "BatchNormalization")
"""A computed operand would cost these their fast kernels."""
DECODE = "DequantizeLinear"


class OnnxEditor(FileEditor):
    def __init__(self, file: DeployedBackend) -> None:
        super().__init__(file)
        self._model = onnx.load_model_from_string(file.serialised())
        graph, last, self.candidates = self._model.graph, self._layers.in_last_layers, {}
        weights = {weight.name for weight in file.weights if not weight.is_qparam}
        for tensor in (own for own in graph.initializer if own.name in weights):
            readers = {node.op_type for node in graph.node if tensor.name in node.input}
            is_integer_bias = tensor.data_type == tensor.INT32 and readers == {DECODE}
            is_float = tensor.data_type == tensor.FLOAT and "QuantizeLinear" not in readers
            if readers and (is_float or is_integer_bias):
                is_cheap = is_vector(tensor.dims) and readers.isdisjoint(PREPACKED)
                words = int(np.prod(tensor.dims))
                self.candidates[tensor.name] = Candidate(words, is_cheap, tensor.name in last)

    def hardened(self, plan: Plan) -> bytes:
        model = _modernised(self._model)
        graph = _Graph(model, self._wiring.inputs[0])
        for name in sorted(plan.tripled):
            graph.triple(name)
        for name, limit in plan.limits.items():
            graph.hold(name, limit, self._sites[name].is_rectified, plan.triples_limits)
        del model.graph.node[:]
        model.graph.node.extend(graph.nodes)
        model.doc_string = f"{model.doc_string}\n{MARK}".strip()
        return bytes(model.SerializeToString())


class _Graph:
    def __init__(self, model: Any, first_input: str) -> None:
        self._graph, self._opset = model.graph, _opset_of(model)
        self.nodes = list(map(copy.deepcopy, model.graph.node))
        self._stored = {tensor.name: tensor for tensor in model.graph.initializer}
        self._first_input, self._never, self._place = first_input, "", 0

    def triple(self, name: str) -> None:
        never, spares, value = self._always_false(), self._twice(name), name
        decoders = [node for node in self.nodes if node.op_type == DECODE and name in node.input]
        readers = [node for node in self.nodes if name in node.input]
        if decoders:  # Integer codes are outvoted as floats, so that they keep their meaning.
            value = decoders[0].output[0]
            readers = [node for node in self.nodes if value in node.input]
        self._place = min(map(self._place_of, readers))
        if decoders:
            qparams = [self._twice(q) if self._is_many(q) else q for q in decoders[0].input[1:]]
            spares = self._add(DECODE, [spares, *qparams], f"{name}/spares")
            self.nodes[self._place - 1].attribute.extend(decoders[0].attribute)
        # The spares share one tensor, since the optimiser merges small ones that are equal.
        spares = self._add("Where", [never, spares, spares], f"{name}/unfolded")
        first, second = f"{name}/first", f"{name}/second"
        count = {"num_outputs": 2} if self._opset >= SPLIT_COUNTS_ITS_OUTPUTS else {}
        self._add("Split", [spares], first, second, axis=0, **count)
        agree = self._add("Equal", [value, first], f"{name}/agree")
        vote = self._add("Where", [agree, value, second], f"{name}/vote")
        for reader in readers:
            _rename(reader.input, value, vote)

    def hold(self, name: str, limit: Limit, is_rectified: bool, is_tripled: bool) -> None:
        """The limited value takes the name, so that outputs and branches get it."""
        raw, shape = f"{name}/unlimited", (-1, *[1] * limit.trailing)
        for node in self.nodes:
            if node.op_type.lower() in KEEPING_CHANNELS:
                _rename(node.input, name, raw)
        (maker,) = (node for node in self.nodes if name in node.output)
        _rename(maker.output, name, raw)
        self._place = self._place_of(maker) + 1
        ceiling = self._store(name + CEILING, limit.ceiling.numpy().reshape(shape))
        mean = self._store(name + MEAN, limit.mean.numpy().reshape(shape))
        size = raw if is_rectified else self._add("Abs", [raw], f"{name}/size")
        self._add("Where", [self._add("Less", [size, ceiling], f"{name}/inside"), raw, mean], name)
        if is_tripled:
            self.triple(ceiling)

    def _always_false(self) -> str:
        """It seems to depend on the input, so whatever reads it is computed in every run."""
        if not self._never:
            self._place = 0
            floats = self._add("Cast", [self._first_input], "vote/input", to=onnx.TensorProto.FLOAT)
            peak = self._add("ReduceMax", [floats], "vote/peak", keepdims=0)
            self._never = self._add("Less", [peak, peak], "vote/never")
        return self._never

    def _is_many(self, name: str) -> bool:
        return name in self._stored and np.prod(self._stored[name].dims) > 1

    def _twice(self, name: str) -> str:
        if (spare := f"{name}{SPARE}s") not in self._stored:
            self._store(spare, np.concatenate([numpy_helper.to_array(self._stored[name])] * 2))
        return spare

    def _store(self, name: str, values: np.ndarray) -> str:
        self._graph.initializer.append(tensor := numpy_helper.from_array(values, name))
        self._stored[name] = tensor
        return name

    def _add(self, kind: str, inputs: Sequence[str], *outputs: str, **options: Any) -> str:
        self.nodes.insert(self._place, helper.make_node(kind, inputs, outputs, **options))
        self._place += 1
        return outputs[0]

    def _place_of(self, node: Any) -> int:
        return next(place for place, own in enumerate(self.nodes) if own is node)


def _rename(names: Any, old: str, new: str) -> None:
    names[:] = [new if name == old else name for name in names]


def _opset_of(model: Any) -> int:
    return max(int(own.version) for own in model.opset_import if own.domain in ("", "ai.onnx"))


def _modernised(model: Any) -> Any:
    if _opset_of(model) < COMPARES_FLOATS:
        try:
            model = version_converter.convert_version(model, COMPARES_FLOATS)
        except Exception as error:
            raise BitflipError(
                f"The file cannot be brought to opset {COMPARES_FLOATS}, which hardening needs "
                f"({brief(error)}). Export it again with that or a later one."
            ) from error
    if model.ir_version < WEIGHTS_ARE_NO_INPUTS:
        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = [copy.deepcopy(own) for own in model.graph.input if own.name not in stored]
        del model.graph.input[:]
        model.graph.input.extend(inputs)
        model.ir_version = WEIGHTS_ARE_NO_INPUTS
    return model
