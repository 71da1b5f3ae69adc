from typing import Annotated, Literal

from typer import Option

from bitflip.cli import common
from bitflip.cli.groups import with_flag_groups
from bitflip.cli.launch import Launch, exit_with


@with_flag_groups
def sweep(
    launch: Launch,
    formats: Annotated[
        str | None,
        Option("--formats", "--format", help="How the weights are stored, a curve each."),
    ] = None,
    rates: Annotated[
        str | None,
        Option(
            help="The chance that a bit is struck, or auto to search for the tolerated rate. "
            "[default: 1e-8 to 1, by decade]"
        ),
    ] = None,
    counts: Annotated[
        str | None, Option(help="Exact numbers of faults, in place of rates.")
    ] = None,
    trials: Annotated[int, Option(help="For each format and rate.")] = 100,
    seed: common.Seed = 0,
    faults: Annotated[
        str, Option(help="flip, stuck-at-0, stuck-at-1, burst-N or secded.")
    ] = "flip",
    bits: Annotated[str | None, Option(help="The bits or fields that can be struck.")] = None,
    shield: common.Shield = None,
    method: Annotated[
        Literal["exact", "fast"],
        Option(help="exact runs every input. fast stops a trial once its verdict is settled."),
    ] = "exact",
    min_tolerated_rate: Annotated[
        float | None, Option(help="Exit with 1 unless every format tolerates this rate.")
    ] = None,
) -> None:
    """Find the bit error rate that a model survives, in each format."""
    from bitflip.api.sweep import rates_to_show
    from bitflip.studies.requirements import not_tolerated

    wanted = "numbers, separated by commas, or auto"
    rate_list = rates if rates == "auto" else common.parsed(rates, float, "--rates", wanted)
    count_list = common.parsed(counts, int, "--counts", "whole numbers, separated by commas")
    if min_tolerated_rate is not None:
        rate_list = rates_to_show(min_tolerated_rate, rate_list, count_list, trials)
    summary = launch(
        "sweep",
        formats=common.split(formats),
        rates=rate_list,
        counts=count_list,
        trials=trials,
        seed=seed,
        faults=faults,
        bits=common.split(bits),
        shield=common.shield_in(shield),
        method=method,
    )
    if min_tolerated_rate is not None:
        exit_with(not_tolerated(summary, min_tolerated_rate))
