from typing import Annotated, Literal

from typer import Option

from bitflip.cli import common
from bitflip.cli.groups import with_flag_groups
from bitflip.cli.launch import Launch


@with_flag_groups
def tape(
    launch: Launch,
    seeds: Annotated[str, Option(help="One for each tape, such as 0-6 or 3,5.")] = "0-6",
    length: Annotated[int, Option(help="The strikes on a tape.")] = 500_000,
    format: common.Format = None,
    shield: common.Shield = None,
    method: Annotated[
        Literal["fast", "exact"], Option(help="exact tries every prefix, and so proves the first.")
    ] = "fast",
    look_back: Annotated[
        int | None, Option(help="The most evaluations to spend on dips that recovered.")
    ] = None,
) -> None:
    """Pile up random flips, and find the one that kills a model."""
    launch(
        "tape",
        seeds=common.whole_numbers(seeds, "--seeds"),
        length=length,
        format=format,
        shield=common.shield_in(shield),
        method=method,
        look_back=look_back,
    )
