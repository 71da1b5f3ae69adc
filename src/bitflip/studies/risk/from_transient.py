"""The risk that faults in activations imply."""

from functools import partial

import numpy as np

from bitflip.errors import BitflipError
from bitflip.spelling import option
from bitflip.studies.risk import assumptions
from bitflip.studies.risk.critical import CONFIDENCE
from bitflip.studies.risk.lifetime import Device, Hazards
from bitflip.studies.risk.summary import Risk
from bitflip.studies.transient.summary import TransientSummary


def risk_from_transient(
    run: TransientSummary, device: Device, held_hours: float, interval_hours: float
) -> Risk:
    """Each activation is in memory for `held_hours`, once in every `interval_hours`."""
    if run.are_named:
        raise BitflipError(
            "Named faults are no sample of all, so they say nothing of risk. Run the study with "
            f"{option('margin')} or {option('samples')}."
        )
    masked, bits = run.outcomes.masked, run.exposure.exposed_bits * held_hours / interval_hours
    shares = 1 - masked.interval[1], 1 - masked.share, 1 - masked.interval[0]
    least, likely, most = (partial(np.multiply, bits * share) for share in shares)
    hazards = Hazards(least, likely, most)
    return device.risk(
        model=run.model,
        study="transient study",
        confidence=CONFIDENCE,
        exposure={"activations": run.exposure},
        scenarios=[device.scenario("activations", hazards, secded=False)],
        assumptions=assumptions.of_transient(run, held_hours, interval_hours),
    )
