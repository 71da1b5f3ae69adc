"""Row and column parity over 64-bit words, and a hash for each block of them.

A block is a square of words. Each of the 64 bit positions is a code of its own, in which a flip
shows in one row and one column. So the bits of a burst are all located independently.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from itertools import islice, permutations, product
from typing import NamedTuple, Self

import numba
import numpy as np
from numpy.typing import NDArray

from bitflip.guard.memory import Octets

Words = NDArray[np.uint64]

MOST_WORDS_PER_BLOCK = 2**17
VECTOR = 16
MOST_GUESSES = 1024
MOST_PAIRED = 4


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _fold(words: Words, tail: np.uint64, rows: Words, columns: Words) -> None:
    """XOR the words, and after them `tail`, into their rows and columns."""
    width = columns.shape[1]
    quarter, whole_blocks = width // 4, len(words) // width**2
    # Memory serves four distant rows at once faster than one after another.
    for block in range(whole_blocks):
        square = words[block * width**2 : (block + 1) * width**2].reshape(4, quarter, width)
        sums = columns[block]
        for row in range(quarter):
            a = b = c = d = np.uint64(0)
            for at in range(width):
                a ^= square[0, row, at]
                b ^= square[1, row, at]
                c ^= square[2, row, at]
                d ^= square[3, row, at]
                sums[at] ^= (
                    square[0, row, at]
                    ^ square[1, row, at]
                    ^ square[2, row, at]
                    ^ square[3, row, at]
                )
            for part, total in enumerate((a, b, c, d)):
                rows[block * width + part * quarter + row] ^= total
    for row in range(whole_blocks * width, len(rows)):
        own, sums = words[row * width : (row + 1) * width], columns[-1]
        total = np.uint64(0)
        for at in range(len(own)):
            total ^= own[at]
            sums[at] ^= own[at]
        rows[row] ^= total
    rows[-1] ^= tail
    columns[-1, len(words) % width] ^= tail


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _syndromes(octets: Octets, rows: Words, columns: Words) -> tuple[Words, Words]:
    whole, tail = len(octets) // 8 * 8, np.uint64(0)
    for at in range(whole, len(octets)):
        tail |= np.uint64(octets[at]) << np.uint64(8 * (at - whole))
    rows, columns = rows.copy(), columns.copy()
    _fold(octets[:whole].view(np.uint64), tail, rows, columns)
    return rows, columns


@numba.njit(nogil=True, cache=True)  # type: ignore[untyped-decorator]
def _agree(octets: Octets, rows: Words, columns: Words) -> bool:
    rows, columns = _syndromes(octets, rows, columns)
    return not (rows.any() or columns.any())


class Diagnosis(NamedTuple):
    """`positions` count bits. `unexplained` counts the blocks whose damage could not be located."""

    positions: list[int]
    unexplained: int
    is_guard_damaged: bool


class Tables(NamedTuple):
    rows: Words
    columns: Words
    digests: Octets


class Parity:
    def __init__(self, tables: Tables) -> None:
        self.rows, self.columns, self.digests = tables
        self._width = self.columns.shape[1]
        # A second copy, since a flip in the only one would block every repair and reload.
        self.spare_digests = self.digests.copy()
        # Compiled here and now: a process that forks while a scrubber compiles has a dead compiler.
        nothing, parity = np.zeros(0, np.uint8), np.zeros((1, VECTOR), np.uint64)
        for kernel in _agree, _syndromes:
            kernel(nothing, parity[0, :1], parity)

    @classmethod
    def of(cls, octets: Octets) -> Self:
        words = len(octets) // 8 + 1
        square = words / math.ceil(words / MOST_WORDS_PER_BLOCK)
        width = VECTOR * math.ceil(math.sqrt(square) / VECTOR)
        rows = np.zeros(math.ceil(words / width), np.uint64)
        columns = np.zeros((math.ceil(len(rows) / width), width), np.uint64)
        size = 8 * width**2
        blocks = (octets[n * size : (n + 1) * size].data for n in range(len(columns)))
        digests = np.array([list(hashlib.sha256(block).digest()) for block in blocks], np.uint8)
        rows, columns = _syndromes(octets, rows, columns)
        return cls(Tables(rows, columns, digests))

    @property
    def tables(self) -> Tables:
        return Tables(self.rows, self.columns, self.digests)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.columns.nbytes + 2 * self.digests.nbytes

    @property
    def are_digests_intact(self) -> bool:
        return self.digests.tobytes() == self.spare_digests.tobytes()

    def agrees_with(self, octets: Octets) -> bool:
        return _agree(octets, self.rows, self.columns) and self.are_digests_intact

    def hashes_match(self, octets: Octets, blocks: Iterable[int] | None = None) -> bool:
        chosen = range(len(self.columns)) if blocks is None else blocks
        return all(self._explains(octets, block, ()) for block in chosen)

    def blocks_at(self, positions: Iterable[int]) -> set[int]:
        return {position // (64 * self._width**2) for position in positions}

    def diagnose(self, octets: Octets, *, deep: bool) -> Diagnosis:
        """Nothing is called a flip unless undoing it gives the block's hash back."""
        rows, columns = _syndromes(octets, self.rows, self.columns)
        positions: list[int] = []
        unexplained, is_guard_damaged = 0, not self.are_digests_intact
        must_hash = deep or is_guard_damaged
        for block, own_columns in enumerate(columns):
            own_rows = rows[block * self._width : (block + 1) * self._width]
            if not (own_rows.any() or own_columns.any()):
                unexplained += must_hash and not self._explains(octets, block, ())
            elif self._explains(octets, block, ()):
                is_guard_damaged = True
            else:
                guesses = islice(self._guesses(block, own_rows, own_columns), MOST_GUESSES)
                found = next((g for g in guesses if self._explains(octets, block, g)), None)
                positions += found or []
                unexplained += found is None
        return Diagnosis(sorted(positions), unexplained, is_guard_damaged)

    def _guesses(self, block: int, rows: Words, columns: Words) -> Iterator[list[int]]:
        """The smallest sets of flips that would leave these syndromes."""
        width, lanes = self._width, []
        touched = int(np.bitwise_or.reduce(rows) | np.bitwise_or.reduce(columns))
        for lane in (lane for lane in range(64) if touched >> lane & 1):
            bit = np.uint64(1 << lane)
            odd_rows, odd_columns = (np.flatnonzero(s & bit).tolist() for s in (rows, columns))
            ways = _crossings(odd_rows, odd_columns, len(rows), width)
            if not ways:
                return
            lanes.append(
                [[((block * width + r) * width + c) * 64 + lane for r, c in w] for w in ways]
            )
        for choice in product(*lanes):
            yield [position for positions in choice for position in positions]

    def _explains(self, octets: Octets, block: int, positions: Iterable[int]) -> bool:
        copies = bytes(self.digests[block]), bytes(self.spare_digests[block])
        return self._digest(octets, block, positions) in copies

    def _digest(self, octets: Octets, block: int, positions: Iterable[int] = ()) -> bytes:
        """Of the block as it would be with those bits inverted. The weights are only read."""
        size = 8 * self._width**2
        own, masks = octets[block * size : (block + 1) * size], dict[int, int]()
        for position in positions:
            place = position // 8 - block * size
            masks[place] = masks.get(place, 0) ^ 1 << position % 8
        if any(place >= len(own) for place in masks):
            return b""
        digest, start = hashlib.sha256(), 0
        for place, mask in sorted(masks.items()):
            digest.update(own[start:place].data)
            digest.update(bytes([int(own[place]) ^ mask]))
            start = place + 1
        digest.update(own[start:].data)
        return digest.digest()


def _crossings(
    rows: list[int], columns: list[int], height: int, width: int
) -> list[list[tuple[int, int]]]:
    """The ways to place flips so that just these rows and columns hold an odd number."""
    if (len(rows) - len(columns)) % 2:
        return []
    if len(rows) == len(columns) <= MOST_PAIRED:
        return [list(zip(rows, order, strict=True)) for order in permutations(columns)]
    if len(rows) == 1 or len(columns) == 1:
        return [list(product(rows, columns))]
    if (len(rows), len(columns)) == (0, 2):  # Two flips in one row cancel there.
        return [list(product([row], columns)) for row in range(height)]
    if (len(rows), len(columns)) == (2, 0):
        return [list(product(rows, [column])) for column in range(width)]
    return []
