"""What every way of striking activations provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from bitflip.backends.activations import INPUT, Activation
from bitflip.engine.outcomes import Rows
from bitflip.errors import BitflipError
from bitflip.faults.flips import Index
from bitflip.faults.patterns import reached
from bitflip.formats.layout import Words
from bitflip.formats.plain import LAYOUTS, as_integers
from bitflip.text import nearest


@dataclass(frozen=True)
class Strikes:
    """Faults in one activation, each to be tried alone."""

    input: Index
    index: Index
    bit: Index
    pattern: Index

    def __len__(self) -> int:
        return len(self.input)

    def __getitem__(self, rows: Rows) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def values_reached(self, activation: Activation, shape: tuple[int, ...]) -> tuple[Index, Index]:
        """For each value that flips: the number of its fault, and its flat index."""
        if not self.pattern.any():
            return np.arange(len(self)), self.index
        pairs = zip(self.pattern.tolist(), self.index.tolist(), strict=True)
        each = [reached(pattern, shape, activation.channel_axis, at) for pattern, at in pairs]
        return np.arange(len(self)).repeat(list(map(len, each))), np.concatenate(each)


class Answers(NamedTuple):
    """For each fault. Only a model that writes has `texts`."""

    changed: NDArray[np.bool_]
    due: NDArray[np.bool_]
    texts: Sequence[str | None] | None = None


class Striker(ABC):
    """Use it while the model is running. It is quickest on one block of inputs after another."""

    description: str
    activations: dict[str, Activation]
    other_bits = 0
    """Of the activations that cannot be struck, in one inference."""
    inputs: int
    inputs_per_block = 1

    def expose(self, activations: Sequence[Activation]) -> None:  # noqa: B027
        """Prepare for faults in these, and in no others."""

    @abstractmethod
    def sizes(self, activation: Activation) -> Index:
        """How many of its values belong to each input."""

    @abstractmethod
    def words(self, activation: Activation, inputs: Index, index: Index) -> Words:
        """The clean ones, for inputs of one block."""

    @abstractmethod
    def strike(self, activation: Activation, strikes: Strikes) -> Answers:
        """For inputs of one block."""

    def blocks(self) -> list[range]:
        every, size = range(self.inputs), self.inputs_per_block
        return [every[start : start + size] for start in every[::size]]

    def named(self, name: str) -> Activation:
        first = next(iter(self.activations.values()))
        if found := self.activations.get(name, first if name == INPUT else None):
            return found
        raise BitflipError(
            f"The model has no activation {name!r}. Name one of: {nearest(name, self.activations)}."
        )

    def matching(self, globs: Sequence[str] | None) -> list[Activation]:
        """A glob passes over those that only hand on another's values, unless it has no other."""
        chosen: set[Activation] = set()
        for glob in globs or ["*"]:
            found = [own for name, own in self.activations.items() if fnmatchcase(name, glob)]
            found = [self.named(glob)] if glob in self.activations or not found else found
            chosen.update([own for own in found if own.is_stored] or found)
        return [own for own in self.activations.values() if own in chosen]


def invert(values: torch.Tensor, where: Sequence[Index], bits: Index) -> None:
    """In place. `where` has an array of distinct places for each axis."""
    masks = LAYOUTS[values.dtype].masks(bits)
    places = tuple(torch.from_numpy(np.array(own)).to(values.device) for own in where)
    as_integers(values)[places] ^= torch.from_numpy(masks.view(f"i{masks.itemsize}")).to(
        values.device
    )


def invert_rows(rows: torch.Tensor, activation: Activation, strikes: Strikes) -> None:
    """In place, where `rows` has the activation of each fault's inference along its first axis."""
    faults, index = strikes.values_reached(activation, activation.shape)
    rows = rows[..., None]
    invert(rows, (faults, *np.unravel_index(index, rows.shape[1:])), strikes.bit[faults])
