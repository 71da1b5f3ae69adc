"""Seeded random numbers that every version of NumPy draws alike.

NumPy promises stable streams for its bit generators, but not for its distributions. So everything
here comes from raw bits.
"""

import numpy as np
from numpy.typing import NDArray

from bitflip.faults.flips import Index


class Stream:
    def __init__(self, seed: int, *key: int) -> None:
        self._generator = np.random.PCG64(np.random.SeedSequence(seed, spawn_key=key))

    def raw(self, count: int) -> NDArray[np.uint64]:
        return self._generator.random_raw(count)

    def permutation(self, count: int) -> Index:
        return np.argsort(self.raw(count), kind="stable")

    def uniform(self, count: int) -> NDArray[np.float64]:
        """From 0 up to, but not including, 1."""
        return (self.raw(count) >> np.uint64(11)).view(np.int64) * np.float64(2.0**-53)


def random_keys(seed: int, numbers: Index) -> NDArray[np.uint64]:
    """A random sort key for each number, from it and the seed alone (SplitMix64's mixer)."""
    keys = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + Stream(seed).raw(1)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray(keys ^ (keys >> np.uint64(31)))
