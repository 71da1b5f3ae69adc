"""The answer of a search for the fewest flips, typed and in words."""

from pydantic import computed_field

from bitflip.studies.summary import Exposure, Part, Summary
from bitflip.text import columns, counted


class Step(Part):
    """`score` is on the whole task, with all flips up to this one."""

    step: int
    tensor: str
    index: int
    bit: int
    field: str
    old_word: int
    new_word: int
    old_value: float
    new_value: float
    score: float


class WorstCaseSummary(Summary):
    """`search_inputs` is None where the task's own inputs guided the search."""

    plural = "worst cases"

    format: str
    clean_score: float
    threshold: float
    exposure: Exposure
    search_inputs: int | None
    method: str
    max_flips: int
    steps: list[Step]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def flips(self) -> int:
        return len(self.steps)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reached(self) -> bool:
        """Whether the last score is past the line."""
        return bool(self.criterion(self.threshold).is_critical(self.steps[-1].score))

    def headline(self) -> str:
        before, after, line = map(
            self.show_score, (self.clean_score, self.steps[-1].score, self.threshold)
        )
        fall = f"the {self.score_name} from {before} to {after}"
        if self.reached:
            verb = "suffices" if self.flips == 1 else "suffice"
            bound = " That is an upper bound: fewer may do." * (self.flips > 1)
            return f"{counted(self.flips, 'flip')} {verb} to take {fall}, past {line}.{bound}"
        return (
            f"No sequence of up to {counted(self.max_flips, 'flip')} was found that passes {line}, "
            f"though one may exist. The best takes {fall}."
        )

    def facts(self) -> list[tuple[str, str]]:
        others = f"{counted(self.search_inputs or 0, 'other input')}, without labels"
        guided = others if self.search_inputs else "the task's own inputs, which also judge it"
        return [
            *super().facts(),
            ("Storage", f"{self.format}; {self.exposure}"),
            ("Search", f"guided by {guided}; {self.method}"),
        ]

    def table(self) -> list[list[str]]:
        rows = (
            [
                str(own.step),
                f"{own.tensor}[{own.index}]",
                str(own.bit),
                f"{own.old_value:.4g} to {own.new_value:.4g}",
                self.show_score(own.score),
            ]
            for own in self.steps
        )
        return [["step", "flip", "bit", "value", self.score_name], *rows]

    def body(self) -> list[str]:
        return ["", *columns(self.table())]

    def limits(self) -> list[str]:
        return [
            *super().limits(),
            "The count is an upper bound. A better search may need fewer flips.",
            "It assumes that any exposed bit can be flipped at will, by one who knows the weights.",
        ]
