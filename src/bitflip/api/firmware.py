"""Writing the C guard of a model file."""

from pathlib import Path

from bitflip.errors import BitflipError
from bitflip.files import read_bytes, write_text
from bitflip.guard.firmware.source import MARK, sources_for
from bitflip.outputs import check_file, make_folder


def export_guard(model: Path, out: Path) -> list[Path]:
    """The folder may hold other files, such as the rest of the firmware."""
    if not (content := read_bytes(model)):
        raise BitflipError(f"{model} is empty. Name the model file that the device holds.")
    sources = {out / name: text for name, text in sources_for(content).items()}
    for path in sources:
        check_file(path, "exported guard", lambda own: own.read_bytes().startswith(MARK.encode()))
    make_folder(out)
    for path, text in sources.items():
        write_text(path, text)
    return list(sources)
