"""The same tapes in float16, with and without a shield, and quantized. One report."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import bitflip as bf
from bitflip.api.models import open_model
from bitflip.backends.base import Backend
from bitflip.backends.storage import Storage
from bitflip.engine.baseline import running
from bitflip.reports.tape_charts import survival_figure, trace_figure
from bitflip.reproduce.cosmic_rays.protocol import (
    QUANTIZED,
    Protocol,
    has_enough_gpu_memory,
    protocol_for,
)
from bitflip.reproduce.cosmic_rays.result import KIND, Result
from bitflip.reproduce.folder import ExperimentFolder
from bitflip.reproduce.pages import page
from bitflip.studies.tape.summary import TapeSummary

SHIELDS: dict[str, list[int]] = {"unshielded": [], "shielded": [14]}
FOLDER = ExperimentFolder(KIND, subfolders=[*SHIELDS, *QUANTIZED])


def run(
    *,
    out: Path,
    data: Path | None = None,
    model: str | None = None,
    full: bool = False,
    sandbox: bool = True,
    progress: bool | None = None,
) -> Result:
    """Run the experiment into `out`, or resume it there."""
    asked, out = protocol_for(model, full=full), Path(out)
    if (protocol := FOLDER.protocol_for(out, asked)).model != asked.model:
        FOLDER.refuse_unless_resumable(out, asked)
    task, backend = _task_for(protocol, data, sandbox), open_model(protocol.model)
    if protocol.only_solved and protocol.problems is None:
        protocol = replace(protocol, problems=_solved(backend, task, progress))
        task = _task_for(protocol, data, sandbox)
    # Asked once, since the memory that torch keeps from the first tape no longer counts as free.
    device = "cuda" if has_enough_gpu_memory() else None
    FOLDER.begin(out, protocol)

    def tapes(name: str, **storage: Any) -> TapeSummary:
        sizes: dict[str, Any] = {"seeds": range(protocol.seeds), "length": protocol.length}
        return bf.tape(
            backend, task, out=out / name, progress=progress, device=device, **sizes, **storage
        ).summary

    bare, shielded = (tapes(name, format="float16", shield=bits) for name, bits in SHIELDS.items())
    quantized = {name: tapes(name, format=name, scales=True) for name in protocol.formats}
    result = Result(protocol=protocol, quantized=quantized, unshielded=bare, shielded=shielded)
    traces = [trace_figure(summary, f"{title}: ") for title, summary in result.tapes.items()]
    figures = [survival_figure(result.tapes), *traces]
    FOLDER.finish(out, result, page(result, figures, result.shielded.limits()))
    return result


def _task_for(protocol: Protocol, data: Path | None, sandbox: bool) -> bf.HumanEval:
    return bf.HumanEval(
        protocol.model,
        problems=protocol.problems,
        chat=protocol.chat,
        max_new_tokens=protocol.max_new_tokens,
        data=data,
        sandbox=sandbox,
    )


def _solved(backend: Backend, task: bf.HumanEval, progress: bool | None) -> tuple[int, ...]:
    with running(Storage(backend, format="float16", arithmetic="float32")):
        _, clean = task.baseline(backend, task.batch_size, progress)
    assert clean.records
    return tuple(clean.records["score"].nonzero()[:, 0].tolist())
