"""Where a graph gets its limits: after each layer, before one channel can spoil the others."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from bitflip.backends.roles import HANDING_ON, Operation

# The kinds are those of ONNX, TFLite and torch, without case and underscores.
CONVOLUTIONS = {"conv", "convolution", "convtranspose", "depthwiseconv2d", "transposeconv"}
CONVOLUTIONS |= {f"conv{kind}{n}d" for kind in ("", "transpose") for n in (1, 2, 3)}
PRODUCTS = {"addmm", "batchmatmul", "fullyconnected", "gemm", "linear", "matmul", "mm"}
LOOKUPS = {"embedding", "embeddinglookup", "gather"}
BATCH_NORMS = {"batchnorm", "batchnormalization"}
# An outlier passes these in its own channel, and runtimes fuse them with the layer before.
KEEPING_CHANNELS = {"add", "adaptiveavgpool2d", "globalaveragepool", "leakyrelu", "relu"}
KEEPING_CHANNELS |= BATCH_NORMS


class Site(NamedTuple):
    """Readers of `KEEPING_CHANNELS` bypass the limit."""

    axis: int
    is_rectified: bool


class Layers:
    def __init__(
        self,
        operations: Sequence[Operation],
        inputs: Iterable[Hashable],
        outputs: Iterable[Hashable],
        *,
        channels_last: bool = False,
    ) -> None:
        self._operations, self._outputs = operations, list(outputs)
        self._channels_last = channels_last
        computed = set(inputs)
        sources: dict[Hashable, Hashable] = {}
        self._weights: dict[int, set[Hashable]] = {}
        for number, own in enumerate(operations):
            stored = [value for value in own.inputs if value and value not in computed]
            if computed.isdisjoint(own.inputs):
                if own.plain_kind in HANDING_ON:
                    sources[own.outputs[0]] = sources.get(own.inputs[0], own.inputs[0])
                continue
            computed.update(own.outputs if own.plain_kind not in ("shape", "symsize") else ())
            is_lookup = own.plain_kind in LOOKUPS and own.inputs[0] not in computed
            if stored and (is_lookup or own.plain_kind in CONVOLUTIONS | PRODUCTS):
                self._weights[number] = {sources.get(value, value) for value in stored}
        self._last = self._last_layers()

    @property
    def weights(self) -> set[Hashable]:
        """With those of the batch norms, whose outliers reach the same limits."""
        norms = (own.inputs[1:] for own in self._operations if own.plain_kind in BATCH_NORMS)
        return set[Hashable]().union(*self._weights.values(), *norms)

    @property
    def in_last_layers(self) -> set[Hashable]:
        return {weight for number in self._last for weight in self._weights[number]}

    def sites(self, safe: Collection[Hashable] = ()) -> dict[Hashable, Site]:
        """A last layer needs none if its weights are `safe`."""
        suspect: dict[Hashable, Site] = {}
        read = list(self._outputs)
        for number, own in enumerate(self._operations):
            axes = [suspect[value].axis for value in own.inputs if value in suspect]
            if own.plain_kind not in KEEPING_CHANNELS:
                read += own.inputs
                axes = [self._axis_of(own)] if self._can_break(number, safe) else []
            if axes:
                suspect[own.outputs[0]] = Site(axes[0], own.plain_kind == "relu")
        return {value: site for value, site in suspect.items() if value in read}

    def needless(self, safe: Collection[Hashable]) -> set[str]:
        return set(map(str, self.sites().keys() - self.sites(safe).keys()))

    def _can_break(self, number: int, safe: Collection[Hashable]) -> bool:
        if number in self._last:
            return not all(weight in safe for weight in self._weights[number])
        return number in self._weights

    def _axis_of(self, layer: Operation) -> int:
        return 1 if layer.plain_kind in CONVOLUTIONS and not self._channels_last else -1

    def _last_layers(self) -> set[int]:
        feeding: set[Hashable] = set()
        last = set()
        for number, own in reversed(list(enumerate(self._operations))):
            feeds = not feeding.isdisjoint(own.outputs)
            if number in self._weights and not feeds:
                last.add(number)
            if feeds or number in self._weights:
                feeding.update(value for value in own.inputs if value)
        return last
