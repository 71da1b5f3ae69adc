"""Metrics: a score from the records of some inputs, and what is known about that score."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Records = Mapping[str, torch.Tensor]
"""Named columns on the CPU, with a row for each input. `answer` and `finite` are always there."""


def _mean_score(records: Records) -> float:
    return float(records["score"].double().sum()) / len(records["score"])


@dataclass(frozen=True)
class Metric:
    """By default, the mean of the records' `score`.

    Attributes:
        chance: What answers that have nothing to do with the inputs would score, if that is known.
        counts_right_answers: Whether the score is the plain share of records whose `answer`, the
            top class, is their `label`. The fast paths for classifiers build on that.
        terms: A number for each record, if the score is `from_mean` of their mean.
        leverage: The most that one record can move the score, times the number of records. By
            default, the width of the `range`.
        is_unbiased_on_a_sample: Whether a random sample of the records scores as all of them do,
            on average. A plain mean of terms need not say so.
        scores_at_once: A quicker way to `score_each`.
    """

    name: str
    score: Callable[[Records], float] = _mean_score
    higher_is_better: bool = True
    range: tuple[float, float] = (-math.inf, math.inf)
    chance: Callable[[Records], float] | None = None
    is_percentage: bool = False
    counts_right_answers: bool = False
    terms: Callable[[Records], torch.Tensor] | None = None
    from_mean: Callable[[Any], Any] = np.asarray
    leverage: Callable[[Records], float] | None = None
    is_unbiased_on_a_sample: bool = False
    scores_at_once: Callable[[Records], torch.Tensor] | None = None

    @property
    def is_linear(self) -> bool:
        is_a_mean = self.score is _mean_score or self.terms is not None
        return self.is_unbiased_on_a_sample or (is_a_mean and self.from_mean is np.asarray)

    def score_each(self, records: Records) -> NDArray[np.float64]:
        """Of several faults, from their records of the same inputs, `[faults, inputs, ...]`."""
        if self.scores_at_once:
            return self.scores_at_once(records).numpy()
        rows = zip(*(column.unbind() for column in records.values()), strict=True)
        return np.array([self.score(dict(zip(records, row, strict=True))) for row in rows])

    def terms_in(self, records: Records) -> NDArray[np.float64] | None:
        if self.score is _mean_score:
            return records["score"].double().numpy()
        return self.terms(records).double().numpy() if self.terms else None

    def leverage_in(self, records: Records) -> float:
        """Where there is no limit, a record is taken to move by as much as it usually holds."""
        if self.leverage:
            return self.leverage(records)
        if math.isfinite(width := self.range[1] - self.range[0]):
            return width
        terms = self.terms_in(records)
        return abs(self.score(records)) if terms is None else float(np.sqrt(np.mean(terms**2)))


def recalls(records: Records) -> tuple[torch.Tensor, torch.Tensor]:
    """The classes that have inputs, and the share of each one's that are answered right."""
    labels = records["label"]
    sizes = torch.bincount(labels)
    right = torch.bincount(labels[records["answer"] == labels], minlength=len(sizes))
    present = sizes.nonzero()[:, 0]
    return present, right[present].double() / sizes[present]


def _accuracy(records: Records) -> float:
    return int((records["answer"] == records["label"]).sum()) / len(records["label"])


def _are_right(records: Records) -> torch.Tensor:
    return records["answer"] == records["label"]


def _class_weights(records: Records) -> torch.Tensor:
    """For each record: its weight in a mean in which all classes count equally."""
    _, own, sizes = records["label"].unique(return_inverse=True, return_counts=True)
    return torch.as_tensor(len(own) / len(sizes) / sizes.double()[own])


def _weighted_right(records: Records) -> torch.Tensor:
    return _are_right(records) * _class_weights(records)


def _heaviest(records: Records) -> float:
    return float(_class_weights(records).max())


def _one_of_the_rarest(records: Records) -> float:
    return _heaviest(records) * len(records["label"].unique())


def _mean_recall(records: Records) -> float:
    return float(recalls(records)[1].mean())


def _least_recall(records: Records) -> float:
    return float(recalls(records)[1].min())


def _guessing_in_proportion(records: Records) -> float:
    labels = records["label"].numpy()
    return float(np.square(np.bincount(labels) / len(labels)).sum())


def _guessing_evenly(records: Records) -> float:
    return 1 / len(records["label"].unique())


def _areas_under_curves(records: Records) -> torch.Tensor:
    """The chance that an anomaly has the larger `error`, with ties counting half."""
    errors, labels = records["error"], records["label"][0]
    normal, anomalous = errors[:, labels == 0].sort().values, errors[:, labels == 1]
    below = sum(torch.searchsorted(normal, anomalous, side=side) for side in ("left", "right"))
    return torch.as_tensor(below).sum(1).double() / (2 * normal.shape[1] * anomalous.shape[1])


def _area_under_curve(records: Records) -> float:
    return float(_areas_under_curves({name: records[name][None] for name in ("error", "label")}))


def _perplexity(records: Records) -> float:
    return float((records["loss"].double().sum() / len(records["loss"])).exp())


def _losses(records: Records) -> torch.Tensor:
    return records["loss"]


_share = partial(Metric, range=(0, 1), chance=_guessing_evenly, is_percentage=True)

ACCURACY = _share("accuracy", _accuracy, chance=_guessing_in_proportion, terms=_are_right)
BALANCED_ACCURACY = _share(
    "balanced accuracy", _mean_recall, terms=_weighted_right, leverage=_heaviest
)
WORST_CLASS_RECALL = _share("worst-class recall", _least_recall, leverage=_one_of_the_rarest)
AUC = _share(
    "AUC",
    _area_under_curve,
    is_percentage=False,
    leverage=_one_of_the_rarest,
    is_unbiased_on_a_sample=True,
    scores_at_once=_areas_under_curves,
)
PASS_AT_1 = _share("pass@1", chance=None)
PERPLEXITY = Metric(
    "perplexity",
    _perplexity,
    higher_is_better=False,
    range=(1, math.inf),
    terms=_losses,
    from_mean=np.exp,
)
