"""An `.onnx` file, run by ONNX Runtime."""

import copy
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bitflip.backends.base import Copy
from bitflip.backends.deployed import DeployedBackend, Wiring, content_of, unreadable, weight_from
from bitflip.backends.left_out import LeftOut
from bitflip.backends.onnx_constants import DTYPES, Constant, constants_in, tensors_in
from bitflip.backends.ports import Port
from bitflip.backends.roles import Operation
from bitflip.backends.twin.module import Twin
from bitflip.backends.weight import Weight
from bitflip.errors import BitflipError, brief
from bitflip.extras import import_extra, require_extra
from bitflip.files import read_bytes

MOST_BYTES = 2**31 - 2**20
MOST_BYTES_REPLACED = 2**26


class OnnxBackend(DeployedBackend):
    suffix = ".onnx"

    def __init__(self, path: Path | str) -> None:
        path = Path(path)
        onnx = import_extra("onnx", "onnx")
        require_extra("onnxruntime", "onnx")
        super().__init__(path, "ort")
        content = read_bytes(path)
        self._constants: dict[str, Constant] | None = None
        self._bytes_replaced = 0
        try:
            self._model = onnx.load_model_from_string(content)
            for tensor in tensors_in(self._model):
                if tensor.data_location == tensor.EXTERNAL:
                    _read_external_data(tensor, path)
            self._find_weights(onnx)
            graph = self._model.graph
            stored = {proto.name: proto for proto in graph.initializer}
            self.inputs = [
                _port(onnx, v, graph, stored) for v in graph.input if v.name not in stored
            ]
            self.outputs = [_port(onnx, value, graph, stored) for value in graph.output]
            self.class_names = _class_names(graph)
        except Exception as error:
            raise unreadable(path, brief(error)) from error
        size = sum(weight.tensor.nbytes for weight in self.weights)
        self.seconds_per_load = 1e-3 + 1e-4 * len(graph.node) + 4e-9 * size
        if size > MOST_BYTES:
            raise BitflipError(
                f"{path} has over 2 GiB of weights. Study its PyTorch model instead."
            )
        shape = self.inputs[0].shape if self.inputs else None
        self.fixed_batch = shape[0] if shape else None
        self.check_that_it_loads(path)

    def __getstate__(self) -> dict[str, Any]:
        # Copies of the protos would not be parts of the model's copy.
        return vars(self) | {"_constants": None}

    def store(self, weight: Weight) -> None:
        # Protobuf frees a field's old bytes only with the whole message.
        if self._bytes_replaced > MOST_BYTES_REPLACED:
            self._model = type(self._model).FromString(self.serialised())
            self._constants, self._bytes_replaced = None, 0
        self._bytes_replaced += weight.tensor.nbytes
        if self._constants is None:
            self._constants = {constant.name: constant for constant in constants_in(self._model)}
        self._constants[weight.name].store(content_of(weight))

    def serialised(self) -> bytes:
        return bytes(self._model.SerializeToString())

    def copies(self, flipped: Sequence[Weight], out: Path) -> dict[Path, Copy]:
        """From the file again, since the model in memory holds its data in another form."""
        model = type(self._model).FromString(read_bytes(self.path))
        constants = {constant.name: constant for constant in constants_in(model)}
        outside = [own for own in tensors_in(model) if own.data_location == own.EXTERNAL]
        originals = {name: _beside(self.path, name) for name in map(_location_of, outside)}
        data = {name: bytearray(read_bytes(path)) for name, path in originals.items()}
        for weight in flipped:
            constant, content = constants[weight.name], content_of(weight)
            if any(own is constant.holder for own in outside):
                start = int(_about(constant.holder).get("offset", 0))
                data[_location_of(constant.holder)][start : start + len(content)] = content
            else:
                constant.store_in_its_own_field(content)
        is_beside = out.parent.resolve() == self.path.parent.resolve()
        # A location that has a folder in it could lead out of the copy's.
        names = {
            name: name if not is_beside and Path(name).name == name else f"{out.stem}.{number}.data"
            for number, name in enumerate(data)
        }
        for entry in (entry for own in outside for entry in own.external_data):
            entry.value = names[entry.value] if entry.key == "location" else entry.value
        copies = {out.parent / names[n]: Copy(originals[n], bytes(data[n])) for n in data}
        return copies | {out: Copy(self.path, model.SerializeToString())}

    def wiring(self) -> Wiring:
        nodes = self._model.graph.node
        return Wiring(
            [Operation(n.op_type, list(_read_by(n)), list(filter(None, n.output))) for n in nodes],
            [port.name for port in self.inputs],
            [port.name for port in self.outputs],
        )

    def part(
        self, operations: Sequence[int], inputs: Mapping[str, Any], outputs: Sequence[str]
    ) -> tuple[Any, ...]:
        from onnx import helper

        graph = self._model.graph
        nodes = [copy.deepcopy(graph.node[number]) for number in operations]
        for node in nodes:  # It may be needed for one output, while another is given.
            node.output[:] = [f"{name}'" if name in inputs else name for name in node.output]
        read = {name for node in nodes for name in _read_by(node)}
        ports = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(own.dtype), [self.fixed_batch, *own.shape[1:]]
            )
            for name, own in inputs.items()
        ]
        part = helper.make_graph(
            nodes,
            "part",
            ports,
            list(map(helper.make_empty_tensor_value_info, outputs)),
            [tensor for tensor in graph.initializer if tensor.name in read],
            sparse_initializer=graph.sparse_initializer,
        )
        model = helper.make_model(
            part,
            ir_version=max(self._model.ir_version, 4),  # Earlier ones list weights as inputs.
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )
        return (model.SerializeToString(),)

    def twin(self) -> Twin:
        from bitflip.backends.twin.onnx import OnnxTwin

        return OnnxTwin(self._model, self.weights, self.inputs, self.outputs, self.fixed_batch)

    def _find_weights(self, onnx: Any) -> None:
        for constant in constants_in(self._model):
            name, shape = constant.name, constant.shape
            if constant.reason:
                dtype, width = _about_type(onnx, constant.data_type)
                bits = width * math.prod(shape)
                self.left_out.append(
                    LeftOut(name, shape, dtype, bits, constant.role, constant.reason)
                )
                continue
            weight = weight_from(name, constant.content(onnx), DTYPES[constant.data_type], shape)
            weight.qparam_of = constant.qparam_of
            weight.is_fingerprinted = constant.is_fingerprinted
            self.add(weight, constant.role)


