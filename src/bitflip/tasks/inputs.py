"""A model's inputs: tensors by position and by keyword, with one row for each input."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from bitflip.errors import BitflipError, brief

# Batches of about this size keep a network's activations in the processor's cache.
VALUES_PER_BATCH = 300_000
TOKENS_PER_BATCH = 2_048
LARGEST_BATCH = 1_024


@dataclass(frozen=True)
class Inputs:
    args: tuple[torch.Tensor, ...]
    kwargs: dict[str, torch.Tensor]

    @classmethod
    def of(cls, source: Any) -> Self:
        """Take a tensor or an array, a dict of them as keywords, or a tuple as arguments."""
        if isinstance(source, cls):
            return source
        if isinstance(source, Mapping):
            inputs = cls((), {str(k): as_tensor(v, f"input {k!r}") for k, v in source.items()})
        else:
            args = source if isinstance(source, tuple) else (source,)
            inputs = cls(tuple(as_tensor(arg, "inputs") for arg in args), {})
        lengths = {len(tensor) if tensor.ndim else 0 for tensor in inputs.tensors}
        if lengths <= {0}:
            raise BitflipError("There are no inputs. Give at least one, along the first axis.")
        if len(lengths) > 1:
            raise BitflipError(
                f"The inputs differ in length: {inputs.describe()}. "
                "Give every tensor one row for each input."
            )
        return inputs

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        try:
            columns = zip(*(batch.tensors for batch in batches), strict=True)
            return batches[0].holding(torch.cat(column) for column in columns)
        except (RuntimeError, ValueError):
            raise BitflipError(
                "The batches differ in shape, so they cannot be joined. "
                "Pad or resize all inputs to one shape."
            ) from None

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return (*self.args, *self.kwargs.values())

    def holding(self, tensors: Iterable[torch.Tensor]) -> Self:
        """Other tensors in the same places."""
        new, count = tuple(tensors), len(self.args)
        return type(self)(new[:count], dict(zip(self.kwargs, new[count:], strict=True)))

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return self.holding(map(function, self.tensors))

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, rows: slice | torch.Tensor) -> Self:
        return self.map(lambda tensor: tensor[rows])

    def batches(self, size: int) -> Iterator[slice]:
        return (slice(at, min(at + size, len(self))) for at in range(0, len(self), size))

    def default_batch_size(self) -> int:
        widest = max(self.tensors, key=torch.numel)
        are_tokens = widest.dtype in (torch.int32, torch.int64)
        size = (TOKENS_PER_BATCH if are_tokens else VALUES_PER_BATCH) // max(1, widest[0].numel())
        return max(4, min(size, LARGEST_BATCH))

    def describe(self) -> str:
        labels = [""] * len(self.args) + [f"{name}=" for name in self.kwargs]
        return ", ".join(
            f"{label}{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            for label, tensor in zip(labels, self.tensors, strict=True)
        )

    def fingerprint(self, *more: torch.Tensor) -> str:
        digest = hashlib.sha256(self.describe().encode())
        for tensor in (*self.tensors, *more):
            for piece in tensor.split(LARGEST_BATCH):
                digest.update(piece.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def image_axes(inputs: Inputs) -> tuple[torch.Tensor, int] | None:
    """The first tensor that can hold images, and which of its axes has their channels."""
    for tensor in inputs.tensors:
        if tensor.ndim == 4:
            return tensor, 3 if tensor.shape[3] < min(tensor.shape[1:3]) else 1
    return None


def image_size(inputs: Inputs) -> tuple[int, int] | None:
    """Their height and width."""
    if (axes := image_axes(inputs)) is None:
        return None
    height, width = axes[0].select(axes[1], 0).shape[1:]
    return height, width


def as_tensor(source: Any, what: str) -> torch.Tensor:
    if isinstance(source, torch.Tensor):
        return source.detach()
    try:
        array = np.asarray(source)
        # torch takes neither read-only, reversed nor byte-swapped arrays.
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
        # An axis of length 1 can still have a stride that torch takes for channels-last.
        return torch.from_numpy(array.reshape(-1)).view(array.shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BitflipError(
            f"Cannot read the {what} as numbers ({brief(error)}). Give a tensor or a numeric array."
        ) from None
