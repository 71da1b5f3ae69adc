"""Whole numbers narrower than a byte, as model files pack them: the first in the lowest bits."""

from collections.abc import Mapping

import numpy as np
import torch

from bitflip.formats.base import CODES, Format
from bitflip.formats.layout import Layout, Words


class Packed(Format):
    """Unpacked, each word has a byte of its own.

    >>> INT4.unpack(b"\\xf1\\x07", 3), INT4.decode({CODES: INT4.unpack(b"\\xf1\\x07", 3)})
    (array([ 1, 15,  7], dtype=uint8), tensor([ 1, -1,  7], dtype=torch.int8))
    """

    def __init__(self, bits: int, *, signed: bool) -> None:
        self.name = f"{'int' if signed else 'uint'}{bits}"
        self.layout = Layout.integer(bits, signed=signed)
        self._sign = signed << bits - 1

    def encode(self, values: torch.Tensor) -> dict[str, Words]:
        return {CODES: values.to(torch.int8).numpy().ravel().view(np.uint8) % 2**self.layout.bits}

    def decode(self, words: Mapping[str, Words]) -> torch.Tensor:
        return torch.from_numpy((words[CODES].astype(np.int8) ^ self._sign) - self._sign)

    def pack(self, words: Words) -> bytes:
        bits = np.unpackbits(words.astype(np.uint8)[:, None], 1, self.layout.bits, "little")
        return np.packbits(bits, bitorder="little").tobytes()

    def unpack(self, content: bytes | memoryview, count: int) -> Words:
        bits = np.unpackbits(np.frombuffer(content, np.uint8), bitorder="little")
        rows = bits[: count * self.layout.bits].reshape(count, self.layout.bits)
        return np.packbits(rows, 1, "little").ravel()


INT4, UINT4, INT2, UINT2 = PACKED = [Packed(n, signed=s) for n in (4, 2) for s in (True, False)]
UINT6 = Packed(6, signed=False)
