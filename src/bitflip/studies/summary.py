"""What the summaries of all studies share."""

import html
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, model_validator

from bitflip.backends.storage import Storage
from bitflip.backends.stored import StoredTensor
from bitflip.engine.evaluator import Evaluator
from bitflip.faults.base import Target
from bitflip.tasks.criterion import Criterion
from bitflip.text import counted, percent, printable

# Runs of the first release do not store `is_percentage`. These are its metrics that are.
FIRST_PERCENTAGES = {"accuracy", "agreement", "balanced accuracy", "balanced agreement"}
FIRST_PERCENTAGES |= {"worst-class recall", "worst-class agreement", "pass@1"}
SHIELDED = "shielded positions"


class Part(BaseModel):
    # JSON has no NaN or infinity, and flipped weights are full of them.
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Exposure(Part):
    """How many stored bits faults could hit, and how many of each kind they could not."""

    exposed_bits: int
    unexposed_bits: dict[str, int]

    @classmethod
    def of(cls, storage: Storage, exposed: Sequence[StoredTensor], bits: int | None = None) -> Self:
        """`bits` counts those of the exposed tensors that faults can hit, if it is not all."""
        whole = sum(tensor.bit_count for tensor in exposed)
        others = storage.bits_outside(exposed)
        if bits is not None and bits < whole:
            others[SHIELDED] = whole - bits
        return cls(exposed_bits=whole if bits is None else bits, unexposed_bits=others)

    @classmethod
    def of_targets(cls, storage: Storage, targets: Sequence[Target]) -> Self:
        tensors = [storage[target.name] for target in targets]
        return cls.of(storage, tensors, sum(target.exposed for target in targets))

    def __str__(self) -> str:
        others = ", ".join(f"{bits:,} of {kind}" for kind, bits in self.unexposed_bits.items())
        return f"{counted(self.exposed_bits, 'bit')} exposed; not exposed: {others or 'none'}"


class Readable(Part):
    """A prompt and a notebook show it as it prints."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


class Summary(Readable):
    """A new study needs only `headline`. Its page and printed form follow from the rest."""

    plural: ClassVar[str] = "runs"

    model: str
    score_name: str
    higher_is_better: bool
    is_percentage: bool
    tolerance: float
    fixed_threshold: float | None = None
    """The line, if it is no share of the clean score."""
    inputs: int | None
    arithmetic: str = "native"

    @model_validator(mode="before")
    @classmethod
    def _from_first_release(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and "is_percentage" not in stored:
            return stored | {"is_percentage": stored.get("score_name") in FIRST_PERCENTAGES}
        return stored

    @classmethod
    def of(cls, evaluator: Evaluator, **own: Any) -> Self:
        """With the clean score and the threshold too, if the summary has fields for them."""
        baseline = evaluator.baseline
        metric, criterion = baseline.task.metric, baseline.criterion
        shared: dict[str, Any] = {
            "model": baseline.backend.name,
            "score_name": metric.name,
            "higher_is_better": metric.higher_is_better,
            "is_percentage": metric.is_percentage,
            "tolerance": baseline.settings.tolerance,
            "fixed_threshold": None if criterion.is_relative else criterion.threshold,
            "inputs": baseline.clean.inputs,
            "arithmetic": "float32" if evaluator.storage.widened else "native",
            "clean_score": baseline.clean.score,
            "threshold": criterion.threshold,
        }
        return cls(**shared, **own)

    def criterion(self, threshold: float) -> Criterion:
        return Criterion(threshold, self.higher_is_better)

    def show_line(self) -> str:
        """How far the score falls, or rises, where the damage is critical."""
        if self.fixed_threshold is None:
            return f"by over {100 * self.tolerance:g}% of the clean one"
        side = "below" if self.higher_is_better else "above"
        return f"{side} {self.show_score(self.fixed_threshold)}"

    def headline(self) -> str:
        """The answer, in a sentence."""
        raise NotImplementedError

    def facts(self) -> list[tuple[str, str]]:
        """Labelled lines, which stand under the headline on a page and last when printed."""
        return [("Model", self.model + self.on_inputs())]

    def body(self) -> list[str]:
        """The printed lines between the headline and the facts."""
        return []

    def details(self) -> list[str]:
        return [*self.body(), "", *(f"{label:10}{text}" for label, text in self.facts())]

    def on_inputs(self) -> str:
        return f" on {counted(self.inputs, 'input')}" if self.inputs else ""

    def what_flips(self) -> str:
        return "Only stored weights flip. Inputs, activations and arithmetic stay clean."

    def limits(self) -> list[str]:
        """What the run does not show."""
        data = counted(self.inputs, "input") if self.inputs else "this scoring function"
        widened = "The arithmetic was float32. In half precision, values would overflow sooner."
        return [
            f"The result holds for these weights and {data}, not for networks in general.",
            self.what_flips(),
            "It says what faults do, not how often a device has them, and qualifies no hardware.",
            *([widened] if self.arithmetic == "float32" else []),
        ]

    def show_score(self, score: float) -> str:
        return percent(score) if self.is_percentage else f"{score:.5g}"

    def __str__(self) -> str:
        return printable("\n".join([self.headline(), *self.details()]))
