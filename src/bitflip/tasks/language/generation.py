"""Greedy generation, and the one pass that shows whether it would come out the same."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch.nn import functional

from bitflip.errors import BitflipError
from bitflip.tasks.language.model import LanguageModel

Tokens = list[int]

CACHE_NAMES = ("cache", "past_key_values")
"""In later and in earlier releases of transformers."""
PLAIN = "DynamicLayer"


class Generated(NamedTuple):
    tokens: Tokens
    is_finite: bool


@dataclass
class _Batch:
    """Rows that are padded on the left. `tokens` are those that the `cache` still lacks."""

    rows: list[int]
    tokens: torch.Tensor
    mask: torch.Tensor
    cache: Any = None

    @classmethod
    def of(cls, model: LanguageModel, prompts: Sequence[Tokens], rows: list[int]) -> Self:
        own = [prompts[row] for row in rows]
        longest = max(map(len, own))
        tokens = [prompt[:1] * (longest - len(prompt)) + prompt for prompt in own]
        mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in own]
        return cls(rows, model.tensor(tokens), model.tensor(mask))

    @property
    def can_join(self) -> bool:
        """Only a cache that holds plain keys and values for every position can be padded."""
        return {type(layer).__name__ for layer in getattr(self.cache, "layers", ())} == {PLAIN}

    def step(self, model: LanguageModel, cache_name: str) -> list[tuple[int, int, bool]]:
        """For each row: its number, its next token, and whether the logits were finite."""
        output = model.call(
            self.tokens,
            attention_mask=self.mask,
            position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, -self.tokens.shape[1] :],
            use_cache=True,
            logits_to_keep=1,
            **{cache_name: self.cache},
        )
        logits, self.cache = output.logits[:, -1], getattr(output, cache_name)
        self.tokens = logits.argmax(1, keepdim=True)
        self.mask = functional.pad(self.mask, (0, 1), value=1)
        tokens, are_finite = self.tokens[:, 0].tolist(), logits.isfinite().all(1).tolist()
        return list(zip(self.rows, tokens, are_finite, strict=True))

    def keep(self, places: list[int]) -> None:
        if 0 < len(places) < len(self.rows):
            kept = torch.tensor(places, device=self.mask.device)
            self.cache.reorder_cache(kept)
            self.tokens, self.mask = self.tokens[kept], self.mask[kept]
        self.rows = [self.rows[place] for place in places]

    def join(self, others: Sequence[Self]) -> None:
        every = [self, *others]
        length = max(int(batch.mask.sum(1).max()) for batch in every)
        pads = [length - batch.mask.shape[1] for batch in every]

        def joined(parts: Iterator[torch.Tensor], *last_axis: int) -> torch.Tensor:
            both = zip(parts, pads, strict=True)
            return torch.cat([functional.pad(part, (*last_axis, pad, 0)) for part, pad in both])

        for layers in zip(*(batch.cache.layers for batch in every), strict=True):
            layers[0].keys = joined((layer.keys for layer in layers), 0, 0)
            layers[0].values = joined((layer.values for layer in layers), 0, 0)
        self.rows = [row for batch in every for row in batch.rows]
        self.tokens = torch.cat([batch.tokens for batch in every])
        self.mask = joined(batch.mask for batch in every)


def generate(
    model: LanguageModel,
    prompts: Sequence[Tokens],
    is_over: Callable[[int, Tokens], bool],
    batch_size: int,
) -> Iterator[tuple[int, Generated]]:
    """Continue each prompt until `is_over(row, new_tokens)`, and give it with its row.

    Finished rows leave the batch. Where rounding allows, the next prompts take their places, each
    after a first pass of its own, which needs no padding.
    """
    cache_name = next((name for name in CACHE_NAMES if name in model.keywords), None)
    if cache_name is None or "attention_mask" not in model.keywords:
        raise BitflipError(
            f"{type(model.module).__name__} keeps no keys and values, so it cannot generate. "
            "Give a Hugging Face causal language model, or use bf.Perplexity."
        )
    new: list[Tokens] = [[] for _ in prompts]
    finite, waiting = [True] * len(prompts), deque(range(len(prompts)))

    def step(batch: _Batch) -> Iterator[tuple[int, Generated]]:
        going = []
        for place, (row, token, is_finite) in enumerate(batch.step(model, cache_name)):
            new[row].append(token)
            finite[row] &= is_finite
            if is_over(row, new[row]):
                yield row, Generated(new[row], finite[row])
            else:
                going.append(place)
        batch.keep(going)

    joins, batches = not model.is_half, list[_Batch]()
    while waiting or batches:
        while waiting and sum(len(b.rows) for b in batches) < (batch_size if joins else 1):
            rows = [waiting.popleft() for _ in range(1 if joins else min(batch_size, len(waiting)))]
            yield from step(started := _Batch.of(model, prompts, rows))
            joins &= started.can_join
            batches += [started] if started.rows else []
        if batches:
            batch, *others = batches
            if others:
                batch.join(others)
            yield from step(batch)
            batches = [batch] if batch.rows else []


def would_repeat(model: LanguageModel, prompt: Tokens, earlier: Generated) -> bool:
    """Greedy output is unchanged exactly if each of its tokens is still the best next one."""
    tokens = earlier.tokens
    logits = model.logits(model.tensor([prompt + tokens[:-1]]), last=len(tokens))[0]
    is_finite = bool(logits.isfinite().all())
    return logits.argmax(1).tolist() == tokens and is_finite == earlier.is_finite
