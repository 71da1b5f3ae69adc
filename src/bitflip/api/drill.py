"""A fire drill: flip bits, see which defences notice, and put the model back."""

from pathlib import Path

import numpy as np
import torch

from bitflip.api.models import ModelSource, open_model
from bitflip.api.options import Folder
from bitflip.api.scan import scan
from bitflip.api.settings import checked_settings
from bitflip.backends.selection import Globs, glob_list
from bitflip.backends.storage import Storage
from bitflip.engine.evaluator import Evaluator
from bitflip.errors import BitflipError, checked_count
from bitflip.faults.flips import FlipList, Flips
from bitflip.faults.streams import random_keys
from bitflip.files import write_text
from bitflip.formats.layout import kind_of_bit
from bitflip.guard.drill.defences import Defences
from bitflip.guard.drill.kinds import KINDS, Fault, draw
from bitflip.guard.drill.result import RESULT, Drill
from bitflip.guard.monitor import WINDOW, QuietMonitor
from bitflip.outputs import check_folder, make_folder
from bitflip.progress import announce, progress_bar
from bitflip.reports.page import fill, is_report
from bitflip.runs.folder import PENDING
from bitflip.runs.manifest import MANIFEST
from bitflip.tasks.base import Task
from bitflip.tasks.score import as_task

REPORT = "report.html"
MOST_PROFILED = 2_000
DRAWS_PER_SAMPLE = {"top exponent": 3, "burst": 15, "mantissa": 50}
"""Random faults to scan for each critical one wanted. Mantissas have too few to search far."""
DRAWS_OTHERWISE = 500

Plan = list[tuple[str, str, Fault]]
"""The kind, the origin and the flips of each fault to try."""


def drill(
    model: ModelSource,
    task: Task,
    *,
    flips: FlipList | None = None,
    samples: int = 30,
    search: bool = True,
    inputs: int = 200,
    layers: Globs | None = None,
    tolerance: float = 0.1,
    batch_size: int | None = None,
    seed: int = 0,
    out: Folder | None = None,
    progress: bool | None = None,
) -> Drill:
    """Try each of `flips` alone, or else `samples` of each kind and up to as many critical ones.

    The monitors are profiled on a random part of the task. Each fault runs on `inputs` of the rest.
    """
    backend, batched = open_model(model), as_task(task).batched
    if backend.module is None or batched is None or not task.answers_are_classes:
        raise BitflipError("A drill needs a PyTorch classifier and its inputs. Give those.")
    task = batched
    if len(task) < 2:
        raise BitflipError("A drill needs inputs to profile and others to try. Give a few hundred.")
    samples, inputs = checked_count(samples, "samples"), checked_count(inputs, "inputs")
    seed = checked_count(seed, "seed", 0)
    if out is not None:
        _prepare_folder(Path(out))

    order = torch.from_numpy(np.argsort(random_keys(seed, np.arange(len(task)))))
    profiled, held_out = order.tensor_split([min(len(task) // 2, MOST_PROFILED)])
    served = task.part(held_out[:inputs])
    before, storage = backend.fingerprint(), Storage(backend)
    settings = checked_settings(served, tolerance, batch_size, strict=True)
    evaluator = Evaluator(storage, served, settings)
    baseline = evaluator.baseline
    window = min(WINDOW, len(served))
    with evaluator.running():
        monitor = QuietMonitor(
            backend.model,
            task.inputs[profiled],
            layers=layers,
            window=window,
            raise_on=(),
            output=task.read,
            batch_size=settings.batch_size,
        )
    if flips is None:
        plan = _sampled(evaluator, samples, search, seed, progress)
    else:
        plan = _chosen(storage, flips)

    trials = []
    with evaluator.running():
        defences = Defences(evaluator, monitor)
        with progress_bar("Drilling", len(plan), enabled=progress) as advance:
            for kind, origin, fault in plan:
                trials.append(defences.trial(kind, origin, fault))
                advance(1)
        false_alarms = defences.false_alarms(task.inputs[held_out])
    result = Drill(
        model=backend.name,
        sha256_before=before,
        sha256_after=backend.fingerprint(),
        seed=seed,
        score_name=task.score_name,
        clean_score=baseline.clean.score,
        critical_below=baseline.criterion.threshold,
        inputs_profiled=len(profiled),
        inputs_held_out=len(held_out),
        inputs_per_flip=len(served),
        layers=glob_list(layers, "layers"),
        window=window,
        false_alarms=false_alarms,
        trials=trials,
    )
    if out is not None:
        page = fill("drill.html", result=result, limits=result.limits(), figures=[], records=[])
        write_text(Path(out) / REPORT, page)
        write_text(Path(out) / RESULT, result.model_dump_json(indent=2))
    return result


def _chosen(storage: Storage, flips: FlipList) -> Plan:
    resolved = storage.resolve(Flips.of(flips))
    if not resolved:
        raise BitflipError("The list of flips is empty. Name at least one, or leave it out.")
    return [(kind_of_bit(storage[f.tensor].layout.fields, f.bit), "chosen", (f,)) for f in resolved]


def _sampled(
    evaluator: Evaluator, samples: int, search: bool, seed: int, progress: bool | None
) -> Plan:
    tensors = evaluator.storage.exposed()
    plan = [(kind, "sampled", f) for kind in KINDS for f in draw(tensors, kind, samples, seed)]
    if not (search and _is_quick_to_scan(evaluator, progress)):
        return plan
    sizes = {kind: samples * (1 + DRAWS_PER_SAMPLE.get(kind, DRAWS_OTHERWISE)) for kind in KINDS}
    pools = {kind: draw(tensors, kind, size, seed)[samples:] for kind, size in sizes.items()}
    run = scan(
        evaluator.storage.backend,
        evaluator.baseline.task,
        flips=sorted({flip for pool in pools.values() for fault in pool for flip in fault}),
        rows="critical",
        audit=1,  # The drill runs in full each flip that it takes.
        tolerance=evaluator.settings.tolerance,
        batch_size=evaluator.settings.batch_size,
        progress=progress,
    )
    critical, planned = set(Flips.of(run.table)), {fault for _, _, fault in plan}
    for kind, pool in pools.items():
        found = [f for f in dict.fromkeys(pool) if f not in planned and critical.intersection(f)]
        plan += [(kind, "searched", fault) for fault in found[:samples]]
    return plan


def _is_quick_to_scan(evaluator: Evaluator, progress: bool | None) -> bool:
    with evaluator.running():
        reason = evaluator.why_plain()
    evaluator.free_memory()
    if reason:
        announce(f"Not searching for more critical flips: {reason}.", enabled=progress)
    return reason is None


def _prepare_folder(out: Path) -> None:
    """Only an earlier drill's files are replaced."""

    def may_stay(entry: Path) -> bool:
        if entry.name.casefold() in (REPORT, RESULT):
            return (out / RESULT).exists() and is_report(out / REPORT)
        return entry.name.casefold() not in (MANIFEST, PENDING)

    check_folder(out, "a drill", may_stay)
    make_folder(out)
