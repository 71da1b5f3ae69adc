"""The kinds of flip that a drill tries, and seeded samples of each."""

from collections.abc import Sequence

import numpy as np

from bitflip.backends.stored import StoredTensor
from bitflip.faults.flips import Flip
from bitflip.faults.streams import Stream
from bitflip.formats.layout import kind_of_bit

Fault = tuple[Flip, ...]
"""Bits that flip together."""

KINDS = ("sign", "top exponent", "other exponent", "mantissa", "integer", "burst")
LONGEST_BURST = 8


def draw(tensors: Sequence[StoredTensor], kind: str, count: int, seed: int) -> list[Fault]:
    """Uniformly over the bits of that kind, with repeats. A longer draw begins with a shorter."""
    bits = [
        [
            bit
            for bit in range(t.layout.bits)
            if kind in ("burst", kind_of_bit(t.layout.fields, bit))
        ]
        for t in tensors
    ]
    edges = np.cumsum([0, *(t.size * len(own) for t, own in zip(tensors, bits, strict=True))])
    if not edges[-1]:
        return []
    faults = []
    for place, extent in Stream(seed, KINDS.index(kind)).uniform(2 * count).reshape(-1, 2):
        address = int(place * edges[-1])
        number = int(np.searchsorted(edges, address, "right")) - 1
        length = 2 + int(extent * (LONGEST_BURST - 1)) if kind == "burst" else 1
        name, own, start = tensors[number].name, bits[number], int(edges[number])
        # A burst runs on into the next word, and ends with its tensor.
        span = range(address - start, min(address + length, int(edges[number + 1])) - start)
        faults.append(tuple(Flip(name, at // len(own), own[at % len(own)]) for at in span))
    return faults
