"""What a drill found, as tables that read the same in a terminal and in a report."""

import math
from collections.abc import Sequence
from pathlib import Path

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, computed_field

from bitflip.errors import BitflipError
from bitflip.faults.flips import Flip
from bitflip.files import read_bytes
from bitflip.guard.drill.kinds import KINDS
from bitflip.statistics import exact_interval
from bitflip.text import columns, counted, listed, percent

ON_WEIGHTS = ("isfinite on weights", "seal: range or norm", "seal: hash", "parity")
ON_OUTPUTS = {
    "monitor: non-finite": "non_finite",
    "monitor: range": "range",
    "monitor: distribution": "distribution",
}
"""Each with the monitor's counter."""
DEFENCES = (*ON_WEIGHTS, *ON_OUTPUTS)
TAIL = 0.025
RESULT = "drill.json"

Rows = list[list[str]]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", serialize_by_alias=True)


class Trial(_Part):
    """`origin` is "chosen" by the user, "sampled" at random, or "searched" for by a scan.

    `decoded_from` is the format whose bits flipped, if the model holds their decoded values.
    """

    kind: str
    origin: str
    flips: list[Flip]
    score: float
    critical: bool
    caught_by: list[str]
    repaired: bool
    decoded_from: str | None = None


class FalseAlarms(_Part):
    count: int
    of: int
    unit: str


class Share(_Part):
    """`low` and `high` are Clopper and Pearson's 95% interval."""

    count: int
    of: int
    low: float
    high: float


class Drill(_Part):
    model: str
    sha256_before: str
    sha256_after: str
    seed: int
    score_name: str = "accuracy"
    clean_score: float
    critical_below: float
    inputs_profiled: int
    inputs_held_out: int
    inputs_per_flip: int = Field(
        validation_alias=AliasChoices("inputs_per_flip", "inputs_a_flip"),
        serialization_alias="inputs_a_flip",
    )
    layers: list[str] | None
    window: int
    false_alarms: dict[str, FalseAlarms]
    trials: list[Trial]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def critical_caught(self) -> dict[str, dict[str, Share]]:
        """By defence, and then by kind."""
        return self._caught([trial for trial in self.trials if trial.critical])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def failures(self) -> list[str]:
        failures = [
            f"No defence noticed {listed(map(tuple, trial.flips))}."
            for trial in self.trials
            if trial.origin == "chosen" and not trial.caught_by
        ]
        if self.sha256_after != self.sha256_before:
            failures.append("The model was not restored: its SHA-256 has changed. Load it again.")
        return failures

    def headline(self) -> str:
        critical = sum(trial.critical for trial in self.trials)
        return (
            f"Drill of {self.model}: {counted(len(self.trials), 'fault')}, {critical:,} critical "
            f"({self.score_name} on {counted(self.inputs_per_flip, 'input')} under "
            f"{percent(self.critical_below)}, from {percent(self.clean_score)})."
        )

    def verdict(self) -> list[str]:
        repaired = sum(trial.repaired for trial in self.trials)
        said = [f"Parity repaired {repaired:,} of {counted(len(self.trials), 'fault')}."]
        if self.sha256_after == self.sha256_before:
            said.append(f"The model is restored: SHA-256 {self.sha256_after[:16]}, as before.")
        return said + self.failures

    def tables(self) -> dict[str, Rows]:
        unbiased = [trial for trial in self.trials if trial.origin != "searched"]
        alarms = [[name, f"{a.count} of {a.of} {a.unit}"] for name, a in self.false_alarms.items()]
        return {
            "Critical flips caught": self._grid(self.critical_caught),
            "Any flips caught, harmless ones too": self._grid(self._caught(unbiased)),
            f"False alarms, on {counted(self.inputs_held_out, 'clean input')} not profiled": [
                ["defence", "alarms"],
                *alarms,
            ],
        }

    def limits(self) -> list[str]:
        watched = f"the output and {listed(self.layers)}" if self.layers else "the output alone"
        limits = [
            f"The monitors watch {watched}, profiled on {counted(self.inputs_profiled, 'input')}. "
            f"One catches a flip if it fires more often on "
            f"{counted(self.inputs_per_flip, 'input')} than for the clean model.",
            "Every verdict comes from running all of those inputs. On others, a flip near the "
            "threshold may fall on its other side.",
            "The checks of the weights run right after each flip. In service, they notice it only "
            "when they next run.",
        ]
        if any(trial.origin == "chosen" for trial in self.trials):
            limits.append("The flips were chosen, so their shares say nothing about other flips.")
        if any(trial.origin == "searched" for trial in self.trials):
            limits.append(
                "A fast scan of a larger random sample supplied more critical flips. It passes "
                "over some, such as bursts in which no bit is critical alone."
            )
        return limits + self._decoding_caveats()

    def __str__(self) -> str:
        lines = [self.headline()]
        for title, rows in self.tables().items():
            lines += ["", f"{title}:", *columns(rows)]
        return "\n".join([*lines, "", *self.verdict(), *self._decoding_caveats()])

    def _decoding_caveats(self) -> list[str]:
        return [
            f"The flips are in {format} words, but the checks of the weights and the repairs "
            "work on the decoded floats that the model holds, where one flip can change many bits "
            f"or none. Their figures do not hold for memory that keeps the {format} words."
            for format in sorted({t.decoded_from for t in self.trials if t.decoded_from})
        ]

    def _caught(self, trials: Sequence[Trial]) -> dict[str, dict[str, Share]]:
        kinds = [kind for kind in KINDS if any(trial.kind == kind for trial in self.trials)]
        groups = {kind: [trial for trial in trials if trial.kind == kind] for kind in kinds}
        return {d: {kind: _share(d, group) for kind, group in groups.items()} for d in DEFENCES}

    def _grid(self, caught: dict[str, dict[str, Share]]) -> Rows:
        heading = "defence (95% interval)" if self.is_sample else "defence"
        rows = [[name, *map(self._written, shares.values())] for name, shares in caught.items()]
        return [[heading, *caught[DEFENCES[0]]], *rows]

    @property
    def is_sample(self) -> bool:
        return all(trial.origin != "chosen" for trial in self.trials)

    def _written(self, share: Share) -> str:
        if not share.of:
            return "none found"
        interval = f" ({math.floor(100 * share.low)}-{math.ceil(100 * share.high)}%)"
        return f"{share.count}/{share.of}{interval if self.is_sample else ''}"


def _share(defence: str, trials: Sequence[Trial]) -> Share:
    caught = sum(defence in trial.caught_by for trial in trials)
    low, high = exact_interval(caught, len(trials), TAIL)
    return Share(count=caught, of=len(trials), low=float(low), high=float(high))


def read_drill(path: Path) -> Drill:
    """From its folder, or from the file in it."""
    try:
        return Drill.model_validate_json(read_bytes(path / RESULT if path.is_dir() else path))
    except ValidationError:
        raise BitflipError(f"{path} is no drill. Name the folder that one has written.") from None
