"""The flags that say which model is studied, and on what."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from bitflip.cli import common
from bitflip.cli.reading import Reading
from bitflip.errors import BitflipError

if TYPE_CHECKING:
    from bitflip.backends.base import Backend
    from bitflip.tasks.base import Task

TaskName = Literal[
    "classification", "regression", "segmentation", "detection",
    "anomaly", "anomaly-accuracy", "perplexity", "humaneval", "lm-eval",
]  # fmt: skip
MetricName = Literal[
    "accuracy", "balanced-accuracy", "worst-class-recall", "agreement",
    "r2", "rmse", "mae", "cosine",
]  # fmt: skip
AnyMetric = Annotated[
    MetricName | None,
    Option(help="A classifier's or a regressor's score. agreement ignores any task's labels."),
]


@dataclass(frozen=True)
class Classifier:
    model: common.Model
    data: common.Data
    reading: Reading
    weights: common.Weights = None
    metric: common.Metric = None

    def scoring(self) -> dict[str, Any]:
        return {"metric": self.metric}

    def open(self, **options: Any) -> "tuple[Backend, Task]":
        from bitflip.api.data import open_model_and_task

        given = {name: value for name, value in self.scoring().items() if value is not None}
        reading = self.reading.options() | given
        return open_model_and_task(
            self.model, self.data, weights=self.weights, reading=reading, **options
        )


@dataclass(frozen=True)
class Subject(Classifier):
    metric: AnyMetric = None  # type: ignore[assignment]
    task: Annotated[
        TaskName | None, Option(help="How the model is scored. By default, the data tells.")
    ] = None
    atol: Annotated[
        float | None, Option(help="Regression: an answer has changed when it moves further.")
    ] = None
    ignore: Annotated[
        int | None, Option(help="Segmentation: the value of unlabelled pixels, if not 255.")
    ] = None
    decoder: Annotated[
        Literal["yolox", "yolov5", "yolov8", "ssd"] | None,
        Option(help="Detection: how the model takes images and gives boxes."),
    ] = None
    min_score: Annotated[
        float | None, Option(help="Detection: keep boxes that score more. By default 0.1.")
    ] = None
    tokens: Annotated[int | None, Option(help="Perplexity: use only so many.")] = None
    window: Annotated[int | None, Option(help="Perplexity: tokens in one context.")] = None
    problems: Annotated[
        str | None, Option(help="HumanEval: how many, or their numbers, such as 0-19,53.")
    ] = None
    chat: Annotated[bool, Option(help="HumanEval: ask through the chat template.")] = False
    max_new_tokens: Annotated[int | None, Option(help="HumanEval: the longest answer.")] = None
    limit: Annotated[int | None, Option(help="lm-eval: so many documents of each task.")] = None
    include_path: Annotated[
        Path | None, Option(help="lm-eval: a folder with task files of your own.")
    ] = None
    sandbox: common.Sandbox = True

    def scoring(self) -> dict[str, Any]:
        names = "metric", "atol", "ignore", "decoder", "min_score"
        return {name: getattr(self, name) for name in names}

    def open(self, **settings: Any) -> "tuple[Backend, Task]":
        is_how_many = self.problems is not None and self.problems.strip().isdecimal()
        problems = common.whole_numbers(self.problems, "--problems")
        options = {
            "tokens": self.tokens,
            "window": self.window,
            "problems": problems[0] if problems and is_how_many else problems,
            "chat": self.chat or None,
            "max_new_tokens": self.max_new_tokens,
            "limit": self.limit,
            "include_path": self.include_path,
            "sandbox": None if self.sandbox else False,
        }
        return super().open(
            task=self.task,
            options={name: value for name, value in options.items() if value is not None},
            **settings,
        )

    def inputs_in(self, data: str | None) -> Any:
        """Of other data that is read in the same way, and needs no labels."""
        if data is None:
            return None
        reading = replace(self.reading, labels=None)
        _, task = replace(self, data=data, reading=reading, metric="agreement").open()
        if task.batched is None:
            raise BitflipError(f"{data} gives a task that can only run whole. Leave it out.")
        return task.batched.inputs
