import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from bitflip.cli import common
from bitflip.cli.drill import drill
from bitflip.text import counted, printable

app = typer.Typer(help="Notice flipped bits in production.", no_args_is_help=True)


@app.command()
def seal(
    model: common.Model,
    weights: common.Weights = None,
    out: Annotated[Path, typer.Option(help="The seal to write.")] = Path("model.seal"),
    files: Annotated[
        str | None, typer.Option(help="Others to vouch for, such as a configuration.")
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Record the hashes of a model's files, and each tensor's hash, range and norm."""
    import bitflip as bf
    from bitflip.guard.seals import read_seal

    sealed = read_seal(bf.seal(model, out=out, weights=weights, files=common.split(files) or ()))
    counts = {"files": len(sealed.files), "tensors": len(sealed.tensors)}
    what = f"{counted(counts['files'], 'file')} and {counted(counts['tensors'], 'tensor')}"
    text = json.dumps({"seal": str(out)} | counts) if as_json else f"Sealed {what} in {out}."
    print(printable(text))


@app.command()
def check(
    model: common.Model,
    weights: common.Weights = None,
    seal: Annotated[Path, typer.Option(help="The model's seal.")] = Path("model.seal"),
    as_json: common.Json = False,
) -> None:
    """Check a model's files against its seal, and only then its tensors. Exits 1 on a finding."""
    import bitflip as bf

    findings = bf.check_seal(model, seal, weights=weights)
    if as_json:
        print(json.dumps({"findings": list(map(asdict, findings))}, indent=2))
    else:
        print("\n".join(map(str, findings)) or printable(f"{model} matches {seal}."))
    raise typer.Exit(1 if findings else 0)


app.command()(drill)


@app.command()
def export(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="The file that the device holds in memory.")
    ],
    out: Annotated[Path, typer.Option(help="The folder for bitflip_guard.c and its header.")],
    as_json: common.Json = False,
) -> None:
    """Write C99 that finds and repairs flips in this file's bytes, for a microcontroller."""
    from bitflip.api.firmware import export_guard

    paths = list(map(str, export_guard(model, out)))
    print(json.dumps({"files": paths}) if as_json else printable("\n".join(paths)))
