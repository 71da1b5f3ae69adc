"""The gradient screen: how far a small step in each weight moves the outputs."""

from collections.abc import Collection, Iterator

import torch
from torch import fx

from bitflip.engine.fast.gauge import Gauge
from bitflip.engine.graph.captured import Captured
from bitflip.engine.graph.graph import Graph, batch_norm
from bitflip.engine.graph.plan import Plan
from bitflip.progress import progress_bar


def sensitivities(
    captured: Captured, gauge: Gauge, sources: Collection[fx.Node], progress: bool | None
) -> dict[fx.Node, torch.Tensor]:
    """For each weight: its gradient of the gauge's objective, as the RMS over the calibration rows.

    Sources that have no gradient are left out, and so their flips get real runs.
    """
    totals: dict[fx.Node, torch.Tensor] = {}
    bar = progress_bar("Taking gradients", len(gauge.calibration), enabled=progress)
    with bar as advance, torch.inference_mode(False), torch.enable_grad():
        try:
            for gradients in _gradients(captured, gauge, sources):
                for source, gradient in gradients.items():
                    if source not in totals:
                        totals[source] = torch.zeros(gradient.shape, device=gradient.device)
                    totals[source].addcmul_(gradient, gradient)
                captured.activations.heap.trim_if_grown()
                advance(1)
        except (RuntimeError, ValueError):  # Some operator has no derivative.
            return {}
    return {source: total.div_(len(gauge.calibration)).sqrt_() for source, total in totals.items()}


def _gradients(
    captured: Captured, gauge: Gauge, sources: Collection[fx.Node]
) -> Iterator[dict[fx.Node, torch.Tensor]]:
    """One input at a time, because a batch would only give the sum of its gradients."""
    graph, activations = captured.graph, captured.activations
    plan = Plan(graph, [graph.output], graph.inputs)
    leaves = leaves_for(graph, sources)

    def objective_of(number: int, inputs: dict[fx.Node, torch.Tensor], row: int) -> torch.Tensor:
        (outputs,) = plan.values(lambda node, _: inputs[node][row : row + 1].clone(), 1, leaves)
        return gauge.objective(number, outputs[0])

    for block, positions, rows in activations.by_block(gauge.calibration):
        inputs = activations.get(plan.given, block)
        for number, row in zip(gauge.calibration[positions].tolist(), rows.tolist(), strict=True):
            objective = objective_of(number, inputs, row)
            found = torch.autograd.grad(objective, [*leaves.values()], allow_unused=True)
            pairs = zip(leaves, found, strict=True)
            yield {source: g.to_dense().float() for source, g in pairs if g is not None}


def leaves_for(graph: Graph, sources: Collection[fx.Node]) -> dict[fx.Node, torch.Tensor]:
    """Stand-ins that take gradients, for those that can have one."""
    statistics = {s for node in graph.nodes if node.target is batch_norm for s in node.args[3:5]}
    for node in reversed(list(graph.nodes)):  # In a hardened model, they come out of a vote.
        statistics.update(node.all_input_nodes if node in statistics else ())
    return {
        source: _leaf(graph.constants[source])
        for source in sources
        if graph.constants[source].is_floating_point() and source not in statistics
    }


def _leaf(weight: torch.Tensor) -> torch.Tensor:
    """The same values under another name, so that the user's `requires_grad` is left alone."""
    return (weight.clone() if weight.is_inference() else weight.detach()).requires_grad_()
