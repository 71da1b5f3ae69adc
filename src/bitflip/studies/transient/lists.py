"""Faults that are known before any runs: each with the number of its activation."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from bitflip.backends.activations import Activation
from bitflip.engine.transient.striker import Striker, Strikes
from bitflip.errors import BitflipError
from bitflip.faults.flips import Index
from bitflip.faults.patterns import patterns_for
from bitflip.faults.streams import Stream
from bitflip.faults.transient import Transients
from bitflip.studies.transient.shards import located, uniform_strikes


def uniform_faults(
    count: int, striker: Striker, exposed: Sequence[Activation], pattern: str, seed: int
) -> tuple[Index, Strikes]:
    sizes = [striker.sizes(activation) for activation in exposed]
    bits = [own.sum() * exposed[number].layout.bits for number, own in enumerate(sizes)]
    numbers, _ = located(np.array(bits), Stream(seed).uniform(count))
    columns = np.empty((4, count), np.int64)
    for n in np.unique(numbers).tolist():
        own = np.flatnonzero(numbers == n)
        drawn = uniform_strikes(sizes[n], exposed[n], len(own), pattern, Stream(seed, n))
        columns[:, own] = astuple(drawn)
    return numbers, Strikes(*columns)


def named_faults(
    faults: Transients, striker: Striker, exposed: Sequence[Activation], pattern: str, seed: int
) -> tuple[Index, Strikes]:
    flips, inputs = faults.flips, faults.inputs
    _check_range("Input", inputs, striker.inputs, "the task")
    numbers = np.empty(len(flips), np.int64)
    for name, own in flips.by_tensor():
        activation = striker.named(name)
        sizes = striker.sizes(activation)[inputs[own]]
        _check_range("Index", flips.indices[own], sizes, f"one input's part of {name}")
        _check_range("Bit", flips.bits[own], activation.layout.bits, f"a value of {name}")
        numbers[own] = exposed.index(activation)
    patterns = patterns_for(pattern, Stream(seed).uniform(len(flips)))
    return numbers, Strikes(inputs, flips.indices, flips.bits, patterns)


def _check_range(what: str, numbers: Index, limits: Index | int, whose: str) -> None:
    for at in np.flatnonzero((numbers < 0) | (numbers >= limits))[:1]:
        limit = np.broadcast_to(limits, len(numbers))[at]
        raise BitflipError(
            f"{what} {numbers[at]} is out of range for {whose}, which has {limit:,}. "
            f"Choose from 0 to {limit - 1}."
        )
