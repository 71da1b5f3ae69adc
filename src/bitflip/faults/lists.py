"""Reading a list of flips from a CSV file or a workbook."""

from functools import cache
from pathlib import Path
from typing import Any

from bitflip.decoding import read_limited
from bitflip.errors import BitflipError
from bitflip.faults.flips import Flip, Flips
from bitflip.faults.transient import Transient
from bitflip.numerals import whole_numbers
from bitflip.spreadsheets import find_column, read_sheet
from bitflip.text import joined


def read_flips(path: Path) -> Flips:
    return Flips.of(_read(path, Flip._fields))


def read_transients(path: Path) -> list[Any]:
    return _read(path, Transient._fields)


def _read(path: Path, names: tuple[str, ...]) -> list[Any]:
    """A tuple for each row, of just these columns. All but the tensor hold whole numbers."""
    sheet = read_sheet(read_limited(path), str(path), *([name] for name in names))
    if sheet is None:
        raise BitflipError(
            f"{path} has no header with the columns {joined(names)}. "
            "Add it, and save the file as CSV or .xlsx."
        )
    columns = {name: find_column(sheet.headings, [name], sheet.name) or 0 for name in names}
    rows = list(sheet.rows)

    @cache
    def decimal_marks(separator: str) -> set[str]:
        """Those shown by the indices that have three digits after it, and yet only one reading."""
        indices = (cells[columns["index"]] for _, cells in rows)
        readings = (whole_numbers(index) for index in indices if index[-4:-3] == separator)
        return {mark for values in readings if len(values) == 1 for mark in values}

    def number(cell: str, line: int, column: str) -> int:
        if cell.isdecimal() and len(cell) < 20:
            return int(cell)
        values = sorted(set((readings := whole_numbers(cell)).values()))
        if len(values) == 1 or (values and column == "bit"):  # No word has thousands of bits.
            return values[0]
        if values and len(marks := decimal_marks(cell[-4])) == 1:
            return readings[min(marks)]
        doubt = f", which may be {values[0]} or {values[1]}" if values else ""
        raise BitflipError(
            f"Line {line} of {path} has {cell!r} as its {column}{doubt}. "
            "Write a plain whole number."
        )

    return [
        tuple(
            cells[at] if n == "tensor" else number(cells[at], line, n) for n, at in columns.items()
        )
        for line, cells in rows
    ]
