"""Sorting faults by how far they move their value, which tells much about their outcome."""

import numpy as np
import torch
from numpy.typing import NDArray

from bitflip.backends.activations import Activation
from bitflip.formats.layout import Words
from bitflip.formats.plain import from_words

STEPS = (0.1, 8.0, 100.0, 1e4, 1e36)
"""In units of the activation's spread. Past the last, a step tends to overflow."""
SMALL_STEPS = 2
"""So many tiers have steps in both directions. A ReLU swallows the wider ones if they go down."""
NOT_FINITE = 2 * (len(STEPS) + 1) - SMALL_STEPS
TIERS = NOT_FINITE + 1
FIRST_SHARES_RUN = np.array([0.15, 0.4, *[1.0] * (TIERS - SMALL_STEPS)])


def values_of(activation: Activation, words: Words) -> torch.Tensor:
    return from_words(words, activation.dtype).double()


def tiers_of(activation: Activation, words: Words) -> NDArray[np.int64]:
    """`[words, bits]`"""
    masks = activation.layout.masks(np.arange(activation.layout.bits))
    step = values_of(activation, words[:, None] ^ masks) - values_of(activation, words)[:, None]
    tier = torch.bucketize(step.abs(), activation.spread * torch.tensor(STEPS, dtype=step.dtype))
    tier += ((tier >= SMALL_STEPS) & (step < 0)) * (len(STEPS) + 1 - SMALL_STEPS)
    return tier.masked_fill_(~step.isfinite(), NOT_FINITE).numpy()
