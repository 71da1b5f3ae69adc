"""The twin of a TFLite file. Its values with four axes have the channels second, as torch's do."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from bitflip.backends.ports import Port
from bitflip.backends.tflite_constants import Contents, scales_of, shape_of
from bitflip.backends.twin import layers
from bitflip.backends.twin.module import Call, Lacking, Operators, Step, Twin, Value
from bitflip.backends.twin.stored import Stored
from bitflip.backends.weight import Weight

CHANNELS_FIRST, CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
SAME = 0  # In the schema's Padding.
ACTIVATIONS = {0: (-np.inf, np.inf), 1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}
"""The schema's ActivationFunctionType, as far as each is a range."""


class TFLiteTwin(Twin):
    def __init__(
        self,
        contents: Contents,
        weights: Mapping[int, Weight],
        inputs: Sequence[Port],
        outputs: Sequence[Port],
    ) -> None:
        """`weights` are by the address of their bytes."""
        graph, constants = contents.main, dict[Hashable, Value]()
        self._ranges: dict[Hashable, tuple[float, float]] = {}
        for number, tensor in enumerate(graph.tensors):
            data, scales = contents.data_in(tensor.buffer), scales_of(tensor)
            if tensor.sparsity or (tensor.quantization and tensor.quantization.details):
                raise Lacking("for sparse or block-quantized weights")
            if data is not None and (weight := weights.get(data.ctypes.data)):
                constants[number] = _stored(weight, tensor)
            elif data is not None:
                array = data.view(contents.type_of(tensor)).reshape(shape_of(tensor))
                is_real = scales is None
                constants[number] = array if is_real else (array - _zero_point(tensor)) * scales
            elif (
                scales is not None
                and len(scales) == 1
                and "int" in (dtype := contents.type_of(tensor))
            ):
                low, high = layers.quantized_range(dtype, scales, _zero_point(tensor))
                self._ranges[number] = float(low[0]), float(high[0])
        steps = [
            Step(
                contents.kind_of(own),
                [None if number < 0 else number for number in own.inputs.tolist()],
                own.outputs.tolist(),
                vars(own.builtinOptions) if own.builtinOptions else {},
            )
            for own in graph.operators
        ]
        super().__init__(
            dict(zip(graph.inputs.tolist(), inputs, strict=True)),
            dict(zip(graph.outputs.tolist(), outputs, strict=True)),
            constants,
            steps,
            own_batch=shape_of(graph.tensors[graph.inputs[0]])[0],
        )

    def run(self, call: Call) -> Any:
        activation = ACTIVATIONS.get(call.option("fusedActivationFunction", 0))
        if call.step.kind not in OPERATORS or activation is None:
            raise call.lacking()
        result = OPERATORS[call.step.kind](call)
        if not isinstance(result, torch.Tensor) or call.step.kind in WITHIN_RANGE:
            return result
        low, high = self._ranges.get(call.step.outputs[0], activation)
        return layers.held_between(result, max(low, activation[0]), min(high, activation[1]))

    def entering(self, tensor: torch.Tensor) -> torch.Tensor:
        return _as_in_torch(tensor)

    def leaving(self, tensor: torch.Tensor) -> torch.Tensor:
        return _as_in_the_file(tensor)


def _stored(weight: Weight, tensor: Any) -> Stored:
    stored = Stored.of(weight)
    if (scales := scales_of(tensor)) is not None and not weight.tensor.is_floating_point():
        axis = tensor.quantization.quantizedDimension if len(weight.shape) > 1 else 0
        scale, zero_point = stored.along(scales, axis), stored.along(_zero_point(tensor), axis)
        stored = replace(stored, scale=scale, zero_point=zero_point)
    return stored if stored.shape == shape_of(tensor) else stored.reshape(shape_of(tensor))


def _zero_point(tensor: Any) -> Any:
    return 0 if tensor.quantization.zeroPoint is None else tensor.quantization.zeroPoint


