"""The answer of a scan, typed and in words."""

from collections import defaultdict
from typing import Literal

from pydantic import Field

from bitflip.engine.rules import NAMES, Rule
from bitflip.studies.outcomes import GroupedShares
from bitflip.studies.summary import Exposure, Part, Summary
from bitflip.studies.word_format import WordFormat
from bitflip.tasks.scenes import Scene
from bitflip.text import columns, counted, listed, one_line, percent, shortened

TENSORS_PRINTED, OUTCOMES_PRINTED = 8, 3
LONGEST_NAME = 72
"""TFLite joins the names of all the layers that it has fused."""


class Count(Part):
    """`share` is the critical share. In a sampled scan it is an estimate, with an `interval`."""

    flips: int
    critical: int
    share: float
    interval: tuple[float, float] | None

    def show_share(self) -> str:
        bounds = " ({} to {})".format(*map(percent, self.interval)) if self.interval else ""
        return percent(self.share) + bounds


class AuditedStratum(Part):
    name: str
    flips: int
    audited: int
    wrong: int


class Audit(Part):
    """The critical flips that the fast method missed: estimates, and upper 95% bounds.

    The shares are of all critical flips. In a sampled scan a flip counts for the bits that it
    stands for. A run of the first release has no `pairs`, and far looser bounds.

    Attributes:
        strata: The verdicts that were drawn from each kind, and run on every input.
        large_step_bound: Among large steps. With `pairs` it equals the bound among all.
        misses_found: They are put right in the table, and are not among the missed flips.
    """

    strata: list[AuditedStratum]
    missed_share: float
    missed_share_bound: float
    large_step_bound: float
    missed_flips: float | None = None
    missed_flips_bound: float | None = None
    pairs: int = 0
    followed_up: int = 0
    misses_found: int = 0

    def __str__(self) -> str:
        audited, wrong = sum(s.audited for s in self.strata), sum(s.wrong for s in self.strata)
        rerun = f"{wrong:,} of {counted(audited, 'verdict')} changed when run on every input"
        if self.missed_flips_bound is None:
            return (
                f"{rerun}. Critical flips missed: an estimated {self.missed_share:.1%}; with 95% "
                f"confidence at most {self.large_step_bound:.1%} among large steps and "
                f"{self.missed_share_bound:.1%} among all"
            )
        return (
            f"with 95% confidence, at most {self.show_bound()} were missed. It ran "
            f"{counted(self.pairs, '(flip, input) pair')}, and put {self.misses_found:,} right; "
            f"{rerun}"
        )

    def show_bound(self) -> str:
        if self.missed_share_bound == 1:  # None was found, so a share says nothing.
            return counted(round(self.missed_flips_bound or 0), "critical flip")
        return f"{percent(self.missed_share_bound)} of the critical flips"


class Tightening(Part):
    """A shortcut that failed its trial, or missed a flip in the audit: in `tensors`, or in all."""

    shortcut: str
    after: Literal["trial", "audit"]
    tensors: list[str] | None

    def __str__(self) -> str:
        done = "was made stricter" if self.shortcut == NAMES[Rule.COUNTS] else "was turned off"
        where = f" in {listed(self.tensors, 2)}" if self.tensors else ""
        cause = {"trial": "it failed a trial on this model", "audit": "the audit found a miss"}
        return f"the {self.shortcut} {done}{where}, since {cause[self.after]}"


class ScanOutcomes(GroupedShares):
    """`pairs_drawn` at random stand in for the rows that are not exact."""

    pairs_drawn: int

    def source(self) -> str:
        pairs = counted(self.pairs_drawn, "random pair")
        known = f"the exact rows and {pairs}, with 95% intervals" if self.pairs_drawn else "all"
        return f"(flip, input) pairs, from {known}"


class TensorCount(Count):
    """The lists have an entry for each bit of a word, from the least significant."""

    name: str
    format: str
    path: str
    reason: str
    fields: list[str]
    flips_by_bit: list[int]
    critical_by_bit: list[int]
    size: int | None = None
    """How many words it has. Runs of the first release do not say."""


class WorstFlip(Part):
    """Always measured on every input. `class_scores` follows the summary's `classes`."""

    tensor: str
    index: int
    bit: int
    field: str
    old_word: int
    new_word: int
    old_value: float
    new_value: float
    score: float
    critical: bool
    changed: float | None
    nonfinite: float | None
    class_scores: list[float] | None = None
    most_answered: str | None = None
    most_answered_share: float | None = None
    word_format: WordFormat | None = None
    scenes: list[Scene] = Field(default_factory=list, repr=False)

    @property
    def address(self) -> str:
        return f"{self.tensor}[{self.index}] bit {self.bit}"


