"""What was measured, beside what was published."""

from pydantic import Field

from bitflip.reproduce.cosmic_rays.protocol import Protocol
from bitflip.reproduce.results import ExperimentResult, Table
from bitflip.studies.tape.summary import TapeSummary

KIND = "cosmic-rays"


class Result(ExperimentResult):
    protocol: Protocol
    unshielded: TapeSummary
    shielded: TapeSummary
    quantized: dict[str, TapeSummary] = Field(default_factory=dict)

    @property
    def tapes(self) -> dict[str, TapeSummary]:
        quantized = {name.upper(): summary for name, summary in self.quantized.items()}
        return {"Unshielded": self.unshielded, "Bit 14 shielded": self.shielded} | quantized

    def headline(self) -> str:
        bare, shielded, *lives = (summary.show_median() for summary in self.tapes.values())
        others = (f"{life} in {n.upper()}" for n, life in zip(self.quantized, lives, strict=True))
        said = f"The model's median life is {bare}, and {shielded} with bit 14 shielded."
        return f"{said} Quantized, it is {' and '.join(others)}." if lives else said

    def comparison(self) -> list[list[str]]:
        bare, lives = self.unshielded, sorted(self.shielded.fates, key=lambda fate: fate.flips)
        seeds = len(bare.fates)
        shortest, longest = (f"{'over ' * f.outlived}{f.flips:,}" for f in (lives[0], lives[-1]))
        alone = f"{sum(bool(fate.fatal_alone) for fate in bare.fates)} of {seeds}"
        if any(fate.fatal_alone_evidence == "sampled" for fate in bare.fates):
            alone = f"likely {alone}"
        return [
            ["", "Holm", "here"],
            ["Solved when clean", "139 of 164", _solved(bare)],
            ["Life, unshielded", "about 20 flips", bare.show_median()],
            ["Killed by bit 14", "7 of 7", f"{sum(f.bit == 14 for f in bare.fates)} of {seeds}"],
            ["Fatal alone", "7 of 7", alone],
            ["Life, shielded", "79,000 to 490,000", f"{shortest} to {longest}"],
            *(
                [
                    f"Life in {name.upper()}",
                    "not tried",
                    f"{own.show_median()}; solves {_solved(own)}",
                ]
                for name, own in self.quantized.items()
            ),
        ]

    def notes(self) -> list[str]:
        is_wide = self.unshielded.arithmetic == "float32"
        wide = ["The weights are stored in float16, but the arithmetic is float32."]
        return self.protocol.differences() + wide * is_wide

    def tables(self) -> list[Table]:
        own = [Table(title, summary.table()) for title, summary in self.tapes.items()]
        return [Table("", self.comparison()), *own]


def _solved(summary: TapeSummary) -> str:
    problems = summary.inputs or 0
    return f"{round(summary.clean_score * problems)} of {problems}"
