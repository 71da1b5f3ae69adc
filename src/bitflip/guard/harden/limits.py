"""How large each channel gets on clean inputs, and what takes the place of a larger value."""

from collections import defaultdict
from typing import NamedTuple

import torch

MOST_WIDENING = 16.0


class Limit(NamedTuple):
    """For each channel. In an activation, so many `trailing` axes follow the channels."""

    ceiling: torch.Tensor
    mean: torch.Tensor
    trailing: int


class _Seen:
    def __init__(self) -> None:
        self.peaks: dict[int, torch.Tensor] = {}
        self.sum, self.count = torch.zeros(()), 0
        self.forms: set[tuple[int, int, torch.dtype]] = set()


class Profile:
    """The inputs come in two parts. How much one surprises the other says how far to widen."""

    def __init__(self) -> None:
        self.part = 0
        self._seen: dict[str, _Seen] = defaultdict(_Seen)

    def see(self, site: str, value: torch.Tensor, axis: int) -> None:
        if not (value.is_floating_point() and value.numel() and value.ndim > axis):
            return
        seen = self._seen[site]
        seen.forms.add((value.shape[axis], value.ndim - 1 - axis % value.ndim, value.dtype))
        if len(seen.forms) == 1:
            rows = value.detach().movedim(axis, -1).reshape(-1, value.shape[axis]).float()
            peak = rows.abs().amax(0).cpu()
            seen.peaks[self.part] = torch.maximum(peak, seen.peaks.get(self.part, peak))
            seen.sum, seen.count = seen.sum + rows.sum(0).cpu().double(), seen.count + len(rows)

    def limits(self, headroom: float) -> dict[str, Limit]:
        """A site gets none if its channels vary in number, or are not finite when clean."""
        limits = {}
        for site, seen in self._seen.items():
            (_, trailing, dtype), *others = seen.forms
            peaks = torch.stack(list(seen.peaks.values()))
            if others or not peaks.isfinite().all() or not peaks.any():
                continue
            # A channel that was quiet here may be as loud as a typical one on other inputs.
            peaks = peaks.clamp(min=float(peaks[peaks > 0].median()))
            # No channel goes beyond what the same reckoning gives for all of them together.
            ceiling = headroom * _widened(peaks).minimum(_widened(peaks.amax(1, keepdim=True)))
            ceiling = ceiling.clamp(max=torch.finfo(dtype).max)
            limits[site] = Limit(ceiling.to(dtype), (seen.sum / seen.count).to(dtype), trailing)
        return limits


def _widened(peaks: torch.Tensor) -> torch.Tensor:
    """From `[parts, channels]`, by the most that a channel's peak differs between the parts."""
    return peaks.amax(0) * (peaks.amax(0) / peaks.amin(0)).max().clamp(max=MOST_WIDENING)
