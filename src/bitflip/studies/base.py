"""What every study provides. It knows nothing of folders, workers or pages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from bitflip.engine.evaluator import Evaluator
from bitflip.errors import BitflipError
from bitflip.faults.flips import Flip, Flips
from bitflip.runs.shards import Result, Runner
from bitflip.studies.setup import Setup
from bitflip.studies.summary import Summary

R = TypeVar("R")
Row = dict[str, Any]
ReadFile = Callable[[str], bytes]

_STUDIES: dict[str, type["Study[Any]"]] = {}


class StudyResult(NamedTuple):
    """The table comes in pieces, so that it need not fit in memory. `files` go beside it."""

    summary: Summary
    schema: pa.Schema
    pieces: Iterable[pa.Table]
    files: Mapping[str, bytes] = {}


class Study(ABC, Generic[R]):
    """A request on a model and a task. Defining a subclass is enough for stored runs to find it.

    Making one checks the request against the model, and runs nothing. Workers get a pickled copy.

    Attributes:
        request: A dataclass of the study's own options.
        evaluators: One for each format. The first one's baseline stands for the run.
        edition: It rises when the same request gives other shards. A run that resumes sets it to
            the one that it began with.
    """

    name: ClassVar[str]
    summary_type: ClassVar[type[Summary]]
    edition = 1

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" in vars(cls):  # A worker rebuilds a script's class empty, and fills it later.
            _STUDIES[cls.name] = cls

    def __init__(self, request: R, setup: Setup) -> None:
        self.request = request
        self.evaluators = setup.evaluators(self.formats)

    @property
    def formats(self) -> Sequence[str | None]:
        """None stands for the model's own."""
        return [getattr(self.request, "format", None)]

    @property
    def evaluator(self) -> Evaluator:
        return self.evaluators[0]

    def options(self) -> dict[str, Any]:
        """The request as JSON. A folder resumes only for equal options."""
        return asdict(self.request)  # type: ignore[call-overload, no-any-return]

    @abstractmethod
    def run(self, runner: Runner) -> StudyResult:
        """Have the runner complete the shards, at once or round by round, and sum up their rows."""

    @abstractmethod
    def run_shard(self, shard: Any) -> Result:
        """A pure function of the request and the shard, of at most about ten seconds."""

    @classmethod
    def faults(cls, row: Row, options: Mapping[str, Any], file: ReadFile) -> Sequence[Flip]:
        """The flips behind a stored row, with no model."""
        return Flips.of([(row["tensor"], row["index"], row["bit"])])

    @classmethod
    def check(cls, table: pq.ParquetFile, summary: Any) -> list[str]:
        """A sentence for each way in which a stored table and its summary disagree."""
        return []


def study_named(name: str) -> type[Study[Any]]:
    if name not in _STUDIES and name.isidentifier():
        with suppress(ModuleNotFoundError):
            import_module(f"bitflip.studies.{name}.study")
    if name not in _STUDIES:
        raise BitflipError(f"This bitflip knows no study {name!r}. Upgrade bitflip.")
    return _STUDIES[name]
