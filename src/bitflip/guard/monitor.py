"""Watching what a model computes while it serves."""

import math
import numbers
import time
import warnings
from collections import deque
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from bitflip.backends.selection import Globs, glob_list
from bitflip.errors import BitflipError, BitflipWarning, checked_count
from bitflip.guard.collapse import CollapseTest, predictions_in
from bitflip.guard.findings import Alarm, Finding, log
from bitflip.guard.hooks import Hook, Range, activations_in, hooked
from bitflip.guard.profile import OUTPUT, Profile, batches_of
from bitflip.locks import ForkSafeLock
from bitflip.tasks.logits import OutputReader, read_logits
from bitflip.text import counted, listed

CHECKS = ("non-finite", "range", "distribution")
WINDOW = 100
FALSE_ALARMS = 1e-6
FINDINGS_KEPT = 100
SECONDS_BETWEEN_LOG_LINES = 1.0


class Monitor:
    """Profiles a model on clean inputs, and checks each call while it is attached.

    Scans, sweeps and tapes measure the model with its clamps, and set off no alarm.
    Attaching and detaching make all code under `torch.compile` compile again.

    Args:
        model: A module. Calls to `model(...)` are seen, and those to `model.forward` are not.
        clean_inputs: A tensor or array, a dict or tuple of them, or a DataLoader. A loader's
            labels, the last of several items or the key "labels", are left out.
        layers: Globs of the modules whose outputs are checked beside the model's own.
        clamp: Also hold those layers' outputs within their ranges.
        margin: How far each range is widened on either side, as a share of its width.
        window: Predictions in one test of their distribution. None turns that test off.
        false_alarms: The most chance that a window of independent, clean inputs fails the test.
        raise_on: The checks that stop the call with an `Alarm`.
        on_finding: Called with each finding, in the thread that ran the model.
        output: Picks the logits out of what the model returns.
        batch_size: Inputs in one forward pass of the profile.

    Attributes:
        ranges: The lowest and highest value allowed, by layer.
    """

    _logs = True

    def __init__(
        self,
        model: nn.Module,
        clean_inputs: Any,
        *,
        layers: Globs | None = None,
        clamp: bool = False,
        margin: float = 0.25,
        window: int | None = WINDOW,
        false_alarms: float = FALSE_ALARMS,
        raise_on: str | Collection[str] = ("non-finite",),
        on_finding: Callable[[Finding], object] | None = None,
        output: OutputReader | None = None,
        batch_size: int | None = None,
    ) -> None:
        _check_model(model)
        _check_numbers(margin, false_alarms)
        if clamp and layers is None:
            raise BitflipError("clamp=True has no layers to clamp. Add layers=, such as '*'.")
        if on_finding is not None and not callable(on_finding):
            raise BitflipError(f"on_finding is {on_finding!r}. Give a function of one finding.")
        self._raise_on = _checked_checks(raise_on)
        window = None if window is None else checked_count(window, "window")
        if window is None and "distribution" in self._raise_on:
            raise BitflipError(
                "raise_on names 'distribution', which window=None turns off. Leave out one of them."
            )
        batch_size = None if batch_size is None else checked_count(batch_size, "batch_size")

        batches = batches_of(clean_inputs, batch_size)
        profile = Profile(model, glob_list(layers, "layers") or [], output, batches)
        self.ranges = {name: seen.widened(float(margin)) for name, seen in profile.ranges.items()}
        is_needed = "distribution" in self._raise_on
        self._collapse = _collapse_test(profile, window, float(false_alarms), is_needed)
        self._cut = profile.cut
        self._model = model
        self._clamp = clamp
        self._reader = output
        self._on_finding = on_finding
        self._hooks, self._is_attached = ExitStack(), False
        self._lock = ForkSafeLock()
        self._findings: deque[Finding] = deque(maxlen=FINDINGS_KEPT)
        self._counts = dict.fromkeys(("calls", "predictions", *CHECKS), 0)
        self._logged_at: dict[tuple[str, str], float] = {}

    @property
    def findings(self) -> list[Finding]:
        """The latest hundred, oldest first."""
        with self._lock:
            return list(self._findings)

    @property
    def counters(self) -> dict[str, int]:
        """Running totals of calls, predictions, windows, and each check's findings."""
        with self._lock:
            totals = self._counts | {"windows": self._collapse.windows if self._collapse else 0}
        return {name.replace("-", "_"): total for name, total in totals.items()}

    def attach(self) -> Self:
        """Start watching, with an empty window."""
        with self._lock:
            if self._is_attached:
                raise BitflipError("The monitor is attached already. Call detach() first.")
            if self._collapse:
                self._collapse.restart()
            hooks = {
                name: Hook(partial(self._see_layer, name), allowed if self._clamp else None)
                for name, allowed in self.ranges.items()
                if name != OUTPUT
            }
            self._hooks.enter_context(hooked(self._model, hooks | {"": Hook(self._see_output)}))
            self._is_attached = True
        return self

    def detach(self) -> None:
        with self._lock:
            self._hooks.close()
            self._is_attached = False

    def __enter__(self) -> Self:
        return self.attach()

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _see_layer(self, name: str, output: Any) -> None:
        if (values := activations_in(output)) is not None:
            self._report(self._check_values(name, values, is_clamped=self._clamp))

    def _see_output(self, output: Any) -> None:
        logits = read_logits(output, self._reader)
        findings = self._check_values(OUTPUT, logits, is_clamped=False)
        predictions = predictions_in(logits, self._cut) if self._collapse else []
        with self._lock:
            self._counts["calls"] += 1
            self._counts["predictions"] += len(predictions)
            messages = self._collapse.add(predictions) if self._collapse else []
        self._report(findings + [Finding("distribution", OUTPUT, text) for text in messages])

    def _check_values(self, name: str, values: torch.Tensor, *, is_clamped: bool) -> list[Finding]:
        allowed = self.ranges[name]
        if not values.numel() or allowed.holds(seen := Range.of(values)):
            return []
        findings = []
        has_nan = math.isnan(seen.low)
        if has_nan or not (seen.is_finite or is_clamped):  # A clamp removes infinity, but not NaN.
            message = "some values are NaN or infinite. Check the weights and the inputs."
            findings.append(Finding("non-finite", name, message))
        if has_nan:  # It hides the extremes of the other values.
            others = values[~values.isnan()]
            seen = Range.of(others) if others.numel() else allowed
        if not allowed.holds(seen):
            message = (
                f"values run from {seen}, {'and were clamped to' if is_clamped else 'outside'} "
                f"the range of {allowed}. Check the weights, or profile on more inputs."
            )
            findings.append(Finding("range", name, message))
        return findings

    def _report(self, findings: list[Finding]) -> None:
        for finding in findings:
            key, now = (finding.check, finding.name), time.monotonic()
            with self._lock:
                self._findings.append(finding)
                self._counts[finding.check] += 1
                # A damaged model has a finding on every call, which would flood the log.
                if is_due := now - self._logged_at.get(key, -math.inf) >= SECONDS_BETWEEN_LOG_LINES:
                    self._logged_at[key] = now
            if is_due and self._logs:
                log.warning("%s", finding)
            if self._on_finding:
                self._on_finding(finding)
        if any(finding.check in self._raise_on for finding in findings):
            raise Alarm(findings)


