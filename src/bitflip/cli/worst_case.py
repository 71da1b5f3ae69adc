from typing import Annotated

from typer import Option

from bitflip.cli import common
from bitflip.cli.groups import with_flag_groups
from bitflip.cli.launch import Launch


@with_flag_groups
def worst_case(
    launch: Launch,
    search_inputs: Annotated[
        str | None, Option(help="Data to guide the search, read as --data is. It needs no labels.")
    ] = None,
    format: common.Format = None,
    max_flips: Annotated[int, Option(help="The longest sequence.")] = 30,
    beam: Annotated[int, Option(help="How many sequences are kept alive.")] = 4,
    tries: Annotated[int, Option(help="About how many flips are tried to extend each.")] = 512,
    seed: common.Seed = 0,
) -> None:
    """Search for the fewest flips that break a model."""
    launch(
        "worst_case",
        search_inputs=launch.subject.inputs_in(search_inputs),
        format=format,
        max_flips=max_flips,
        beam=beam,
        tries=tries,
        seed=seed,
    )
