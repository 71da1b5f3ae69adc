"""Checking and repairing in the background."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from bitflip.engine.watchers import Patrol
from bitflip.errors import BitflipError, checked_count
from bitflip.faults.flips import Flip
from bitflip.guard.findings import Finding, log
from bitflip.guard.guard import Guard

SECONDS_BETWEEN_RESTS = 0.002
SECONDS_BETWEEN_RETRIES = 0.05
LONGEST_REST_SECONDS = 10.0
COUNTERS = ("passes", "findings", "repaired_flips", "damaged_tensors", "errors", "busy_seconds")


class _Stopped(Exception):
    """Ends the thread, from wherever it is in a pass."""


class Scrubber:
    """A thread that walks a guard's tensors for ever, inside a `with` block or from `start`.

    It waits while a scan, sweep, tape or drill flips those tensors, but not for `bf.inject`.
    No thread lives through a fork: call `start` again in each worker.

    Args:
        guard: Change its model's weights only inside `guard.updating()`, or they may be undone.
        budget: The share of the time that the thread works. It never rests for over ten seconds.
        repair: Whether to undo flips, or only to report them.
        deep_every: Every so many passes also hash the tensors.
        on_finding: Called in the thread with each new finding, before any repair.
        on_repair: Called in the thread with the flips that were undone.
    """

    def __init__(
        self,
        guard: Guard,
        *,
        budget: float = 0.01,
        repair: bool = True,
        deep_every: int = 100,
        on_finding: Callable[[Finding], object] | None = None,
        on_repair: Callable[[list[Flip]], object] | None = None,
    ) -> None:
        if not isinstance(guard, Guard):
            raise BitflipError(f"A {type(guard).__name__} is no guard. Give bf.Guard(model).")
        if not isinstance(budget, int | float) or not 0 < budget <= 1:
            raise BitflipError(f"budget is {budget!r}. Give a share of the time, such as 0.01.")
        self._guard = guard
        self._budget = budget
        self._repair = repair
        self._deep_every = checked_count(deep_every, "deep_every")
        self._on_finding = on_finding
        self._on_repair = on_repair
        self._counters: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self._known: dict[str, Finding] = {}
        self._patrol = Patrol(guard._model)
        self._stop_asked = self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._turn_start = 0.0

    @property
    def counters(self) -> dict[str, float]:
        """Running totals, except `damaged_tensors`, which counts those that are damaged now."""
        return self._counters | {"damaged_tensors": len(self._known)}

    def start(self) -> None:
        if self._thread is None or self._stop_asked.is_set() or not self._thread.is_alive():
            self._stop_asked = threading.Event()
            arguments = self._thread, self._stop_asked
            self._thread = threading.Thread(
                target=self._run, args=arguments, name="bitflip-scrubber", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        """Inside `guard.updating()`, the thread reads no more, and ends after that block."""
        self._stop_asked.set()
        is_waiting_for_us = (
            self._thread is threading.current_thread() or self._guard._is_updating_here
        )
        if self._thread and not is_waiting_for_us:
            self._thread.join()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _run(self, previous: threading.Thread | None, stopping: threading.Event) -> None:
        if previous:  # It may have been stopped without waiting for its end.
            previous.join()
        self._stopping, self._turn_start = stopping, time.thread_time()
        with self._patrol:
            while True:
                try:
                    self._scrub(deep=(self._counters["passes"] + 1) % self._deep_every == 0)
                except _Stopped:
                    return
                except Exception:
                    self._counters["errors"] += 1
                    log.exception("The scrubber could not finish a pass.")
                    stopping.wait(1)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Wait until the weights are neither being updated nor studied, and keep them so."""
        while True:
            # In this order, so that a study inside `updating()` never waits for this thread.
            with self._guard._lock, self._patrol.turn() as is_free:
                if self._stopping.is_set():
                    raise _Stopped
                if is_free:
                    yield
                    return
            self._stopping.wait(SECONDS_BETWEEN_RETRIES)

    def _scrub(self, deep: bool) -> None:
        suspects, still_damaged = self._guard._suspects(deep), set()
        while True:
            with self._turn():
                try:
                    suspect = next(suspects)
                except StopIteration:
                    break
            if suspect and self._check_and_repair(suspect, deep):
                still_damaged.add(suspect)
            self._rest()
        for name, finding in list(self._known.items()):
            if name not in still_damaged and (deep or finding.check != "hash"):
                del self._known[name]
        self._counters["passes"] += 1

    def _check_and_repair(self, name: str, deep: bool) -> bool:
        """Whether the tensor stays damaged. The same damage is reported only once."""
        with self._turn():
            findings, _ = self._guard._examine([name], deep=deep, repair=False)
        for finding in findings:
            if self._known.get(name) == finding:
                return True
            self._known[name] = finding
            self._counters["findings"] += 1
            log.warning("%s", finding)
            self._call(self._on_finding, finding)
        if not (findings and self._repair):
            return bool(findings)
        try:
            with self._turn():
                remaining, flips = self._guard._examine([name], deep=deep, repair=True)
        except _Stopped:
            del self._known[name]  # Otherwise a restart would think that its repair had failed.
            raise
        if remaining:
            log.error("Not repaired. %s", remaining[0])
            return True
        del self._known[name]
        if flips:
            self._counters["repaired_flips"] += len(flips)
            log.warning("Repaired %s", findings[0])
            self._call(self._on_repair, flips)
        return False

    def _call(self, callback: Callable[[Any], object] | None, argument: object) -> None:
        """Its time is the user's, and earns the thread no rest."""
        start = time.thread_time()
        try:
            if callback:
                callback(argument)
        except Exception:
            self._counters["errors"] += 1
            log.exception("A scrubber's callback failed.")
        self._turn_start += time.thread_time() - start

    def _rest(self) -> None:
        """Sleep for long enough that the work since the last rest stays within the budget."""
        if (busy := time.thread_time() - self._turn_start) >= SECONDS_BETWEEN_RESTS:
            self._counters["busy_seconds"] += busy
            self._turn_start += busy
            self._stopping.wait(min(busy * (1 / self._budget - 1), LONGEST_REST_SECONDS))
