"""From a file or a folder to a task."""

import numbers
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast

from pydantic import ValidationError

from bitflip import zoo
from bitflip.api.language import language_task
from bitflip.api.models import ModelSource, open_model
from bitflip.api.options import File
from bitflip.api.preprocessing import Preprocessor
from bitflip.api.task_kinds import RENUMBERED, Loaded, implied_task, made
from bitflip.backends.base import Backend
from bitflip.errors import BitflipError
from bitflip.files import explaining_os_errors
from bitflip.spelling import option, option_name
from bitflip.tasks.classification import Classification, Metric
from bitflip.tasks.detection.decoders import decoder_named
from bitflip.tasks.language.model import is_gguf
from bitflip.tasks.preparation import Preparation
from bitflip.tasks.readers.base import LazyImages, ReadOptions
from bitflip.tasks.readers.files import open_data, read_lines
from bitflip.tasks.regression import RegressionMetric
from bitflip.zoo.training.file import card_of


@explaining_os_errors()
def load_task(
    data: File,
    model: ModelSource | None = None,
    *,
    task: Literal["classification", "regression", "segmentation", "detection", "perplexity"]
    | None = None,
    labels: File | None = None,
    label_column: str | None = None,
    columns: Sequence[str] | None = None,
    class_names: Sequence[str] | File | None = None,
    metric: Metric | RegressionMetric = "accuracy",
    atol: float | None = None,
    ignore: int | None = None,
    decoder: str | None = None,
    min_score: float | None = None,
    size: int | tuple[int, int] | None = None,
    crop: float | None = None,
    letterbox: Literal["top-left", "middle", "none"] | None = None,
    channels: Literal["rgb", "bgr", "grey"] | None = None,
    layout: Literal["nchw", "nhwc", "flat"] | None = None,
    pixel_max: float | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    output: Callable[[Any], Any] | None = None,
    tokens: int | None = None,
    window: int | None = None,
) -> Any:
    """Read arrays, images, a table or texts, and prepare them for a model.

    An option that is left out comes from the model, if it knows, and else from the data.

    Args:
        data: Anything that `--data` takes for the tasks below.
        model: The model that will be studied. Without one, the data is read for `train`, and
            labels with gaps are renumbered, with a warning.
        task: Whether to make a `Classification`, `Regression`, `Segmentation`, `Detection` or
            `Perplexity`. By default, the other options, the model and the data tell.
        labels: A file or a folder with the labels, if they do not come with the inputs.
        label_column: The column or array of the labels. Several targets have commas between them.
        columns: The columns or arrays of the inputs, in the model's order.
        class_names: The labels in the order of the model's outputs, or a file with one a line.
        metric: As for `Classification` or `Regression`. The default stands for each task's usual
            one, and "agreement" ignores any task's labels.
        atol: As for `Regression`.
        ignore: As for `Segmentation`.
        decoder: As for `Detection`. It also prepares the images as that family of models does.
        min_score: As for `Detection`.
        size: The side, or the height and width, to which images are resized.
        crop: Keep the images' proportions, and only this share of the middle, such as 0.875.
        letterbox: Keep the proportions, put the image there, and fill the rest with grey.
        channels: The colours that the model takes, in order.
        layout: Channels first, channels last, or each image as one row.
        pixel_max: The value of a white pixel, before `mean` and `std`. 1 by default.
        mean: Subtracted from each channel of an image, or from each column of a table.
        std: Divides each channel or column, after that.
        output: As for the task.
        tokens: As for `Perplexity`.
        window: As for `Perplexity`.
    """
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"
    text = {key: n for key, n in {"tokens": tokens, "window": window}.items() if n is not None}
    if task == "perplexity" or text or (task is None and is_gguf(name)):
        return language_task("perplexity", name, os.fspath(data), None, text)
    own: dict[str, Any] = {"atol": atol, "ignore": ignore, "decoder": decoder}
    own |= {"min_score": min_score, "metric": None if metric == "accuracy" else metric}
    own = {name: value for name, value in own.items() if value is not None}
    kind = implied_task(task, own) or ("classification" if model is None else None)
    if crop is not None and letterbox not in (None, "none"):
        raise BitflipError(f"Give either {option('crop')} or {option('letterbox')}.")
    from_user = checked_preparation(
        label_column=label_column,
        columns=[columns] if isinstance(columns, str) else columns,
        size=(size, size) if isinstance(size, numbers.Real) else size,
        crop=crop,
        letterbox=letterbox,
        channels=channels,
        layout=layout,
        pixel_max=pixel_max,
        mean=[mean] if isinstance(mean, numbers.Real) else mean,
        std=[std] if isinstance(std, numbers.Real) else std,
    )
    if not isinstance(data, str | os.PathLike):
        raise BitflipError(
            f"A {type(data).__name__} is not a path. Give data that is in memory to "
            "bf.Classification, or to another task."
        )
    if isinstance(class_names, str | os.PathLike):
        class_names = read_lines(Path(class_names)).words
    names = None if class_names is None else [str(name) for name in class_names]
    of_family = None if decoder is None else decoder_named(decoder).preparation
    preprocess = Preprocessor(None if model is None else open_model(model), from_user, of_family)
    if data in zoo.DATASETS:
        given = from_user.model_dump() | {"labels": labels, "class_names": names or None}
        return zoo_task(str(data), preprocess.backend, given | own, task=task)
    options = ReadOptions(
        from_user,
        preprocess.from_model,
        names or preprocess.spec.class_names,
        None if labels is None else Path(labels),
        ignores_labels=metric == "agreement",
        is_for_training=model is None and kind == "classification",
        takes_texts=preprocess.takes_texts,
        takes_rows_of=None if model is None else preprocess.takes_rows_of,
        task=kind,
        classifies=partial(preprocess.classifies, output=output),
    )
    with open_data(Path(data), options) as raw:
        inputs, done = preprocess(raw.inputs, os.fspath(data))
    by_the_model = isinstance(raw.inputs, LazyImages | list) and preprocess.is_the_models_own
    plan = raw.preparation.with_defaults(done)
    return made(Loaded(raw, options, inputs, plan, by_the_model), own, output)


