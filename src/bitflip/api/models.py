"""From whatever names a model to its backend."""

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType

from torch import nn
from torch.nn.parameter import is_lazy

from bitflip import zoo
from bitflip.backends import torchscript
from bitflip.backends.base import Backend
from bitflip.backends.checkpoints import load_weights, read_checkpoint
from bitflip.backends.devices import Device, checked_device
from bitflip.backends.exported import ExportedBackend
from bitflip.backends.gguf.backend import GGUFBackend
from bitflip.backends.huggingface import HuggingFaceBackend, is_hugging_face
from bitflip.backends.onnx import OnnxBackend
from bitflip.backends.pytorch import TorchBackend
from bitflip.backends.random_weights import RandomDraws
from bitflip.backends.tflite import TFLiteBackend
from bitflip.errors import BitflipError, BitflipWarning, brief
from bitflip.files import explaining_os_errors
from bitflip.spelling import option
from bitflip.text import listed
from bitflip.zoo.training import file as trained

FILE_BACKENDS: dict[str, Callable[[str], Backend]] = {
    ".tflite": TFLiteBackend,
    ".onnx": OnnxBackend,
    ".pt2": ExportedBackend,
    ".gguf": GGUFBackend,
}

ModelSource = nn.Module | str | os.PathLike[str] | Backend


@explaining_os_errors()
def open_model(
    source: ModelSource,
    *,
    weights: Path | None = None,
    folder: Path | None = None,
    progress: bool | None = None,
) -> Backend:
    """`folder` is where a zoo model's checkpoint is looked for before it is downloaded."""
    if isinstance(source, Backend):
        return source
    if isinstance(source, nn.Module):
        return _backend_of(source)
    if not isinstance(source, str | os.PathLike):
        raise BitflipError(
            f"A {type(source).__name__} is not a model. Give a torch.nn.Module, or a model's name."
        )
    name = os.fspath(source)
    if name in zoo.MODELS and weights is None:
        return TorchBackend(zoo.load_model(name, folder=folder, progress=progress), name)
    if backend := _whole_model(name):
        if weights is not None:
            raise BitflipError(f"{name} brings its own weights. Leave out {option('weights')}.")
        return backend(name)
    if weights is None:
        return _backend_of(_with_its_own_weights(name), Path(name).name)
    model = zoo.build_model(name) if name in zoo.MODELS else _from_factory(name)
    load_weights(model, weights)
    return _backend_of(model, Path(name).name)


@contextmanager
def opened_on(source: ModelSource, device: Device | None) -> Iterator[Backend]:
    """With no device, the model stays where it is."""
    target = None if device is None else checked_device(device)
    backend = open_model(source)
    with backend.on(target) if target else nullcontext():
        yield backend


@explaining_os_errors()
def load_model(model: str | os.PathLike[str], *, weights: Path | str | None = None) -> nn.Module:
    """The module that a MODEL of the command line names, such as a file that `train` wrote."""
    backend = open_model(model, weights=None if weights is None else Path(weights))
    if backend.module is None:
        raise BitflipError(f"{model} is no PyTorch model. Give its name to a study as it is.")
    return backend.module


def _backend_of(model: nn.Module, name: str | None = None) -> TorchBackend:
    card = trained.card_of(model)
    backend = TorchBackend(model, name or (card.family if card else None))
    backend.stored_as = card.stored_as if card else None
    return backend


def _trained(name: str) -> Backend:
    return _backend_of(trained.load(Path(name)), Path(name).name)


def _scripted(name: str) -> Backend:
    return _backend_of(torchscript.load_module(Path(name)), Path(name).name)


def _whole_model(name: str) -> Callable[[str], Backend] | None:
    """The backend of a name that stands for an architecture together with its weights."""
    if name not in zoo.MODELS and is_hugging_face(name):
        return HuggingFaceBackend
    suffix = Path(name).suffix.lower()
    if suffix == ".safetensors" or trained.is_trained_file(Path(name)):
        return _trained
    return _scripted if torchscript.is_torchscript(Path(name)) else FILE_BACKENDS.get(suffix)


def _with_its_own_weights(name: str) -> nn.Module:
    with RandomDraws() as draws:
        model = _from_factory(name)
    lazy = [key for key, parameter in model.named_parameters() if is_lazy(parameter)]
    if untrained := lazy + draws.left_in(model):
        warnings.warn(
            f"{name} leaves random, untrained values in {listed(untrained, 3)}, so the results say "
            f"nothing of a trained model. Give its checkpoint with {option('weights')}.",
            BitflipWarning,
            stacklevel=2,
        )
    return model


def _from_factory(name: str) -> nn.Module:
    place, _, attribute = name.rpartition(":")
    if Path(name).suffix.lower() in (".pt", ".pth", ".ckpt", ".bin", ".pkl"):
        read_checkpoint(Path(name))  # A pickled model has its own message.
        raise BitflipError(
            f"{name} holds weights, but not the model's code. Give file.py:factory as the model, "
            f"and this file as {option('weights')}."
        )
    if not place or not attribute.isidentifier():
        raise BitflipError(
            f"Cannot tell which model {name!r} is. Give one of the zoo ({', '.join(zoo.MODELS)}), "
            "hf:org/name, a Hugging Face folder, a .pt2, TorchScript, .tflite, .onnx or .gguf "
            "file, a file that `bitflip train` wrote, or file.py:factory."
        )
    module = _import(place)
    if not hasattr(module, attribute):
        raise BitflipError(
            f"{place} defines no {attribute!r}. After the colon, name the function or class that "
            "builds the model."
        )
    factory = getattr(module, attribute)
    try:
        model = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise BitflipError(
            f"{name} failed ({brief(error)}). It must build the model without arguments."
        ) from error
    if not isinstance(model, nn.Module):
        raise BitflipError(f"{name} gave a {type(model).__name__}. Have it return an nn.Module.")
    return model


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    path = Path(place).resolve()
    if is_file and not path.is_file():
        raise BitflipError(f"There is no file {place}. Check the path before the colon.")
    # As when Python runs a script, the code can import its neighbours.
    home = str(path.parent if is_file else Path.cwd())
    if home not in sys.path:
        sys.path.append(home)
    try:
        if not is_file:
            return importlib.import_module(place)
        name = f"bitflip_model_{path.stem}"
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None  # noqa: PT018
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise BitflipError(
            f"Importing {place} failed ({brief(error)}). Make it importable on its own."
        ) from error
    return module
