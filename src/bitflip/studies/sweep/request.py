"""What a sweep is asked."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import pyarrow as pa

from bitflip.backends.chosen_bits import Shield
from bitflip.faults.base import Level
from bitflip.faults.exactly import Exactly
from bitflip.faults.independent import Rate
from bitflip.faults.models import fault_model_named
from bitflip.studies.sweep import search

COLUMNS = {
    "format": pa.string(),
    "rate": pa.float64(),
    "trial": pa.int64(),
    "flips": pa.int64(),
    "score": pa.float64(),
    "changed": pa.float64(),
    "nonfinite": pa.float64(),
    "critical": pa.bool_(),
    "crashed": pa.bool_(),
    "evidence": pa.string(),
}
FAST_COLUMNS = {
    "inputs_run": pa.int64(),
    **dict.fromkeys(["score_low", "score_high", "unbiased_score"], pa.float64()),
}


@dataclass(frozen=True)
class SweepRequest:
    """It has either `rates` or `counts`."""

    formats: list[str] | None
    rates: list[float] | Literal["auto"] | None
    counts: list[int] | None
    trials: int
    seed: int
    faults: str
    bits: list[int | str] | None
    shield: Shield | None
    is_fast: bool

    @cached_property
    def levels(self) -> list[Level]:
        """A search tries only some of them."""
        rates = search.RATES if self.rates == "auto" else self.rates or ()
        return [*map(Rate, rates), *map(Exactly, self.counts or ())]

    @property
    def schema(self) -> pa.Schema:
        counts = ["count"] * bool(self.counts) + list(fault_model_named(self.faults).counted)
        fast = FAST_COLUMNS if self.is_fast else {}
        return pa.schema(COLUMNS | fast | dict.fromkeys(counts, pa.int64()))