def training_task(data: File, **options: Any) -> Classification:
    """The trained model remembers its labels' own values, so their new numbers mislead nobody."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", RENUMBERED)
        return cast(Classification, load_task(data, task="classification", **options))


def zoo_task(
    name: str,
    backend: Backend | None,
    options: Mapping[str, Any],
    *,
    task: str | None = None,
    folder: Path | None = None,
    progress: bool | None = None,
) -> Classification:
    metric: Any = options.get("metric") or "accuracy"
    if (task or implied_task(None, {"metric": metric})) != "classification":
        raise BitflipError(f"{name} is a classifier's data. Give a file for any other task.")
    for given in (key for key, value in options.items() if value is not None and key != "metric"):
        raise BitflipError(f"{name} comes prepared. Leave out {option_name(given)}.")
    if backend is None:
        raise BitflipError(f"{name} is a test set, scaled for the zoo's models. Train on a file.")
    if card_of(backend.model):
        raise BitflipError(
            f"{name} is scaled for the zoo's own models, and {backend.name} takes raw inputs. "
            "Give a file like the one that it was trained on."
        )
    data = zoo.load_dataset(name, folder=folder, progress=progress)
    built = Classification(data.inputs, data.labels, metric=metric, class_names=data.class_names)
    built.is_prepared_by_the_model = Preprocessor(backend, Preparation()).is_the_models_own
    return built


def checked_preparation(**options: Any) -> Preparation:
    try:
        return Preparation.model_validate(options)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        raise BitflipError(f"{option_name(name)} is {options[name]!r}. {first['msg']}.") from None
