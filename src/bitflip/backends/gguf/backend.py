"""A GGUF file. Flips land in its own codes and block fields, and torch computes on their values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bitflip.backends.base import Copy
from bitflip.backends.gguf.architectures import ROPE_FACTORS, check_family, network_for
from bitflip.backends.gguf.tensor import TYPES, FileTensor
from bitflip.backends.left_out import SETTING, LeftOut
from bitflip.backends.pytorch import TorchBackend
from bitflip.backends.roles import Role
from bitflip.backends.storage import Damage
from bitflip.backends.stored import StoredTensor
from bitflip.backends.weight import Weight
from bitflip.errors import BitflipError, brief
from bitflip.extras import import_extra
from bitflip.memory import free_memory
from bitflip.text import in_bytes, listed

BYTES_PER_VALUE = 5
"""In float32, beside its code."""


class GGUFBackend(TorchBackend):
    suffix = ".gguf"
    is_defined_by_a_file = True

    def __init__(self, name: str) -> None:
        self.path, gguf = Path(name), import_extra("gguf", "gguf")
        with _reading(name):
            reader = gguf.GGUFReader(name)
            fields = (own for own in reader.fields.values() if len(own.types) == 1)
            metadata = {field.name: field.contents() for field in fields}
            check_family(name, metadata)
            _check_tensors(name, reader)
            self._tensors = {entry.name: FileTensor(entry) for entry in reader.tensors}
            values = {key: own.weight.tensor for key, own in self._tensors.items()}
            model, names = network_for(name, metadata, values)
        for own, parameter in model.named_parameters():
            self._tensors[names[own]].weight.tensor = parameter
        factors = self._tensors.pop(ROPE_FACTORS, None)
        super().__init__(model, self.path.name, [own.weight for own in self._tensors.values()])
        self.left_out = [
            LeftOut(own.name, own.weight.shape, own.format.name, own.bit_count, "buffer", SETTING)
            for own in (factors.parts if factors else ())
        ]

    def parts_of(self, weight: Weight) -> list[StoredTensor]:
        return self._tensors[weight.name].parts

    def roles(self) -> dict[Weight, Role]:
        return {weight: _role_of(weight.name) for weight in self.weights}

    def corrupted(self, damage: Sequence[Damage], out: Path) -> dict[Path, Copy]:
        content = np.fromfile(self.path, np.uint8)
        for part, where, masks in damage:
            rows, bit = np.nonzero(masks[:, None] >> np.arange(part.layout.bits) & 1)
            index = (np.arange(part.size)[where] if isinstance(where, slice) else where)[rows]
            places = self._tensors[part.weight.name].bits_in_the_file(part, index, bit)
            np.bitwise_xor.at(content, places // 8, (1 << places % 8).astype(np.uint8))
        return {out: Copy(self.path, content.tobytes())}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (BitflipError, OSError):
        raise
    except Exception as error:
        raise BitflipError(
            f"Cannot read {name} as a GGUF language model ({brief(error)}). Check that the file is "
            "whole, and that llama.cpp runs it."
        ) from error


def _check_tensors(name: str, reader: Any) -> None:
    if reader.byte_order != "I":
        raise BitflipError(f"{name} is big-endian. Convert it with gguf-convert-endian.")
    for entry in (entry for entry in reader.tensors if entry.tensor_type.name not in TYPES):
        raise BitflipError(
            f"{name} stores {entry.name} as {entry.tensor_type.name}, and bitflip knows the bits "
            f"of {listed(TYPES, len(TYPES))}. Give the model in those, such as its Q4_K_M file."
        )
    needed = BYTES_PER_VALUE * sum(entry.n_elements for entry in reader.tensors)
    if needed > (free := free_memory()):
        raise BitflipError(
            f"Decoded, {name} takes {in_bytes(needed)}, and {in_bytes(free)} of memory are free. "
            "Use a smaller model, or a larger machine."
        )


def _role_of(name: str) -> Role:
    if name.startswith("token_embd"):
        return "embedding"
    return "norm" if "_norm." in name else "bias" if name.endswith(".bias") else "weight"
