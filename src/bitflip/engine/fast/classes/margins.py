"""How firmly the clean model holds each of its answers."""

from collections import deque

import numpy as np
import torch
from scipy.special import ndtr

from bitflip.backends.stored import Values
from bitflip.engine.fast.gauge import FIRST_ROUND, golden_order
from bitflip.faults.flips import Index
from bitflip.tasks.criterion import Criterion

# With this many inputs over the tolerance, a flip that hits that share goes unseen once in 600.
CALIBRATION_TIMES_TOLERANCE = 6.4
LOOK_AHEAD = 12


def are_probabilities(outputs: torch.Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.float().sum(1) - 1).abs() < 0.05).all())


def as_logits(outputs: torch.Tensor, are_probabilities: bool) -> torch.Tensor:
    """A softmax hides how far confident logits move. Their logarithm shows it again."""
    return outputs.float().clamp(min=1e-30).log() if are_probabilities else outputs.float()


class Margins:
    """A margin is the lead of an input's largest logit over its second.

    Attributes:
        allowed: How many correct answers can be lost before a flip is critical.
        safe: If no logit moves by this much against another, at most `allowed` can be lost.
        order: All inputs, so that every prefix is a fair sample of margins and classes.
        chance: The accuracy of answers that have nothing to do with the input.
        calibration: The first correctly classified inputs in that order, which size up each flip.
    """

    def __init__(
        self, outputs: torch.Tensor, labels: torch.Tensor, criterion: Criterion, chance: float
    ) -> None:
        outputs = outputs.cpu()
        self._are_probabilities = are_probabilities(outputs)
        self.logits = self.as_logits(outputs)
        self.labels = labels.numpy()
        self.answers = outputs.argmax(1).numpy()
        self.is_right = self.answers == self.labels
        others = self.logits.scatter(1, outputs.argmax(1, keepdim=True), -torch.inf).max(1)
        self.runner_up = others.indices.numpy()
        self.margin = (self.logits.amax(1) - others.values).double().numpy()

        self.right = int(self.is_right.sum())
        scores = np.arange(self.right + 1) / len(labels)
        self.allowed = int((~criterion.is_critical(scores)).sum()) - 1
        self._sorted = np.sort(self.margin[self.is_right])
        self.safe = float(self._sorted[min(self.allowed, self.right - 1)])

        self.chance = chance
        self.order = self._fair_order()
        size = round(CALIBRATION_TIMES_TOLERANCE * self.right / (self.allowed + 1))
        self.calibration = self.order[self.is_right[self.order]][: max(size, 8 * FIRST_ROUND)]

    def as_logits(self, outputs: torch.Tensor) -> torch.Tensor:
        return as_logits(outputs, self._are_probabilities)

    def drops(self, inputs: Index, logits: torch.Tensor) -> Values:
        """How far the clean answer's lead has fallen, from logits `[flips, inputs, classes]`."""
        answer = torch.from_numpy(self.answers[inputs]).expand(logits.shape[:2])[..., None]
        margin = logits.gather(2, answer)[..., 0] - logits.scatter(2, answer, -torch.inf).amax(2)
        return np.asarray(self.margin[inputs] - margin.nan_to_num(-torch.inf).numpy())

    def share_below(self, drops: Values) -> Values:
        """The share of the correct answers whose margin each drop would use up."""
        return np.searchsorted(self._sorted, drops) / self.right

    def expected(self, moves: Values) -> tuple[Values, Values]:
        """How many answers are lost, net, and changed if margins move at random by so much."""
        grid = self.safe * np.geomspace(1e-4, 4, 80)
        turned = ndtr(-self.margin / np.maximum(grid[:, None], 1e-300))
        recovered = self.runner_up == self.labels
        lost = turned[:, self.is_right].sum(1) - turned[:, recovered].sum(1)
        return (
            np.minimum(np.interp(moves, grid, lost, left=0).round(), self.allowed),
            np.interp(moves, grid, turned.sum(1), left=0).round(),
        )

    def _fair_order(self) -> Index:
        groups = [self._spread(np.flatnonzero(self.is_right == side)) for side in (True, False)]
        turn = np.concatenate([(np.arange(len(g)) + 0.5) / max(1, len(g)) for g in groups])
        turn[: min(FIRST_ROUND, self.right)] = 0  # Only a correct answer can show damage.
        return np.concatenate(groups)[np.argsort(turn, kind="stable")]

    def _spread(self, inputs: Index) -> Index:
        """Margins by the golden-ratio sequence, and among the next few, the rarest class first."""
        by_margin = inputs[np.argsort(self.margin[inputs], kind="stable")]
        waiting = deque(by_margin[golden_order(len(inputs))].tolist())
        totals = np.bincount(self.labels[inputs]).tolist()
        labels, taken = self.labels.tolist(), [0] * len(totals)
        order: list[int] = []
        while waiting:
            ahead = [waiting[n] for n in range(min(LOOK_AHEAD, len(waiting)))]
            # Each class comes up in proportion to its size.
            chosen = min(
                ahead,
                key=lambda i: taken[labels[i]] * len(inputs) // totals[labels[i]] > len(order),
            )
            waiting.remove(chosen)
            taken[labels[chosen]] += 1
            order.append(chosen)
        return np.array(order, np.int64)
