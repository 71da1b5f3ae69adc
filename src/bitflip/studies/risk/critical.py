"""How many bits are critical, allowing for what a scan sampled and what it may have missed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bitflip.engine.outcomes import Stratum
from bitflip.statistics import stratified_share
from bitflip.studies.scan.strata import NAMES
from bitflip.studies.scan.summary import Audit, ScanSummary

CONFIDENCE = 0.95
CALLED_HARMLESS = [
    Stratum.SCREENED_TINY,
    Stratum.SCREENED_SMALL,
    Stratum.SCREENED_NEARLY_LARGE,
    Stratum.SAMPLED_LARGE,
    Stratum.SAMPLED_HUGE,
]


@dataclass(frozen=True)
class CriticalBits:
    """Bounds and an estimate of how many of `bits` are critical."""

    bits: int
    fewest: float
    likely: float
    most: float

    def without(self, bits: int, critical: int) -> "CriticalBits":
        left = self.bits - bits
        counts = (self.fewest, self.likely, self.most)
        return CriticalBits(left, *(min(max(count - critical, 0), left) for count in counts))


def critical_bits(scan: ScanSummary) -> CriticalBits:
    if scan.interval:
        bits = scan.exposure.exposed_bits
        found, fewest, most = (share * bits for share in (scan.critical_share, *scan.interval))
    else:
        bits, found, fewest, most = scan.flips, scan.critical, scan.critical, scan.critical
    if scan.audit is None:
        return CriticalBits(bits, fewest, found, most)

    # The audit does not record how many bits a sampled flip stands for, so take the larger mean.
    weight = max(bits / scan.flips, found / max(scan.critical, 1))
    tail = (1 - (scan.confidence or CONFIDENCE)) / 2
    wrongly_harmless = _wrong_verdicts(scan.audit, CALLED_HARMLESS, weight, tail)
    wrongly_critical = _wrong_verdicts(scan.audit, [Stratum.SAMPLED_CRITICAL], weight, tail)
    if (most_missed := scan.audit.missed_flips_bound) is not None:  # The first release had none.
        wrongly_harmless = _Wrong(scan.audit.missed_flips or 0, most_missed)
    return CriticalBits(
        bits,
        fewest - wrongly_critical.most,
        found + wrongly_harmless.likely - wrongly_critical.likely,
        most + wrongly_harmless.most,
    ).without(0, 0)


class _Wrong(NamedTuple):
    likely: float
    most: float


def _wrong_verdicts(audit: Audit, strata: Sequence[Stratum], weight: float, tail: float) -> _Wrong:
    """How many remain in these strata. The scan has corrected those that it audited."""
    groups = [group for group in audit.strata if group.name in map(NAMES.get, strata)]
    wrong, sizes = [group.wrong for group in groups], [group.flips for group in groups]
    share, _, bound = stratified_share(wrong, [group.audited for group in groups], sizes, tail)
    return _Wrong(*(weight * max(s * sum(sizes) - sum(wrong), 0) for s in (share, bound)))
