"""A guard's parity and hashes as a file, which holds its own hash too."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from bitflip.errors import BitflipError
from bitflip.files import replacing
from bitflip.guard.checksums import Checksums
from bitflip.guard.parity import Parity, Tables
from bitflip.outputs import check_file, make_folder

KIND = "bitflip-guard"
VERSION = 1


def write_state(path: Path, checksums: Mapping[str, Checksums], ignore: list[str]) -> None:
    check_file(path, "saved guard", _is_state)
    forms = {
        name: [str(own.like.dtype).removeprefix("torch."), own.like.shape, own.like.stride()]
        for name, own in checksums.items()
    }
    tables = {
        f"{name}/{part}": table
        for name, own in checksums.items()
        for part, table in own.parity.tables._asdict().items()
    }
    about = json.dumps({"version": VERSION, "tensors": forms, "ignore": ignore})
    metadata = {KIND: about, "sha256": _digest(about, safetensors.numpy.save(tables))}
    make_folder(path.parent)
    with replacing(path) as unfinished:
        unfinished.write_bytes(safetensors.numpy.save(tables, metadata))


def read_state(path: Path) -> tuple[dict[str, Checksums], list[str]]:
    """With the globs that the guard ignores."""
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        tables, about = safetensors.numpy.load_file(path), metadata[KIND]
        is_intact = metadata["sha256"] == _digest(about, safetensors.numpy.save(tables))
    except (SafetensorError, KeyError, TypeError):
        is_intact = False
    except OSError:
        raise BitflipError(f"Cannot read {path}. Name the file that guard.save wrote.") from None
    if not is_intact:
        raise BitflipError(
            f"{path} is damaged, or is no saved guard. Restore it from a copy, or save the guard "
            "of a model that you trust again."
        )
    state, checksums = json.loads(about), {}
    if state["version"] > VERSION:
        raise BitflipError(f"{path} has version {state['version']}. Upgrade bitflip.")
    for name, (dtype, shape, strides) in state["tensors"].items():
        like = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="meta")
        own = Tables(*(tables[f"{name}/{part}"] for part in Tables._fields))
        checksums[name] = Checksums(like, Parity(own))
    return checksums, state["ignore"]


def _digest(about: str, tables: bytes) -> str:
    return hashlib.sha256(about.encode() + tables).hexdigest()


def _is_state(path: Path) -> bool:
    with path.open("rb") as file:
        return f'"{KIND}":'.encode() in file.read(200)
