"""All the stored bits of a model: which format holds them, and which are exposed to faults."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from bitflip.backends.arithmetic import HALVES, HalfInFloat32, to_widen, widen
from bitflip.backends.base import Backend
from bitflip.backends.left_out import QPARAMS
from bitflip.backends.roles import Role
from bitflip.backends.selection import (
    BY_ROLE,
    Globs,
    glob_list,
    refuse_left_out,
    refuse_unreachable,
    select,
    without_qparam,
)
from bitflip.backends.stored import Encoding, NativeTensor, StoredTensor
from bitflip.backends.undo import undoing
from bitflip.backends.weight import Weight, Where
from bitflip.errors import BitflipError
from bitflip.faults.base import Draw
from bitflip.faults.drawn import DrawnFlips
from bitflip.faults.flips import FlipList, Flips, Index
from bitflip.formats import format_named
from bitflip.formats.base import OFFSETS, Format
from bitflip.formats.layout import Words
from bitflip.formats.plain import Plain
from bitflip.spelling import option
from bitflip.text import counted, listed, nearest

QPARAM_ROLES = {f"{BY_ROLE}scale", f"{BY_ROLE}zero_point"}


class Damage(NamedTuple):
    """The bits to invert in distinct words of one tensor."""

    tensor: StoredTensor
    where: Where
    masks: Words


class Storage:
    def __init__(
        self,
        backend: Backend,
        *,
        format: str | None = None,
        encode: Globs | None = None,
        tensors: Globs | None = None,
        scales: bool = False,
        arithmetic: str | None = None,
    ) -> None:
        self.backend = backend
        self._is_own_format = format is None
        format = backend.stored_as if format is None else format
        self.format = None if format is None else format_named(format)
        self._scales = scales
        self._encode = glob_list(encode, "encode")
        self._expose = glob_list(tensors, "tensors")
        self.options = {
            "encode": self._encode,
            "tensors": self._expose,
            "scales": bool(scales),
            "arithmetic": arithmetic,
        }
        self.encoded = self._choose_encoded(self.format) if self.format else []
        self.widened = to_widen(backend, arithmetic)
        self._halves: dict[Weight, HalfInFloat32] = {}
        self._encodings: dict[Weight, Encoding] = {}
        self._choose_holders()
        self.tensors = [part for weight in backend.weights for part in self._parts(weight)]
        self._by_name = {
            name + tensor.name.removeprefix(tensor.weight.name): tensor
            for tensor in self.tensors
            for name in (tensor.weight.name, *tensor.weight.aliases)
        }

    def __getitem__(self, name: str) -> StoredTensor:
        refuse_unreachable([name], self.backend.unreachable)
        if name not in self._by_name:
            refuse_left_out([name], self.backend)
            raise BitflipError(
                f"The model has no tensor {name!r}. Name one of: {nearest(name, self._by_name)}."
            )
        return self._by_name[name]

    def role_of(self, tensor: StoredTensor) -> Role:
        if tensor.name == tensor.weight.name:
            return self._roles[tensor.weight]
        return "zero_point" if tensor.name.rpartition(":")[2] in OFFSETS else "scale"

    def matching(self, glob: str) -> list[StoredTensor]:
        return select(glob, self._by_name, self.backend, self.role_of)

    def chosen(self) -> list[StoredTensor]:
        """The tensors that the options choose, in the model's order. There may be none."""
        if globs := self._expose or self._encode:
            chosen = {tensor for glob in globs for tensor in self.matching(glob)}
        else:
            weights = self.encoded or _parameters(self.backend.weights)
            chosen = {self._by_name[weight.name] for weight in weights}
        if self._scales:
            owners = {name for tensor in chosen for name in (tensor.name, *tensor.weight.aliases)}
            chosen |= {
                t for t in self.tensors if t.is_qparam and (t.qparam_of in owners or not globs)
            }
        return [tensor for tensor in self.tensors if tensor in chosen and tensor.size]

    def exposed(self) -> list[StoredTensor]:
        """The tensors that faults can hit, in the model's order."""
        if not (self._expose or self._encode):
            refuse_unreachable(self.backend.unreachable, self.backend.unreachable)
        if chosen := self.chosen():
            return chosen
        largest = max(self.backend.left_out, key=lambda tensor: tensor.bits, default=None)
        raise BitflipError(
            "There are no stored bits to flip: the model has no parameters, or the chosen tensors "
            f"are empty. Choose others with {option('tensors')}, which can name buffers too."
            + (f" {largest.name} is left out, because {largest.reason.text}." if largest else "")
        )

    def bits_outside(self, exposed: Iterable[StoredTensor]) -> dict[str, int]:
        """How many bits of each kind of tensor are not among `exposed`."""
        inside = set(exposed)
        bits: Counter[str] = Counter()
        for tensor in self.tensors:
            if tensor not in inside and tensor.size:
                bits[_kind_of(tensor)] += tensor.bit_count
        for left_out in self.backend.left_out:
            bits[left_out.reason.kind] += left_out.bits
        return dict(bits)

    def resolve(self, flips: Flips) -> Flips:
        """Check every address, and give it under its tensor's first name."""
        numbers = {tensor: number for number, tensor in enumerate(self.tensors)}
        tensors, indices = flips.tensors.copy(), flips.indices.copy()
        for name, positions in flips.by_tensor():
            tensor = self[name]
            view = tensor.weight.aliases.get(name)
            size = tensor.size if view is None else view.numel()
            _check_range(name, "Index", indices[positions], size, counted(size, "value"))
            word = f"{counted(tensor.layout.bits, 'bit')} a value in {tensor.format.name}"
            _check_range(name, "Bit", flips.bits[positions], tensor.layout.bits, word)
            tensors[positions] = numbers[tensor]
            if view is not None:
                indices[positions] = tensor.weight.index_from(name, indices[positions])
        return Flips(tuple(tensor.name for tensor in self.tensors), tensors, indices, flips.bits)

    def damage_in(self, draw: Draw) -> list[Damage]:
        for target in draw.hits:
            tensor = self[target.name]
            if (tensor.size, tensor.layout.bits) != (target.size, target.width):
                raise BitflipError(
                    f"{target.name} had {target.size:,} words of {target.width} bits when these "
                    "flips were drawn, and has others now. Use the run's own model and format, as "
                    "run.inject does."
                )
        return [Damage(self[target.name], *hits) for target, hits in draw.hits.items()]

    def damage(self, flips: FlipList) -> list[Damage]:
        """The net effect of flips, in which a bit that is hit twice is back where it was."""
        if isinstance(flips, DrawnFlips):  # They are masks already, and may be too many to list.
            return self.damage_in(flips.draw)
        flips, damage = self.resolve(Flips.of(flips)), []
        for name, positions in flips.by_tensor():
            tensor = self[name]
            index, word = np.unique(flips.indices[positions], return_inverse=True)
            masks = np.zeros(len(index), tensor.layout.word_type)
            np.bitwise_xor.at(masks, word, tensor.layout.masks(flips.bits[positions]))
            damage.append(Damage(tensor, index, masks))
        return damage

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Have the model compute on the decoded values, and give it back its own afterwards."""
        with undoing() as later:
            for weight, holder in (self._halves | self._encodings).items():
                if weight in self.widened:
                    original = widen(weight, later)
                else:
                    original = Weight(weight.name, weight.tensor.detach().clone())
                    later(partial(weight.copy_from, original))
                if isinstance(holder, Encoding):
                    holder.publish()
                else:
                    holder.copy_from(original)
            yield

    def flipped(self, flips: FlipList) -> AbstractContextManager[None]:
        return damaged(self.damage(flips))

    @cached_property
    def _roles(self) -> Mapping[Weight, Role]:
        return self.backend.roles()

    def _parts(self, weight: Weight) -> list[StoredTensor]:
        if encoding := self._encodings.get(weight):
            return encoding.parts()
        if half := self._halves.get(weight):
            return [half]
        return [NativeTensor(weight)] if weight in self.encoded else self.backend.parts_of(weight)

    def _choose_holders(self) -> None:
        encoded = set(self.encoded)
        for weight in self.backend.weights:
            own = weight.tensor.dtype
            format = self.format if self.format and weight in encoded else Plain(own)
            stored = format.dtype if isinstance(format, Plain) else None
            if stored and stored in HALVES and (own == torch.float32 or weight in self.widened):
                self._halves[weight] = HalfInFloat32(weight, stored)
            elif stored != own:
                self._encodings[weight] = Encoding(weight, format)

    def _choose_encoded(self, format: Format) -> list[Weight]:
        weights = self.backend.weights
        named = {name: w for w in weights for name in (w.name, *w.aliases)}
        least = 0 if isinstance(format, Plain) else 2
        usual = [weight for weight in _parameters(weights) if len(weight.shape) >= least]
        globs = None if self._is_own_format else self._encode or self._expose
        groups = [
            usual  # To have scales, the format must hold something.
            if glob in QPARAM_ROLES
            else select(without_qparam(glob), named, self.backend, lambda w: self._roles[w])
            for glob in globs or ()
        ] or [usual]
        chosen: set[Weight] = set()
        for group in groups:
            floats = [w for w in group if w.tensor.is_floating_point()]
            # A glob over a batch norm cannot help but match its counter, so buffers are let off.
            integers = [w for w in group if w not in floats and not (floats and w.is_buffer)]
            if integers or not floats:
                found = listed((f"{w.name} is {w.tensor.dtype}" for w in integers), 3)
                raise BitflipError(
                    f"Only float tensors can be stored as {format.name}, and "
                    f"{found or 'the model has no weight matrices'}. Leave out the format to flip "
                    f"the bits as they are stored, or choose float tensors with {option('encode')}."
                )
            chosen.update(floats)
        return [weight for weight in weights if weight in chosen and weight.size]


@contextmanager
def damaged(damage: Iterable[Damage]) -> Iterator[None]:
    """Invert the bits, and put the old words back afterwards."""
    with undoing() as later:
        for tensor, where, masks in damage:
            old = tensor.read(where)
            later(partial(tensor.write, where, old))
            tensor.write(where, old ^ masks)
        yield


def _parameters(weights: Iterable[Weight]) -> list[Weight]:
    return [weight for weight in weights if not (weight.is_buffer or weight.is_qparam)]


def _kind_of(tensor: StoredTensor) -> str:
    if tensor.is_qparam:
        return QPARAMS
    if tensor.weight.is_buffer:
        return "buffers"
    return "weights" if len(tensor.weight.shape) >= 2 else "biases and norms"


def _check_range(name: str, what: str, numbers: Index, limit: int, holds: str) -> None:
    outside = numbers[(numbers < 0) | (numbers >= limit)]
    if len(outside):
        fix = f"Choose from 0 to {limit - 1}" if limit else "Choose another tensor"
        raise BitflipError(
            f"{what} {outside[0]} is out of range for {name}, which has {holds}. {fix}."
        )
