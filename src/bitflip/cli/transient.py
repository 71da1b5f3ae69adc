from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from bitflip.cli import common
from bitflip.cli.groups import with_flag_groups
from bitflip.cli.launch import Launch


@with_flag_groups
def transient(
    launch: Launch,
    margin: Annotated[
        float | None,
        Option(help="Sample until each share is known to within this. [default: 0.002]"),
    ] = None,
    samples: Annotated[int | None, Option(help="In its place: so many random faults.")] = None,
    flips: Annotated[
        Path | None, Option(help="In its place: a CSV file of input, tensor, index, bit.")
    ] = None,
    pattern: Annotated[
        Literal["single", "strided", "block", "channel", "gpu"],
        Option(help="The values that one fault reaches. gpu mixes the others."),
    ] = "single",
    seed: common.Seed = 0,
) -> None:
    """Find how often a passing fault in an activation changes the answer.

    Here --tensors chooses activations, such as 'layer1.*', input or 'cache:*'.
    """
    launch("transient", margin=margin, samples=samples, flips=flips, pattern=pattern, seed=seed)
