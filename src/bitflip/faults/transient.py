"""Addresses of passing faults: a bit of an activation, in one inference."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa

from bitflip.errors import BitflipError
from bitflip.faults.flips import Flips, Index


class Transient(NamedTuple):
    """`index` counts within the part of the activation that belongs to the input."""

    input: int
    tensor: str
    index: int  # type: ignore[assignment]  # The column's name matters more than tuple.index.
    bit: int


TransientList: TypeAlias = Iterable[tuple[int, str, int, int]] | pa.Table


@dataclass(frozen=True)
class Transients:
    inputs: Index
    flips: Flips

    @classmethod
    def of(cls, faults: TransientList) -> Self:
        rows: Any = faults
        try:
            if isinstance(faults, pa.Table):
                rows = zip(*(faults[name].to_pylist() for name in Transient._fields), strict=True)
            listed = [Transient(*row) for row in rows]
            inputs = np.array([operator.index(own.input) for own in listed], np.int64)
        except (TypeError, KeyError, OverflowError):
            raise BitflipError(
                "A transient fault is (input, tensor, index, bit), with whole numbers. Give a list "
                'such as [(0, "conv1:output", 136, 30)], or a table with those columns.'
            ) from None
        if not listed:
            raise BitflipError("The list of faults is empty. Name at least one, or leave it out.")
        return cls(inputs, Flips.of(own[1:] for own in listed))
