"""The answer of a transient study, typed and in words."""

from bitflip.studies.outcomes import GroupedShares
from bitflip.studies.summary import Exposure, Summary
from bitflip.text import columns, counted

BITS_PRINTED, TENSORS_PRINTED = 5, 5


class TransientSummary(Summary):
    """`exposure` counts the bits of one inference, on average. `faults` are those that ran.

    Unless they `are_named`, the `outcomes` are estimates for all faults, with 95% intervals.
    """

    plural = "transient studies"

    clean_score: float
    exposure: Exposure
    pattern: str
    faults: int
    are_named: bool
    method: str
    outcomes: GroupedShares

    def headline(self) -> str:
        which = f"Of {counted(self.faults, 'named fault')}," if self.are_named else "Of all faults"
        return (
            f"{which}{'' if self.are_named else ' in activations,'} {self.outcomes.sdc} change "
            f"the answer silently, and {self.outcomes.due} show as an error."
        )

    def facts(self) -> list[tuple[str, str]]:
        kind = "one bit" if self.pattern == "single" else f"the pattern {self.pattern}"
        return [
            *super().facts(),
            ("Inference", str(self.exposure)),
            ("Faults", f"{self.faults:,} run, each {kind}; {self.source()}"),
            ("Method", self.method),
        ]

    def source(self) -> str:
        return "the shares are of just those" if self.are_named else "intervals at 95%"

    def body(self) -> list[str]:
        return ["", *columns(self.outcomes.table(BITS_PRINTED, TENSORS_PRINTED, "faults"))]

    def what_flips(self) -> str:
        return (
            "One fault strikes one inference, between two layers. Weights and the arithmetic "
            "inside a layer stay clean, and every exposed bit is as likely as any other."
        )
