"""What hardening needs of each kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from bitflip.backends.weight import Weight
from bitflip.errors import BitflipError
from bitflip.guard.harden.limits import Limit, Profile
from bitflip.tasks.base import Runnable
from bitflip.text import nearest

MARK = "hardened by bitflip"
CEILING, MEAN, SPARE = "_ceiling", "_mean", "_spare"
"""They end the names of the tensors that hardening adds."""
FEW_WORDS, SHARE_FOR_A_LAST_LAYER = 4096, 0.1
NOTABLE_SHARE = 0.05


class Candidate(NamedTuple):
    """A tensor that can be stored three times. If it `is_cheap`, that slows nothing much."""

    words: int
    is_cheap: bool
    is_in_a_last_layer: bool


class Plan(NamedTuple):
    limits: Mapping[str, Limit]
    tripled: Collection[str]
    triples_limits: bool
    unprotected: Sequence[str]
    """Float tensors that neither covers, if they are a notable share of the model."""


class Editor(ABC):
    """Its attributes are complete once the model has run under `observed`."""

    candidates: dict[str, Candidate]
    in_layers: Collection[Hashable]
    """The tensors whose flips a limit can catch."""

    @abstractmethod
    def observed(self, profile: Profile) -> AbstractContextManager[Runnable]:
        """The model, showing the profile each activation that could get a limit."""

    @abstractmethod
    def needless(self, tripled: Collection[str]) -> Collection[str]:
        """The sites behind a last layer that is tripled, where a limit could only do harm."""

    @abstractmethod
    def hardened(self, plan: Plan) -> nn.Module | bytes: ...

    def plan(
        self, limits: Mapping[str, Limit], weights: Sequence[Weight], globs: Sequence[str]
    ) -> Plan:
        """A tiny model cannot spare a channel, and can afford to have everything three times."""
        words = sum(weight.size for weight in weights)
        is_tiny, most = words <= FEW_WORDS, max(FEW_WORDS, SHARE_FOR_A_LAST_LAYER * words)
        tripled = {
            name
            for name, own in self.candidates.items()
            if is_tiny or own.is_cheap or (own.is_in_a_last_layer and own.words <= most)
        }
        for glob in globs:
            if not (found := [n for n in self.candidates if n == glob or fnmatchcase(n, glob)]):
                raise BitflipError(
                    f"No tensor that can be tripled matches {glob!r}. Name some of: "
                    f"{nearest(glob, self.candidates)}."
                )
            tripled.update(found)
        needless = self.needless(tripled)
        kept = {site: limit for site, limit in limits.items() if site not in needless}
        covered = {*tripled, *(self.in_layers if kept else ())}
        floats = (w for w in weights if w.tensor.is_floating_point() and not w.is_qparam)
        bare = [w for w in floats if not w.is_buffer and covered.isdisjoint([w.name, *w.aliases])]
        is_notable = sum(weight.size for weight in bare) > NOTABLE_SHARE * words
        return Plan(kept, tripled, is_tiny, [weight.name for weight in bare if is_notable])
