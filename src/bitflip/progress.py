"""Progress on stderr."""

import io
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

Advance = Callable[[float], None]

SECONDS_BETWEEN_LOG_LINES = 15


@contextmanager
def progress_bar(description: str, total: float, *, enabled: bool | None) -> Iterator[Advance]:
    """Yield a function that reports work done, in the units of `total`.

    With `enabled=None` the bar shows only in a terminal or a notebook. With `True` a log gets a
    line now and then instead.
    """
    console = Console(stderr=True)
    if enabled is not False and (console.is_terminal or console.is_jupyter):
        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            speed_estimate_period=300,
        ) as bar:
            row = bar.add_task(description, total=total)
            yield lambda amount: bar.advance(row, amount)
    elif enabled:
        yield _log_lines(description, total)
    else:
        yield lambda amount: None


def announce(message: str, *, enabled: bool | None) -> None:
    """Say something beside the progress bar, wherever the bar would show."""
    if is_shown(enabled):
        Console(stderr=True).print(message, markup=False, highlight=False, soft_wrap=True)


def is_shown(enabled: bool | None) -> bool:
    console = Console(stderr=True)
    return console.is_terminal or console.is_jupyter if enabled is None else enabled


def _log_lines(description: str, total: float) -> Advance:
    start = last_line = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, last_line
        done += amount
        now = time.monotonic()
        if 0 < done < total and now - last_line >= SECONDS_BETWEEN_LOG_LINES:
            left = timedelta(seconds=round((now - start) * (total - done) / done))
            print(f"{description}: {done / total:.0%}, {left} left", file=sys.stderr)
            last_line = now

    return advance


@contextmanager
def silenced() -> Iterator[None]:
    """For a library's own bars, logs and warnings."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
