"""The end of the demo: a guard undoes the worst flip of its scan, and the model is hardened."""

from pathlib import Path

from torch import nn

from bitflip.api.harden import Options, hardened_and_measured
from bitflip.api.inject import inject
from bitflip.backends.base import Backend
from bitflip.backends.pytorch import TorchBackend
from bitflip.guard.guard import Guard
from bitflip.studies.scan.summary import WorstFlip
from bitflip.tasks.base import Task
from bitflip.text import in_bytes, percent, printable

MARGIN = 0.0005


def rescue(model: nn.Module, task: Task, worst: WorstFlip) -> str:
    backend, guard = TorchBackend(model), Guard(model)

    def accuracy() -> str:
        with backend.evaluating():
            return percent(task.evaluate(backend, task.default_batch_size()).score)

    with inject(model, [(worst.tensor, worst.index, worst.bit)]):
        broken, (finding,) = accuracy(), guard.check()
        guard.repair()
        return (
            f"Guard     With the worst bit flipped in the live model, its accuracy is {broken}.\n"
            f"          {in_bytes(guard.nbytes)} of parity find it: {finding}.\n"
            f"          Undone in place and confirmed by hash, the accuracy is {accuracy()}."
        )


def hardening(model: Backend, task: Task, folder: Path | None, progress: bool | None) -> str:
    page = folder and folder / "hardening.html"
    _, result = hardened_and_measured(
        model, task, Options(report=page, margin=MARGIN, progress=progress), scans=True
    )
    return str(result) + (printable(f"\n\nBefore and after: {page}") if page else "")
