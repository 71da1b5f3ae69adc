"""How often a model fails on a device."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from bitflip.api.options import Folder
from bitflip.api.run import Run, load
from bitflip.errors import BitflipError
from bitflip.files import explaining_os_errors
from bitflip.guard.drill.result import read_drill
from bitflip.spelling import option
from bitflip.studies.risk.coverage import Caught
from bitflip.studies.risk.from_scan import risk_from_scan
from bitflip.studies.risk.from_sweep import risk_from_sweep
from bitflip.studies.risk.from_transient import risk_from_transient
from bitflip.studies.risk.lifetime import Device
from bitflip.studies.risk.summary import Risk
from bitflip.studies.risk.units import hours_from, target_hours_from, upset_rate_from
from bitflip.studies.scan.summary import ScanSummary
from bitflip.studies.sweep.summary import SweepSummary
from bitflip.studies.transient.summary import TransientSummary

Time = str | timedelta


@explaining_os_errors()
def risk(
    run: Run[Any] | Folder,
    *,
    upset_rate: str,
    scrub_interval: Time | None = None,
    target: str | None = None,
    mission: Time | None = None,
    drill: Folder | None = None,
    activation_time: Time | None = None,
    inference_interval: Time | None = None,
) -> Risk:
    """Estimate the mean time to a critical failure and the FIT, with and without SECDED.

    The result lists its assumptions. It is no hardware qualification.

    Args:
        run: A scan, a sweep or a transient study, or its folder.
        upset_rate: A number with its unit, such as "1000 FIT/Mbit" or "4e-7 /bit/day", or a
            preset: "alsat-1-sram" or "ground-embedded".
        scrub_interval: How often every bit is restored, such as "1 hour". It adds the same
            figures for scrubbed memory.
        target: A failure rate or a mean time, such as "10 FIT" or "1000 years". For a scan, it
            adds the bit positions to protect that meet it with the fewest stored bits.
        mission: A length of time, such as "5 years". It adds the chance of a failure within it.
        drill: For a scan: the folder of `bitflip guard drill` on the same model. It adds each
            defence's diagnostic coverage.
        activation_time: For a transient study: how long an activation stays in memory, such as
            "2 ms". The time of a whole inference is a safe choice.
        inference_interval: With it: the time from one inference to the next. By default the same,
            as if the activations were always in memory.
    """
    device = Device(
        upset_rate_from(upset_rate),
        _hours(scrub_interval, "scrub interval"),
        _hours(mission, "mission"),
    )
    held = _hours(activation_time, "activation time")
    interval = _hours(inference_interval, "inference interval")
    target_hours = None if target is None else target_hours_from(target)
    if not isinstance(run, Run | str | os.PathLike):
        raise BitflipError(
            f"run is a {type(run).__name__}. Give what a study returned, or its folder."
        )
    loaded = run if isinstance(run, Run) else load(run)
    if drill is not None and not isinstance(loaded.summary, ScanSummary):
        raise BitflipError(
            f"Coverage needs a scan's counts of critical bits. Leave out {option('drill')}."
        )
    if isinstance(loaded.summary, TransientSummary):
        if held is None or device.scrub_hours or target_hours:
            raise BitflipError(
                f"For faults in activations, give {option('activation_time', '2 ms')} or however "
                "long they stay in memory, and no scrub interval or target."
            )
        return risk_from_transient(loaded.summary, device, held, interval or held)
    if held or interval:
        raise BitflipError(
            f"{option('activation_time')} and {option('inference_interval')} are for a transient "
            "study. Leave them out."
        )
    if isinstance(loaded.summary, ScanSummary):
        if is_listed := loaded._record.options.get("flips") is not None:
            _refuse_repeats(loaded)
        drilled = {} if drill is None else _caught_in(Path(drill), loaded)
        return risk_from_scan(
            loaded.summary, device, target_hours, is_listed=is_listed, drilled=drilled
        )
    if not isinstance(loaded.summary, SweepSummary):
        raise BitflipError(
            "Risk comes from a scan, a sweep or a transient study, and this run is a "
            f"{loaded._record.study}. For flips that pile up, sweep with {option('counts')}."
        )
    if target_hours:
        raise BitflipError(
            "A sweep does not say which bits to protect. Leave out the target, or give a scan."
        )
    return risk_from_sweep(loaded.summary, device)


def _hours(time: Time | None, what: str) -> float | None:
    return None if time is None else hours_from(time, what)


def _caught_in(folder: Path, scan: Run[Any]) -> dict[str, Caught]:
    drill = read_drill(folder)
    if drill.sha256_before != scan._record.model["sha256"]:
        raise BitflipError(f"{folder} is a drill of other weights than the scan's. Drill these.")
    if not drill.is_sample:
        raise BitflipError(
            f"The flips of {folder} were chosen, so they say nothing of others. Drill without them."
        )
    return {
        defence: {kind: (share.count, share.of) for kind, share in shares.items()}
        for defence, shares in drill.critical_caught.items()
    }


def _refuse_repeats(run: Run[Any]) -> None:
    if len(run.table.group_by(["tensor", "index", "bit"]).aggregate([])) < len(run.table):
        raise BitflipError(
            "This scan's fault list repeats an address, whose risk would count twice. "
            "Scan each address once."
        )
