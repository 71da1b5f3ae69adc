"""Any task of lm-evaluation-harness."""

import copy
import hashlib
import json
import math
import os
from contextlib import nullcontext
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from bitflip.errors import BitflipError, checked_count
from bitflip.progress import is_shown, silenced
from bitflip.spelling import option_name
from bitflip.tasks.base import Evaluation, Runnable
from bitflip.tasks.language import harness
from bitflip.tasks.language.base import LanguageTask, digest_of
from bitflip.tasks.language.model import LanguageModel, tokenizer_from
from bitflip.tasks.metrics import Metric, Records
from bitflip.text import listed

Sample = dict[str, Any]

SHARES = ("acc", "acc_norm", "exact_match")
TOKENS_PER_DOCUMENT = 200


class LMEval(LanguageTask):
    """The score that lm-evaluation-harness gives, for one of its tasks or groups.

    A task that runs the code which the model writes is refused.

    Args:
        tokenizer: A Hugging Face tokenizer, or the name, folder or GGUF file of its model.
        name: Of the task or group, or the path of its YAML file.
        limit: Use only so many documents of each task. By default, all.
        metric: Such as "acc_norm", or "exact_match,flexible-extract" with a filter. By default,
            the task's first.
        include_path: A folder with task files of your own.
        batch_size: Requests in one forward pass.
    """

    def __init__(
        self,
        tokenizer: Any,
        name: str | os.PathLike[str],
        *,
        limit: int | None = None,
        metric: str | None = None,
        include_path: str | os.PathLike[str] | None = None,
        batch_size: int = 1,
    ) -> None:
        super().__init__(batch_size)
        self._name = os.fspath(name)
        self._include_path = None if include_path is None else os.fspath(include_path)
        self._limit = None if limit is None else checked_count(limit, "limit")
        self._tokenizer = copy.deepcopy(tokenizer_from(tokenizer))  # The harness sets its padding.
        self._digest: str | None = None
        self._scored, directions = self._what_is_scored()
        chosen, _, self._filter = (metric or next(iter(directions))).partition(",")
        if chosen not in directions:
            raise BitflipError(
                f"{option_name('metric')} is {metric!r}. Those of {self._scored} are: "
                f"{listed(directions)}."
            )
        self._metric_name, is_share = chosen, chosen in SHARES
        self.metric = Metric(
            f"{self._scored} {chosen}",
            higher_is_better=directions[chosen] is not False,
            range=(0, 1) if is_share else (-math.inf, math.inf),
            is_percentage=is_share,
        )

    def __getstate__(self) -> dict[str, Any]:
        """A worker loads the data for itself."""
        return {name: value for name, value in vars(self).items() if name != "_tasks"}

    @property
    def size(self) -> int:
        counts = (len(task.eval_docs) for task in self._tasks["tasks"].values())
        return TOKENS_PER_DOCUMENT * sum(min(count, self._limit or count) for count in counts)

    def baseline(
        self, model: Runnable, batch_size: int, progress: bool | None
    ) -> tuple[Self, Evaluation]:
        with nullcontext() if is_shown(progress) else silenced():
            clean, samples = self._run(model)
        task, asked = copy.copy(self), [(own["arguments"], own["target"]) for own in samples]
        digest = hashlib.sha256(json.dumps(asked, default=str).encode()).hexdigest()
        vars(task).update(_tasks=self._tasks, _digest=digest)
        return task, clean

    def evaluate(self, model: Runnable, batch_size: int) -> Evaluation:
        try:
            with silenced():
                return self._run(model)[0]
        except OverflowError:  # The harness takes e to a ruined model's loss.
            return Evaluation(math.inf)

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "lm-eval",
            "metric": self.score_name,
            "filter": self._filter or None,
            "limit": self._limit,
            "batch_size": self.batch_size,
            "sha256": self._digest,
        }

    @cached_property
    def _tasks(self) -> dict[str, Any]:
        with silenced():
            return harness.loaded(self._name, self._include_path)

    def _what_is_scored(self) -> tuple[str, dict[str, bool | None]]:
        """The task or group, and for each of its metrics whether higher is better."""
        tasks, groups = self._tasks["tasks"], list(self._tasks["groups"].values())
        directions = {k: v for task in tasks.values() for k, v in task.higher_is_better().items()}
        if groups and groups[0].aggregate_metric_list:
            names = (own.metric for own in groups[0].aggregate_metric_list)
            return groups[0].name, {name: directions.get(name) for name in names}
        if len(tasks) != 1:
            raise BitflipError(f"{self._name} has no one score. Choose one of: {listed(tasks)}.")
        return next(iter(tasks)), directions

    def _run(self, model: Runnable) -> tuple[Evaluation, list[Sample]]:
        module = LanguageModel(model.model).module
        results, broken = harness.evaluated(
            self._tasks, module, self._tokenizer, self._limit, self.batch_size
        )
        scores, prefix = results["results"][self._scored], f"{self._metric_name},"
        filters = [key.removeprefix(prefix) for key in scores if key.startswith(prefix)]
        if (chosen := self._filter or filters[0]) not in filters:
            raise BitflipError(
                f"{self._scored} has no filter {chosen!r}. It has: {listed(filters)}."
            )
        samples = [s for own in results["samples"].values() for s in own if s["filter"] == chosen]
        return Evaluation(float(scores[prefix + chosen]), _records_of(samples, broken)), samples


def _records_of(samples: list[Sample], broken_prompts: set[str]) -> Records:
    """An answer is the generated text, the likeliest choice, or whether a lone one is greedy."""
    answers, finite = [], []
    for sample in samples:
        responses = sample["filtered_resps"]
        likelihoods = [own[0] if isinstance(own, tuple) else own for own in responses]
        if all(isinstance(own, float) for own in likelihoods):
            is_lone = len(responses) == 1 and isinstance(responses[0], tuple)
            answers.append(responses[0][1] if is_lone else int(np.argmax(likelihoods)))
            finite.append(bool(np.isfinite(likelihoods).all()))
        else:
            answers.append(responses)
            finite.append(broken_prompts.isdisjoint(own[0] for own in sample["arguments"]))
    digests = [digest_of(str(answer)) for answer in answers]
    return {"answer": torch.tensor(digests), "finite": torch.tensor(finite)}
