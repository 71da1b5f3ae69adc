"""What every kind of model provides."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from bitflip.backends.left_out import LeftOut
from bitflip.backends.roles import Role
from bitflip.backends.stored import NativeTensor, StoredTensor
from bitflip.backends.weight import Weight
from bitflip.errors import BitflipError
from bitflip.spelling import option

if TYPE_CHECKING:
    from bitflip.backends.deployed import DeployedBackend
    from bitflip.backends.storage import Damage


class Copy(NamedTuple):
    original: Path
    content: bytes


@dataclass(frozen=True)
class InputSpec:
    """What a model says about its inputs. Whatever it does not say is None or empty."""

    shape: tuple[int | None, ...] | None = None
    """Of one input, without the batch axis. A length of None is free."""
    dtype: np.dtype[Any] | None = None
    """The type to which the backend converts the inputs."""
    channels: int | None = None
    """Of an image, where the model fixes these but not the whole shape."""
    class_names: Sequence[str] = ()
    prepare_images: Callable[[Iterable[Any]], dict[str, torch.Tensor]] | None = None
    """The model's own preprocessing of Pillow images."""
    prepare_texts: Callable[[Sequence[str]], dict[str, torch.Tensor]] | None = None
    """The model's own tokenizer."""


def fits(shape: Sequence[int], declared: Sequence[int | None]) -> bool:
    """A declared length of None is free."""
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(own in (None, given) for given, own in pairs)


def check_shape(batch: Sequence[int], declared: Sequence[int | None], who_wants: str) -> None:
    """Both shapes start with the batch axis, which can have any length."""
    if len(batch) != len(declared) or not fits(batch[1:], declared[1:]):
        wanted = ", ".join(str(length or "any") for length in declared[1:])
        raise BitflipError(
            f"{who_wants} the shape [inputs, {wanted}], but each input has the shape "
            f"{list(batch[1:])}. Reshape or transpose them."
        )


@dataclass
class Habits:
    """What a model has been seen to do as it runs."""

    rewritten: set[str] = field(default_factory=set)
    """The tensors that it writes."""
    attributes: set[str] = field(default_factory=set)
    """The attributes that it sets."""
    unread: Sequence[Weight] = ()
    """The weights that it did not read, the last time that it was watched."""


class Backend(ABC):
    """A model's weights, and a way to run it on whatever they hold at the moment."""

    name: str
    model: Any
    """What a scoring function is handed."""
    weights: Sequence[Weight]
    unreachable: Mapping[str, str]
    """Weights whose bits cannot be flipped, each with the reason and the fix. A study refuses to
    start unless its choice of tensors leaves them out."""
    left_out: Sequence[LeftOut] = ()
    """Every stored number that is not among the `weights`."""
    stored_as: str | None = None
    """The format that the model was trained for, which holds its weight matrices."""
    device = torch.device("cpu")

    module: torch.nn.Module | None = None
    """The model, if it is PyTorch's. Then it can have hooks, and compute in another dtype."""

    why_opaque: str | None = "the model runs in its own runtime"
    """Why its operations cannot be watched from Python, if they cannot."""

    is_compiled = False

    suffix: str | None = None
    """Of its file, if that holds the whole model in a form of its own."""

    is_defined_by_a_file = True
    """Whether `structure` tells all that it computes. If not, a run also records its code."""

    @property
    def deployed(self) -> "DeployedBackend | None":
        """The backend, if it is a file's. Then it has a twin, and snapshots that run apart."""
        return None

    @abstractmethod
    def evaluating(self) -> AbstractContextManager[None]:
        """Make the model ready for `run`, and leave it as it was afterwards."""

    @abstractmethod
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """The output for one batch. The inputs stay as they are."""

    def parts_of(self, weight: Weight) -> list[StoredTensor]:
        """The words in which the model itself stores a weight."""
        return [NativeTensor(weight)]

    def corrupted(self, damage: Sequence["Damage"], out: Path) -> dict[Path, Copy]:
        """The files that make up the model with this damage, if its own is to be `out`."""
        raise BitflipError(
            f"{self.name} is no .tflite, .onnx or .gguf file, so its bits have no fixed place. "
            "Flip them with bf.inject, and save the model inside that block."
        )

    def show_layers(self) -> None:  # noqa: B027
        """From now on, have each layer's output pass through a module, where hooks can see it."""

    def roles(self) -> Mapping[Weight, Role]:
        """What each of the `weights` is for."""
        return {weight: "buffer" if weight.is_buffer else "weight" for weight in self.weights}

    def input_spec(self) -> InputSpec:
        return InputSpec()

    def admit(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of an input, on the model's device, that the model is free to overwrite."""
        return tensor.to(self.device, copy=True)

    def on(self, device: torch.device) -> AbstractContextManager[None]:
        """Have the model on a device for the length of a block."""
        if device != self.device:
            raise BitflipError(
                f"{self.name} runs in its own runtime, on the CPU. Drop {option('device')}."
            )
        return nullcontext()

    def keeping_state(self, *, rehearsal: bool = False) -> AbstractContextManager[None]:
        """Take back whatever the model changes in itself. A `rehearsal` shows its `habits`."""
        return nullcontext()

    @property
    def habits(self) -> Habits:
        return Habits()

    def lent(
        self, flipped: Sequence[Weight], flips: AbstractContextManager[None]
    ) -> AbstractContextManager[None]:
        """Like `keeping_state`, for a block with flips in which the user runs the model."""
        return flips

    def crashed_with(self, error: Exception) -> bool:
        """Whether the model itself raised the error, and not the code around it."""
        return False

    def structure(self) -> str:
        """What tells the model from others with the same weights."""
        return ""

    def fingerprint(self) -> str:
        """SHA-256 over the names, shapes, types and bits of all weights."""
        digest = hashlib.sha256()
        for weight in (weight for weight in self.weights if weight.is_fingerprinted):
            digest.update(f"{weight.name} {weight.shape} {weight.tensor.dtype}".encode())
            digest.update(weight.read().data)
        return digest.hexdigest()
