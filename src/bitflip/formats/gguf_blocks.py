"""The quantized types that a GGUF file can hold, and where in a block each bit of them lies."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bitflip.formats.base import CODES, MIN, SCALE, SUBMIN, SUBSCALE, Format
from bitflip.formats.gguf import Q4, Q8
from bitflip.formats.layout import Layout, Words
from bitflip.formats.packed import UINT6
from bitflip.formats.plain import Plain

Places = NDArray[np.int64]
"""`[words, bits]`: for each bit of a field, its number among the bits of the block."""

HALF = Plain(torch.float16)


class _FromFiles(Format):
    """A value is `scale * subscale * (code - zero) - min * submin`, as far as it has those."""

    def __init__(
        self,
        name: str,
        bits: int,
        zero: int,
        block: int,
        groups: Mapping[str, int],
        **qparams: Format,
    ) -> None:
        self.name, self.layout = name, Layout.integer(bits, signed=False)
        self.block, self.subgroups, self.qparams = block, groups, qparams
        self._zero = zero

    def encode(self, values: torch.Tensor) -> dict[str, Words]:
        raise NotImplementedError(f"Only llama.cpp quantizes to {self.name}.")

    def decode(self, words: Mapping[str, Words]) -> torch.Tensor:
        side = {
            name: own.decode({CODES: words[name]}).float() for name, own in self.qparams.items()
        }
        codes = torch.from_numpy(words[CODES].astype(np.float32) - self._zero)
        values = side[SCALE] * side.get(SUBSCALE, 1) * codes
        return values - side[MIN] * side[SUBMIN] if MIN in side else values


def _with_minima(name: str, bits: int) -> Format:
    groups = {SUBSCALE: 32, SUBMIN: 32}
    return _FromFiles(
        name, bits, 0, 256, groups, scale=HALF, min=HALF, subscale=UINT6, submin=UINT6
    )


class BlockType(NamedTuple):
    format: Format
    places: Mapping[str, Places]

    def unpacked(self, blocks: NDArray[np.uint8]) -> dict[str, Words]:
        """The flat words of each field, from `[blocks, bytes]`."""
        fields = {}
        for name, places in self.places.items():
            word = self.format.qparams.get(name, self.format).layout.word_type
            words = np.zeros((len(blocks), len(places)), word)
            for bit, (byte, shift) in enumerate(zip(*np.divmod(places.T, 8), strict=True)):
                words |= (blocks.take(byte, 1) >> shift.astype(np.uint8) & 1).astype(word) << bit
            fields[name] = words.ravel()
        return fields


def _plain(byte: int, words: int, bits: int) -> Places:
    return 8 * byte + np.arange(words * bits).reshape(words, bits)


def _in_runs(byte: int, words: int, bits: int, run: int) -> Places:
    """`run` bytes hold as many words in their lowest bits, then the next words above those."""
    rounds, within = np.divmod(np.arange(words), run)
    runs, layer = np.divmod(rounds, 8 // bits)
    starts: Places = 8 * (byte + runs * run + within) + layer * bits
    return starts[:, None] + np.arange(bits)


def _six_bits(half: int) -> Places:
    """Four words have a byte each. The other four have a nibble, and the top of those bytes."""
    first = _plain(4 + 4 * half, 4, 8)
    nibbles = _plain(12, 4, 8)[:, 4 * half :][:, :4]
    return np.vstack([first[:, :6], np.hstack([nibbles, first[:, 6:]])])


_SCALE = {SCALE: _plain(0, 1, 16)}
_K_SIDES = _SCALE | {MIN: _plain(2, 1, 16), SUBSCALE: _six_bits(0), SUBMIN: _six_bits(1)}
_Q6_K = _FromFiles("q6_k", 6, 32, 256, {SUBSCALE: 16}, scale=HALF, subscale=Plain(torch.int8))

BLOCK_TYPES = {
    "Q8_0": BlockType(Q8(), {CODES: _plain(2, 32, 8)} | _SCALE),
    "Q4_0": BlockType(Q4(), {CODES: _in_runs(2, 32, 4, 16)} | _SCALE),
    "Q5_0": BlockType(
        _FromFiles("q5_0", 5, 16, 32, {}, scale=HALF),
        {CODES: np.hstack([_in_runs(6, 32, 4, 16), _plain(2, 32, 1)])} | _SCALE,
    ),
    "Q4_K": BlockType(_with_minima("q4_k", 4), {CODES: _in_runs(16, 256, 4, 32)} | _K_SIDES),
    "Q5_K": BlockType(
        _with_minima("q5_k", 5),
        {CODES: np.hstack([_in_runs(48, 256, 4, 32), _in_runs(16, 256, 1, 32)])} | _K_SIDES,
    ),
    "Q6_K": BlockType(
        _Q6_K,
        {
            CODES: np.hstack([_in_runs(0, 256, 4, 64), _in_runs(128, 256, 2, 32)]),
            SCALE: _plain(208, 1, 16),
            SUBSCALE: _plain(192, 16, 8),
        },
    ),
}