def _read_by(node: Any) -> Iterator[str]:
    """Its branches can read any value of the graph around them."""
    yield from node.input
    for graph in (own.g for own in node.attribute if own.HasField("g")):
        yield from (name for inner in graph.node for name in _read_by(inner))


def _about_type(onnx: Any, data_type: int) -> tuple[str, int]:
    """Its name and its bits. NumPy gives a whole byte to the types that a file packs."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(data_type)
    width = re.search(r"\d+", dtype.name)
    return dtype.name, int(width[0]) if width else 8 * dtype.itemsize


def _read_external_data(tensor: Any, model: Path) -> None:
    """onnx's own reader refuses links, and Hugging Face's cache is made of them."""
    about, path = _about(tensor), _beside(model, _location_of(tensor))
    with path.open("rb") as file:
        file.seek(int(about.get("offset", 0)))
        tensor.raw_data = file.read(int(about.get("length", -1)))
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def _about(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _location_of(tensor: Any) -> str:
    return _about(tensor)["location"]


def _beside(model: Path, location: str) -> Path:
    path = (model.parent / location).resolve()
    if not any(map(path.is_relative_to, (model.parent.resolve(), model.resolve().parent))):
        raise ValueError(f"its data is in {location}, outside its own folder")
    return path


def _class_names(graph: Any) -> list[str]:
    """Those of a classifier from scikit-learn, unless they only count from zero."""
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_") and (attribute.strings or attribute.ints):
                labels = [text.decode() for text in attribute.strings] or list(attribute.ints)
                labels = sorted(labels) if node.op_type == "ZipMap" else labels
                return [] if labels == list(range(len(labels))) else list(map(str, labels))
    return []


def _port(onnx: Any, value: Any, graph: Any, stored: dict[str, Any]) -> Port:
    kind = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim) or None
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type or onnx.TensorProto.FLOAT)
    for node in graph.node:
        ends = {"DequantizeLinear": node.input, "QuantizeLinear": node.output}.get(node.op_type)
        if ends and ends[0] == value.name and all(name in stored for name in node.input[1:]):
            qparams = [onnx.numpy_helper.to_array(stored[name]) for name in node.input[1:]]
            if qparams[0].size == 1:
                return Port(value.name, shape, dtype, *(qparam.item() for qparam in qparams))
    return Port(value.name, shape, dtype)
