"""Limiting faults to some bits of each word."""

import numbers
from collections.abc import Iterable, Sequence

from bitflip.backends.storage import Storage
from bitflip.backends.stored import StoredTensor
from bitflip.errors import BitflipError, checked_list
from bitflip.faults.base import Target
from bitflip.formats.layout import FIELD_NAMES
from bitflip.spelling import option_name

Bits = int | str | Iterable[int | str]
Shield = list[int | str] | dict[str, list[int | str]]
"""The same bits of every tensor, or some for each name, glob or role."""


def bit_list(bits: Bits | None, option: str) -> list[int | str] | None:
    if bits is None:
        return None
    chosen: list[int | str] = []
    several = bits if isinstance(bits, Iterable) and not isinstance(bits, str) else [bits]
    for bit in checked_list(several, option):
        if bit in FIELD_NAMES:
            chosen.append(bit)
        elif isinstance(bit, numbers.Integral | str) and str(bit).isdecimal():
            chosen.append(int(bit))
        else:
            raise BitflipError(
                f"{option_name(option)} has {bit!r}. Give bit numbers, or fields: "
                f"{', '.join(FIELD_NAMES)}."
            )
    return chosen


def targets_in(
    storage: Storage, bits: list[int | str] | None, shield: Shield | None
) -> list[Target]:
    """`bits` are open to faults, by default all. `shield` takes some of them away again."""
    tensors, shielded, targets = storage.exposed(), _shielded_bits(storage, shield), []
    for tensor in tensors:
        layout = tensor.layout
        chosen = range(layout.bits) if bits is None else layout.select(bits)
        if exposed := sorted(set(chosen) - shielded[tensor]):
            targets.append(Target(tensor.name, tensor.size, layout.bits, tuple(exposed)))
    if not targets:
        format = tensors[0].format
        raise BitflipError(
            f"No bit is left for faults: {format.name} has bits 0 to {format.layout.bits - 1}, in "
            f"the fields {', '.join(dict.fromkeys(format.layout.fields))}. Choose some of those."
        )
    return targets


def shielded_targets(storage: Storage, shield: Shield | None) -> list[Target]:
    """A tensor that is wholly shielded is kept, since on a tape it still takes its strikes."""
    tensors = storage.exposed()
    _refuse_missing(tensors, shield if isinstance(shield, list) else [])
    hit = {target.name: target for target in targets_in(storage, None, shield)}
    return [hit.get(t.name) or Target(t.name, t.size, t.layout.bits, ()) for t in tensors]


def _shielded_bits(storage: Storage, shield: Shield | None) -> dict[StoredTensor, set[int]]:
    everywhere = shield if isinstance(shield, list) else []
    shielded = {tensor: set(tensor.layout.select(everywhere)) for tensor in storage.tensors}
    for glob, bits in shield.items() if isinstance(shield, dict) else ():
        _refuse_missing(tensors := storage.matching(glob), bits)
        for tensor in tensors:
            shielded[tensor].update(tensor.layout.select(bits))
    return shielded


def _refuse_missing(tensors: Sequence[StoredTensor], bits: list[int | str]) -> None:
    widest = max(tensor.layout.bits for tensor in tensors)
    for bit in bits:
        if not any(tensor.layout.select([bit]) for tensor in tensors):
            raise BitflipError(
                f"{option_name('shield')} has {bit!r}, but {tensors[0].format.name} has no such "
                f"bit. Choose from 0 to {widest - 1}, or one of its fields."
            )
