"""One tensor of a GGUF file: its words, its values, and where each of its bits lies."""

from typing import Any

import numpy as np
import torch

from bitflip.backends.arithmetic import HalfInFloat32
from bitflip.backends.stored import Encoding, NativeTensor, StoredTensor
from bitflip.backends.weight import Weight
from bitflip.faults.flips import Index
from bitflip.formats.base import CODES
from bitflip.formats.gguf_blocks import BLOCK_TYPES
from bitflip.formats.plain import from_words

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
TYPES = [*FLOAT_TYPES, *BLOCK_TYPES]


class FileTensor:
    """Its `weight` holds the decoded values, in float32, and follows its `parts` as they flip."""

    def __init__(self, entry: Any) -> None:
        """From an entry of the `gguf` package's reader."""
        shape, kind = entry.shape.tolist()[::-1], entry.tensor_type.name
        self.weight = Weight(entry.name, torch.empty(shape, dtype=torch.float32, device="cpu"))
        self._start, content = int(entry.data_offset), np.array(entry.data).reshape(-1).view("u1")
        self.parts: list[StoredTensor]
        if block_type := BLOCK_TYPES.get(kind):
            blocks = content.reshape(self.weight.size // (block_type.format.block or 1), -1)
            encoding = Encoding(self.weight, block_type.format, block_type.unpacked(blocks))
            encoding.publish()
            self.parts, self._block_bits = encoding.parts(), 8 * blocks.shape[1]
            self._places = [block_type.places[n] for n in (CODES, *block_type.format.qparams)]
            return
        dtype = FLOAT_TYPES[kind]
        own = Weight(entry.name, from_words(content.view(f"u{dtype.itemsize}"), dtype))
        is_half = dtype != torch.float32
        self.parts = [HalfInFloat32(self.weight, dtype) if is_half else NativeTensor(self.weight)]
        self.parts[0].write(slice(None), own.read())
        self._block_bits = 8 * dtype.itemsize
        self._places = [np.arange(self._block_bits)[None]]

    def bits_in_the_file(self, part: StoredTensor, index: Index, bit: Index) -> Index:
        places = self._places[self.parts.index(part)]
        block, word = np.divmod(index, len(places))
        return np.asarray(8 * self._start + block * self._block_bits + places[word, bit])