def _as_in_torch(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(CHANNELS_FIRST) if tensor.ndim == 4 else tensor


def _as_in_the_file(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(CHANNELS_LAST) if tensor.ndim == 4 else tensor


def _axis(x: torch.Tensor, axis: int) -> int:
    """Where the twin has an axis of the file."""
    return CHANNELS_LAST[axis] if x.ndim == 4 else int(axis)


def _operand(call: Call, slot: int, rank: int | None = None) -> torch.Tensor:
    """In the twin's order, and ready to be broadcast against a value with `rank` axes."""
    value = call.value(slot)
    if (rank or value.ndim) == 4 and not (isinstance(value, torch.Tensor) and value.ndim == 4):
        value = value.reshape((*[1] * (4 - value.ndim), *value.shape))
        is_array = isinstance(value, np.ndarray)
        value = value.transpose(CHANNELS_FIRST) if is_array else value.permute(CHANNELS_FIRST)
    return call.twin.tensor_of(value)


def _in_the_files_order(call: Call, slot: int = 0) -> torch.Tensor:
    is_activation = isinstance(call.value(slot), torch.Tensor)
    return _as_in_the_file(call[slot]) if is_activation else call[slot]


def _window(call: Call, taps: Any) -> tuple[list[int], layers.Padding, list[int]]:
    strides = [call.option("strideH"), call.option("strideW")]
    dilations = [call.option("dilationHFactor", 1), call.option("dilationWFactor", 1)]
    same = layers.same_padding(call[0], taps, strides, dilations)
    return strides, same if call.option("padding") == SAME else [(0, 0)] * 2, dilations


def _convolution(axes: tuple[int, ...], call: Call) -> torch.Tensor:
    weight = _weight(call, axes)
    return layers.convolution(call[0], weight, call[2], *_window(call, weight.shape[2:]))


def _weight(call: Call, axes: tuple[int, ...]) -> torch.Tensor:
    if not isinstance(weight := call.value(1), Stored):
        raise call.lacking("with computed weights")
    return call.twin.tensor_of(weight.permute(axes))


def _pool(function: Callable[..., torch.Tensor], call: Call) -> torch.Tensor:
    taps = [call.option("filterHeight"), call.option("filterWidth")]
    return function(call[0], taps, *_window(call, taps)[:2])


def _fully_connected(call: Call) -> torch.Tensor:
    x, weight = _in_the_files_order(call), call[1]
    if not call.option("keepNumDims") and x.shape[1:] != weight.shape[1:]:
        x = x.reshape(-1, weight.shape[1])
    return _as_in_torch(functional.linear(x, weight, call[2]))


def _product(call: Call) -> torch.Tensor:
    a, b = (_in_the_files_order(call, slot) for slot in (0, 1))
    return _as_in_torch((a.mT if call.option("adjX") else a) @ (b.mT if call.option("adjY") else b))


def _elementwise(function: Callable[..., Any], call: Call) -> Any:
    if all(isinstance(value, np.ndarray) for value in call.operands):
        return function(*map(torch.from_numpy, call.operands)).numpy()
    slots = range(len(call.operands))
    rank = max(call.value(slot).ndim for slot in slots)
    return function(*(_operand(call, slot, rank) for slot in slots))


def _reshape(call: Call) -> Any:
    shape = call.setting(1, call.option("newShape"))
    if not isinstance(call.value(0), torch.Tensor):
        return call.value(0).reshape(shape)
    return _as_in_torch(_in_the_files_order(call).reshape(call.lengths(shape.tolist())))


def _squeeze(call: Call) -> torch.Tensor:
    x, axes = _in_the_files_order(call), call.option("squeezeDims")
    return x.squeeze(list(range(1, x.ndim)) if axes is None or not len(axes) else axes.tolist())


def _reduce(function: Callable[..., torch.Tensor], call: Call) -> torch.Tensor:
    x, axes = call[0], call.setting(1).reshape(-1).tolist()
    reduced = function(x, [_axis(x, axis) for axis in axes], keepdim=True)
    return reduced if call.option("keepDims") else _as_in_the_file(reduced).squeeze(axes)


def _concatenation(call: Call) -> Any:
    if all(isinstance(value, np.ndarray) for value in call.operands):
        return np.concatenate([*map(np.asarray, call.operands)], call.option("axis"))
    parts = [_operand(call, slot) for slot in range(len(call.operands))]
    return torch.cat(parts, _axis(parts[0], call.option("axis")))


def _pad(call: Call) -> torch.Tensor:
    x, padding = call[0], list(map(tuple, call.setting(1).tolist()))
    padding = [padding[axis] for axis in CHANNELS_FIRST] if x.ndim == 4 else padding
    return layers.padded(x, padding, float(call.setting(2, 0)))


def _strided_slice(call: Call) -> Any:
    if call.option("ellipsisMask") or call.option("newAxisMask"):
        raise call.lacking("that adds axes")
    index: list[Any] = []
    for axis, (start, stop, step) in enumerate(zip(*map(call.setting, (1, 2, 3)), strict=True)):
        no_start, no_stop, is_dropped = (
            call.option(mask) >> axis & 1 for mask in ("beginMask", "endMask", "shrinkAxisMask")
        )
        is_batch = axis == 0 and isinstance(call.value(0), torch.Tensor)
        ends = None if no_start else int(start), None if no_stop or is_batch else int(stop)
        index.append(int(start) if is_dropped else slice(*ends, int(step)))
    if isinstance(call.value(0), np.ndarray):
        return np.asarray(call.value(0)[tuple(index)])
    return _as_in_torch(_in_the_files_order(call)[tuple(index)])


def _split(call: Call) -> tuple[torch.Tensor, ...]:
    return tuple(call[1].chunk(call.option("numSplits"), _axis(call[1], call.setting(0).item())))


def _resize(mode: str, call: Call) -> torch.Tensor:
    size, corners = call.setting(1).tolist(), bool(call.option("alignCorners"))
    if mode == "bilinear" and (corners or call.option("halfPixelCenters")):
        return functional.interpolate(call[0], size, mode=mode, align_corners=corners)
    if mode == "nearest" and not corners:
        mode = "nearest-exact" if call.option("halfPixelCenters") else mode
        return functional.interpolate(call[0], size, mode=mode)
    raise call.lacking("with this alignment")


def _softmax(call: Call) -> torch.Tensor:
    x: torch.Tensor = call[0] if call.option("beta") == 1 else call[0] * call.option("beta")
    return x.softmax(_axis(x, -1))


def _arg_max(call: Call) -> torch.Tensor:
    return _in_the_files_order(call).argmax(call.setting(1).item())


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "ABS": torch.abs,
    "ADD": operator.add,
    "DIV": operator.truediv,
    "ELU": functional.elu,
    "EQUAL": torch.eq,
    "EXP": torch.exp,
    "HARD_SWISH": functional.hardswish,
    "LESS": torch.lt,
    "LOG": torch.log,
    "LOGISTIC": torch.sigmoid,
    "MAXIMUM": torch.maximum,
    "MINIMUM": torch.minimum,
    "MUL": operator.mul,
    "NEG": operator.neg,
    "PRELU": lambda x, slope: torch.where(x > 0, x, x * slope),
    "RELU": torch.relu,
    "RELU6": functional.relu6,
    "RSQRT": torch.rsqrt,
    "SELECT_V2": torch.where,
    "SQRT": torch.sqrt,
    "SQUARE": torch.square,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b).square(),
    "SUB": operator.sub,
    "TANH": torch.tanh,
}
WITHIN_RANGE: Operators = {
    "ARG_MAX": _arg_max,
    "DEQUANTIZE": lambda call: call.value(0),
    "EXPAND_DIMS": lambda c: _as_in_torch(_in_the_files_order(c).unsqueeze(c.setting(1).item())),
    "PACK": lambda call: np.stack([call.setting(n) for n in range(len(call.operands))]),
    "RESHAPE": _reshape,
    "SHAPE": lambda call: call.shape_of(_in_the_files_order(call)),
    "SOFTMAX": _softmax,
    "SPLIT": _split,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": lambda c: _as_in_torch(_in_the_files_order(c).permute(c.setting(1).tolist())),
}
"""Their outputs cannot leave the range of their type."""
OPERATORS: Operators = {
    **WITHIN_RANGE,
    **{name: partial(_elementwise, function) for name, function in ELEMENTWISE.items()},
    "AVERAGE_POOL_2D": partial(_pool, layers.average_pool),
    "BATCH_MATMUL": _product,
    "CONCATENATION": _concatenation,
    "CONV_2D": partial(_convolution, CHANNELS_FIRST),
    "DEPTHWISE_CONV_2D": partial(_convolution, (3, 0, 1, 2)),
    "FULLY_CONNECTED": _fully_connected,
    "GELU": lambda c: functional.gelu(
        c[0], approximate="tanh" if c.option("approximate") else "none"
    ),
    "LEAKY_RELU": lambda call: functional.leaky_relu(call[0], call.option("alpha")),
    "MAX_POOL_2D": partial(_pool, layers.max_pool),
    "MEAN": partial(_reduce, torch.mean),
    "PAD": _pad,
    "PADV2": _pad,
    "QUANTIZE": lambda call: call[0],
    "REDUCE_MAX": partial(_reduce, torch.amax),
    "RESIZE_BILINEAR": partial(_resize, "bilinear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "SUM": partial(_reduce, torch.sum),
}
