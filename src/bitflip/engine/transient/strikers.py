"""Choosing how to strike a model."""

from bitflip.backends.base import Backend
from bitflip.engine.baseline import Baseline
from bitflip.engine.transient.files import FileStriker
from bitflip.engine.transient.graph import GraphStriker
from bitflip.engine.transient.language import LanguageStriker
from bitflip.engine.transient.striker import Striker
from bitflip.errors import BitflipError
from bitflip.tasks.base import Task


def check_strikable(backend: Backend, task: Task) -> None:
    if not (task.batched or task.windows or task.openings):
        raise BitflipError(
            "This task can only run whole, and a transient fault strikes one inference. Give a "
            "task with inputs, such as Classification, Regression, Perplexity or HumanEval."
        )
    if not (task.batched and backend.deployed) and (backend.module is None or backend.why_opaque):
        raise BitflipError(
            f"The activations are out of reach, because {backend.why_opaque}. Give the module as "
            "it was before, or a .pt2, .onnx or .tflite file."
        )


def striker_for(baseline: Baseline) -> Striker:
    backend, task = baseline.backend, baseline.task.batched
    if task and backend.deployed:
        return FileStriker(baseline, task, backend.deployed)
    if task and backend.module is not None:
        return GraphStriker(baseline, task, backend.module)
    return LanguageStriker(baseline)
