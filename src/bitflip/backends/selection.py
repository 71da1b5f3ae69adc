"""Choosing tensors by glob or by role."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

from bitflip.backends.base import Backend
from bitflip.backends.roles import ROLES, Role
from bitflip.errors import BitflipError
from bitflip.formats.base import QPARAM_NAMES
from bitflip.spelling import option, option_name
from bitflip.text import listed, nearest

Globs = str | Sequence[str]
BY_ROLE = "role:"


class Selectable(Protocol):
    @property
    def is_qparam(self) -> bool: ...


T = TypeVar("T", bound=Selectable)


def glob_list(globs: Globs | None, name: str) -> list[str] | None:
    if globs is None:
        return None
    is_many = isinstance(globs, Iterable) and not isinstance(globs, str)
    patterns: list[object] = list(globs) if is_many else [globs]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise BitflipError(
            f"{option_name(name)} is {globs!r}, which names no tensor. Give a glob, such as 'fc.*'."
        )
    return list(map(str, patterns))


def without_qparam(name: str) -> str:
    owner, colon, last = name.rpartition(":")
    return owner if colon and last in QPARAM_NAMES else name


def select(
    glob: str, things: Mapping[str, T], backend: Backend, role_of: Callable[[T], Role]
) -> list[T]:
    """Scales and zero points are chosen only by their role, or by a glob that matches no other."""
    if glob.startswith(BY_ROLE) and glob not in things:
        return _with_role(glob.removeprefix(BY_ROLE), things.values(), backend, role_of)
    refuse_unreachable(_matches(glob, backend.unreachable), backend.unreachable)
    if found := [things[name] for name in _matches(glob, things)]:
        return [thing for thing in found if not thing.is_qparam] or found
    refuse_left_out(_matches(glob, [tensor.name for tensor in backend.left_out]), backend)
    raise BitflipError(
        f"No tensor matches {glob!r}. Give a name or a glob for some of: {nearest(glob, things)}."
    )


def refuse_unreachable(names: Iterable[str], unreachable: Mapping[str, str]) -> None:
    for name in names:
        if name in unreachable:
            raise BitflipError(
                f"Cannot flip the bits of {name}: {unreachable[name]}, "
                f"or leave it out with {option('tensors')}."
            )


def refuse_left_out(names: Collection[str], backend: Backend) -> None:
    for tensor in backend.left_out:
        if tensor.name in names:
            raise BitflipError(f"Cannot flip the bits of {tensor.name}: {tensor.reason.text}.")


def _with_role(
    role: str, things: Collection[T], backend: Backend, role_of: Callable[[T], Role]
) -> list[T]:
    if role not in ROLES:
        raise BitflipError(f"There is no role {role!r}. Choose one of: {', '.join(ROLES)}.")
    left_out = [tensor.name for tensor in backend.left_out if tensor.role == role]
    refuse_unreachable(left_out, backend.unreachable)
    if found := [thing for thing in things if role_of(thing) == role]:
        return found
    refuse_left_out(left_out, backend)
    present = listed(sorted(set(map(role_of, things))), len(ROLES))
    raise BitflipError(f"No tensor has the role {role!r}. Those of this model have: {present}.")


def _matches(glob: str, names: Collection[str]) -> list[str]:
    """A name matches itself, whatever characters it has."""
    return [glob] if glob in names else [name for name in names if fnmatchcase(name, glob)]
