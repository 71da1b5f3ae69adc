"""What a run keeps of a flipped word, so that its report can decode it with no model."""

from typing import Self

import numpy as np
from pydantic import Field

from bitflip.backends.storage import Storage
from bitflip.studies.summary import Part


class WordFormat(Part):
    """`sides` are the words of its scale and zero point. The model holds its value in `dtype`."""

    name: str
    sides: dict[str, int] = Field(default_factory=dict)
    dtype: str | None = None

    @classmethod
    def of(cls, storage: Storage, name: str, index: int) -> Self:
        """With the qparams as they are at this moment, which earlier flips may have hit."""
        tensor = storage[name]
        sides = {}
        for side in tensor.format.qparams:
            group = np.array([index // tensor.format.values_under(side, tensor.weight.shape)])
            sides[side] = int(storage[f"{tensor.name}:{side}"].read(group)[0])
        is_encoded = tensor.weight in storage.encoded and not tensor.is_qparam
        dtype = str(tensor.weight.tensor.dtype).removeprefix("torch.") if is_encoded else None
        return cls(name=tensor.format.name, sides=sides, dtype=dtype)
