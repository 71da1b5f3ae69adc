"""The bits of a stored word, and what each of them is for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.unsignedinteger[Any]]

FIELD_NAMES = ("sign", "exponent", "mantissa", "integer")


@dataclass(frozen=True)
class Layout:
    """`fields[b]` names the field of bit b, counted from the least significant."""

    fields: tuple[str, ...]

    @classmethod
    def floating(cls, exponent: int, mantissa: int) -> Self:
        return cls(("mantissa",) * mantissa + ("exponent",) * exponent + ("sign",))

    @classmethod
    def integer(cls, bits: int, *, signed: bool) -> Self:
        return cls(("integer",) * (bits - 1) + ("sign" if signed else "integer",))

    @property
    def bits(self) -> int:
        return len(self.fields)

    @property
    def word_type(self) -> np.dtype[np.unsignedinteger[Any]]:
        """The narrowest NumPy type that holds a word."""
        return np.dtype(f"u{(self.bits + 7) // 8}")

    def masks(self, bits: NDArray[np.integer[Any]]) -> Words:
        """For each bit number, the word with only that bit set."""
        masks: Words = np.left_shift(self.word_type.type(1), bits.astype(self.word_type))
        return masks

    def select(self, chosen: Iterable[int | str]) -> list[int]:
        """The bits of this word that `chosen` names by number or by field.

        >>> Layout.floating(4, 3).select(["exponent", 0, 30])
        [0, 3, 4, 5, 6]
        """
        wanted = set(chosen)
        return [bit for bit, field in enumerate(self.fields) if wanted & {bit, field}]


def kind_of_bit(fields: Sequence[str], bit: int) -> str:
    """Its field, with the exponent's top bit set apart: that one does most of the harm."""
    if fields[bit] != "exponent":
        return fields[bit]
    return "other exponent" if "exponent" in fields[bit + 1 :] else "top exponent"
