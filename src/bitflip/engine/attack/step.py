"""One step of a search: the few flips that do most harm, out of many that are tried."""

from collections.abc import Container, Sequence

import numpy as np

from bitflip.backends.stored import StoredTensor
from bitflip.engine.attack.candidates import candidates_in
from bitflip.engine.attack.guides import Guide
from bitflip.faults.flips import Flip
from bitflip.faults.streams import Stream

FEWEST_INPUTS, THINNING = 8, 4
"""Each round keeps one candidate in so many, and gives those as many times the inputs."""


def most_harmful(
    guide: Guide,
    tensors: Sequence[StoredTensor],
    *,
    tries: int,
    count: int,
    besides: Container[Flip],
    stream: Stream,
) -> list[tuple[Flip, float]]:
    """So many flips, each with the model's mean health after it. Call it inside `guide.after`."""
    gradients, each = guide.gradients(tensors), -(-tries // len(tensors))
    groups = [candidates_in(tensor, gradients.get(tensor), each, stream) for tensor in tensors]
    flips = [
        Flip(own.tensor.name, index, bit)
        for own in groups
        for index, bit in zip(own.index.tolist(), own.bit.tolist(), strict=True)
    ]
    starts = np.cumsum([0, *map(len, groups)])
    alive, health = np.flatnonzero([flip not in besides for flip in flips]), np.zeros(len(flips))
    seen = 0
    while seen < guide.inputs:
        stop = min(max(FEWEST_INPUTS, THINNING * seen), guide.inputs)
        for own, start in zip(groups, starts, strict=False):
            if len(chosen := alive[(start <= alive) & (alive < start + len(own))]):
                health[chosen] += guide.health(own[chosen - start], np.arange(seen, stop))
        kept = count if stop == guide.inputs else max(len(alive) // THINNING, count)
        alive, seen = alive[np.argsort(health[alive], kind="stable")[:kept]], stop
    return [(flips[at], float(health[at]) / seen) for at in alive]
