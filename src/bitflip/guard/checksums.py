"""What the guard keeps of one tensor, and how that finds and undoes its flips."""

from collections import Counter
from collections.abc import Iterable
from typing import Self

import numpy as np
import torch

from bitflip.backends.weight import Weight
from bitflip.faults.flips import Flip
from bitflip.guard.findings import Finding
from bitflip.guard.memory import MemoryOrder, Octets, form_of
from bitflip.guard.parity import Parity
from bitflip.text import counted, listed

IF_INTENDED = "If that was intended, call accept()"


class Checksums:
    """`like` has the tensor's dtype, shape and strides, and no values."""

    def __init__(self, like: torch.Tensor, parity: Parity) -> None:
        self.like, self.parity, self._order = like, parity, MemoryOrder(like)
        self.form_of = self._order.form_of
        self.form = self.form_of(like)
        self._view: tuple[torch.Tensor, Octets] | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return cls(like, Parity.of(MemoryOrder(like).octets(tensor)))

    def looks_intact(self, tensor: torch.Tensor, *, deep: bool) -> bool:
        if (octets := self._octets_of(tensor)) is None:
            return False
        return self.parity.agrees_with(octets) and (not deep or self.parity.hashes_match(octets))

    def examine(self, weight: Weight, *, deep: bool) -> Finding | None:
        name, octets = weight.name, self._order.octets(weight.tensor)
        positions, unexplained, is_guard_damaged = self.parity.diagnose(octets, deep=deep)
        flips = self._flips_at(name, positions)
        if unexplained:
            message = (
                f"it has changed, and in {counted(unexplained, 'block')} the bits cannot be "
                f"located. {IF_INTENDED}, and otherwise reload()"
            )
            if not self.parity.are_digests_intact:
                message = (
                    "the guard's hashes of it are damaged, and it matches neither copy of them. "
                    "Call reload()"
                )
            check = "hash" if self.parity.agrees_with(octets) else "parity"
            return Finding(check, name, message, tuple(flips))
        if flips:
            places = listed(f"bit {flip.bit} of value {flip.index}" for flip in flips)
            return Finding("parity", name, f"flipped in {places}", tuple(flips))
        message = "the guard's own record of it is damaged, and the weights are not"
        return Finding("guard", name, message) if is_guard_damaged else None

    def undo(self, weight: Weight) -> list[Flip] | None:
        """None, with nothing changed, if the tensor cannot be brought back to its hash."""
        octets = self._order.octets
        positions, unexplained, is_guard_damaged = self.parity.diagnose(
            octets(weight.tensor), deep=True
        )
        if unexplained:
            return None
        flips = self._flips_at(weight.name, positions)
        _invert(weight, flips)
        # The diagnosis has just hashed the other blocks.
        if not self.parity.hashes_match(octets(weight.tensor), self.parity.blocks_at(positions)):
            _invert(weight, flips)
            return None
        if is_guard_damaged:
            self.parity = Parity.of(octets(weight.tensor))
        return flips

    def replace(self, weight: Weight, copy: torch.Tensor) -> bool:
        """Write the copy into the weight, if it has the recorded hash."""
        octets, held = self._order.octets, self._order.held
        if form_of(copy) != form_of(weight.tensor) or not self.parity.hashes_match(octets(copy)):
            return False
        target, source = (Weight(weight.name, held(tensor)) for tensor in (weight.tensor, copy))
        target.copy_from(source)
        return self.undo(weight) is not None

    def _octets_of(self, tensor: torch.Tensor) -> Octets | None:
        """None for another form. Making a view takes longer than checking a small tensor."""
        if self._view and tensor.is_cpu:
            same, octets = self._view
            if tensor.dtype == same.dtype and tensor.is_set_to(same):
                return octets
        self._view = None
        if self.form_of(tensor) != self.form:
            return None
        same = tensor.detach()
        octets = self._order.octets(same)
        if octets.ctypes.data == same.data_ptr():  # It is no copy.
            self._view = same, octets
        return octets

    def _flips_at(self, name: str, positions: Iterable[int]) -> list[Flip]:
        return sorted(self._order.flip_at(name, position) for position in positions)


def _invert(weight: Weight, flips: Iterable[Flip]) -> None:
    """All are read before any is written, since overlapping windows show one bit several times."""
    masks: Counter[int] = Counter()
    for flip in flips:
        masks[flip.index] ^= 1 << flip.bit
    if masks:
        where = np.array(list(masks))
        words = weight.read(where)
        weight.write(where, words ^ np.array(list(masks.values()), words.dtype))
