"""Choosing how to strike a model."""

from bitflip.engine.baseline import Baseline
from bitflip.engine.transient.files import FileStriker
from bitflip.engine.transient.graph import GraphStriker
from bitflip.engine.transient.language import LanguageStriker
from bitflip.engine.transient.striker import Striker
from bitflip.errors import BitflipError


def striker_for(baseline: Baseline) -> Striker:
    backend, task = baseline.backend, baseline.task
    if not (task.batched or task.windows or task.openings):
        raise BitflipError(
            "This task can only run whole, and a transient fault strikes one inference. Give a "
            "task with inputs, such as Classification, Regression, Perplexity or HumanEval."
        )
    if task.batched and backend.deployed:
        return FileStriker(baseline, task.batched, backend.deployed)
    if backend.module is None or backend.why_opaque:
        raise BitflipError(
            f"The activations are out of reach, because {backend.why_opaque}. Give the module as "
            "it was before, or a .pt2, .onnx or .tflite file."
        )
    if task.batched:
        return GraphStriker(baseline, task.batched, backend.module)
    return LanguageStriker(baseline)
