"""Handing back a model that single flips no longer break."""

import numbers
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitflip.api.before_and_after import Comparison
from bitflip.api.models import ModelSource, open_model
from bitflip.api.options import File, checked_seed, checked_share
from bitflip.api.settings import checked_settings
from bitflip.backends.base import Backend
from bitflip.backends.selection import Globs, glob_list
from bitflip.engine.watchers import unwatched
from bitflip.errors import BitflipError, BitflipWarning
from bitflip.files import explaining_os_errors, read_bytes, replacing, write_text
from bitflip.guard.harden.editor import MARK, Editor, Plan
from bitflip.guard.harden.editors import editor_for
from bitflip.guard.harden.exported import as_a_file
from bitflip.guard.harden.limits import Profile
from bitflip.guard.harden.split import Split, split_of
from bitflip.outputs import check_file, make_folder
from bitflip.progress import announce, progress_bar
from bitflip.reports.page import is_report, render_hardening
from bitflip.spelling import option, option_name
from bitflip.studies.hardening import Hardening
from bitflip.tasks.base import Task
from bitflip.tasks.inputs import Inputs
from bitflip.tasks.score import ScoreFunction, as_task


@dataclass(frozen=True)
class Options:
    out: File | None = None
    report: File | None = None
    profile_inputs: Any = None
    headroom: float = 1.25
    triple: Globs | None = None
    margin: float | None = 0.003
    seed: int = 0
    batch_size: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.headroom, numbers.Real) or not 1 <= float(self.headroom) < 1e6:
            raise BitflipError(
                f"{option_name('headroom')} is {self.headroom!r}. Give 1 or more, such as 2."
            )
        if self.margin is not None:
            checked_share(self.margin, "margin", "0.003")
        checked_seed(self.seed, "seed")


def harden(
    model: ModelSource,
    task: Task | ScoreFunction,
    *,
    out: File | None = None,
    report: File | None = None,
    profile_inputs: Any = None,
    headroom: float = Options.headroom,
    triple: Globs | None = None,
    margin: float | None = Options.margin,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> nn.Module | Path:
    """A copy of the model that replaces outliers, and outvotes flips in its touchiest words.

    It is made of standard operators, and runs without bitflip. A module gives a module, and a
    file gives the path `out`. A warning says if it costs much, or helps little.

    Args:
        model: A module, or a `.pt2`, `.onnx` or `.tflite` file. It stays as it is.
        task: Half of its inputs give the ranges, and the other half measure the cost.
        out: A new file of the model's kind. A module is also written to it, as `.pt2`.
        report: The before-and-after page. By default it goes beside `out`, ending in `.html`.
        profile_inputs: Inputs like the task's, without labels, to give the ranges instead.
        headroom: How many times higher than the profile suggests each limit lies.
        triple: Globs of more tensors to store three times.
        margin: Of the page's two sampled scans. None leaves them out.
        seed: Fixes which inputs are profiled, and the scans' samples.
        batch_size: Inputs in one forward pass.
    """
    options = Options(
        out, report, profile_inputs, headroom, triple, margin, seed, batch_size, progress
    )
    safer, result = hardened_and_measured(model, task, options, scans=bool(out or report))
    announce(str(result), enabled=progress)
    for warning in result.warnings:
        warnings.warn(warning, BitflipWarning, stacklevel=2)
    return safer


@explaining_os_errors()
def hardened_and_measured(
    model: ModelSource, task: Task | ScoreFunction, options: Options, *, scans: bool
) -> tuple[nn.Module | Path, Hardening]:
    task, backend = as_task(task), open_model(model)
    editor, globs = editor_for(backend), glob_list(options.triple, "triple") or []
    path, page = _checked_outputs(backend, task, options.out, options.report)
    batch_size = checked_settings(task, batch_size=options.batch_size).batch_size
    others = None if options.profile_inputs is None else Inputs.of(options.profile_inputs)
    comparison = Comparison(backend, task, batch_size, options.progress)
    split = split_of(comparison.task, others, batch_size, options.seed)

    plan = _plan(editor, comparison, split, float(options.headroom), globs)
    with torch.inference_mode(False):  # Tensors made inside that mode are of little use outside.
        safer = editor.hardened(plan)
    if path:
        _write(path, safer, comparison.task, backend)
    given = safer if isinstance(safer, nn.Module) else path
    assert given is not None  # A file without `out` has been refused.
    margin = options.margin if scans else None
    result = comparison.to(open_model(given), plan, split, margin, options.seed)
    if page:
        make_folder(page.parent)
        write_text(page, render_hardening(result))
    return given, result


def _plan(
    editor: Editor, comparison: Comparison, split: Split, headroom: float, globs: list[str]
) -> Plan:
    backend, profile = comparison.backend, Profile()
    with (
        progress_bar("Profiling", len(split.parts), enabled=comparison.progress) as advance,
        unwatched(backend.module),
        comparison.running(backend),
        editor.observed(profile) as observed,
    ):
        for number, run in enumerate(split.parts):
            profile.part = number
            run(observed)
            advance(1)
    plan = editor.plan(profile.limits(headroom), backend.weights, globs)
    if not (plan.limits or plan.tripled):
        raise BitflipError(
            f"Hardening cannot help {backend.name}: it has no float activation to limit, and no "
            "tensor worth a vote. Nothing was written. A guard can repair its flips instead."
        )
    return plan


def _checked_outputs(
    backend: Backend, task: Task, out: File | None, report: File | None
) -> tuple[Path | None, Path | None]:
    path, suffix = None if out is None else Path(out), backend.suffix or ".pt2"
    if path.suffix.lower() != suffix if path else backend.suffix:
        raise BitflipError(f"Name the hardened file, as in {option('out', f'safer{suffix}')}.")
    if path and not (backend.suffix or task.batched):
        raise BitflipError(
            "This task has no inputs to export the model with. Call bf.harden without out=, and "
            "keep the module with torch.save."
        )
    page = path and path.with_suffix(".html") if report is None else Path(report)
    if path and page and path.resolve() == page.resolve():
        raise BitflipError(f"{path} cannot be both the model and the page. Name two files.")
    if path:
        check_file(path, "hardened model", lambda own: MARK.encode() in read_bytes(own))
    if page:
        check_file(page, "report", is_report)
    return path, page


def _write(path: Path, safer: nn.Module | bytes, task: Task, original: Backend) -> None:
    if isinstance(safer, nn.Module):
        assert task.batched is not None
        examples = task.batched.inputs[torch.arange(2) % len(task.batched)]
        safer = as_a_file(safer, examples.map(original.admit))
    make_folder(path.parent)
    with replacing(path) as unfinished:
        unfinished.write_bytes(safer)