class ScanSummary(Summary):
    plural = "scans"

    format: str | None
    clean_score: float
    threshold: float
    flips: int
    critical: int
    crashed: int = 0
    """Of the critical flips, those on which the model or its runtime failed."""
    critical_share: float
    interval: tuple[float, float] | None
    confidence: float | None
    exposure: Exposure
    evidence: dict[str, int]
    audit: Audit | None
    by_field: dict[str, Count]
    by_direction: dict[str, Count]
    tensors: list[TensorCount]
    worst: list[WorstFlip]
    classes: list[str] | None
    clean_class_scores: list[float] | None
    rows: str
    outcomes: ScanOutcomes | None = None
    tightened: list[Tightening] = Field(default_factory=list)

    def headline(self) -> str:
        side = "below" if self.higher_is_better else "above"
        fall = (
            f"the {self.score_name} from {self.show_score(self.clean_score)} "
            f"to {side} {self.show_score(self.threshold)}"
        )
        meaning = f"one such flip takes {fall}."
        if not (self.critical or self.interval):
            found = "was found to be" if self.audit else "is"
            return f"None of {counted(self.flips, 'bit')} {found} critical: no flip takes {fall}."
        if self.interval:
            low, high = map(percent, self.interval)
            return (
                f"About {percent(self.critical_share)} of {self.exposure.exposed_bits:,} bits are "
                f"critical ({low} to {high} with {100 * (self.confidence or 0):g}% confidence, "
                f"from a sample of {self.flips:,}): {meaning}"
            )
        return (
            f"{'About ' if self.audit else ''}{self.critical:,} of {counted(self.flips, 'bit')} "
            f"({percent(self.critical_share)}) {'is' if self.critical == 1 else 'are'} critical: "
            f"{meaning}"
        )

    def show_share(self, count: Count) -> str:
        """Of a part of the bits, marked if it is an estimate."""
        return ("about " if self.audit or self.interval else "") + count.show_share()

    def facts(self) -> list[tuple[str, str]]:
        stored = listed(dict.fromkeys(tensor.format for tensor in self.tensors))
        kept = "; the table keeps the critical rows" if self.rows == "critical" else ""
        evidence = ", ".join(f"{count:,} {kind}" for kind, count in self.evidence.items() if count)
        crashes = f"{counted(self.crashed, 'flip')} crashed the model, which counts as critical"
        facts = {
            "Model": self.model + self.on_inputs() + (f", stored as {stored}" if stored else ""),
            "Exposure": self.exposure,
            "Evidence": (evidence or "no flips") + kept,
            "Crashes": self.crashed and crashes,
            "Audit": self.audit,
            "Shortcuts": "; ".join(dict.fromkeys(map(str, self.tightened))),
        }
        return [(label, str(fact)) for label, fact in facts.items() if fact]

    def details(self) -> list[str]:
        found = [*self._where(), *self._worst(), *self._outcomes()]
        return list(map(one_line, [*found, *super().details(), *self._paths()]))

    def limits(self) -> list[str]:
        limits = [*super().limits(), "Each flip is tried alone. Several together can do more."]
        if self.audit:
            limits.append(
                "Sampled and screened rows are estimates, and the audit says how far to trust "
                "them. The worst flips are the worst of those that ran on every input."
            )
        if self.interval:
            limits.append("The interval allows for the sampling of bits, and the audit for misses.")
        return limits

    def _where(self) -> list[str]:
        hit = sorted((t for t in self.tensors if t.critical), key=lambda t: -t.critical)
        if not hit:
            return []
        rows = [["tensor", "critical", "share", "in bits"]]
        for tensor in hit[:TENSORS_PRINTED]:
            bits = sorted(enumerate(tensor.critical_by_bit), key=lambda pair: -pair[1])
            named = listed((bit for bit, count in bits if count), 3)
            rows.append([tensor.name, f"{tensor.critical:,}", tensor.show_share(), named])
        fields = (f"{count.critical:,} {name}" for name, count in self.by_field.items())
        rest = len(hit) - TENSORS_PRINTED
        return [
            "",
            f"Where     {', '.join(fields)}" + (", in the sample" if self.interval else ""),
            *_short_columns(rows),
            *([f"  and {counted(rest, 'more tensor')}"] if rest > 0 else []),
        ]

    def _worst(self) -> list[str]:
        if not self.worst:
            return []
        flip = self.worst[0]
        effect = f"{self.score_name} {self.show_score(flip.score)}"
        if flip.critical and flip.most_answered_share and flip.most_answered_share > 0.5:
            effect += f"; {percent(flip.most_answered_share)} of the answers: {flip.most_answered}"
        if flip.nonfinite:
            effect += f"; {percent(flip.nonfinite)} of the outputs are not finite"
        return [
            "",
            f"Worst     {flip.address} ({flip.field}): {flip.old_value:.6g} becomes "
            f"{flip.new_value:.6g} ({flip.old_word:#x} to {flip.new_word:#x})",
            f"          {effect}",
        ]

    def _outcomes(self) -> list[str]:
        if not self.outcomes:
            return []
        table = self.outcomes.table(OUTCOMES_PRINTED, OUTCOMES_PRINTED)
        heading = f"Outcomes  of {self.outcomes.source()}"
        return ["", heading, *_short_columns([row[:4] for row in table])]

    def _paths(self) -> list[str]:
        groups = defaultdict(list)
        for tensor in self.tensors:
            groups[tensor.path, tensor.reason].append(shortened(tensor.name, LONGEST_NAME))
        return [
            f"{'' if number else 'Paths':10}{path} for {listed(names, 2)}: {reason}"
            for number, ((path, reason), names) in enumerate(groups.items())
        ]


def _short_columns(rows: list[list[str]]) -> list[str]:
    return columns([[shortened(name, LONGEST_NAME), *rest] for name, *rest in rows])
