"""The model's outputs for (flip, input) pairs, without running what the flip cannot change."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import fx

from bitflip.backends.storage import damaged
from bitflip.engine.graph.activations import Activations
from bitflip.engine.graph.fused import Block, FusedPlan
from bitflip.engine.graph.graph import arguments, aten, batch_norm, bytes_in, kind, shape_of
from bitflip.engine.graph.nan import NanExtent
from bitflip.engine.graph.patches import Bias, Edits, Patch
from bitflip.engine.graph.plan import Plan, pick_rows
from bitflip.engine.graph.slices import Pairs, keeps_channels_apart, run_on_slices, spreader
from bitflip.engine.outcomes import Changes
from bitflip.engine.threads import for_each
from bitflip.faults.flips import Index

# The widest value of a batch should stay in the processor's cache.
# A fused batch has one core, and its kernels are so quick that memory would hold them up.
BYTES_PER_BATCH, BYTES_PER_FUSED_BATCH = 2**22, 2**21
BYTES_OF_SLICES = 2**20
TIMES_LARGER_ON_A_GPU = 64
FEWEST_ROWS, MOST_ROWS = 4, 16_384
# Looking for NaN costs a little, and only a step this large can lead to it.
WILD = 1e4

Fatal = dict[fx.Node, NanExtent] | None


class _Chunk(NamedTuple):
    """Some pairs of one block, and where they stand in the request."""

    positions: torch.Tensor
    pairs: Pairs
    edits: Edits


class PairRunner(ABC):
    name: str
    seconds_per_pair: float
    seconds_per_call: float = 0.0
    """What each flip costs however few its inputs, if flips cannot share a batch."""
    fewest_inputs = 0
    """That are worth a call."""
    growth = 1
    """The least factor between two rounds, if each has to run the earlier inputs again."""
    inputs_per_lone_pair = 1
    """That have to run for the output of a random one."""
    can_measure = False
    """Whether `sizes` tells, without a run, how hard a flip hits each input."""

    @abstractmethod
    def outputs(self, changes: Changes, flips: Index, inputs: Index) -> torch.Tensor:
        """A row for each pair: the output for `inputs[p]` with `changes[flips[p]]` alone."""

    def sizes(self, changes: Changes, flips: Index, inputs: Index) -> np.ndarray:
        raise NotImplementedError

    def reach(self, inputs: Index) -> torch.Tensor | None:
        return None

    def are_erratic(self, changes: Changes) -> np.ndarray:
        """Which flips can ruin a rare input, even with a modest step."""
        return np.zeros(len(changes), bool)

    def saturating_step(self) -> float:
        """All wider steps of one weight in one direction have the same effect."""
        return np.inf

    def roughly(self) -> Self:
        """Itself, or a quicker copy whose outputs are only good for estimates."""
        return self


class Replay(PairRunner):
    """Flips the live weight, and runs all that lies downstream of it."""

    name = "replay"

    def __init__(
        self,
        activations: Activations,
        sources: Collection[fx.Node],
        clean: torch.Tensor,
        fatal: Fatal,
    ) -> None:
        self._activations = activations
        self._plan = Plan.after(activations.graph, activations.graph.downstream(sources))
        self._clean = clean
        self._fatal = fatal
        self.seconds_per_pair = self._plan.seconds + 1e-7
        self.seconds_per_call = 1e-4 + 2e-5 * len(self._plan.steps)

    def outputs(self, changes: Changes, flips: Index, inputs: Index) -> torch.Tensor:
        outputs = self._clean[torch.from_numpy(inputs)]
        if self._activations.graph.output in self._plan.given:
            return outputs
        for block, positions, rows in self._activations.by_block(inputs):
            clean = self._activations.get(self._plan.given, block)
            for own in np.split(
                np.arange(len(rows)), np.flatnonzero(np.diff(flips[positions])) + 1
            ):
                flip = int(flips[positions[own[0]]])
                is_tame = abs(changes.new_value[flip]) < WILD
                with damaged(changes.damage(flip)):
                    result = self._run(clean, torch.from_numpy(rows[own]), is_tame)
                outputs[torch.from_numpy(positions[own])] = result
        return outputs

    def _run(
        self, clean: dict[fx.Node, torch.Tensor], rows: torch.Tensor, is_tame: bool
    ) -> torch.Tensor:
        axis, rows = self._activations.graph.axis, rows.to(self._clean.device)

        def supply(node: fx.Node, alive: torch.Tensor | None) -> torch.Tensor:
            return pick_rows(clean[node], axis[node], rows if alive is None else rows[alive])

        return self._plan.output(supply, len(rows), None if is_tame else self._fatal)


class Patched(PairRunner):
    """Patches one channel of the cached output, so that different flips share a batch.

    The change is followed as a slice for as long as it stays in its channel, and pairs in which it
    has vanished by then are done. Only from there on does the network run in full.
    """

    name = "one channel"
    can_measure = True
    is_rough = False

    def __init__(
        self,
        activations: Activations,
        patch: Patch,
        clean: torch.Tensor,
        fatal: Fatal,
        blocks: list[Block],
    ) -> None:
        self._activations = activations
        self._patch = patch
        self._clean = clean
        self._fatal = fatal
        graph = activations.graph
        changed = graph.downstream([patch.source])

        self._chain = [patch.node]
        for node in graph.nodes:
            operands = changed.intersection(node.all_input_nodes)
            follows = node in changed and node is not patch.node and operands <= set(self._chain)
            if follows and operands and keeps_channels_apart(graph, node, patch.axis, changed):
                self._chain.append(node)
        leaving = {n: [u for u in graph.users[n] if u not in self._chain] for n in self._chain}
        self._ends = [node for node, users in leaving.items() if users or node is graph.output]
        self._spreads = {
            user: (end, spread)
            for end in self._ends
            for user in leaving[end]
            if (spread := spreader(graph, user, patch.axis, changed))
        }
        self._plan = Plan.after(graph, changed, [*self._ends, *self._spreads])

        beside = (o for node in self._chain[1:] for o in node.all_input_nodes if o not in changed)
        self._slice_needs = [*patch.needs, patch.node, *self._ends]
        self._slice_needs += filter(graph.is_cacheable, beside)
        slice_bytes = bytes_in(patch.node) // shape_of(patch.node)[patch.axis]
        times = 1 if clean.is_cpu else TIMES_LARGER_ON_A_GPU
        self._pairs_sliced = _rows(times * BYTES_OF_SLICES // slice_bytes, 4 * MOST_ROWS * times)
        rows = _rows(times * BYTES_PER_BATCH // self._plan.widest, MOST_ROWS * times)
        self._pairs_run = min(rows, max(activations.most_rows, activations.block_size))
        self._pairs_per_chunk = self._pairs_sliced
        fused = FusedPlan(graph, [graph.output], self._plan.given, blocks)
        self._fused = fused if fused.is_worth_it else None
        if self._fused:  # Small chunks keep all threads busy to the end.
            self._pairs_per_chunk = self._pairs_run
            fitting = _rows(BYTES_PER_FUSED_BATCH // self._plan.widest, MOST_ROWS)
            self._pairs_run = min(self._pairs_run, fitting)
        given = sum(map(bytes_in, self._plan.given))
        self.seconds_per_pair = self._plan.seconds + 2e-10 * given + 2e-9 * slice_bytes + 3e-7

    def outputs(self, changes: Changes, flips: Index, inputs: Index) -> torch.Tensor:
        return self.edited(_edits_of(changes), flips, inputs)

    def edited(self, edits: Edits, flips: Index, inputs: Index) -> torch.Tensor:
        """As `outputs`, for changes that need not be of a weight."""
        outputs = self._clean[torch.from_numpy(inputs)]

        def fill(chunk: _Chunk) -> None:
            pairs, slices = chunk.pairs, self._slices(chunk)
            moves = {end: slices[end] - pairs.slice(end) for end in self._ends}
            largest = torch.stack([m.flatten(1).abs().amax(1) for m in moves.values()]).amax(0)
            if largest.is_cpu:
                # Wild pairs go together, so that the other batches need not look for NaN.
                groups = {False: (largest > 0) & (largest < WILD), True: ~(largest < WILD)}
            else:
                groups = {False: largest != 0}  # One wait for the device, and not two.
            for is_wild, chosen in groups.items():
                rows = chosen.nonzero()[:, 0]
                for batch in _even_parts(rows, self._pairs_run):
                    result = self._run(pairs, slices, moves, batch, is_wild)
                    outputs[chunk.positions[batch]] = result

        chunks = self._chunks(edits, flips, inputs, self._plan.given, self._pairs_per_chunk)
        self._for_each(fill, chunks)
        return outputs

    def sizes(self, changes: Changes, flips: Index, inputs: Index) -> np.ndarray:
        """For each pair: the change where it leaves its channel, relative to a typical channel."""
        sizes = torch.empty(len(flips), device=self._clean.device)

        def fill(chunk: _Chunk) -> None:
            pairs, slices = chunk.pairs, self._slices(chunk)
            moves = ((slices[end] - pairs.slice(end)).flatten(1).abs_() for end in self._ends)
            typical = torch.stack([pairs.typical(end) for end in self._ends])
            relative = torch.stack([move.mean(1) for move in moves], 1) / typical
            sizes[chunk.positions] = relative.sum(1).to(sizes)

        self._for_each(
            fill, self._chunks(_edits_of(changes), flips, inputs, [], self._pairs_sliced)
        )
        return sizes.cpu().double().nan_to_num(torch.inf).numpy()

    def reach(self, inputs: Index) -> torch.Tensor | None:
        """For each weight: its patch for a step of 1, relative to the layer's whole output.

        Both are taken after a batch norm that follows, as the root mean square over `inputs`.
        """
        patch, graph = self._patch, self._activations.graph
        follows = self._chain[1:2] if len(graph.users[patch.node]) == 1 else []
        norm = next((node for node in follows if node.target is batch_norm), None)
        output, total = norm or patch.node, torch.zeros(())
        for block, _, rows in self._activations.by_block(inputs):
            clean = self._activations.get([*patch.needs, output], block)
            at = torch.from_numpy(rows).to(self._clean.device)
            pairs = Pairs(self._activations, block, clean, patch.axis, at, at)
            whole = pairs.whole(output).movedim(graph.axis[output], 0).flatten(1).square().sum(1)
            energy = patch.energy(pairs, 1 / whole.clamp(min=1e-20))
            if energy is None:
                return None
            total = total + energy
        reach = (total / len(inputs)).sqrt()
        if norm:
            settings: Any = fx.node.map_arg(norm.args, graph.constants.get)
            _, weight, _, _, variance, _, eps = settings
            gain = (1 if weight is None else weight.abs()) / (variance + eps).sqrt()
            reach = reach * gain.view(-1, *[1] * (len(patch.shape) - 1))
        return reach.expand(patch.shape)

    def saturating_step(self) -> float:
        """A bias can pin its channel at one end of a clamp. The margin allows for rounding."""
        activations, node = self._activations, self._patch.node
        clamp, *others = activations.graph.users[node] or [node]
        if others or kind(clamp) is not aten.hardtanh or not isinstance(self._patch, Bias):
            return np.inf
        values = (activations.get([node], block)[node] for block in activations.blocks())
        ends = (abs(arguments(clamp)[end]) for end in ("min_val", "max_val"))
        return 2 * float(max(own.abs().max().item() for own in values) + max(ends))

    def roughly(self) -> Self:
        if not self._fused:
            return self
        runner = copy.copy(self)
        runner.is_rough = True
        return runner

    def _for_each(self, work: Callable[[_Chunk], None], chunks: Iterator[_Chunk]) -> None:
        if self._fused:
            for_each(work, chunks)
        else:
            for chunk in chunks:
                work(chunk)

    def _chunks(
        self, all_edits: Edits, flips: Index, inputs: Index, more_needs: list[fx.Node], size: int
    ) -> Iterator[_Chunk]:
        patch = self._patch
        needs = list(dict.fromkeys([*self._slice_needs, *more_needs]))
        for block, in_block, rows in self._activations.by_block(inputs):
            clean = self._activations.get(needs, block)
            columns = torch.from_numpy(np.stack([in_block, flips[in_block], rows]))
            for positions, own, at in columns.to(all_edits.new.device).split(size, 1):
                edits = all_edits.take(own)
                channels = patch.channel(edits.index)
                pairs = Pairs(self._activations, block, clean, patch.axis, at, channels)
                yield _Chunk(positions, pairs, edits)

    def _slices(self, chunk: _Chunk) -> dict[fx.Node, torch.Tensor]:
        slices = {self._patch.node: self._patch.apply(chunk.pairs, chunk.edits)}
        for node in self._chain[1:]:
            slices[node] = run_on_slices(node, chunk.pairs, slices)
        return slices

    def _run(
        self,
        pairs: Pairs,
        slices: dict[fx.Node, torch.Tensor],
        moves: dict[fx.Node, torch.Tensor],
        batch: torch.Tensor,
        is_wild: bool,
    ) -> torch.Tensor:
        def supply(node: fx.Node, alive: torch.Tensor | None) -> torch.Tensor:
            chosen = batch if alive is None else batch[alive]
            if node in self._spreads:
                end, spread = self._spreads[node]
                return spread(pairs[chosen], moves[end][chosen])
            return pairs[chosen].whole(node, slices[node][chosen] if node in slices else None)

        if is_wild and not self.is_rough:
            return self._plan.output(supply, len(batch), self._fatal)
        return (self._fused or self._plan).output(supply, len(batch), None)


def _edits_of(changes: Changes) -> Edits:
    weight = changes.tensor.weight.tensor
    with np.errstate(invalid="ignore"):
        step = changes.new_value - changes.old_value
    index = torch.tensor(changes.index, device=weight.device)
    return Edits(index, *(torch.tensor(x).to(weight) for x in (changes.new_value, step)))


def _even_parts(rows: torch.Tensor, most: int) -> Sequence[torch.Tensor]:
    return rows.tensor_split(-(-len(rows) // most)) if len(rows) else ()


def _rows(fitting: int, most: int) -> int:
    return min(max(fitting, FEWEST_ROWS), most)
