"""A tensor as it is stored: in the model's own dtype, or encoded in a format."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray

from bitflip.backends.weight import EVERYWHERE, Weight, Where
from bitflip.errors import BitflipError
from bitflip.faults.flips import Index
from bitflip.formats.base import CODES, Format
from bitflip.formats.layout import Words
from bitflip.formats.plain import Plain, cast, to_words
from bitflip.spelling import option

Values = NDArray[np.float64]


class StoredTensor(ABC):
    """Words that can flip. Writing them changes what the model computes with."""

    def __init__(self, name: str, weight: Weight, format: Format, size: int) -> None:
        self.name = name
        self.weight = weight
        self.format = format
        self.layout = format.layout
        self.size = size
        self.qparam_of = weight.qparam_of

    @property
    def is_qparam(self) -> bool:
        """Whether the words are scales or zero points, each of which governs many values."""
        return self.qparam_of is not None

    @property
    def bit_count(self) -> int:
        return self.size * self.layout.bits

    @abstractmethod
    def read(self, where: Where = EVERYWHERE) -> Words:
        """A copy of the words."""

    @abstractmethod
    def write(self, where: Where, words: Words) -> None: ...

    def values(self, index: Index, words: Words) -> Values:
        """What `words` would stand for, if they were stored at `index`."""
        return self.format.decode({CODES: words}).double().numpy()


class NativeTensor(StoredTensor):
    def __init__(self, weight: Weight) -> None:
        format = weight.packing or Plain(weight.tensor.dtype)
        super().__init__(weight.name, weight, format, weight.size)

    def read(self, where: Where = EVERYWHERE) -> Words:
        return self.weight.read(where)

    def write(self, where: Where, words: Words) -> None:
        self.weight.write(where, words)


class Encoding:
    """The words of one weight in a format. The weight holds their decoded values."""

    def __init__(
        self, weight: Weight, format: Format, words: dict[str, Words] | None = None
    ) -> None:
        """Without `words`, it encodes what the weight holds."""
        self.weight = weight
        self.format = format
        self.words = words or _encoded(weight, format)

    def parts(self) -> list[StoredTensor]:
        return [_Codes(self), *(_Qparam(self, qparam) for qparam in self.format.qparams)]

    def decode(self, where: Where, codes: Words) -> torch.Tensor:
        """The values of `codes` at those places, in the dtype that the model computes with."""
        words = {CODES: codes}
        for qparam in self.format.qparams:
            shared, group = self.words[qparam], self.format.values_under(qparam, self.weight.shape)
            if len(shared) == 1:
                words[qparam] = shared
            elif isinstance(where, slice):
                words[qparam] = shared.repeat(group)[: self.weight.size][where]
            else:
                words[qparam] = shared[where // group]
        return cast(self.format.decode(words), self.weight.tensor.dtype)

    def publish(self, where: Where = EVERYWHERE) -> None:
        self.weight.write(where, to_words(self.decode(where, self.words[CODES][where])))


def _encoded(weight: Weight, format: Format) -> dict[str, Words]:
    values = weight.tensor.detach().cpu()
    if format.qparams and not torch.isfinite(values.float()).all():
        raise BitflipError(
            f"{weight.name} holds NaN or infinity, which {format.name} cannot store. "
            f"Leave it out with {option('encode')}, or choose a float format."
        )
    return format.encode(values)


class _Codes(StoredTensor):
    def __init__(self, encoding: Encoding) -> None:
        weight = encoding.weight
        super().__init__(weight.name, weight, encoding.format, weight.size)
        self._encoding = encoding

    def read(self, where: Where = EVERYWHERE) -> Words:
        return self._encoding.words[CODES][where].copy()

    def write(self, where: Where, words: Words) -> None:
        self._encoding.words[CODES][where] = words
        self._encoding.publish(where)

    def values(self, index: Index, words: Words) -> Values:
        return self._encoding.decode(index, words).double().numpy()


class _Qparam(StoredTensor):
    def __init__(self, encoding: Encoding, qparam: str) -> None:
        weight, self._words = encoding.weight, encoding.words[qparam]
        format = encoding.format.qparams[qparam]
        super().__init__(f"{weight.name}:{qparam}", weight, format, len(self._words))
        self.qparam_of = weight.name
        self._group = encoding.format.values_under(qparam, weight.shape)
        self._encoding = encoding

    def read(self, where: Where = EVERYWHERE) -> Words:
        return self._words[where].copy()

    def write(self, where: Where, words: Words) -> None:
        self._words[where] = words
        if isinstance(where, slice) or self.size == 1:
            self._encoding.publish()
        else:
            governed = (where[:, None] * self._group + np.arange(self._group)).reshape(-1)
            self._encoding.publish(governed[governed < self.weight.size])