class QuietMonitor(Monitor):
    """For a drill, whose alarms are expected, and do not belong in the log."""

    _logs = False


def _collapse_test(
    profile: Profile, window: int | None, rate: float, is_needed: bool
) -> CollapseTest | None:
    if window is None:
        return None
    if not profile.classes:
        problem = (
            "The distribution check cannot run, as the model's output holds no class scores. Give "
            "an output= function that returns them as [inputs, classes], or"
        )
        if is_needed:
            raise BitflipError(f"{problem} take 'distribution' out of raise_on.")
        warnings.warn(f"{problem} window=None to do without it.", BitflipWarning, stacklevel=3)
        return None
    wins = np.bincount(list(profile.wins.elements()), minlength=profile.classes)
    test = CollapseTest(wins, window, rate)
    if test.blind_to:
        warnings.warn(
            f"With {counted(profile.wins.total(), 'clean prediction')} and a window of {window}, "
            f"a collapse onto class {listed(test.blind_to)} cannot be told from chance. Give more "
            "clean inputs or a longer window, or window=None to do without that check.",
            BitflipWarning,
            stacklevel=3,
        )
    return test


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise BitflipError(f"A {type(model).__name__} cannot be monitored. Give a torch.nn.Module.")
    if isinstance(model, torch.jit.ScriptModule):
        raise BitflipError(
            "TorchScript takes no hooks. Wrap the model in torch.nn.Sequential, and call that."
        )


def _check_numbers(margin: object, false_alarms: object) -> None:
    if not (isinstance(margin, numbers.Real) and 0 <= float(margin) < math.inf):
        raise BitflipError(f"margin is {margin!r}. Give a number, 0 or more, such as 0.25.")
    if not (isinstance(false_alarms, numbers.Real) and 0 < float(false_alarms) < 1):
        raise BitflipError(f"false_alarms is {false_alarms!r}. Give a chance, such as 1e-6.")


def _checked_checks(raise_on: object) -> frozenset[str]:
    checks = [raise_on] if isinstance(raise_on, str) else raise_on
    if not isinstance(checks, Collection) or any(check not in CHECKS for check in checks):
        raise BitflipError(f"raise_on is {raise_on!r}. Give a list of some of: {listed(CHECKS)}.")
    return frozenset(checks)
