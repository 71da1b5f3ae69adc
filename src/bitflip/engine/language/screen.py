"""The gradient screen for a language model: how far a step in each weight moves a token's loss."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from bitflip.engine.fast.path import LARGE
from bitflip.engine.fast.scores.moves import random_signs
from bitflip.engine.language.prefixes import Text
from bitflip.progress import progress_bar

PASSES, MOST_TOKENS = 3, 512
LARGEST_LOGIT_MOVE = 4
"""The loss has no gradient for an unlikely token. Its logit may move by this much, or until it is
this far from the likeliest."""


class Screen(NamedTuple):
    """By the `id` of each weight. Only the output layer has a `reach`."""

    sensitivity: dict[int, torch.Tensor]
    reach: dict[int, torch.Tensor]


def screen_for(text: Text, weights: Collection[torch.Tensor], progress: bool | None) -> Screen:
    """With random signs, one gradient of all tokens' losses is about the root of their squares."""
    squares: dict[int, torch.Tensor] = {}
    inputs: dict[nn.Linear, torch.Tensor] = {}
    model, wanted = text.model, set(map(id, weights))

    def add_square(key: int, leaf: torch.Tensor) -> None:
        assert leaf.grad is not None
        square, leaf.grad = leaf.grad.to_dense().float().square_(), None
        squares[key] = squares[key].add_(square) if key in squares else square

    def note_input(layer: nn.Linear, args: tuple[torch.Tensor, ...]) -> None:
        largest = args[0].detach().abs().reshape(-1, layer.in_features).amax(0).float()
        inputs[layer] = torch.maximum(largest, inputs.get(layer, largest))

    bar = progress_bar("Taking gradients", PASSES, enabled=progress)
    with bar as advance, torch.inference_mode(False), torch.enable_grad(), ExitStack() as hooks:
        leaves, gaps = {}, []
        for name, own in model.module.named_parameters():
            leaves[name] = own.clone() if own.is_inference() else own.detach()
            if id(own) in wanted:
                leaves[name].requires_grad_()
                leaves[name].register_post_accumulate_grad_hook(partial(add_square, id(own)))
        for layer in model.module.modules():
            if type(layer).__name__ == "Linear" or isinstance(layer, nn.Linear):  # Hardened too.
                hooks.enter_context(layer.register_forward_pre_hook(note_input))
        try:
            for number in range(PASSES):
                window = text.windows[number * len(text.windows) // PASSES][:MOST_TOKENS]
                tokens = model.tensor(window).clone()
                logits = model.holding(leaves).logits(tokens[None, :-1])[0]
                losses = functional.cross_entropy(logits.float(), tokens[1:], reduction="none")
                signs = random_signs(number, losses.shape).to(losses)
                (losses @ signs / (PASSES * len(losses)) ** 0.5).backward()
                gaps.append((logits.amax(1, True) - logits).detach().amin(0).float())
                advance(1)
        except (RuntimeError, ValueError):  # Some operator has no derivative.
            return Screen({}, {})
    allowed = (torch.stack(gaps).amin(0) - LARGEST_LOGIT_MOVE).clamp(min=LARGEST_LOGIT_MOVE)
    vocabulary = len(allowed)
    reach = {
        id(layer.weight): torch.outer(LARGE / allowed, largest)
        for layer, largest in inputs.items()
        if layer.out_features == vocabulary
    }
    # Where no layer shows what the output's weights are multiplied by, none of them is screened.
    kept = (id(own) for own in weights if reach or vocabulary not in own.shape)
    return Screen({key: squares[key].sqrt_() for key in set(kept) & squares.keys()}, reach)
