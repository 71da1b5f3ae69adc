"""What hardening gained and cost, typed and in words."""

from pydantic import computed_field

from bitflip.spelling import option
from bitflip.studies.risk.critical import critical_bits
from bitflip.studies.scan.summary import ScanSummary
from bitflip.studies.summary import Part, Readable
from bitflip.text import columns, counted, in_bytes, listed, percent, shortened

NOTABLE_LOSS, LEAST_GAIN = 0.02, 2


class Measured(Part):
    """`seconds` are for the whole task. The `scan` exposes all that the model stores."""

    score: float
    seconds: float
    stored_bytes: int
    scan: ScanSummary | None

    @property
    def critical(self) -> tuple[float, float, float]:
        """An estimate of the critical bits, and its interval."""
        assert self.scan is not None
        scan, bits = self.scan, self.scan.exposure.exposed_bits
        low, high = scan.interval or (scan.critical_share, scan.critical_share)
        return scan.critical_share * bits, low * bits, high * bits

    def show_critical(self) -> str:
        likely, low, high = (f"{count:,.0f}" for count in self.critical)
        about = "about " * bool(self.scan and (self.scan.audit or self.scan.interval))
        return about + likely + f" ({low} to {high})" * (low != high)


class Hardening(Readable):
    """The scores are on so many `held_out` inputs. If that is None, on those of the profile.

    `retried` critical flips of the original were run again, and so many are `still_critical`.
    """

    model: str
    score_name: str
    higher_is_better: bool
    is_percentage: bool
    profiled: str
    held_out: int | None
    limited: int
    tripled: list[str]
    unprotected: list[str]
    before: Measured
    after: Measured
    retried: int = 0
    still_critical: int = 0

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warnings(self) -> list[str]:
        before, after, said = self.before, self.after, []
        loss = (before.score - after.score) * (1 if self.higher_is_better else -1)
        if not loss <= NOTABLE_LOSS * abs(before.score):
            cause = (
                f"Profile more inputs, or raise {option('headroom')}"
                if self.limited
                else "The runtime rounds otherwise in a layer that has a vote"
            )
            scores = f"from {self._show(before.score)} to {self._show(after.score)}"
            said.append(f"Hardening takes the {self.score_name} {scores}. {cause}.")
        if self.unprotected:
            said.append(
                f"Hardening cannot protect {listed(self.unprotected, 3)}: no limit or vote fits "
                "their layers. A guard can repair their flips."
            )
        if after.scan and after.critical[0] * LEAST_GAIN > before.critical[0]:
            worst = sorted(after.scan.tensors, key=lambda tensor: -tensor.critical)
            said.append(
                f"Hardening helps this model little. Most of its critical bits are in "
                f"{listed((own.name for own in worst if own.critical), 3)}: try "
                f"{option('triple')} on those, or a guard."
            )
        return said

    def headline(self) -> str:
        if not self.after.scan:
            return f"{self.model} is hardened. A scan shows what that has gained."
        counts = (own.show_critical() for own in (self.before, self.after))
        return "Hardening takes the critical bits from {} to {}.".format(*counts)

    def table(self) -> list[list[str]]:
        both, times = (self.before, self.after), " ({:.2f} times)".format
        rows = [
            ["", "before", "after"],
            [self.score_name, *(self._show(own.score) for own in both)],
            ["time for the task", *(f"{own.seconds:.3g} s" for own in both)],
            ["stored", *(in_bytes(own.stored_bytes) for own in both)],
        ]
        rows[2][2] += times(self.after.seconds / self.before.seconds)
        rows[3][2] += times(self.after.stored_bytes / self.before.stored_bytes)
        if self.after.scan:
            rows.append(["critical bits", *(own.show_critical() for own in both)])
        if self.retried:
            rows.append(
                ["of the same flips, critical", f"{self.retried}", f"{self.still_critical}"]
            )
        return rows

    def facts(self) -> list[tuple[str, str]]:
        others = f"{counted(self.held_out or 0, 'input')} that were not profiled"
        return [
            ("Model", self.model),
            ("Limits", f"on {counted(self.limited, 'activation')}; profiled: {self.profiled}"),
            ("Tripled", listed((shortened(name, 40) for name in self.tripled), 3) or "nothing"),
            (
                "Score",
                f"on {others if self.held_out else 'the profiled inputs, which flatters it'}",
            ),
        ]

    def limits(self) -> list[str]:
        limits = [
            "A limit replaces any value beyond it, also a right one on an input that is unlike "
            "those of the profile.",
            "It hides flips and repairs none, so they still pile up. The time is this machine's.",
        ]
        if scan := self.after.scan:
            limits.append(
                f"The counts are from fast scans, and include the constants that hardening added: "
                f"{scan.exposure}. With all that such a scan may miss, at most "
                f"{critical_bits(scan).most:,.0f} bits are critical now."
            )
        return limits

    def __str__(self) -> str:
        facts = [f"{label:10}{text}" for label, text in self.facts()]
        return "\n".join([self.headline(), "", *columns(self.table()), "", *facts, *self.warnings])

    def _show(self, score: float) -> str:
        return percent(score) if self.is_percentage else f"{score:.5g}"
