import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from bitflip.cli import common
from bitflip.cli.groups import with_flag_groups
from bitflip.cli.subject import Subject
from bitflip.text import printable


@with_flag_groups
def harden(
    subject: Subject,
    out: Annotated[Path, Option(help="A new file of the model's kind; .pt2 for a module.")],
    report: Annotated[
        Path | None, Option(help="The before-and-after page. By default, beside --out.")
    ] = None,
    profile_inputs: Annotated[
        str | None, Option(help="Data to give the ranges, read as --data is. It needs no labels.")
    ] = None,
    headroom: Annotated[float, Option(help="Raise each limit so many times.")] = 1.25,
    triple: Annotated[str | None, Option(help="Globs of more tensors to store 3 times.")] = None,
    margin: Annotated[float, Option(help="Of the page's two scans. 0 leaves them out.")] = 0.003,
    seed: common.Seed = 0,
    batch_size: Annotated[int | None, Option(help="Inputs in one forward pass.")] = None,
    progress: common.Progress = True,
    as_json: common.Json = False,
) -> None:
    """Write a copy of a model that single flips no longer break, and measure what that costs."""
    from bitflip.api.harden import Options, hardened_and_measured

    options = Options(
        out=out,
        report=report,
        profile_inputs=subject.inputs_in(profile_inputs),
        headroom=headroom,
        triple=common.split(triple),
        margin=margin or None,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
    )
    model, task = subject.open(progress=progress, batch_size=batch_size)
    _, result = hardened_and_measured(model, task, options, scans=True)
    common.show(result, as_json)
    print(
        printable(f"\nModel: {out}\nReport: {report or out.with_suffix('.html')}"), file=sys.stderr
    )
