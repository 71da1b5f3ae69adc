"""The `bitflip` command: parse, call, print.

Commands import what they need when they run, so that `--help` does not wait for torch.
"""

import sys
import warnings
from typing import Annotated

import typer

from bitflip import __version__
from bitflip.cli import (
    bits,
    corrupt,
    demo,
    export,
    guard,
    harden,
    report,
    reproduce,
    risk,
    scan,
    sweep,
    tape,
    tensors,
    train,
    transient,
    verify,
    worst_case,
)
from bitflip.errors import BitflipError, BitflipWarning
from bitflip.files import explaining_os_errors
from bitflip.spelling import spelled_as_flags
from bitflip.text import printable

app = typer.Typer(
    help="What a flipped bit does to a neural network, and what to do about it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(scan.scan)
app.command()(sweep.sweep)
app.command()(tape.tape)
app.command()(transient.transient)
app.command()(worst_case.worst_case)
app.command()(harden.harden)
app.command()(tensors.tensors)
app.command()(corrupt.corrupt)
app.command()(train.train)
app.add_typer(guard.app, name="guard")
app.add_typer(reproduce.app, name="reproduce")
app.command()(risk.risk)
app.command()(report.report)
app.command()(export.export)
app.command()(verify.verify)
app.command(context_settings={"ignore_unknown_options": True})(bits.bits)  # For negative values.


def _show_version(asked: bool) -> None:
    if asked:
        print(f"bitflip {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Exits with 0 if all is fine, 1 if a check failed and 2 on bad input."""
    with warnings.catch_warnings(), spelled_as_flags():
        usual = warnings.formatwarning
        warnings.showwarning = lambda message, kind, file, line, *_: print(
            printable(f"Warning: {message}")
            if issubclass(kind, BitflipWarning)
            else usual(message, kind, file, line),
            file=sys.stderr,
        )
        try:
            with explaining_os_errors():
                app(arguments, prog_name="bitflip")
        except BitflipError as error:
            print(printable(f"Error: {error}"), file=sys.stderr)
            sys.exit(2)
