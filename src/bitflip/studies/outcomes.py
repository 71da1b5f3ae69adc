"""What becomes of answers: masked, silently corrupted, or detected."""

from collections.abc import Mapping
from typing import Self

from bitflip.studies.summary import Part
from bitflip.text import percent


class Share(Part):
    """The `interval` is at 95%. It has no width if every pair was run."""

    share: float
    interval: tuple[float, float]

    @classmethod
    def within(cls, share: float, low: float, high: float) -> Self:
        return cls(share=min(share, 1), interval=(max(low, 0), min(high, 1)))

    def __str__(self) -> str:
        low, high = map(percent, self.interval)
        is_exact = self.interval[0] == self.interval[1]
        return percent(self.share) + ("" if is_exact else f" ({low} to {high})")


class OutcomeShares(Part):
    """Of (flip, input) pairs, or of transient faults. The first three add up to 1.

    Attributes:
        due: The output is not finite, or the model crashed.
        sdc: The output is finite, and the answer differs from the clean model's.
        changed: The answer differs or is missing, whether the output is finite or not.
    """

    masked: Share
    sdc: Share
    due: Share
    changed: Share

    @classmethod
    def of(cls, due: Share, sdc: Share, changed: Share, due_or_sdc: Share) -> Self:
        low, high = due_or_sdc.interval
        masked = Share(share=1 - due_or_sdc.share, interval=(1 - high, 1 - low))
        return cls(masked=masked, sdc=sdc, due=due, changed=changed)

    def __str__(self) -> str:
        return f"masked {self.masked}, SDC {self.sdc}, DUE {self.due}"


class GroupedShares(OutcomeShares):
    by_tensor: dict[str, OutcomeShares]
    by_bit: dict[int, OutcomeShares]

    def table(self, bits: int, tensors: int, heading: str = "flips") -> list[list[str]]:
        """For all flips, and then for so many bits and tensors, the least masked first."""

        def least_masked(groups: Mapping[str, OutcomeShares]) -> list[tuple[str, OutcomeShares]]:
            return sorted(groups.items(), key=lambda group: group[1].masked.share)

        by_bit = least_masked({f"bit {bit}": shares for bit, shares in self.by_bit.items()})
        groups = [("all", self), *by_bit[:bits], *least_masked(self.by_tensor)[:tensors]]
        rows = ([name, *map(str, (s.masked, s.sdc, s.due, s.changed))] for name, s in groups)
        return [[heading, "masked", "SDC", "DUE", "answer changed"], *rows]
