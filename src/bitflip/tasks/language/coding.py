"""Greedy pass@1 on coding problems."""

import copy
import hashlib
import json
import math
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from bitflip.errors import BitflipError, BitflipWarning, checked_count
from bitflip.progress import progress_bar
from bitflip.tasks.base import Evaluation, Example, Runnable, Units
from bitflip.tasks.criterion import Criterion
from bitflip.tasks.language import stopping
from bitflip.tasks.language.base import LanguageTask, digest_of
from bitflip.tasks.language.generation import Generated, Tokens, generate, would_repeat
from bitflip.tasks.language.model import LanguageModel
from bitflip.tasks.language.problems import Problem
from bitflip.tasks.language.prompts import Prompt
from bitflip.tasks.language.sandbox import Sandbox
from bitflip.tasks.metrics import PASS_AT_1, Records
from bitflip.text import counted

CHANGED_IN_A_ROW = 4
"""After so many, most completions have changed, and checking each first would only add a pass."""


class Attempt(NamedTuple):
    generated: Generated
    text: str
    passed: bool


@dataclass(frozen=True, kw_only=True)
class Attempts(Evaluation):
    attempts: Sequence[Attempt]


@dataclass(frozen=True, kw_only=True)
class SomeAttempts(Evaluation):
    attempts: Mapping[int, Attempt]


