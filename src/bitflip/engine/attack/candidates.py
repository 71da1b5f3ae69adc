"""The flips of a tensor that are worth a real try."""

import numpy as np
import torch

from bitflip.backends.stored import StoredTensor
from bitflip.engine.outcomes import Changes
from bitflip.faults.streams import Stream

WORDS_PER_CANDIDATE = 16


def candidates_in(
    tensor: StoredTensor, gradient: torch.Tensor | None, count: int, stream: Stream
) -> Changes:
    """Those that go furthest against the gradient, as in Rakin et al.'s bit-flip attack (2019).

    Without one, the widest steps of some random words.
    """
    words, bits = min(WORDS_PER_CANDIDATE * count, tensor.size), tensor.layout.bits
    if gradient is None:
        drawn = (stream.uniform(words) * tensor.size).astype(np.int64)
        index = np.arange(words) if words == tensor.size else np.unique(drawn)
    else:
        index = gradient.flatten().abs().topk(words).indices.sort().values.cpu().numpy()
    changes = Changes.of(tensor, index.repeat(bits), np.tile(np.arange(bits), len(index)))
    with np.errstate(all="ignore"):
        step = changes.new_value - changes.old_value
        slope = -np.sign(step) if gradient is None else _at(gradient, changes)
        harm = np.nan_to_num(-slope * step, nan=np.inf)
    return changes[np.sort(np.argsort(-harm, kind="stable")[:count])]


def _at(gradient: torch.Tensor, changes: Changes) -> np.ndarray:
    return gradient.flatten()[changes.index].double().cpu().numpy()
