"""Upset rates, times and targets, which mean nothing without their units."""

import math
import re
from datetime import timedelta

from bitflip.errors import BitflipError
from bitflip.studies.risk.summary import FIT_HOURS, YEAR, UpsetRate

HOURS_IN = {
    **dict.fromkeys(["ms", "millisecond", "milliseconds"], 1 / 3_600_000),
    **dict.fromkeys(["s", "second", "seconds"], 1 / 3600),
    **dict.fromkeys(["min", "minute", "minutes"], 1 / 60),
    **dict.fromkeys(["h", "hour", "hours"], 1.0),
    **dict.fromkeys(["d", "day", "days"], 24.0),
    **dict.fromkeys(["y", "year", "years"], YEAR),
}
# No "Mb" or "MB": one is too easily typed for the other.
BITS_IN = {"bit": 1.0, "kbit": 1e3, "mbit": 1e6, "gbit": 1e9, "mibit": 2.0**20, "gibit": 2.0**30}
# Far beyond any device, and well within what the formulas can square.
SMALLEST, LARGEST = 1e-30, 1e30

PRESETS = {
    "alsat-1-sram": (
        "4.04e-7 /bit/day",
        "SRAM on Alsat-1 in low Earth orbit, measured over eight years; 98.6% were single upsets",
    ),
    "ground-embedded": (
        "1200 FIT/Mbit",
        "embedded memory on the ground: the top of IEC 61508's 700 to 1,200, quoted second hand",
    ),
}


def upset_rate_from(given: object) -> UpsetRate:
    """
    >>> f"{24 * upset_rate_from('1 FIT/Mbit').per_bit_hour:.2g}"
    '2.4e-14'
    """
    text, source = PRESETS.get(str(given), (str(given), None))
    number, unit = _quantity(text)
    match unit.split("/"):
        case ["fit", size] if size in BITS_IN:
            rate = number / BITS_IN[size] / FIT_HOURS
        case ["" | "upsets", size, time] if size in BITS_IN and time in HOURS_IN:
            rate = number / BITS_IN[size] / HOURS_IN[time]
        case _:
            raise BitflipError(
                f"The upset rate is {given!r}. Give a positive number with its unit, such as "
                f"'1000 FIT/Mbit' or '4e-7 /bit/day', or a preset: {', '.join(PRESETS)}."
            )
    return UpsetRate(text=text, source=source, per_bit_hour=rate)


def hours_from(given: object, what: str) -> float:
    text = f"{given.total_seconds()} s" if isinstance(given, timedelta) else str(given)
    number, unit = _quantity(text)
    if unit not in HOURS_IN:
        raise BitflipError(
            f"The {what} is {given!r}. Give a positive time with its unit, such as "
            "'10 s', '5 min', '1 hour' or '7 days'."
        )
    return number * HOURS_IN[unit]


def target_hours_from(given: object) -> float:
    """
    >>> target_hours_from("10 FIT"), target_hours_from("2 days")
    (100000000.0, 48.0)
    """
    number, unit = _quantity(str(given))
    if unit != "fit" and unit not in HOURS_IN:
        raise BitflipError(
            f"The target is {given!r}. Give a positive failure rate, such as '10 FIT', or a mean "
            "time to failure, such as '1000 years'."
        )
    return FIT_HOURS / number if unit == "fit" else number * HOURS_IN[unit]


def _quantity(text: str) -> tuple[float, str]:
    """The number and its unit, or no unit if the number is of no use."""
    # A comma only between thousands: "1,5" may mean one and a half.
    parts = re.fullmatch(
        r"\s*((?:[1-9]\d{0,2}(?:,\d{3})+|\d*)\.?\d*(?:e[-+]?\d+)?)(.*)", text.lower()
    )
    try:
        number = float(parts[1].replace(",", "")) if parts else math.nan
    except ValueError:
        number = math.nan
    is_usable = SMALLEST <= number <= LARGEST
    return number, "".join(parts[2].split()) if parts and is_usable else ""
