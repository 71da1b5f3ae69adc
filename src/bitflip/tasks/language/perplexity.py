"""How well a language model predicts a text."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bitflip.errors import BitflipError, checked_count
from bitflip.tasks.base import Evaluation, Runnable, Units, joined
from bitflip.tasks.criterion import Criterion
from bitflip.tasks.inputs import Inputs
from bitflip.tasks.language.base import LanguageTask
from bitflip.tasks.language.model import LanguageModel, tokenizer_from
from bitflip.tasks.language.predictions import predictions
from bitflip.tasks.metrics import PERPLEXITY, Records

CHARACTERS_PER_TOKEN_AT_MOST = 64


class Perplexity(LanguageTask):
    """e to the mean loss of predicting each token from those before it. Lower is better.

    The text is cut into windows that do not overlap, and each one's first token is not scored.
    If the tokenizer starts a text with a special token, every window starts with it.

    Args:
        tokenizer: A Hugging Face tokenizer, or the name or folder of its model.
        text: What to predict.
        tokens: Use only this many from the start. By default, all.
        window: Tokens in one context.
        batch_size: Windows in one forward pass.
    """

    metric = PERPLEXITY

    def __init__(
        self,
        tokenizer: Any,
        text: str,
        *,
        tokens: int | None = None,
        window: int = 512,
        batch_size: int = 1,
    ) -> None:
        super().__init__(batch_size)
        if not isinstance(text, str):
            raise BitflipError(f"The text is a {type(text).__name__}. Give one string.")
        if tokens is not None:
            text = text[: CHARACTERS_PER_TOKEN_AT_MOST * checked_count(tokens, "tokens", 2)]
        tokenizer = tokenizer_from(tokenizer)
        self._tokens = _encoded(tokenizer, text)[:tokens]
        self._window = checked_count(window, "window", 2)
        if len(self._tokens) < 2:
            raise BitflipError("The text has under two tokens. Give a longer one.")
        if torch.equal(start := self._tokens[:1], _encoded(tokenizer, "")[:1]):
            pieces = self._tokens[1:].split(self._window - 1)
            self._tokens = torch.cat([part for piece in pieces for part in (start, piece)])
        self._scored = len(self._tokens) - math.ceil(len(self._tokens) / self._window)

    @property
    def size(self) -> int:
        return len(self._tokens)

    @property
    def windows(self) -> list[torch.Tensor]:
        return [window for batch in self._batches() for window in batch]

    def evaluate(self, model: Runnable, batch_size: int) -> Evaluation:
        return self._evaluate(model, math.inf)

    def verdict(self, model: Runnable, batch_size: int, criterion: Criterion) -> Evaluation:
        """No loss is negative, so a sum that is over the limit stays there."""
        return self._evaluate(model, self._scored * math.log(criterion.threshold) * (1 + 1e-9))

    def unit_sizes(self) -> NDArray[np.int64]:
        return np.array([batch[:, 1:].numel() for batch in self._batches()])

    def records_in(self, model: Runnable, batch_size: int, units: Units) -> Records:
        language, batches = LanguageModel(model.model), self._batches()
        return joined(part for unit in units for part in predictions(language, batches[unit]))

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "perplexity",
            "tokens": len(self._tokens),
            "window": self._window,
            "batch_size": self.batch_size,
            "sha256": Inputs.of(self._tokens).fingerprint(),
        }

    def _evaluate(self, model: Runnable, most_loss: float) -> Evaluation:
        language, loss = LanguageModel(model.model), 0.0
        parts: list[Records] = []
        for batch in self._batches():
            if not loss <= most_loss and math.isfinite(most_loss):
                return Evaluation(self.metric.score(joined(parts)), is_estimate=True)
            parts.append(joined(predictions(language, batch)))
            loss += float(parts[-1]["loss"].double().sum())
        records = joined(parts)
        return Evaluation(self.metric.score(records), records)

    def _batches(self) -> list[torch.Tensor]:
        full, batches = len(self._tokens) // self._window * self._window, []
        if full:
            batches += self._tokens[:full].view(-1, self._window).split(self.batch_size)
        if len(self._tokens) - full > 1:
            batches.append(self._tokens[None, full:])
        return batches


def _encoded(tokenizer: Any, text: str) -> torch.Tensor:
    encoded = tokenizer.encode(text)
    return torch.tensor(list(getattr(encoded, "ids", encoded)), dtype=torch.int64)
