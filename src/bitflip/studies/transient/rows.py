"""The table of a transient study."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bitflip.backends.activations import Activation
from bitflip.engine.transient.striker import Answers, Strikes
from bitflip.faults.flips import Index
from bitflip.faults.patterns import PATTERNS
from bitflip.formats.layout import Words
from bitflip.studies.transient.tiers import values_of

OUTCOMES = ("masked", "sdc", "due")
GROUP = "group"
"""A fault's place in its list, or else its tier. The finished table leaves it out."""
SCHEMA = pa.schema(
    {
        GROUP: pa.int64(),
        "input": pa.int64(),
        "tensor": pa.string(),
        "index": pa.int64(),
        "bit": pa.int64(),
        "field": pa.string(),
        "pattern": pa.string(),
        "old_word": pa.uint64(),
        "new_word": pa.uint64(),
        "old_value": pa.float64(),
        "new_value": pa.float64(),
        "outcome": pa.string(),
        "changed": pa.bool_(),
        "text": pa.string(),
    }
)


def rows_for(
    groups: Index, activation: Activation, strikes: Strikes, old: Words, answers: Answers
) -> pa.Table:
    new = old ^ activation.layout.masks(strikes.bit)
    columns = [
        groups,
        strikes.input,
        pa.repeat(activation.name, len(strikes)),
        strikes.index,
        strikes.bit,
        np.take(activation.layout.fields, strikes.bit),
        np.take(PATTERNS, strikes.pattern),
        *(words.astype(np.uint64) for words in (old, new)),
        *(values_of(activation, words).numpy() for words in (old, new)),
        np.take(OUTCOMES, np.where(answers.due, 2, answers.changed)),
        answers.changed,
        answers.texts or pa.nulls(len(strikes)),
    ]
    return pa.table(columns, schema=SCHEMA)


def marks_in(rows: pa.Table) -> NDArray[np.bool_]:
    """`[4, rows]`: due, sdc, changed, and due or sdc."""
    due, sdc = (pc.equal(rows["outcome"], name).to_numpy() for name in ("due", "sdc"))
    return np.array([due, sdc, rows["changed"].to_numpy(), due | sdc], bool)
