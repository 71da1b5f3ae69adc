"""The ways to say which bits cannot be struck."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from bitflip.backends.chosen_bits import Bits, Shield, bit_list
from bitflip.errors import BitflipError
from bitflip.files import read_bytes
from bitflip.spelling import option, option_name
from bitflip.studies.risk.summary import Protection, Risk

ShieldSource = Bits | Mapping[str, Bits] | Protection | Risk | os.PathLike[str]


def shield_from(given: ShieldSource | None) -> Shield | None:
    if isinstance(given, os.PathLike):
        given = _read_plan(Path(given))
    if isinstance(given, Risk):
        given = given.protection or _refuse("That risk has no plan")
    if isinstance(given, Protection):
        bits: dict[str, list[int | str]] = {}
        for position in given.positions:
            bits.setdefault(position.tensor, []).append(position.bit)
        return bits
    if not isinstance(given, Mapping):
        return bit_list(given, "shield")
    if not all(isinstance(name, str) for name in given):
        raise BitflipError(
            f"{option_name('shield')} has a key that is no name. Give bits for each tensor, such "
            "as {'fc.weight': [30]}."
        )
    return {name: bit_list(own, "shield") or [] for name, own in given.items()}


def _read_plan(path: Path) -> Protection:
    try:
        return Protection.model_validate(json.loads(read_bytes(path))["protection"])
    except (ValueError, KeyError, TypeError):
        return _refuse(f"{path} holds no plan")


def _refuse(cause: str) -> Protection:
    raise BitflipError(f"{cause}. Give the result, or its JSON, of a risk with {option('target')}.")
