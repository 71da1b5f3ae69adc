"""One format of a sweep, and its trials."""

import math
from collections import Counter
from typing import Any

from bitflip.backends.chosen_bits import targets_in
from bitflip.engine.evaluator import Evaluator
from bitflip.engine.fast.sampler import InputSampler, Settled
from bitflip.errors import BitflipError
from bitflip.faults.base import Level, Target
from bitflip.faults.models import draw_trial, fault_model_named, trial_stream
from bitflip.studies.base import Row
from bitflip.studies.summary import Exposure
from bitflip.studies.sweep.request import SweepRequest

INPUTS_KEY = 0x1297
TIMES_AN_INTACT_TRIAL = 1.5


class Arm:
    def __init__(self, format: str | None, evaluator: Evaluator, request: SweepRequest) -> None:
        exposed = evaluator.storage.exposed()
        values: Counter[str] = Counter()
        for tensor in exposed:
            values[tensor.format.name] += tensor.size
        self.format = format or values.most_common(1)[0][0]
        self.evaluator = evaluator
        self.targets = targets_in(evaluator.storage, request.bits, request.shield)
        self.exposure = Exposure.of_targets(evaluator.storage, self.targets)
        self.bits = self.exposure.exposed_bits
        self._request = request
        if (most := max(request.counts or [0])) > self.bits:
            raise BitflipError(
                f"Cannot strike {most:,} bits: {self.format} exposes {self.bits:,}. "
                "Give smaller counts."
            )

    @property
    def sampler(self) -> InputSampler | None:
        sampler = self.evaluator.sampler if self._request.is_fast else None
        return None if isinstance(sampler, str) else sampler

    @property
    def passes_per_trial(self) -> float:
        return min(TIMES_AN_INTACT_TRIAL * self.sampler.share_if_intact, 1) if self.sampler else 1

    def read(self, target: Target, where: Any = slice(None)) -> Any:
        return self.evaluator.storage[target.name].read(where)

    def chance_of_any_flip(self, level: Level) -> float:
        return -math.expm1(-level.rate(self.bits) * self.bits)

    def describe_path(self) -> str:
        evaluator = self.evaluator
        if not self._request.is_fast:
            return evaluator.describe_path()
        if self.sampler:
            return f"random inputs until settled; {evaluator.describe_path(samples=True)}"
        return f"every input, since {evaluator.sampler}; {evaluator.describe_path()}"

    def trial(self, level: Level, trial: int) -> Row:
        request, evaluator = self._request, self.evaluator
        model, baseline = fault_model_named(request.faults), evaluator.baseline
        draw = draw_trial(model, self.targets, level, request.seed, trial, self.read)
        try:
            damage = evaluator.storage.damage_in(draw)
            if request.is_fast:
                stream = trial_stream(level, request.seed, trial, INPUTS_KEY)
                found = evaluator.settle(damage, stream)
            else:
                found = Settled.exactly(evaluator.evaluate(damage), baseline)
        except Exception as error:
            error.add_note(f"This happened in trial {trial} of {level} in {self.format}.")
            raise
        result, (low, high) = found.result, found.interval
        return {
            "format": self.format,
            "rate": level.rate(self.bits),
            "trial": trial,
            "flips": sum(hits.flips for hits in draw.hits.values()),
            "score": result.score,
            "changed": found.changed if result.records else None,
            "nonfinite": result.nonfinite if result.records else None,
            "critical": bool(baseline.criterion.is_critical(result.score)),
            "crashed": result.crashed,
            "evidence": "sampled" if result.is_estimate else "exact",
            "inputs_run": result.inputs,
            "score_low": low if result.is_estimate else None,
            "score_high": high if result.is_estimate else None,
            "unbiased_score": found.unbiased_score,
            "count": getattr(level, "count", None),
            **draw.counts,
        }
