"""Strikes on a language model: in its pass over a prompt or a window, or in the cache after it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from bitflip.backends.activations import Activation, Recorder, See, watched
from bitflip.engine.baseline import Baseline
from bitflip.engine.plain import unless_it_crashes
from bitflip.engine.transient.striker import Answers, Striker, Strikes, invert
from bitflip.faults.flips import Index
from bitflip.formats.layout import Words
from bitflip.formats.plain import to_words
from bitflip.tasks.language.generation import CACHE_NAMES, PLAIN, Generated
from bitflip.tasks.language.model import LanguageModel
from bitflip.tasks.logits import logits_in

CACHE = "cache:"
POSITIONS = 2
"""Their axis in a cache, which is `[1, heads, positions, channels]`."""


class LanguageStriker(Striker):
    """An input is a prompt, whose answer is what the model writes, or else a window of text.

    A window's answer is the likeliest next token at each of its positions.
    """

    description = "one inference for each fault"

    def __init__(self, baseline: Baseline) -> None:
        self._backend, self._task = baseline.backend, baseline.task
        self._language = LanguageModel(self._backend.model)
        self._cache_name = next((n for n in CACHE_NAMES if n in self._language.keywords), None)
        self._writes = bool(self._task.openings)
        self._read = self._task.openings or [own[:-1].tolist() for own in self._task.windows]
        self.inputs = len(self._read)
        self._held: tuple[int, Recorder] | None = None
        self._clean = cache(self._answer)
        self._shapes: dict[int, dict[str, tuple[int, ...]]] = {}
        first = self._recorded(0)
        self.activations = {}
        for name, value in first.values.items():
            is_cached = name.startswith(CACHE)
            activation = Activation.of(name, value, is_stored=is_cached or name in first.stored)
            self.activations[name] = replace(activation, channel_axis=-1)

    def sizes(self, activation: Activation) -> Index:
        return np.array([math.prod(self._shape(activation, n)) for n in range(self.inputs)])

    def words(self, activation: Activation, inputs: Index, index: Index) -> Words:
        values = self._recorded(int(inputs[0])).values[activation.name]
        return to_words(values.flatten()[torch.from_numpy(index)])

    def strike(self, activation: Activation, strikes: Strikes) -> Answers:
        changed, due, texts = [], [], []
        for at, number in enumerate(strikes.input.tolist()):
            clean = self._clean(number)
            work = partial(self._struck, activation, number, strikes[at : at + 1])
            generated, text = unless_it_crashes(self._backend, work) or (Generated([], False), None)
            changed.append(text != clean[1] if self._writes else generated[0] != clean[0].tokens)
            due.append(not generated.is_finite)
            texts.append(text)
        return Answers(np.array(changed), np.array(due), texts if self._writes else None)

    def _struck(
        self, activation: Activation, number: int, fault: Strikes
    ) -> tuple[Generated, str | None]:
        shape = self._shape(activation, number)
        faults, index = fault.values_reached(activation, shape)
        where = np.unravel_index(index, shape)

        def see(name: str, value: torch.Tensor) -> torch.Tensor | None:
            if name != activation.name:
                return None
            invert(value := value.clone(), where, fault.bit[faults])
            return value

        # In a window, a value of the cache is struck once it is written, and the rest reads it.
        pauses = activation.name.startswith(CACHE) and not self._writes
        clean = self._clean(number)
        with self._watched(see):
            pause = int(where[POSITIONS].max()) + 1 if pauses else None
            followed = self._follow(number, clean[0].tokens[:-1] if self._writes else [], pause)
        if not self._writes or followed.tokens == clean[0].tokens:
            return followed, clean[1]
        with self._watched(see):
            return self._answer(number)

    def _answer(self, number: int) -> tuple[Generated, str | None]:
        if self._writes:
            return self._task.continuation(self._backend, number)
        return self._follow(number, []), None

    def _follow(self, number: int, written: list[int], pause: int | None = None) -> Generated:
        """The likeliest tokens, from one pass up to the pause and one over all that comes after."""
        language, read = self._language, self._read[number]
        first, rest = read[:pause], read[pause or len(read) :] + written
        keywords = {"use_cache": True, "logits_to_keep": int(self._writes)}
        output = language.call(language.tensor([first]), **keywords)
        logits = [logits_in(output)[0, -int(self._writes) :]]
        if rest and self._cache_name:
            kept = {self._cache_name: getattr(output, self._cache_name)}
            logits.append(language.call(language.tensor([rest]), use_cache=True, **kept).logits[0])
        tokens = [token for own in logits for token in own.argmax(1).tolist()]
        return Generated(tokens, all(own.isfinite().all() for own in logits))

    @contextmanager
    def _watched(self, see: See) -> Iterator[None]:
        def after(module: Any, args: Any, output: Any) -> None:
            hook.remove()
            kept = getattr(output, self._cache_name or "", None)
            for number, layer in enumerate(getattr(kept, "layers", ())):
                for kind in ("keys", "values") if type(layer).__name__ == PLAIN else ():
                    if (new := see(f"{CACHE}{number}:{kind}", getattr(layer, kind))) is not None:
                        setattr(layer, kind, new)

        model = self._language.module
        with watched(model, see), model.register_forward_hook(after) as hook:
            yield

    def _recorded(self, number: int) -> Recorder:
        if self._held is None or self._held[0] != number:
            self._held = None
            with self._backend.keeping_state(), self._watched(recorder := Recorder()):
                self._follow(number, [])
            self._held = number, recorder
            shapes = {name: tuple(value.shape) for name, value in recorder.values.items()}
            self._shapes[len(self._read[number])] = shapes
        return self._held[1]

    def _shape(self, activation: Activation, number: int) -> tuple[int, ...]:
        if (length := len(self._read[number])) not in self._shapes:
            self._recorded(number)
        return self._shapes[length][activation.name]
