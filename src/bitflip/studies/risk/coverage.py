"""The share of critical flips that each defence notices, and the failures that it leaves."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from bitflip.formats.layout import kind_of_bit
from bitflip.statistics import joined_interval
from bitflip.studies.risk.critical import CONFIDENCE
from bitflip.studies.risk.summary import Coverage, Scenario
from bitflip.studies.scan.summary import ScanSummary

Caught = Mapping[str, tuple[int, int]]
"""For each kind of flip: how many critical ones a defence caught, and how many there were."""


def coverages(drilled: Mapping[str, Caught], scan: ScanSummary, bare: Scenario) -> list[Coverage]:
    """A drill tries each kind equally often. The scan tells how many critical bits each has."""
    critical = _critical_by_kind(scan) if drilled else {}
    return [_coverage_of(defence, caught, critical, bare) for defence, caught in drilled.items()]


def _critical_by_kind(scan: ScanSummary) -> dict[str, float]:
    cells: dict[tuple[str, int], np.ndarray] = defaultdict(lambda: np.zeros(3))
    for tensor in scan.tensors:
        for bit, tried in enumerate(tensor.flips_by_bit):
            stored = (tensor.size or tried) if scan.interval else tried
            cells[kind_of_bit(tensor.fields, bit), bit] += (
                tensor.critical_by_bit[bit],
                tried,
                stored,
            )
    critical: dict[str, float] = defaultdict(float)
    for (kind, _), (found, tried, stored) in cells.items():
        critical[kind] += found / max(tried, 1) * stored
    return critical


def _coverage_of(
    defence: str, caught: Caught, critical: Mapping[str, float], bare: Scenario
) -> Coverage:
    weights = np.array(list(critical.values())) / sum(critical.values())
    hits, trials = np.array([caught.get(kind, (0, 0)) for kind in critical]).T
    shares = hits / np.maximum(trials, 1)  # A kind that was never tried counts as missed.
    share = min(float(weights @ shares), 1.0)
    return Coverage(
        defence=defence,
        share=share,
        interval=joined_interval(share, hits, trials, weights, (1 - CONFIDENCE) / 2),
        critical_flips=int(trials.sum()),
        undetected_fit=None if bare.fit is None else bare.fit * (1 - share),
    )
