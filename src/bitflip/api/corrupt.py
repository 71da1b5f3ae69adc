"""Writing a model file with some of its bits flipped."""

import os
from functools import partial
from pathlib import Path

import numpy as np

from bitflip.api.models import open_model
from bitflip.backends.storage import Storage
from bitflip.errors import BitflipError
from bitflip.faults.flips import FlipList
from bitflip.faults.lists import read_flips
from bitflip.files import explaining_os_errors, replacing
from bitflip.outputs import check_file, make_folder

FEW_BITS, FEW_BITS_PER_BYTE = 64, 0.001
"""A file that differs in no more is taken for an earlier copy."""


@explaining_os_errors()
def corrupt(
    model: str | os.PathLike[str],
    flips: FlipList | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
) -> Path:
    """Write a copy of a model file in which just these bits are flipped, and return its path.

    Args:
        model: A `.tflite`, `.onnx` or `.gguf` file. It is never written.
        flips: Addresses `(tensor, index, bit)`, or a table or CSV file of them. A bit that is named
            twice flips back.
        out: A new file, or an earlier copy with a few flips. The external data of an ONNX model is
            copied beside it.
    """
    backend, out = open_model(model), Path(out)
    listed = read_flips(Path(flips)) if isinstance(flips, str | os.PathLike) else flips
    copies = backend.corrupted(Storage(backend).damage(listed), out)
    for path, (original, content) in copies.items():
        if path.exists() and path.samefile(original):
            raise BitflipError(
                f"{path} is the model itself, which is never written. Name a new file."
            )
        check_file(path, "corrupted copy of this model", partial(_nearly_holds, content))
    for path, (_, content) in copies.items():
        make_folder(path.parent)
        with replacing(path) as unfinished:
            unfinished.write_bytes(content)
    return out


def _nearly_holds(content: bytes, path: Path) -> bool:
    if path.stat().st_size != len(content):
        return False
    different = np.bitwise_count(np.fromfile(path, np.uint8) ^ np.frombuffer(content, np.uint8))
    return bool(different.sum() <= max(FEW_BITS, FEW_BITS_PER_BYTE * len(content)))
