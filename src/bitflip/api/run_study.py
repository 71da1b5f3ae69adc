"""Running any study: in memory, or in a folder that lets it resume."""

import hashlib
import json
import time
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, TypeVar, Unpack

import pyarrow as pa

from bitflip.api.models import ModelSource, opened_on
from bitflip.api.options import SHARED, SharedOptions
from bitflip.api.run import Run, load
from bitflip.api.settings import checked_settings, suited_to
from bitflip.api.workers import workers_of
from bitflip.backends.devices import describe_device
from bitflip.files import explaining_os_errors
from bitflip.reports.page import render
from bitflip.runs.executors import Workers
from bitflip.runs.folder import Pending, RunFolder
from bitflip.runs.origins import file_of, is_users
from bitflip.runs.parts import containers_among, parts_of, without_state
from bitflip.runs.record import MODEL, Parts, Record, Request, describe_environment
from bitflip.runs.shards import Runner, Store
from bitflip.studies.base import Study, StudyResult
from bitflip.studies.setup import Setup
from bitflip.tasks.base import Task
from bitflip.tasks.score import ScoreFunction, as_task

R = TypeVar("R")


@explaining_os_errors()
def run_study(
    kind: type[Study[R]],
    request: R,
    model: ModelSource,
    task: Task | ScoreFunction,
    **shared: Unpack[SharedOptions],
) -> Run[Any]:
    options: dict[str, Any] = {name: about.default for name, about in SHARED.items()} | shared
    task, out, progress = as_task(task), options["out"], options["progress"]
    checked = ("tolerance", "threshold", "batch_size", "memory")
    settings = checked_settings(task, **{name: options[name] for name in checked})
    storage = {name: options[name] for name in ("tensors", "encode", "scales", "arithmetic")}
    with opened_on(model, options["device"]) as backend:
        # A run records the batch size before this, so that it can resume on another device.
        recorded = {"tolerance": settings.tolerance, "batch_size": settings.batch_size}
        if settings.threshold is not None:
            recorded["threshold"] = settings.threshold
        settings = suited_to(backend.device, settings, task, options)
        study = kind(request, Setup(backend, task, settings, progress=progress, **storage))
        workers = workers_of(options["executor"])
        with closing(workers) if workers else nullcontext():
            folder = None if out is None else RunFolder(Path(out))
            return _run(study, recorded, task, folder, progress, workers)


def _run(
    study: Study[Any],
    settings: dict[str, Any],
    task: Task,
    folder: RunFolder | None,
    progress: bool | None,
    workers: Workers | None,
) -> Run[Any]:
    start, first = time.perf_counter(), study.evaluator
    parts = _parts_of(study, task) if folder else {}
    baseline, *_ = (evaluator.baseline for evaluator in study.evaluators)
    request = _request_of(study, settings, parts)
    machine = {"memory": baseline.settings.memory} | describe_device(baseline.backend.device)

    def record(result: StudyResult, rows: int) -> Record:
        return Record(
            **request.model_dump(),
            environment=describe_environment() | machine,
            seconds=time.perf_counter() - start,
            rows=rows,
            summary=json.loads(result.summary.model_dump_json()),
            limits=result.summary.limits(),
        )

    if folder is None:
        result = study.run(Runner(study, Store(), progress, workers))
        table = pa.concat_tables([result.schema.empty_table(), *result.pieces])
        done, files = record(result, len(table)), result.files
        return Run(done, result.summary, lambda: _plain(table), files.__getitem__, None)
    if folder.has_finished(request):
        return load(folder.path)
    fresh = Pending(request=request, seconds_per_pass=baseline.seconds, edition=study.edition)
    with folder.claimed(fresh) as pending:
        if not folder.is_finished:
            first.seconds_per_pass, study.edition = pending.seconds_per_pass, pending.edition
            result = study.run(Runner(study, folder, progress, workers))
            done = record(result, folder.write_table(result.schema, result.pieces))
            folder.finish(done, render(done, result.summary), result.files)
    return load(folder.path)


def _parts_of(study: Study[Any], task: Task) -> Parts:
    given, backend = task.user_code(), study.evaluator.storage.backend
    if is_users(file_of(type(task))):
        given = {"the task": task} | given
    if not backend.is_defined_by_a_file:
        given = {MODEL: backend.module} | given
    before = parts_of(given, backend.module)
    _ = study.evaluator.baseline
    filled = containers_among(backend.module, backend.habits.attributes)
    return without_state(before, parts_of(given, backend.module), filled)


def _request_of(study: Study[Any], settings: dict[str, Any], parts: Parts) -> Request:
    baseline = study.evaluator.baseline
    backend = baseline.backend
    return Request(
        study=study.name,
        model={
            "name": backend.name,
            "sha256": backend.fingerprint(),
            "structure_sha256": hashlib.sha256(backend.structure().encode()).hexdigest(),
            # Equal weights can still be another model. Its score tells, but for the last digits.
            "clean_score": float(f"{baseline.clean.score:.5g}"),
        },
        task=baseline.task.describe(),
        options=study.options() | study.evaluator.storage.options | settings,
        parts=parts,
    )


def _plain(table: pa.Table) -> pa.Table:
    """With strings in place of dictionaries, which much of pyarrow cannot sort or join."""
    fields = [f.with_type(getattr(f.type, "value_type", f.type)) for f in table.schema]
    return table.cast(pa.schema(fields))
