"""The risk that a sweep implies."""

from functools import partial

from bitflip.errors import BitflipError
from bitflip.spelling import option
from bitflip.studies.risk import assumptions
from bitflip.studies.risk.accumulated_flips import dose_after_secded, failure_curve
from bitflip.studies.risk.critical import CONFIDENCE
from bitflip.studies.risk.lifetime import Device
from bitflip.studies.risk.summary import Risk, Scenario
from bitflip.studies.sweep.summary import Curve, SweepSummary

# Endless upsets leave random bits, half of them wrong, so they never reach a higher rate.
HIGHEST_RATE = 0.5


def risk_from_sweep(sweep: SweepSummary, device: Device) -> Risk:
    if sweep.faults not in ("flip", "secded"):
        raise BitflipError(
            f"This sweep's faults are {sweep.faults}, but an upset rate counts single bits that "
            f"flip. Sweep with {option('faults', 'flip')} or {option('faults', 'secded')}."
        )
    if sweep.faults == "secded" and sweep.curves[0].points[0].count is not None:
        raise BitflipError(
            "The counts of a SECDED sweep include check bits, whose number it does not record. "
            f"Sweep with {option('rates')} instead."
        )
    return device.risk(
        model=sweep.model,
        study="sweep",
        confidence=CONFIDENCE,
        exposure={curve.format: curve.exposure for curve in sweep.curves},
        scenarios=[s for curve in sweep.curves for s in _scenarios(curve, sweep.faults, device)],
        assumptions=[*assumptions.of_sweep(sweep), *assumptions.of_any(sweep)],
    )


def _scenarios(curve: Curve, faults: str, device: Device) -> list[Scenario]:
    points = [point for point in curve.points if 0 < point.rate <= HIGHEST_RATE]
    if not points:
        raise BitflipError(
            f"This sweep has no rate above 0 and up to {HIGHEST_RATE} in {curve.format}, and "
            "upsets cause no other. Sweep with such rates, or with the default ones."
        )
    failures = failure_curve(points, curve.exposure.exposed_bits, CONFIDENCE)
    measured = device.scenarios(curve.format, failures.hazards, secded=faults == "secded")
    if faults == "secded":
        return measured
    derived = partial(failures.hazards, effective=dose_after_secded)
    return measured + device.scenarios(curve.format, derived, secded=True)
