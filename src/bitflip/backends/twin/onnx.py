"""The twin of an ONNX file."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from bitflip.backends.ports import Port
from bitflip.backends.twin import onnx_layers, onnx_quantized, onnx_shapes
from bitflip.backends.twin.module import ROWS, Call, Operators, Step, Twin, Value
from bitflip.backends.twin.stored import Stored
from bitflip.backends.weight import Weight

OPERATORS: Operators = {
    **onnx_layers.OPERATORS,
    **onnx_quantized.OPERATORS,
    **onnx_shapes.OPERATORS,
}
DOMAINS = ("", "ai.onnx", "com.microsoft")


class OnnxTwin(Twin):
    def __init__(
        self,
        model: Any,
        weights: Sequence[Weight],
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        own_batch: int | None,
    ) -> None:
        stored: dict[Hashable, Value] = {weight.name: Stored.of(weight) for weight in weights}
        others = (tensor for tensor in model.graph.initializer if tensor.name not in stored)
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        steps = [
            Step(
                node.op_type if node.domain in DOMAINS else f"{node.domain}.{node.op_type}",
                [name or None for name in node.input],
                list(node.output),
                {own.name: helper.get_attribute_value(own) for own in node.attribute}
                | {"opset": self._opsets.get("", self._opsets.get("ai.onnx"))},
                node,
            )
            for node in model.graph.node
            if node.output[0] not in stored
        ]
        super().__init__(
            {port.name: port for port in inputs},
            {port.name: port for port in outputs},
            stored | {tensor.name: numpy_helper.to_array(tensor) for tensor in others},
            steps,
            own_batch,
        )

    def run(self, call: Call) -> Any:
        if call.step.kind == "Less" and len(set(call.step.inputs)) == 1:
            return np.array(False)  # A hardened file's votes read this. It would mix the inputs.
        given: list[Any] = [value for value in call.operands if value is not None]
        has_graphs = any(own.HasField("g") for own in call.step.source.attribute)
        if all(isinstance(value, np.ndarray) for value in given) and not has_graphs:
            fills_a_batch = call.step.kind in onnx_shapes.FILLING and ROWS in given[-1]
            if not fills_a_batch:
                return self._folded(call)
        if call.step.kind not in OPERATORS:
            raise call.lacking()
        return OPERATORS[call.step.kind](call)

    def _folded(self, call: Call) -> tuple[Any, ...]:
        """ONNX's own reference code computes whatever follows from settings alone."""
        node = call.step.source
        given = {n: value for n, value in zip(node.input, call.operands, strict=True) if n}
        inputs, outputs = (
            [helper.make_empty_tensor_value_info(n) for n in own] for own in (given, node.output)
        )
        graph = helper.make_graph([node], "settings", inputs, outputs)
        results = ReferenceEvaluator(graph, opsets=self._opsets).run(None, given)
        return tuple(map(np.asarray, results))
