"""What a language model predicts for each token of a text."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn import functional

from bitflip.tasks.base import BatchedTask, Rows
from bitflip.tasks.inputs import Inputs
from bitflip.tasks.language.model import LanguageModel
from bitflip.tasks.metrics import PERPLEXITY, Records

POSITIONS_AT_ONCE = 64
LEAST_LEAD = 1e-30


def predictions(
    language: LanguageModel, batch: torch.Tensor, clean_answers: torch.Tensor | None = None
) -> Iterator[Records]:
    """For all but the first token of each row. With the clean answers, also their `lead`."""
    batch = language.tensor(batch)
    logits, targets = language.logits(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
    for start in range(0, len(targets), POSITIONS_AT_ONCE):
        own = slice(start, start + POSITIONS_AT_ONCE)
        piece = logits[own]
        losses = functional.cross_entropy(piece.float(), targets[own], reduction="none")
        best = piece.max(1)
        finite = best.values.isfinite() & piece.amin(1).isfinite()
        records = {"answer": best.indices, "loss": losses, "finite": finite}
        if clean_answers is not None:
            clean = language.tensor(clean_answers[own, None])
            lead = piece.gather(1, clean)[:, 0] - piece.scatter(1, clean, -torch.inf).amax(1)
            size = torch.where(finite, lead.float().abs().clamp(min=LEAST_LEAD), torch.inf)
            records["lead"] = torch.where(best.indices == clean[:, 0], size, -size)
        yield records


class ByToken(BatchedTask):
    """Perplexity as the fast method sees it: each token is an input with two outputs.

    They are its loss, and the lead of the clean model's answer over the next best. The lead is
    negative where the answer has changed, and infinite where the logits are not finite.
    """

    metric = PERPLEXITY
    runs_in_order = True

    def __init__(self, windows: Sequence[torch.Tensor]) -> None:
        super().__init__(Inputs.of(torch.cat([window[1:] for window in windows])))

    def record(self, outputs: torch.Tensor, rows: Rows) -> Records:
        return {"loss": outputs[:, 0], "answer": outputs[:, 1] > 0}
