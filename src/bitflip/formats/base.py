"""What every storage format provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch.nn import functional

from bitflip.formats.layout import Layout, Words

CODES = "codes"
SCALE = "scale"
ZERO_POINT = "zero_point"
MIN, SUBSCALE, SUBMIN = "min", "subscale", "submin"
OFFSETS = (ZERO_POINT, MIN, SUBMIN)
QPARAM_NAMES = (SCALE, SUBSCALE, *OFFSETS)


class Format(ABC):
    """A way to store a tensor: a code for each value, and qparams that groups of them share.

    A qparam is a scale or a zero point. A group is a run of `group_size` consecutive values in
    row-major order.
    """

    name: str
    layout: Layout
    block: int | None = None
    """The size of a group. Without one, the whole tensor is a group."""
    qparams: Mapping[str, "Format"] = {}
    """The formats of the qparams, by name."""
    subgroups: Mapping[str, int] = {}
    """For a qparam that serves only a part of a group: the size of that part."""

    def group_size(self, shape: tuple[int, ...]) -> int:
        return self.block or math.prod(shape)

    def values_under(self, qparam: str, shape: tuple[int, ...]) -> int:
        """How many consecutive values share one word of it."""
        return self.subgroups.get(qparam) or self.group_size(shape)

    def grouped(self, values: torch.Tensor) -> torch.Tensor:
        """The values in float32, with a row for each group. Zeros fill up the last."""
        size = self.group_size(tuple(values.shape))
        flat = functional.pad(values.float().reshape(-1), (0, -values.numel() % size))
        return flat.view(-1, size)

    @abstractmethod
    def encode(self, values: torch.Tensor) -> dict[str, Words]:
        """The flat codes under `CODES`, and one word per group under the name of each qparam."""

    @abstractmethod
    def decode(self, words: Mapping[str, Words]) -> torch.Tensor:
        """The value of each code. The qparams come one for each code, or one for all."""
