"""Which values of an activation one passing fault reaches."""

import math

import numpy as np

from bitflip.faults.flips import Index

PATTERNS = ("single", "strided", "block", "channel")
GPU = "gpu"
GPU_MIX = (0.2, 0.45, 0.2, 0.15)
"""Roughly, of the corrupted tensors in the CLASSES study (Bolchini et al., 2022)."""
STRIDE, STRIDED_VALUES = 32, 16
BLOCK_VALUES, BLOCK_CHANNELS = 16, 4


def patterns_for(name: str, uniform: np.ndarray) -> Index:
    """A number into `PATTERNS` for each random number."""
    if name == GPU:
        return np.digitize(uniform, np.cumsum(GPU_MIX)[:-1])
    return np.full(len(uniform), PATTERNS.index(name))


def reached(pattern: int, shape: tuple[int, ...], channel_axis: int, index: int) -> Index:
    """The flat indices of a pattern that starts at `index`. It stops at the tensor's edge.

    >>> [reached(pattern, (2, 3), 0, 4).tolist() for pattern in range(4)]
    [[4], [4], [4, 5], [3, 4, 5]]
    """
    size, name = math.prod(shape), PATTERNS[pattern]
    if name in ("single", "strided"):
        return np.arange(index, size, STRIDE)[: STRIDED_VALUES if name == "strided" else 1]
    shape = shape or (1,)
    channels = np.moveaxis(np.arange(size).reshape(shape), channel_axis, 0)
    channels = channels.reshape(len(channels), -1)
    ((channel, place),) = np.argwhere(channels == index)
    if name == "channel":
        return np.asarray(channels[channel])
    return channels[channel:, place:][:BLOCK_CHANNELS, :BLOCK_VALUES].flatten()
