"""Strikes on a captured graph, which start from its cached activations."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import fx

from bitflip.backends.activations import Activation, watched
from bitflip.engine.graph.captured import FULL_PRECISION, Captured
from bitflip.engine.graph.graph import Graph, shape_of
from bitflip.engine.graph.patches import Edits, Patch
from bitflip.engine.graph.plan import Plan, pick_rows
from bitflip.engine.graph.replays import Patched
from bitflip.engine.graph.slices import Pairs
from bitflip.engine.graph.taps import tap
from bitflip.engine.outcomes import NoShortcut
from bitflip.engine.transient.batched import words_at
from bitflip.engine.transient.hooks import HookStriker
from bitflip.engine.transient.striker import Strikes, invert_rows
from bitflip.faults.flips import Index
from bitflip.formats.layout import Words
from bitflip.formats.plain import from_words

OUTPUTS_AT_ONCE = 2**22


class GraphStriker(HookStriker):
    """Whatever the graph cannot do is left to the hooks."""

    def expose(self, activations: Sequence[Activation]) -> None:
        super().expose(activations)
        self._nodes: dict[str, fx.Node] = {}
        self._runners: dict[str, Patched] = {}
        names = {own.name for own in activations if self._axes[own.name] is not None}
        tapped = partial(watched, self._module, lambda n, v: tap(v, n) if n in names else None)
        try:
            self._captured = Captured(self._baseline, self._task, self._outputs, None, tapped)
        except NoShortcut as reason:
            self.description += f": {reason}"
            return
        graph = self._captured.graph
        self._nodes = {name: n for name, n in graph.taps.items() if graph.is_cacheable(n)}
        self._faults_at_once = max(
            self._faults_at_once, OUTPUTS_AT_ONCE // self._outputs[0].numel()
        )
        self.description = "only what follows each fault, from cached activations"

    def outputs(self, activation: Activation, strikes: Strikes) -> torch.Tensor:
        if (node := self._nodes.get(activation.name)) is None:
            return super().outputs(activation, strikes)
        can_patch = activation.dtype in FULL_PRECISION and activation.name in self._finite
        if can_patch and len(shape_of(node)) > 1 and not strikes.pattern.any():
            return self._patched(activation, node, strikes)
        return self._replayed(activation, node, strikes)

    def _words_in_rows(self, activation: Activation, rows: Index, index: Index) -> Words:
        if (node := self._nodes.get(activation.name)) is None:
            return super()._words_in_rows(activation, rows, index)
        cache, words = self._captured.activations, np.empty(len(rows), activation.layout.word_type)
        for block, positions, places in cache.by_block(rows):
            values = cache.get([node], block)[node].movedim(cache.graph.axis[node], 0)
            words[positions] = words_at(values, places, index[positions])
        return words

    def _patched(self, activation: Activation, node: fx.Node, strikes: Strikes) -> torch.Tensor:
        captured = self._captured
        if activation.name not in self._runners:
            patch = OneValue(captured.graph, node)
            self._runners[activation.name] = Patched(
                captured.activations, patch, captured.clean, captured.fatal, captured.blocks
            )
        words = self._words_in_rows(activation, strikes.input, strikes.index)
        old, new = (
            from_words(own, activation.dtype).to(captured.clean.device)
            for own in (words, words ^ activation.layout.masks(strikes.bit))
        )
        edits = Edits(torch.tensor(strikes.index, device=new.device), new, new - old)
        return self._runners[activation.name].edited(edits, np.arange(len(new)), strikes.input)

    def _replayed(self, activation: Activation, node: fx.Node, strikes: Strikes) -> torch.Tensor:
        cache, graph = self._captured.activations, self._captured.graph
        plan = Plan.after(graph, graph.downstream([node]), [node])
        outputs = self._outputs[torch.from_numpy(strikes.input)]
        for block, positions, places in cache.by_block(strikes.input):
            clean = cache.get(plan.given, block)
            for start in range(0, len(positions), cache.block_size):
                own = slice(start, start + cache.block_size)
                rows = torch.from_numpy(places[own]).to(outputs.device)
                given = {n: pick_rows(value, graph.axis[n], rows) for n, value in clean.items()}
                struck = given[node].movedim(graph.axis[node], 0)
                invert_rows(struck, activation, strikes[positions[own]])
                outputs[positions[own]] = plan.output(lambda n, _: given[n], len(rows), None)  # noqa: B023
        return outputs


class OneValue(Patch):
    """The edit is of the activation itself."""

    def __init__(self, graph: Graph, node: fx.Node) -> None:
        rank = len(shape_of(node))
        others = [axis for axis in range(rank) if axis != graph.axis[node]]
        super().__init__(graph, node, node, others[0] if rank > 3 else others[-1])
        self.needs = []
        self._inner = math.prod(self.shape[self.axis + 1 :])

    def channel(self, index: torch.Tensor) -> torch.Tensor:
        return index // self._inner % self.shape[self.axis]

    def apply(self, pairs: Pairs, edits: Edits) -> torch.Tensor:
        outer = edits.index // (self._inner * self.shape[self.axis])
        within = outer * self._inner + edits.index % self._inner
        clean = pairs.slice(self.node)
        clean.view(len(clean), -1).scatter_(1, within[:, None], edits.new[:, None])
        return clean
