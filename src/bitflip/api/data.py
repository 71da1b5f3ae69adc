"""From the MODEL and DATA of a command line to a backend and a task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from bitflip import zoo
from bitflip.api import language
from bitflip.api.load_task import checked_preparation, load_task, zoo_task
from bitflip.api.models import open_model
from bitflip.api.preprocessing import Preprocessor
from bitflip.api.task_kinds import KINDS
from bitflip.backends.base import Backend
from bitflip.errors import BitflipError
from bitflip.spelling import option, option_name
from bitflip.tasks.anomaly import Anomaly
from bitflip.tasks.base import Task
from bitflip.tasks.labels import as_numbers
from bitflip.tasks.language.model import is_gguf
from bitflip.tasks.readers.base import ReadOptions
from bitflip.tasks.readers.files import open_data
from bitflip.tasks.readers.folders import holds_images
from bitflip.zoo.downloads import PinnedFile, find_in_folder

ANOMALY_OPTIONS = ("labels", "label_column", "columns", "mean", "std")


def open_model_and_task(
    model: str,
    data: str,
    *,
    task: str | None = None,
    weights: Path | None = None,
    progress: bool | None = None,
    batch_size: int | None = None,
    options: Mapping[str, Any] | None = None,
    reading: Mapping[str, Any] | None = None,
) -> tuple[Backend, Task]:
    """`options` are those of a language task, and `reading` those of `load_task`."""
    path, options, reading = Path(data), options or {}, dict(reading or {})
    task = task or language.language_task_for(model, data)
    task = task or ("classification" if reading.get("metric") == "accuracy" else None)
    is_loaded = task is None or task in KINDS
    allowed = reading if is_loaded else language.OPTIONS.get(str(task), ANOMALY_OPTIONS)
    for name in sorted({*options, *reading} - set(allowed)):
        raise BitflipError(
            f"The {task or 'classification'} task has no option {option_name(name)}. "
            f"Leave it out, or give {option('task')}."
        )
    if task and task in language.OPTIONS:
        # A file is at hand, and says best what is wrong with it. Others may have to be fetched.
        at_hand = open_model(model, weights=weights) if is_gguf(model) else None
        built = language.language_task(task, model, data, batch_size, options)
        return at_hand or open_model(model, weights=weights, progress=progress), built
    if data not in zoo.DATASETS and not path.exists():
        raise BitflipError(
            f"{data!r} is neither a file nor a data set of the zoo ({', '.join(zoo.DATASETS)}). "
            "Give one of those, or the path of arrays, a table or a folder of images or texts."
        )
    folder = path if data not in zoo.DATASETS and _holds_zoo_files(model, path) else None
    backend = open_model(model, weights=weights, folder=folder, progress=progress)
    if task and not is_loaded:
        return backend, _anomalies(path, backend, task, reading)
    if data not in zoo.DATASETS and not folder:
        return backend, load_task(path, backend, task=cast(Any, task), **reading)
    name = zoo.MODELS[model].dataset if folder else data
    return backend, zoo_task(name, backend, reading, task=task, folder=folder, progress=progress)


def _holds_zoo_files(model: str, path: Path) -> bool:
    """Whether this is the folder with a zoo model's own files, and not one of images."""
    if model not in zoo.MODELS or not path.is_dir():
        return False
    pin = zoo.MODELS[model].weights
    has_weights = isinstance(pin, PinnedFile) and find_in_folder(pin.name, pin.collection, path)
    return bool(has_weights) or not holds_images(path)


def _anomalies(path: Path, backend: Backend, task: str, reading: dict[str, Any]) -> Anomaly:
    labels_file = reading.pop("labels", None)
    from_user = checked_preparation(**reading)
    with open_data(path, ReadOptions(from_user, labels_file=labels_file)) as raw:
        clips = raw.inputs
        if from_user.mean or from_user.std or not isinstance(clips, np.ndarray):
            clips, _ = Preprocessor(backend, from_user)(clips, str(path))
    if isinstance(clips, dict):
        raise BitflipError(
            f"An autoencoder takes one array of {path}. Name it with {option('columns')}."
        )
    if (labels := raw.labels and as_numbers(raw.labels)) is None:
        raise BitflipError(f"Give each input of {path} a label: 1 for an anomaly, and else 0.")
    return Anomaly(clips, labels, metric="auc" if task == "anomaly" else "accuracy")
