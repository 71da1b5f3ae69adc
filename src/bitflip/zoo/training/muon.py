"""Muon (Jordan et al., 2024): momentum whose steps are made nearly orthogonal."""

from collections.abc import Iterable

import torch
from torch import nn

MOMENTUM = 0.8
ROUNDS = 4
POLYNOMIAL = 3.4445, -4.7750, 2.0315


class Muon(torch.optim.Optimizer):
    """torch's own takes no convolution's kernel, and computes in bfloat16, which CPUs do slowly."""

    def __init__(self, weights: Iterable[nn.Parameter], rate: float, decay: float) -> None:
        super().__init__(weights, {"lr": rate})
        self._decay = decay

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if not (state := self.state[weight]):
                state["velocity"] = torch.zeros_like(weight)
            velocity = state["velocity"].mul_(MOMENTUM).add_(weight.grad)
            step = orthogonalised(weight.grad.add(velocity, alpha=MOMENTUM).flatten(1))
            weight.mul_(1 - group["lr"] * self._decay).sub_(step.view_as(weight), alpha=group["lr"])


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """The same singular vectors, with all but the smallest singular values brought near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T.contiguous()
    linear, cubic, quintic = POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(ROUNDS):
        gram = matrix @ matrix.T
        higher = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, higher, matrix, beta=linear)
    return matrix
