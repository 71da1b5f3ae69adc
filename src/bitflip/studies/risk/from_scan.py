"""The risk that a scan implies."""

import math
from collections.abc import Mapping
from dataclasses import replace

from bitflip.errors import BitflipError
from bitflip.faults.secded import DATA_BITS
from bitflip.spelling import option
from bitflip.studies.risk import assumptions
from bitflip.studies.risk.coverage import Caught, coverages
from bitflip.studies.risk.critical import CONFIDENCE, CriticalBits, critical_bits
from bitflip.studies.risk.lifetime import Device
from bitflip.studies.risk.protection import smallest_cover
from bitflip.studies.risk.single_flips import under_secded, unprotected
from bitflip.studies.risk.summary import YEAR, Position, Protection, Risk, Scenario
from bitflip.studies.scan.summary import ScanSummary
from bitflip.studies.summary import Exposure
from bitflip.text import listed

# A target that is met to the last digit must not be lost to rounding.
ROUNDING = 1 + 1e-9
INTEGRATION_ERROR = 1 + 1e-4
SCRUB_HOURS = (YEAR, 30 * 24, 7 * 24, 24, 6, 1, 1 / 6, 1 / 60, 1 / 360, 1 / 3600)


def risk_from_scan(
    scan: ScanSummary,
    device: Device,
    target_hours: float | None,
    *,
    is_listed: bool,
    drilled: Mapping[str, Caught],
) -> Risk:
    if not scan.flips:
        raise BitflipError("This scan tried no flips, so it says nothing of risk. Scan some bits.")
    if scan.interval and target_hours:
        raise BitflipError(
            "A sampled scan sees too few flips of each position to say which may stay exposed. "
            f"Leave out the target, or scan without {option('margin')}, if need be a few tensors "
            "at a time."
        )
    if drilled and not scan.critical:
        raise BitflipError("This scan found no critical flip to cover. Leave out the drill.")
    critical, exposure = critical_bits(scan), scan.exposure
    code_words = min(math.ceil(exposure.exposed_bits / DATA_BITS), critical.bits)
    format = scan.format or listed(dict.fromkeys(tensor.format for tensor in scan.tensors))
    if (unlisted := exposure.exposed_bits - critical.bits) > 0:
        others = exposure.unexposed_bits | {"unlisted addresses": unlisted}
        exposure = Exposure(exposed_bits=critical.bits, unexposed_bits=others)
    bare, coded = unprotected(critical), under_secded(critical, code_words)
    scenarios = device.scenarios(format, lambda _: bare, secded=False)
    return device.risk(
        model=scan.model,
        study="scan",
        confidence=scan.confidence or CONFIDENCE,
        exposure={format: exposure},
        scenarios=scenarios + device.scenarios(format, lambda _: coded, secded=True),
        coverage=coverages(drilled, scan, scenarios[0]),
        protection=(
            _protection(scan, format, critical, device, target_hours) if target_hours else None
        ),
        assumptions=[
            *assumptions.of_scan(scan, is_listed=is_listed, has_target=bool(target_hours)),
            *([assumptions.OF_A_DRILL] if drilled else []),
            *assumptions.of_any(scan),
        ],
    )


def _protection(
    scan: ScanSummary, format: str, critical: CriticalBits, device: Device, target_hours: float
) -> Protection:
    positions = [
        Position(tensor=tensor.name, bit=bit, bits=tensor.flips_by_bit[bit], critical=count)
        for tensor in scan.tensors
        for bit, count in enumerate(tensor.critical_by_bit)
    ]
    # Nobody knows where the missed flips are, so they stay exposed whatever is chosen.
    missed = max(critical.likely - scan.critical, 0)
    allowed = math.floor(ROUNDING / (target_hours * device.upsets_per_bit_hour) - missed)
    chosen, fewest = smallest_cover(positions, max(allowed, 0))
    bits = sum(position.bits for position in chosen)
    left = critical.without(bits, sum(position.critical for position in chosen))

    def with_scrubs(hours: float | None) -> Scenario:
        return replace(device, scrub_hours=hours).scenario(format, unprotected(left), secded=False)

    def is_assured(scrub_hours: float | None) -> bool:
        shortest = with_scrubs(scrub_hours).hours_interval[0]
        return not left.bits or shortest * INTEGRATION_ERROR >= target_hours

    assured = is_assured(device.scrub_hours)
    return Protection(
        target_hours=target_hours,
        positions=chosen,
        bits=bits,
        fewest_possible_bits=fewest,
        proven_smallest=bits == fewest,
        met=allowed >= 0 or not left.bits,
        assured=assured,
        remaining=with_scrubs(device.scrub_hours),
        assuring_scrub_hours=None if assured else next(filter(is_assured, SCRUB_HOURS), None),
    )
