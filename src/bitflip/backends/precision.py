"""Computing in full float32. TF32 drops 13 of its bits, flipped or not, and bfloat16 drops 16.

torch has two sets of switches, and raises where an old one is read that the new ones contradict.
A new one that is "none" follows its backend's, and that one the generic switch.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial

import torch

from bitflip.backends.undo import undoing
from bitflip.locks import ForkSafeLock
from bitflip.torch_internals import HAS_FP32_SWITCHES, fp32_precision, set_fp32_precision

PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
PRODUCTS = (("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn"))
CUDNN = (("cuda", "conv"), ("cuda", "rnn"))

Switch = tuple[str, str]
Later = Callable[[Callable[[], object]], None]

_LOCK = ForkSafeLock()


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """oneDNN is the CPU's, where parts of any study run."""
    return _held(_products, _cudnn) if device.type == "cuda" else _held(_products)


class _Shared:
    """A change to global switches, which lasts until the last of its users is done."""

    def __init__(self, change: Callable[[Later], None]) -> None:
        self._change = change
        self._users: set[object] = set()
        self._undo = ExitStack()

    def join(self, user: object) -> None:
        with _LOCK:
            self._users.add(user)
            if len(self._users) == 1:
                self._change(self._undo.enter_context(undoing()))

    def leave(self, user: object) -> None:
        with _LOCK:
            self._users.discard(user)
            if not self._users:
                self._undo.close()


@contextmanager
def _held(*changes: _Shared) -> Iterator[None]:
    user = object()
    with undoing() as later:
        for change in changes:
            later(partial(change.leave, user))
            change.join(user)
        yield


@_Shared
def _products(later: Later) -> None:
    for switch, value in _own_values(PRODUCTS).items():
        later(partial(set_fp32_precision, *switch, value))
        set_fp32_precision(*switch, "ieee")
    # Only now is the old switch sure to be readable. It overwrites new ones, so it goes back first.
    later(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("highest")


@_Shared
def _cudnn(later: Later) -> None:
    cudnn, was_allowed = torch.backends.cudnn, False
    with suppress(RuntimeError):  # The user has moved on to the new switches.
        was_allowed = cudnn.allow_tf32
    for switch, value in _own_values(CUDNN).items():
        if was_allowed or fp32_precision(*switch) == "tf32":
            # Untouched, it follows the others or else is TF32, and that state cannot be set again.
            with _parents_set_to("ieee"):
                follows = fp32_precision(*switch) != value
            is_inherited = follows and fp32_precision("cuda", "all") != "none"
            later(partial(set_fp32_precision, *switch, "none" if is_inherited else value))
    if was_allowed:
        later(partial(setattr, cudnn, "allow_tf32", True))
        cudnn.allow_tf32 = False
    for switch in CUDNN if HAS_FP32_SWITCHES else ():
        if fp32_precision(*switch) == "tf32":
            set_fp32_precision(*switch, "ieee")


def _own_values(switches: tuple[Switch, ...]) -> dict[Switch, str]:
    """torch reports what a switch inherits as if it were its own."""
    if not HAS_FP32_SWITCHES:
        return {}
    with _parents_set_to("none"):
        return {switch: fp32_precision(*switch) for switch in switches}


@contextmanager
def _parents_set_to(value: str) -> Iterator[None]:
    with undoing() as later:
        for parent in PARENTS:
            later(partial(set_fp32_precision, *parent, fp32_precision(*parent)))
            set_fp32_precision(*parent, "none")
        set_fp32_precision(*PARENTS[0], value)
        yield
