"""What the tasks for language models share."""

import hashlib
from typing import Any

import torch

from bitflip.errors import checked_count
from bitflip.tasks.base import Task


class LanguageTask(Task):
    """Its batches are its own, because other ones round differently and move the baseline."""

    fixes_batch_size = prefers_float32 = True

    def __init__(self, batch_size: int) -> None:
        self.batch_size = checked_count(batch_size, "batch_size")

    def default_batch_size(self) -> int:
        return self.batch_size

    def misfit(self, error: str) -> str:
        return (
            f"The model cannot run on these tokens ({error}). Give a causal language model, its "
            "own tokenizer, and a window or token limit that fits its context."
        )

    def __call__(self, model: torch.nn.Module) -> float:
        """The score of a model in evaluation mode, as it is at this moment."""
        with torch.no_grad():
            return self.evaluate(_Bare(model), self.batch_size).score


def digest_of(answer: str) -> int:
    """A number that stands for a text in the records."""
    return int.from_bytes(hashlib.sha256(answer.encode()).digest()[:7])


class _Bare:
    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)
