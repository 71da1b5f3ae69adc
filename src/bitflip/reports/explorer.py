"""The words that a page's bit explorer offers, each with what the page needs to decode it."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch

from bitflip.formats import EVERY_FORMAT, FORMATS
from bitflip.formats.base import CODES, Format
from bitflip.formats.packed import PACKED
from bitflip.formats.plain import LAYOUTS, Plain
from bitflip.studies.scan.summary import ScanSummary, WorstFlip
from bitflip.studies.summary import Summary
from bitflip.studies.sweep.summary import SweepSummary
from bitflip.studies.tape.summary import Fate, TapeSummary
from bitflip.studies.word_format import WordFormat
from bitflip.text import counted

MOST_PER_RUN, MOST_PER_PAGE = 20, 100
WIDEST_TABULATED = 8
"""Up to so many bits, the page looks values up. Wider words are IEEE floats or whole numbers."""
EXAMPLE, EXAMPLE_LARGEST = 0.3143, 1.0

Word = dict[str, Any]


def words_to_explore(summaries: Mapping[str, Summary]) -> list[Word]:
    """The worst and the fatal flips. If there are none, an example in each format."""
    share = min(MOST_PER_RUN, max(1, MOST_PER_PAGE // len(summaries)))
    words = (
        word | {"label": f"{label}: " * bool(label) + word["label"]}
        for label, summary in summaries.items()
        for word in islice(_flipped_words(summary), share)
    )
    names = dict.fromkeys(name for summary in summaries.values() for name in _formats_of(summary))
    examples = (_example(FORMATS[name]) for name in names if name in FORMATS)
    return list(islice(words, MOST_PER_PAGE)) or list(examples)


def count_of_flips(summaries: Mapping[str, Summary]) -> int:
    """How many an explorer with no limit would offer."""
    return sum(1 for summary in summaries.values() for _ in _flips_of(summary))


def describe(word: int, stored: WordFormat) -> Word:
    """Numbers travel as text, since JSON has no NaN and JavaScript rounds past 53 bits."""
    format = _format_of(stored)
    described = {"word": str(word), "format": format.name, "fields": format.layout.fields}
    if format.layout.bits <= WIDEST_TABULATED:
        values = _decode(stored, list(range(2**format.layout.bits)))
        described["values"] = list(map(_as_javascript, values))
    elif stored.dtype not in (None, format.name):
        described["heldFields"] = LAYOUTS[getattr(torch, str(stored.dtype))].fields
    return described | {"storage": _in_words(stored)}


def _in_words(stored: WordFormat) -> str:
    sides = []
    for side, format in _format_of(stored).qparams.items():
        [value] = _decode(WordFormat(name=format.name), [stored.sides[side]])
        sides.append(f"a {side.replace('_', ' ')} of {value:.9g}")
    shared = f" with {' and '.join(sides)}" if sides else ""
    held = "" if stored.dtype in (None, stored.name) else f", and decoded to {stored.dtype}"
    return f"Stored in {stored.name}{shared}{held}."


def _flipped_words(summary: Summary) -> Iterator[Word]:
    for flip, label, when, score_before, score_after in _flips_of(summary):
        if flip.old_word is not None and flip.word_format and score_before is not None:
            measured = f"Measured with this word{when}: {summary.score_name}"
            yield describe(flip.old_word, flip.word_format) | {
                "label": label,
                "bit": flip.bit,
                "before": f"{measured} {summary.show_score(score_before)}.",
                "after": f"{measured} {summary.show_score(score_after)}.",
            }


def _flips_of(summary: Summary) -> Iterator[tuple[WorstFlip | Fate, str, str, float | None, float]]:
    """Each with its label, when it struck, and the scores before and after it."""
    if isinstance(summary, ScanSummary):
        for flip in summary.worst:
            yield flip, flip.address, "", summary.clean_score, flip.score
    elif isinstance(summary, TapeSummary):
        for fate in summary.fates:
            if not fate.outlived:
                label = f"seed {fate.seed}, {fate.tensor}[{fate.index}] bit {fate.bit}"
                when = f", after {counted(fate.flips - 1, 'other flip')}"
                yield fate, label, when, fate.score_before, fate.score_after


def _formats_of(summary: Summary) -> list[str]:
    if isinstance(summary, SweepSummary):
        return [curve.format for curve in summary.curves]
    if isinstance(summary, ScanSummary):
        return [tensor.format for tensor in summary.tensors]
    return [summary.format] if isinstance(summary, TapeSummary) else []


def _example(format: Format) -> Word:
    words = format.encode(torch.tensor([[EXAMPLE, EXAMPLE_LARGEST, -EXAMPLE_LARGEST]]))
    stored = WordFormat(name=format.name, sides={s: int(words[s][0]) for s in format.qparams})
    return describe(int(words[CODES][0]), stored) | {"label": f"{EXAMPLE} in {format.name}"}


def _decode(stored: WordFormat, words: list[int]) -> list[float]:
    format = _format_of(stored)
    sides = {
        side: np.array([word], format.qparams[side].layout.word_type)
        for side, word in stored.sides.items()
    }
    values = format.decode({CODES: np.array(words, format.layout.word_type)} | sides)
    held = values.to(getattr(torch, stored.dtype)) if stored.dtype else values
    return held.double().tolist()


def _format_of(stored: WordFormat) -> Format:
    """With a scale, "int8" is the quantized format. Without one, it is a whole number."""
    return (EVERY_FORMAT if stored.sides else _formats_without_qparams())[stored.name]


@cache
def _formats_without_qparams() -> dict[str, Format]:
    sides = [side for format in EVERY_FORMAT.values() for side in format.qparams.values()]
    unscaled = [format for format in FORMATS.values() if not format.qparams]
    return {format.name: format for format in (*PACKED, *sides, *unscaled, *map(Plain, LAYOUTS))}


def _as_javascript(value: float) -> str:
    return "NaN" if math.isnan(value) else repr(value).replace("inf", "Infinity")
