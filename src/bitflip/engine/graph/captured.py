"""A model's graph, once it has been shown to compute what the model does."""

import copy
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch

from bitflip.backends.stored import StoredTensor
from bitflip.engine.baseline import Baseline, rehearse
from bitflip.engine.graph.activations import Activations
from bitflip.engine.graph.capture import Tapped, capture
from bitflip.engine.graph.fused import Block, FusedPlan, blocks_in
from bitflip.engine.graph.graph import example
from bitflip.engine.graph.nan import fatal_extents
from bitflip.engine.graph.patches import Patch, patch_for
from bitflip.engine.graph.plan import Plan
from bitflip.engine.graph.replays import PairRunner, Patched, Replay
from bitflip.engine.outcomes import NoShortcut
from bitflip.errors import brief
from bitflip.faults.flips import Index
from bitflip.tasks.base import BatchedTask
from bitflip.torch_internals import has_hooks

INPUTS_COMPARED = 16
OUTLIER, TYPICAL = 30, 0.1
"""Times a tolerance. Among the many outputs of a deep network, a few round far worse than most."""
FULL_PRECISION = (torch.float32, torch.float64)


class Captured:
    def __init__(
        self,
        baseline: Baseline,
        task: BatchedTask,
        clean: torch.Tensor,
        order: Index | None,
        tapped: Tapped = nullcontext,
    ) -> None:
        backend, module, settings = baseline.backend, baseline.backend.module, baseline.settings
        if module is None or backend.why_opaque:
            raise NoShortcut(backend.why_opaque)
        self.clean = clean
        state = set(backend.habits.attributes)
        self._sources: dict[StoredTensor, list[torch.fx.Node]] = {}
        try:
            with backend.keeping_state():
                self.graph = capture(backend, module, task, tapped)
        finally:
            backend.habits.attributes &= state  # The others were set by the export.
            # The user's hooks have seen the export's stand-ins. Leave them real tensors.
            if any(map(has_hooks, module.modules())):
                rehearse(backend, task, settings)
        self.activations = Activations(
            self.graph,
            backend,
            task.inputs,
            np.arange(len(task)) if order is None else order,
            batch_size=settings.batch_size,
            memory=settings.memory,
        )
        # With state, any batch may affect the later ones.
        self._compare_with_the_model(len(task) if state else INPUTS_COMPARED)
        # Other devices have kernels that swallow NaN.
        self.fatal = fatal_extents(self.graph) if clean.device.type in ("cpu", "cuda") else None

    def as_it_is_now(self) -> Self:
        """A copy for which the model is clean with the flips that it has at this moment."""
        now, output = copy.copy(self), self.graph.output
        for name in "blocks", "_is_clean_finite":
            vars(now).pop(name, None)
        now.activations = cache = self.activations.emptied()
        now.clean = torch.empty_like(self.clean)
        for block in cache.blocks():
            now.clean[cache.inputs_in(block)] = cache.get([output], block)[output]
        return now

    def used_sources_of(self, tensor: StoredTensor) -> list[torch.fx.Node]:
        """The constants that hold the tensor's values, and on which the output depends."""
        if tensor not in self._sources:
            self._sources[tensor] = self.graph.sources_of(tensor.weight.tensor)
        if not self._sources[tensor]:
            raise NoShortcut("the captured graph does not hold it as a plain tensor")
        if not tensor.weight.tensor.is_floating_point():
            raise NoShortcut("it holds integers, which may be indices")
        return [source for source in self._sources[tensor] if source in self.graph.users]

    def only_source_of(self, tensor: StoredTensor) -> torch.fx.Node | None:
        """The one constant whose gradient is the tensor's, if there is one."""
        try:
            return self._only_source_of(tensor)
        except NoShortcut:
            return None

    def runner_for(self, tensor: StoredTensor) -> tuple[PairRunner, str]:
        """The fastest way that is right for a tensor, and why it is not a faster one."""
        used = self.used_sources_of(tensor)
        try:
            patched = Patched(
                self.activations, self._patch_for(tensor), self.clean, self.fatal, self.blocks
            )
        except NoShortcut as reason:
            return Replay(self.activations, used, self.clean, self.fatal), str(reason)
        return patched, "a flip changes one channel of its layer's output"

    @cached_property
    def blocks(self) -> list[Block]:
        """None are kept if their rounding shows, as where a unit switches at an exact tie.

        Ask for them first while the model is clean.
        """
        graph, activations, blocks = self.graph, self.activations, blocks_in(self.graph)
        if not blocks:
            return []
        plan = FusedPlan(graph, [graph.output], graph.inputs, blocks)
        inputs, rows = activations.get(plan.given, 0), activations.inputs_in(0)[:INPUTS_COMPARED]
        outputs = plan.output(lambda node, _: inputs[node][: len(rows)], len(rows), None)
        return blocks if are_equal(outputs, self.clean[torch.from_numpy(rows)], 2e-5) else []

    @cached_property
    def _is_clean_finite(self) -> bool:
        return bool(self.clean.isfinite().all())

    def _only_source_of(self, tensor: StoredTensor) -> torch.fx.Node:
        if not (used := self.used_sources_of(tensor)):
            raise NoShortcut("the output does not depend on it")
        if tensor.is_qparam:
            raise NoShortcut("each of its words governs many weights")
        if len(used) > 1 or not self.graph.constants[used[0]].is_set_to(tensor.weight.tensor):
            raise NoShortcut("it is used more than once, or through a view")
        return used[0]

    def _patch_for(self, tensor: StoredTensor) -> Patch:
        weight, source = tensor.weight.tensor, self._only_source_of(tensor)
        dtypes = {weight.dtype, *(getattr(example(u), "dtype", None) for u in source.users)}
        if len(dtypes - {torch.bool}) > 1 or weight.dtype not in FULL_PRECISION:
            raise NoShortcut(f"a patch would round otherwise than {weight.dtype} does")
        if not (weight.isfinite().all() and self._is_clean_finite):
            raise NoShortcut("the clean model has values that are not finite")
        return patch_for(self.graph, source)

    def _compare_with_the_model(self, count: int) -> None:
        """The blocks are other batches than the model saw, so this also finds inputs that mix."""
        activations, output = self.activations, self.graph.output
        dtypes = {w.dtype for w in self.graph.constants.values() if isinstance(w, torch.Tensor)}
        tolerance = 0.05 if dtypes & {torch.float16, torch.bfloat16} else 1e-4
        scale = _largest(self.clean)
        for block in activations.blocks()[: -(-count // activations.block_size)]:
            inputs = activations.inputs_in(block)
            try:
                whole = activations.get([output], block)[output]
                alone = self._first_alone(block)
            except RuntimeError as error:
                raise NoShortcut(f"its captured graph fails ({brief(error)[:120]})") from error
            expected = self.clean[torch.from_numpy(np.append(inputs, inputs[0]))]
            if not are_equal(torch.cat([whole, alone]), expected, tolerance, scale):
                raise NoShortcut("its output for an input is random, or depends on the batch")

    def _first_alone(self, block: int) -> torch.Tensor:
        graph = self.graph
        inputs = self.activations.get([n for n in graph.inputs if n in graph.users], block)
        plan = Plan(graph, [graph.output], graph.inputs)
        return plan.output(lambda node, _: inputs[node][:1], 1, None)


def are_equal(
    outputs: torch.Tensor, clean: torch.Tensor, tolerance: float, scale: float | None = None
) -> bool:
    """To within a share of `scale`, which is by default the largest clean output."""
    allowed = tolerance * (_largest(clean) if scale is None else scale)
    is_close = partial(torch.allclose, outputs, clean, 0, equal_nan=True)
    if is_close(allowed):
        return True
    typical = (outputs.float() - clean.float()).square().mean().sqrt()
    return is_close(OUTLIER * allowed) and bool(typical <= TYPICAL * allowed)


def _largest(outputs: torch.Tensor) -> float:
    return float(outputs.nan_to_num(0, 0, 0).abs().max())
