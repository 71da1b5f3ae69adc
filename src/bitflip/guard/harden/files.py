"""What the editors of ONNX and TFLite files share: the file's own runtime gives the profile."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bitflip.backends.deployed import DeployedBackend
from bitflip.backends.parts import Parts
from bitflip.guard.harden.editor import Editor
from bitflip.guard.harden.limits import Profile
from bitflip.guard.harden.sites import Layers, Site
from bitflip.tasks.base import Runnable


class FileEditor(Editor):
    def __init__(self, file: DeployedBackend) -> None:
        self._file, self._wiring = file, file.wiring()
        self._layers = Layers(*self._wiring, channels_last=file.has_channels_last)
        self.in_layers = self._layers.weights
        self._sites = {str(name): site for name, site in self._layers.sites().items()}

    @contextmanager
    def observed(self, profile: Profile) -> Iterator[Runnable]:
        yield _Observed(self._file, self._sites, profile)

    def needless(self, tripled: Collection[str]) -> set[str]:
        return self._layers.needless(tripled)


class _Observed:
    def __init__(self, file: DeployedBackend, sites: dict[str, Site], profile: Profile) -> None:
        self.model, self._file, self._sites, self._profile = self, file, sites, profile
        self._parts: Parts | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        arrays = self._file.accepted(args, kwargs)
        parts = self._parts = self._parts or Parts(self._file, arrays)
        # Integers cannot run wild, and neither can the floats that only spell out their kernels.
        floats = {
            n for n, a in parts.activations.items() if a.is_stored and a.dtype == torch.float32
        }
        names = [name for name in self._sites if name in floats]
        values = parts.values(arrays, [*names, *parts.wiring.outputs])
        for name in names:
            self._profile.see(name, torch.tensor(values[name]), self._sites[name].axis)
        return self._file.released([values[name] for name in parts.wiring.outputs])

    __call__ = run