class Coding(LanguageTask):
    metric = PASS_AT_1
    has_examples = can_explain = True

    def __init__(
        self,
        tokenizer: Any,
        problems: Sequence[Problem],
        *,
        chat: bool,
        max_new_tokens: int,
        batch_size: int,
        sandbox: Sandbox,
    ) -> None:
        super().__init__(batch_size)
        self.prompts = [Prompt(problem, tokenizer, chat=chat) for problem in problems]
        self._end = tokenizer.eos_token_id
        self._chat = chat
        self._limit = checked_count(max_new_tokens, "max_new_tokens")
        self._sandbox = sandbox
        self._verdicts: dict[tuple[int, str], bool] = {}
        self._clean: Sequence[Attempt] = ()
        self._is_half = False
        # Prompts of like length need the least padding.
        self._by_length = sorted(range(len(problems)), key=lambda n: len(self.prompts[n].tokens))
        self._batches = self._in_batches(self._by_length)

    @property
    def size(self) -> int:
        return sum(len(prompt.tokens) + 4 * self._limit for prompt in self.prompts)

    @property
    def openings(self) -> list[Tokens]:
        return [prompt.tokens for prompt in self.prompts]

    def continuation(self, model: Runnable, number: int) -> tuple[Generated, str]:
        ((_, generated, text),) = self._written(LanguageModel(model.model), [number])
        return generated, text

    def baseline(
        self, model: Runnable, batch_size: int, progress: bool | None
    ) -> tuple[Self, Evaluation]:
        language, found = LanguageModel(model.model), dict[int, Attempt]()
        bar = progress_bar("Running the clean model", len(self.prompts), enabled=progress)
        with bar as advance:
            for number, attempt in self._generate(language, self._by_length):
                found[number] = attempt
                advance(1)
        task, clean = copy.copy(self), self._judge(found)
        task._clean, task._is_half = clean.attempts, language.is_half
        return task, clean

    def check_baseline(self, clean: float, criterion: Criterion, *, strict: bool) -> None:
        problems = len(self.prompts)
        solved = round(clean * problems)
        said = f"The clean model solves {solved} of {counted(problems, 'problem')}"
        if not solved:
            raise BitflipError(
                f"{said}, so no flip can make it worse. Try the other kind of prompt, more tokens "
                "or more problems, or score it by perplexity."
            )
        if criterion.is_critical((solved - 1) / problems):
            warnings.warn(
                f"{said}, so losing a single one counts as fatal. Use more problems, or a larger "
                "tolerance.",
                BitflipWarning,
                stacklevel=2,
            )

    def evaluate(self, model: Runnable, batch_size: int) -> Evaluation:
        if not self._clean:
            return self.baseline(model, batch_size, False)[1]
        return self._judge(dict(self._attempts(LanguageModel(model.model))))

    def verdict(self, model: Runnable, batch_size: int, criterion: Criterion) -> Evaluation:
        """Alive once enough problems pass. Presumed dead once most of the solved ones are lost."""
        total, found = len(self.prompts), {}
        solved = sum(attempt.passed for attempt in self._clean)
        passed = lost = kept = 0
        for number, attempt in self._attempts(LanguageModel(model.model), soon=True):
            found[number] = attempt
            passed += attempt.passed
            if self._clean[number].passed:
                kept, lost = kept + attempt.passed, lost + (not attempt.passed)
            is_alive = not criterion.is_critical(passed / total)
            is_dead = lost > 2 * kept + 2 and criterion.is_critical((solved - lost) / total)
            if len(found) < total and (is_alive or is_dead):
                share = (passed + (solved - kept - lost) * kept / max(kept + lost, 1)) / total
                score = share if is_alive else min(share, (solved - lost) / total)
                return SomeAttempts(score, is_estimate=True, attempts=found)
        return self._judge(found)

    def completed(self, model: Runnable, batch_size: int, estimate: Evaluation) -> Evaluation:
        assert isinstance(estimate, SomeAttempts)
        rest = set(self._by_length) - set(estimate.attempts)
        found = dict(self._attempts(LanguageModel(model.model), rest))
        return self._judge(found | dict(estimate.attempts))

    def unit_sizes(self) -> NDArray[np.int64] | None:
        """In half precision each problem needs its whole batch, so a sample saves nothing."""
        return None if self._is_half else np.ones(len(self.prompts), np.int64)

    def records_in(self, model: Runnable, batch_size: int, units: Units) -> Records:
        found = dict(self._attempts(LanguageModel(model.model), set(units.tolist())))
        return _records_of([found[number] for number in units.tolist()])

    def explain(self, model: Runnable, batch_size: int, clean: Evaluation) -> pa.Table:
        return self._compare(clean, self.evaluate(model, batch_size))

    def _compare(self, before: Evaluation, after: Evaluation) -> pa.Table:
        assert isinstance(before, Attempts) and isinstance(after, Attempts)  # noqa: PT018
        return pa.Table.from_pylist(
            [
                {"problem": prompt.problem.task_id, "before": old.text, "after": new.text}
                | {"changed": old.text != new.text}
                | {"passed_before": old.passed, "passed_after": new.passed}
                for prompt, old, new in zip(
                    self.prompts, before.attempts, after.attempts, strict=True
                )
            ]
        )

    def example(self, before: Evaluation, after: Evaluation) -> Example | None:
        if before.crashed or after.crashed:
            return None
        for prompt, row in zip(self.prompts, self._compare(before, after).to_pylist(), strict=True):
            if row["passed_before"] and not row["passed_after"]:
                return Example(row["problem"], prompt.code, row["before"], row["after"])
        return None

    def describe(self) -> dict[str, Any]:
        content = [[prompt.problem, prompt.tokens] for prompt in self.prompts]
        return {
            "kind": "humaneval",
            "problems": len(self.prompts),
            "sha256": hashlib.sha256(json.dumps(content).encode()).hexdigest(),
            "prompt": "chat template" if self._chat else "plain completion",
            "max_new_tokens": self._limit,
            "stops": list(stopping.CHAT_STOPS if self._chat else stopping.PLAIN_STOPS),
            "stops_after_looping_tokens": stopping.LOOP_TOKENS,
            "batch_size": self.batch_size,
            "batches": [[self.prompts[n].problem.task_id for n in b] for b in self._batches],
            "sandbox": self._sandbox.describe(),
        }

    def _attempts(
        self, model: LanguageModel, wanted: Container[int] | None = None, *, soon: bool = False
    ) -> Iterator[tuple[int, Attempt]]:
        """Those that were solved come first. Only the changed are generated again.

        That is quickest all together, unless the caller may stop early and so wants them `soon`.
        """
        order = [number for number in self._by_length if wanted is None or number in wanted]
        solved, others = (
            [n for n in order if self._clean[n].passed == own] for own in (True, False)
        )
        changed_in_a_row, done = 0, set[int]()
        for group in [solved, others] if soon else [solved + others]:
            waiting: list[int] = []
            for number in group:
                clean = self._clean[number]
                if number in done:
                    pass
                elif changed_in_a_row < CHANGED_IN_A_ROW and would_repeat(
                    model, self.prompts[number].tokens, clean.generated
                ):
                    changed_in_a_row = 0
                    done.add(number)
                    yield number, clean
                else:
                    changed_in_a_row += 1
                    waiting.append(number)
                is_due = len(waiting) == self.batch_size or changed_in_a_row == CHANGED_IN_A_ROW
                if waiting and (number == group[-1] or (soon and is_due)):
                    new = self._regenerate(model, waiting)
                    yield from ((n, attempt) for n, attempt in new.items() if n not in done)
                    done, waiting = done | new.keys(), []

    def _regenerate(self, model: LanguageModel, numbers: list[int]) -> dict[int, Attempt]:
        if model.is_half:  # Then other neighbours in the batch are enough to change a completion.
            numbers = [n for batch in self._batches if set(batch) & set(numbers) for n in batch]
        return dict(self._generate(model, numbers))

    def _generate(
        self, model: LanguageModel, numbers: Sequence[int]
    ) -> Iterator[tuple[int, Attempt]]:
        for number, generated, text in self._written(model, numbers):
            if (number, text) not in self._verdicts:
                prompt = self.prompts[number]
                passed = self._sandbox.passes(prompt.problem, prompt.code + text)
                self._verdicts[number, text] = passed
            yield number, Attempt(generated, text, self._verdicts[number, text])

    def _written(
        self, model: LanguageModel, numbers: Sequence[int]
    ) -> Iterator[tuple[int, Generated, str]]:
        prompts = [self.prompts[number] for number in numbers]
        ends = {self._end, *model.ends}

        def is_over(row: int, new: list[int]) -> bool:
            is_full = len(prompts[row].tokens) + len(new) >= (model.context or math.inf)
            return is_full or len(new) == self._limit or prompts[row].is_over(new, ends)

        tokens = [prompt.tokens for prompt in prompts]
        for row, generated in generate(model, tokens, is_over, self.batch_size):
            yield numbers[row], generated, prompts[row].completion(generated.tokens, ends)

    def _judge(self, found: dict[int, Attempt]) -> Attempts:
        attempts = [found[number] for number in range(len(self.prompts))]
        records = _records_of(attempts)
        return Attempts(self.metric.score(records), records, attempts=attempts)

    def _in_batches(self, numbers: list[int]) -> list[list[int]]:
        size = self.batch_size
        return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def _records_of(attempts: Sequence[Attempt]) -> Records:
    return {
        "answer": torch.tensor([digest_of(attempt.text) for attempt in attempts]),
        "score": torch.tensor([attempt.passed for attempt in attempts]),
        "finite": torch.tensor([attempt.generated.is_finite for attempt in attempts]),
    }
