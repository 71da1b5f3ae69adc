import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bitflip.cli import common
from bitflip.errors import BitflipError
from bitflip.text import printable


def corrupt(
    model: Annotated[Path, Argument(metavar="MODEL", help="A .tflite, .onnx or .gguf file.")],
    out: Annotated[Path, Option(help="The copy to write.")],
    flips: Annotated[
        Path | None, Option(help="A CSV file of the flips: tensor, index, bit.")
    ] = None,
    flip: Annotated[
        list[str] | None,
        Option(help="One flip, as a scan prints it: 'fc.weight[3] bit 30'. It can be repeated."),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Write a copy of a model file with just the named bits flipped."""
    import bitflip as bf

    if not (named := flips or flip) or (flips and flip):
        raise BitflipError("Name the bits with either --flips FILE or --flip 'NAME[3] bit 30'.")
    path = str(bf.corrupt(model, named, out=out))
    print(json.dumps({"model": path}) if as_json else printable(path))
