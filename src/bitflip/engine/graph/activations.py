"""The clean activations of a graph, cached within a memory budget."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import fx

from bitflip.backends.base import Backend
from bitflip.engine.allocator import HeapTrimmer
from bitflip.engine.graph.graph import Graph, bytes_in
from bitflip.engine.graph.plan import Plan
from bitflip.errors import BitflipError
from bitflip.faults.flips import Index
from bitflip.spelling import option_name
from bitflip.tasks.inputs import Inputs
from bitflip.text import in_bytes

# A patch can need this many of a network's widest values at once, with their copies.
VALUES_AT_ONCE = 12
# The rest of the budget is for the values that are being computed.
SHARE_FOR_THE_CACHE, SHARE_FOR_HOLES = 0.8, 0.1
LEAST_FOR_HOLES = 2**24


class Activations:
    """Inputs are computed and cached in blocks, in the given `order`.

    A block is always computed as one batch, so its values do not depend on what was cached.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Backend,
        inputs: Inputs,
        order: Index,
        *,
        batch_size: int,
        memory: int,
    ) -> None:
        self.graph = graph
        self._backend = backend
        self._inputs = inputs
        self._order = order
        self._place = np.argsort(order)
        self._room = int(memory * SHARE_FOR_THE_CACHE)
        self._held: OrderedDict[tuple[Hashable, int], torch.Tensor] = OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()
        self.heap = HeapTrimmer(max(int(memory * SHARE_FOR_HOLES), LEAST_FOR_HOLES))

        least = VALUES_AT_ONCE * max(bytes_in(n) for n in graph.nodes if n in graph.batched)
        if memory < least:
            raise BitflipError(
                f"{option_name('memory')} is {in_bytes(memory)}, but this model needs "
                f"{in_bytes(least)} for the activations of a single input. "
                f"Give more: {in_bytes(64 * least)} is ample."
            )
        self.most_rows = max(self._room // least, 1)
        self.block_size = min(batch_size, self.most_rows)

    def emptied(self) -> Self:
        empty = copy.copy(self)
        empty._held, empty._bytes = OrderedDict(), 0  # noqa: SLF001
        return empty

    def blocks(self) -> range:
        return range(-(-len(self._order) // self.block_size))

    def inputs_in(self, block: int) -> Index:
        return self._order[block * self.block_size :][: self.block_size]

    def by_block(self, inputs: Index) -> Iterator[tuple[int, Index, Index]]:
        """Each block that holds some of `inputs`: where those are in `inputs`, and in the block."""
        blocks, rows = np.divmod(self._place[inputs], self.block_size)
        order = np.argsort(blocks, kind="stable")
        for positions in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            if len(positions):
                yield int(blocks[positions[0]]), positions, rows[positions]

    def get(self, nodes: Sequence[fx.Node], block: int) -> dict[fx.Node, torch.Tensor]:
        """The caller must not overwrite them, and no weight upstream of them may be flipped."""
        with self._lock:
            return self._get(nodes, block)

    def derived(self, key: Hashable, block: int, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Cache something made from clean values, such as a copy in another layout."""
        with self._lock:
            value = self._recall(key, block)
            return self._keep(key, block, make()) if value is None else value

    def _get(self, nodes: Sequence[fx.Node], block: int) -> dict[fx.Node, torch.Tensor]:
        self.heap.trim_if_grown()
        found = {node: value for node in nodes if (value := self._recall(node, block)) is not None}
        if missing := [node for node in nodes if node not in found]:
            held = {k for k, b in self._held if b == block and isinstance(k, fx.Node)}
            plan = Plan(self.graph, missing, held | set(self.graph.inputs))
            values = plan.values(
                lambda node, _: self._start(node, block), len(self.inputs_in(block))
            )
            for node, value in zip(missing, values, strict=True):
                found[node] = self._keep(node, block, value)
        return found

    def _start(self, node: fx.Node, block: int) -> torch.Tensor:
        if (value := self._recall(node, block)) is not None:
            return value
        tensor = self._inputs.tensors[self.graph.inputs.index(node)]
        return self._backend.admit(tensor[torch.from_numpy(self.inputs_in(block))])

    def _recall(self, key: Hashable, block: int) -> torch.Tensor | None:
        if (key, block) in self._held:
            self._held.move_to_end((key, block))
        return self._held.get((key, block))

    def _keep(self, key: Hashable, block: int, value: torch.Tensor) -> torch.Tensor:
        self._held[key, block] = value
        self._bytes += value.untyped_storage().nbytes()
        while self._bytes > self._room:
            self._bytes -= self._held.popitem(last=False)[1].untyped_storage().nbytes()
        return value
