"""How well a model still does, from its outputs and the clean model's alone. Lower is worse."""

from abc import ABC, abstractmethod

import torch

from bitflip.engine.fast.classes.margins import are_probabilities, as_logits
from bitflip.engine.fast.scores.moves import random_signs

SOFTNESS = 0.5
"""Of the median margin."""
NUDGE = 1e-3


class Objective(ABC):
    @abstractmethod
    def health(self, outputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """From 0 to 1, for each of the outputs for the inputs at `rows`. It has a gradient."""


class KeptAnswers(Objective):
    """A soft count of the answers that are still the clean ones.

    The loss would reward driving a few lost answers ever further, and leave the rest standing.
    """

    def __init__(self, clean: torch.Tensor) -> None:
        self._answers, self._are_probabilities = clean.argmax(1), are_probabilities(clean)
        margins = self._margins(clean, self._answers)
        self._softness = SOFTNESS * float(margins.median()) or 1.0

    def health(self, outputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        answers = self._answers[rows]
        kept = (self._margins(outputs, answers) / self._softness).sigmoid()
        return torch.where(kept.isnan(), (outputs.argmax(1) == answers).float(), kept)

    def _margins(self, outputs: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
        logits, own = as_logits(outputs, self._are_probabilities), answers[:, None]
        return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -torch.inf).amax(1)


class Nearness(Objective):
    """It halves where an output has moved by the clean outputs' spread."""

    def __init__(self, clean: torch.Tensor) -> None:
        self._spread = float(clean.float().std(correction=0)) or 1.0
        # At the very bottom of a distance there is no gradient to follow.
        nudge = NUDGE * self._spread * random_signs(0, clean.shape[1:]).to(clean.device)
        self._clean = clean.float() + nudge

    def health(self, outputs: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        moves = (outputs.float() - self._clean[rows]).reshape(len(rows), -1) / self._spread
        return (1 / (1 + moves.square().mean(1).sqrt())).nan_to_num(0)
