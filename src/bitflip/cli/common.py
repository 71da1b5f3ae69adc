"""The flags and the printing that commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from bitflip.errors import BitflipError
from bitflip.text import printable

if TYPE_CHECKING:
    from bitflip.api.run import Run

MOST_IN_A_RANGE = 10**6

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A zoo name, hf:org/name, a folder, a .tflite, .onnx or .gguf, or file.py:factory.",
    ),
]
Data = Annotated[
    str, Option(help="Arrays, images, a table, texts, a zoo data set, humaneval or lm-eval:NAME.")
]
Metric = Annotated[
    Literal["accuracy", "balanced-accuracy", "worst-class-recall", "agreement"] | None,
    Option(help="A classifier's score. Without labels it is agreement with the clean model."),
]
Weights = Annotated[Path | None, Option(help="A checkpoint or safetensors file for the model.")]
Out = Annotated[Path | None, Option(help="A folder for the run and its report. It can resume.")]
Format = Annotated[str | None, Option(help="How the weights are stored.")]
Shield = Annotated[
    str | None,
    Option(help="Bits that cannot be struck: 30, exponent, fc.weight=30, or a risk's plan.json."),
]
Sandbox = Annotated[
    bool, Option(help="HumanEval: --no-sandbox runs the model's code with your own rights.")
]
Seed = Annotated[int, Option(help="Fixes everything that is drawn at random.")]
Workers = Annotated[int | None, Option(help="Share the work among so many processes.")]
Progress = Annotated[bool, Option(help="Show progress on stderr.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


def split(text: str | None) -> list[str] | None:
    return None if text is None else [item.strip() for item in text.split(",") if item.strip()]


def parsed(
    text: str | None, parse: Callable[[str], Any], flag: str, wanted: str
) -> list[Any] | None:
    items = split(text)
    try:
        return None if items is None else list(map(parse, items))
    except ValueError:
        raise BitflipError(f"{flag} is {text!r}. Give {wanted}.") from None


def shield_in(text: str | None) -> Path | list[str] | dict[str, list[str]] | None:
    """
    >>> shield_in("30, fc.bias=sign, fc.bias=29")
    {'*': ['30'], 'fc.bias': ['sign', '29']}
    """
    if text and text.lower().endswith(".json"):
        return Path(text)
    if not text or "=" not in text:
        return split(text)
    bits: dict[str, list[str]] = {}
    for item in split(text) or []:
        name, _, bit = item.rpartition("=")
        bits.setdefault(name.strip() or "*", []).append(bit.strip())
    return bits


def whole_numbers(text: str | None, flag: str) -> list[int] | None:
    """
    >>> whole_numbers("0-2, 7", "--seeds")
    [0, 1, 2, 7]
    """
    numbers: list[int] = []
    for item in split(text) or []:
        first, _, last = (part.strip() for part in item.partition("-"))
        are_numbers = first.isdecimal() and (last or first).isdecimal()
        if not are_numbers or not 0 <= int(last or first) - int(first) <= MOST_IN_A_RANGE:
            raise BitflipError(f"{flag} is {text!r}. Give whole numbers or ranges, such as 0-6,9.")
        numbers += range(int(first), int(last or first) + 1)
    return None if text is None else numbers


def show(result: Any, as_json: bool) -> None:
    """Print a pydantic model. A character that the terminal lacks is escaped, not fatal."""
    text = result.model_dump_json(indent=2) if as_json else printable(str(result))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def show_run(run: "Run[Any]", as_json: bool) -> None:
    show(run.summary, as_json)
    point_to_report(run.folder)


def point_to_report(folder: Path | None) -> None:
    if folder:
        print(printable(f"\nReport: {folder / 'report.html'}"), file=sys.stderr)
