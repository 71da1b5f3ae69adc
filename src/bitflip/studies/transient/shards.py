"""The shards of a transient study, each within one block of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bitflip.backends.activations import Activation
from bitflip.engine.transient.striker import Striker, Strikes
from bitflip.faults.flips import Index
from bitflip.faults.patterns import patterns_for
from bitflip.faults.streams import Stream
from bitflip.runs.shards import Result
from bitflip.studies.transient.rows import SCHEMA, rows_for
from bitflip.studies.transient.sample import TwoPhaseSample
from bitflip.studies.transient.tiers import tiers_of


@dataclass(frozen=True)
class ListedShard:
    """Faults that are known beforehand, with their places in the list and their activations."""

    name: str
    seconds: float
    places: Index
    activations: Index
    strikes: Strikes

    def run(self, striker: Striker, exposed: Sequence[Activation]) -> Result:
        tables = []
        for number in np.unique(self.activations):
            own, activation = self.activations == number, exposed[number]
            strikes = self.strikes[own]
            old = striker.words(activation, strikes.input, strikes.index)
            answers = striker.strike(activation, strikes)
            tables.append(rows_for(self.places[own], activation, strikes, old, answers))
        return Result(pa.concat_tables(tables))


@dataclass(frozen=True)
class DrawnShard:
    """Part of a round of a two-phase sample. `words` has how many to read, by activation."""

    name: str
    seconds: float
    key: tuple[int, ...]
    block: range
    words: dict[int, float]
    shares_run: tuple[float, ...]
    pattern: str

    def run(self, striker: Striker, exposed: Sequence[Activation]) -> Result:
        tables, notes = [SCHEMA.empty_table()], {}
        for number, words in self.words.items():
            activation, stream = exposed[number], Stream(*self.key, number)
            if not (count := int(words + stream.uniform(1)[0])):
                continue
            sizes = striker.sizes(activation)[self.block.start : self.block.stop]
            drawn = uniform_strikes(sizes, activation, count, self.pattern, stream, self.block[0])
            old = striker.words(activation, drawn.input, drawn.index)
            notes[str(number)] = TwoPhaseSample.notes_on(tiers := tiers_of(activation, old))
            tier = tiers[np.arange(count), drawn.bit]
            if (runs := stream.uniform(count) < np.take(self.shares_run, tier)).any():
                answers = striker.strike(activation, drawn[runs])
                tables.append(rows_for(tier[runs], activation, drawn[runs], old[runs], answers))
        return Result(pa.concat_tables(tables), notes)


def uniform_strikes(
    sizes: Index, activation: Activation, count: int, pattern: str, stream: Stream, first: int = 0
) -> Strikes:
    """`sizes` are those of the inputs from the `first` on."""
    inputs, index = located(sizes, stream.uniform(count))
    bits = (stream.uniform(count) * activation.layout.bits).astype(np.int64)
    return Strikes(first + inputs, index, bits, patterns_for(pattern, stream.uniform(count)))


def located(sizes: Index, shares: np.ndarray) -> tuple[Index, Index]:
    """In which of the stretches each share of their whole length falls, and how far into it."""
    ends = np.cumsum(sizes)
    places = (shares * ends[-1]).astype(np.int64)
    numbers = np.searchsorted(ends, places, "right")
    return numbers, places - (ends - sizes)[numbers]
