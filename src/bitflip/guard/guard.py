"""Finding and undoing flips in a live model."""

import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from torch import nn

from bitflip.backends.selection import Globs, glob_list
from bitflip.backends.weight import Weight
from bitflip.errors import BitflipError, BitflipWarning
from bitflip.faults.flips import Flip
from bitflip.files import explaining_os_errors
from bitflip.guard.backup import Backup
from bitflip.guard.checksums import IF_INTENDED, Checksums
from bitflip.guard.findings import Alarm, Finding, log
from bitflip.guard.memory import form_of, live_weights, tensor_identities
from bitflip.guard.state import read_state, write_state
from bitflip.locks import ForkSafeLock
from bitflip.text import listed, nearest


class Guard:
    """Parity and hashes of a model's parameters and buffers, as they are now.

    Its methods are safe beside inference in other threads.

    Args:
        model: A module whose weights are known to be good.
        ignore: Globs of tensors that are meant to change.
    """

    def __init__(self, model: nn.Module, *, ignore: Globs | None = None) -> None:
        self._start(model)
        weights, unreachable = live_weights(model)
        self._ignore = _checked_globs(ignore or None, "ignore", weights, unreachable)
        if unguarded := [name for name in unreachable if not _matches([name], self._ignore)]:
            warnings.warn(
                f"The guard cannot read {listed(unguarded)}: {unreachable[unguarded[0]]}, or name "
                "it in ignore=.",
                BitflipWarning,
                stacklevel=2,
            )
        self._checksums = {name: Checksums.of(w.tensor) for name, w in self._weights().items()}
        if not self._checksums:
            raise BitflipError("There is no tensor to guard. Give a model that has weights.")

    @classmethod
    def load(cls, model: nn.Module, path: str | os.PathLike[str]) -> Self:
        """The guard that `save` wrote. It also finds the flips that came before this call."""
        guard = cls.__new__(cls)
        guard._start_from(model, Path(path))  # noqa: SLF001
        return guard

    @explaining_os_errors()
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the parity and the hashes, to a new file or over an earlier one.

        Raises:
            Alarm: The model no longer matches them, and nothing was written.
        """
        with self._lock:
            if findings := self.check(deep=True):
                raise Alarm(findings)
            write_state(Path(path), self._checksums, self._ignore)

    @property
    def nbytes(self) -> int:
        """The size of the parity and the hashes."""
        return sum(checksums.parity.nbytes for checksums in self._checksums.values())

    def check(self, *, deep: bool = False) -> list[Finding]:
        """What has changed, and so an empty list when all is well. Nothing is written.

        `deep` also hashes every tensor, which is slower and sees what parity cannot.
        """
        return self._examine(self._suspects(deep), deep=deep, repair=False)[0]

    def repair(self, *, deep: bool = False) -> list[Flip]:
        """Undo flips in place, and return them. Each tensor's hash confirms its repair.

        Raises:
            Alarm: Damage remains. It has those `findings`, whose tensors were left untouched,
                and the flips that were `repaired` in others.
        """
        remaining, repaired = self._examine(self._suspects(deep), deep=deep, repair=True)
        if remaining:
            raise Alarm(remaining, repaired)
        return repaired

    @explaining_os_errors()
    def reload(
        self, source: str | os.PathLike[str], *, seal: str | os.PathLike[str] | None = None
    ) -> list[str]:
        """Copy the damaged tensors from a checkpoint, in place, and return their names.

        A tensor is taken only if it has the guard's own hash.

        Args:
            source: A safetensors file or a state dict, or the folder or index of their shards.
            seal: If given, a file is read only if it is one that this seal vouches for.
        """
        backup = Backup(Path(source), None if seal is None else Path(seal))
        with self._lock:
            weights, reloaded, remaining = self._weights(), [], []
            for finding in self.check(deep=True):
                if finding.check == "guard":
                    continue
                name = finding.name
                copy = None if finding.check == "form" else backup.copy_of(weights[name])
                if copy is not None and self._checksums[name].replace(weights[name], copy):
                    reloaded.append(name)
                    continue
                message = f"{source} has no copy of it with the guarded hash, so it stays"
                if copy is not None and not self._checksums[name].parity.are_digests_intact:
                    message = (
                        f"the guard's hashes of it are damaged too, and cannot vouch for {source}. "
                        "Load it from a file that you trust, and call accept()"
                    )
                remaining.append(Finding(finding.check, name, message))
        if remaining:
            raise Alarm(remaining)
        return reloaded

    def accept(self, tensors: Globs = "*") -> None:
        """Take these tensors as they are now for the right ones."""
        with self._lock:
            self._accept(_checked_globs(tensors, "tensors", self._weights(), self._checksums))

    @contextmanager
    def updating(self, tensors: Globs = "*") -> Iterator[None]:
        """Change these tensors inside the block. Checks wait, and then accept them.

        They are repaired first, so that no old damage is accepted with the change. If the block
        fails, they are not accepted.

        Raises:
            Alarm: Damage remains in one of them, and the block has not run.
        """
        with self._lock:
            globs = _checked_globs(tensors, "tensors", self._weights(), self._checksums)
            self._repair_before_update(globs)
            self._updates.append((threading.get_ident(), globs))
            try:
                yield
            finally:
                self._updates.pop()
            self._accept(globs)

    def _start(self, model: nn.Module) -> None:
        self._model = model
        self._lock = ForkSafeLock()
        self._updates: list[tuple[int, list[str]]] = []  # The thread and globs of each open one.
        self._identities: list[Any] | None = None

    def _start_from(self, model: nn.Module, path: Path) -> None:
        self._start(model)
        self._checksums, self._ignore = read_state(path)
        weights = self._weights()
        for name in self._checksums | weights:
            if change := self._change_of_form(name, weights):
                raise BitflipError(
                    f"{path} was saved for another model: {name} {change}. Load the model just "
                    "as it was then, or save its own guard."
                )

    def _change_of_form(self, name: str, weights: dict[str, Weight]) -> str | None:
        checksums, weight = self._checksums.get(name), weights.get(name)
        describe = checksums.form_of if checksums else form_of
        was, now = checksums and checksums.form, weight and describe(weight.tensor)
        return None if was == now else f"was {was or 'absent'}, and is {now or 'absent'}"

    @property
    def _is_updating_here(self) -> bool:
        """Whether this thread is inside `updating()`."""
        return any(thread == threading.get_ident() for thread, _ in self._updates.copy())

    def _repair_before_update(self, globs: list[str]) -> None:
        # What an enclosing update has changed is no damage.
        here = threading.get_ident()  # After a fork, another thread's stays open for ever.
        changing = [glob for thread, own in self._updates if thread == here for glob in own]
        names = {name: [name] for name in self._checksums}
        names |= {name: _names_of(weight) for name, weight in self._weights().items()}
        chosen = [
            name
            for name, own in names.items()
            if _matches(own, globs) and not _matches(own, changing)
        ]
        remaining, repaired = self._examine(chosen, deep=True, repair=True)
        if repaired:
            log.warning("Repaired %s before an update", listed(map(tuple, repaired)))
        if remaining:
            raise Alarm(remaining, repaired)

    def _accept(self, globs: list[str]) -> None:
        weights = self._weights()
        for name in self._checksums.keys() - weights.keys():
            if _matches([name], globs):
                del self._checksums[name]
        for name, weight in weights.items():
            if _matches(_names_of(weight), globs):
                self._checksums[name] = Checksums.of(weight.tensor)

    def _weights(self) -> dict[str, Weight]:
        identities = tensor_identities(self._model)
        if identities is None or identities != self._identities:
            weights = live_weights(self._model)[0].items()
            self._guarded = {n: w for n, w in weights if not _matches(_names_of(w), self._ignore)}
            self._identities = identities
        return dict(self._guarded)

    def _suspects(self, deep: bool) -> Iterator[str | None]:
        """For each tensor, None if it looks intact and else its name. Unlocks between tensors."""
        with self._lock:
            weights = self._weights()
            names = list(self._checksums | weights)
        for name in names:
            with self._lock:
                checksums, weight = self._checksums.get(name), weights.get(name)
                is_intact = (
                    checksums and weight and checksums.looks_intact(weight.tensor, deep=deep)
                )
            yield None if is_intact else name

    def _examine(
        self, names: Iterable[str | None], *, deep: bool, repair: bool
    ) -> tuple[list[Finding], list[Flip]]:
        """What remains wrong with these tensors, and the flips that were undone."""
        findings, repaired = [], []
        with self._lock:
            suspects = list(filter(None, names))
            weights = self._weights() if suspects else {}
            for name in suspects:
                checksums, weight = self._checksums.get(name), weights.get(name)
                if change := self._change_of_form(name, weights):
                    findings.append(Finding("form", name, f"it {change}. {IF_INTENDED}"))
                elif checksums and weight:
                    if repair and (flips := checksums.undo(weight)) is not None:
                        repaired += flips
                    elif finding := checksums.examine(weight, deep=deep or repair):
                        findings.append(finding)
        return findings, repaired


def _names_of(weight: Weight) -> list[str]:
    return [weight.name, *weight.aliases]


def _matches(names: Iterable[str], globs: Iterable[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for name in names for glob in globs)


def _checked_globs(
    given: Globs | None, option: str, weights: dict[str, Weight], others: Iterable[str]
) -> list[str]:
    globs = glob_list(given, option) or []
    names = [*(name for weight in weights.values() for name in _names_of(weight)), *others]
    for glob in globs:
        if not _matches(names, [glob]):
            raise BitflipError(f"No tensor matches {glob!r}. Name some of: {nearest(glob, names)}.")
    return globs
