"""Choosing the editor for a model. Those of files need extras, and are imported when used."""

from importlib import import_module

from bitflip.backends.base import Backend
from bitflip.errors import BitflipError
from bitflip.guard.harden.editor import CEILING, SPARE, Editor

EDITORS = {
    None: ("module", "ModuleEditor"),
    ".pt2": ("exported", "ExportedEditor"),
    ".onnx": ("onnx", "OnnxEditor"),
    ".tflite": ("tflite", "TFLiteEditor"),
}
ADDED = CEILING, f"{SPARE}1", f"{SPARE}s"


def editor_for(backend: Backend) -> Editor:
    if backend.suffix not in EDITORS or backend.is_compiled:
        why = backend.why_opaque if backend.is_compiled else "its runtime fixes the operators"
        raise BitflipError(
            f"{backend.name} cannot be hardened, because {why}. Give the module as it was before, "
            "or a .pt2, .onnx or .tflite file. `bitflip guard export` repairs any file's bytes."
        )
    if any(weight.name.endswith(ADDED) for weight in backend.weights):
        raise BitflipError(f"{backend.name} is hardened already. Give the original.")
    module, name = EDITORS[backend.suffix]
    editor: Editor = getattr(import_module(f"{__package__}.{module}"), name)(backend)
    return editor
