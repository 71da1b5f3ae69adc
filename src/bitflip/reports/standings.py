"""How safe a run shows its model to be, as bounds on one figure that runs of its study share."""

import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from bitflip.statistics import median_interval
from bitflip.studies.risk.critical import critical_bits
from bitflip.studies.scan.summary import ScanSummary
from bitflip.studies.summary import SHIELDED, Summary
from bitflip.studies.sweep.summary import TOLERATED_FAILURES, Curve, Point, SweepSummary
from bitflip.studies.tape.summary import FEW_SEEDS, TapeSummary
from bitflip.text import as_rate, counted, percent


class Standing(NamedTuple):
    """The figure lies between `low` and `high`; higher is safer. `text` follows a run's name."""

    low: float
    high: float
    text: str
    clean_score: float
    threshold: float


class Ranking(NamedTuple):
    standing_of: Callable[[Any], Standing]
    advantage: str
    """What the safer run does."""
    method: str


def _of_scan(scan: ScanSummary) -> Standing:
    counts = critical_bits(scan)
    fewest, most = math.floor(counts.fewest), math.ceil(counts.most)
    found = round(scan.critical_share * counts.bits)
    share = f"{percent(scan.critical_share)} of {counts.bits:,}"
    if fewest == most:
        text = f"has {counted(found, 'critical bit')} ({share})"
    else:
        text = f"has {fewest:,} to {most:,} critical bits, likely about {found:,} ({share})"
    if unexposed := sum(scan.exposure.unexposed_bits.values()):
        text += f"; another {unexposed:,} bits were not exposed"
    return Standing(-most, -fewest, text, scan.clean_score, scan.threshold)


def _of_sweep(sweep: SweepSummary) -> Standing:
    """That of its best format."""
    usable = [curve for curve in sweep.curves if not sweep.is_ruined(curve)] or sweep.curves
    best = max(usable, key=lambda curve: (curve.tolerated_rate or 0, _failing_rate(curve)))
    hardiest = max(usable, key=_failing_rate)

    def level(point: Point, curve: Curve) -> str:
        if point.count is None:
            return f"a rate of {as_rate(point.rate)} in {curve.format}"
        return f"{point.show_level()} in {curve.exposure.exposed_bits:,} bits of {curve.format}"

    passed, failed = best.tolerated_point(), _first_failing(hardiest)
    text = f"tolerates {level(passed, best)}" if passed else "is not shown to tolerate any rate"
    if failed:
        text += f", and fails at {level(failed, hardiest)}"
    else:
        text += ", and is not shown to fail at any that was tried"
    # The limit lies strictly below a rate that fails.
    high = math.nextafter(failed.rate, 0) if failed else math.inf
    return Standing(best.tolerated_rate or 0, high, text, best.clean_score, best.threshold)


def _first_failing(curve: Curve) -> Point | None:
    """A rate that is merely not shown to be tolerated may only lack trials."""
    return next((p for p in curve.points if p.failed_interval[0] > TOLERATED_FAILURES), None)


def _failing_rate(curve: Curve) -> float:
    point = _first_failing(curve)
    return point.rate if point else math.inf


def _of_tape(tape: TapeSummary) -> Standing:
    bits = tape.exposure.exposed_bits + tape.exposure.unexposed_bits.get(SHIELDED, 0)
    lives = [math.inf if fate.outlived else fate.strikes for fate in tape.fates]

    def shown(strikes: float) -> str:
        return f"{strikes:,.0f}" if strikes < math.inf else f"over {tape.length:,}"

    bounds = median_interval(lives, 0.025)
    low, high = bounds or (0, math.inf)
    interval = f"95% interval: {shown(low)} to {shown(high)}" if bounds else FEW_SEEDS
    median = shown(statistics.median(lives))
    text = f"lasts a median of {median} strikes on {bits:,} bits ({interval})"
    low = min(low, tape.length)
    return Standing(low / bits, high / bits, text, tape.clean_score, tape.threshold)


RANKINGS: dict[type[Summary], Ranking] = {
    ScanSummary: Ranking(
        _of_scan,
        "has fewer critical bits",
        "Scans are compared by the number of critical bits and not by their share, since more "
        "bits are struck more often. Only exposed bits count.",
    ),
    SweepSummary: Ranking(
        _of_sweep,
        "tolerates a higher bit error rate",
        f"Each sweep counts with its best format. It fails at a rate if over "
        f"{TOLERATED_FAILURES:.0%} of trials do, by their 95% interval.",
    ),
    TapeSummary: Ranking(
        _of_tape,
        "lasts more strikes for each bit",
        "Tapes are compared by strikes for each bit, shielded or not, since more bits are struck "
        "more often.",
    ),
}
