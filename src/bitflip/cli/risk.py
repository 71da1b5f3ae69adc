from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bitflip.cli import common


def risk(
    run: Annotated[
        Path, Argument(metavar="RUN", help="The folder of a scan, sweep or transient study.")
    ],
    upset_rate: Annotated[
        str,
        Option(help="Such as '1000 FIT/Mbit' or '4e-7 /bit/day'; alsat-1-sram; ground-embedded."),
    ],
    scrub_interval: Annotated[
        str | None, Option(help="How often every bit is restored, such as '1 hour'.")
    ] = None,
    target: Annotated[
        str | None, Option(help="Find the bits to protect for, say, '10 FIT' or '1000 years'.")
    ] = None,
    mission: Annotated[
        str | None, Option(help="Add the chance of a failure within, say, '5 years'.")
    ] = None,
    drill: Annotated[
        Path | None, Option(help="Add each defence's diagnostic coverage, from this drill.")
    ] = None,
    activation_time: Annotated[
        str | None, Option(help="Transient study: an activation's time in memory, such as '2 ms'.")
    ] = None,
    inference_interval: Annotated[
        str | None, Option(help="With it: the time from one inference to the next.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Estimate the mean time to a critical failure on a device, with SECDED and scrubbing."""
    import bitflip as bf

    result = bf.risk(
        run,
        upset_rate=upset_rate,
        scrub_interval=scrub_interval,
        target=target,
        mission=mission,
        drill=drill,
        activation_time=activation_time,
        inference_interval=inference_interval,
    )
    common.show(result, as_json)
