"""The published experiment, and the smaller one that suits a CPU."""

from dataclasses import dataclass, replace

import torch

PUBLISHED_MODEL = "hf:Qwen/Qwen2.5-Coder-3B-Instruct"
QUANTIZED = ("q8_0", "q4_0")
GPU_MEMORY_NEEDED = 24 * 2**30
"""For its own bfloat16 weights, the float32 that holds their float16 form, and a batch."""


@dataclass(frozen=True)
class Protocol:
    """The defaults are what a stored plan means where it is silent.

    Attributes:
        only_solved: Whether `problems` are all that the model solves. They are found as it begins.
        formats: In which the tapes are played again, with their scales exposed.
    """

    model: str = PUBLISHED_MODEL
    problems: tuple[int, ...] | None = None
    chat: bool = True
    max_new_tokens: int = 512
    seeds: int = 7
    length: int = 500_000
    only_solved: bool = False
    formats: tuple[str, ...] = ()

    @property
    def is_full(self) -> bool:
        return self.problems is None and not self.only_solved

    def differences(self) -> list[str]:
        """How it differs from the published experiment."""
        found = []
        if self.model != PUBLISHED_MODEL:
            found.append(f"The model is {self.model}, and not Qwen2.5-Coder-3B.")
        if self.only_solved:
            found.append(f"It is scored on the {len(self.problems or ())} problems that it solves.")
        elif self.problems is not None:
            found.append(
                f"It is scored on {len(self.problems)} short problems, chosen from those that "
                "SmolLM2-135M-Instruct solves, and not on all 164."
            )
        prompt = "a chat template" if self.chat else "plain completion"
        return [
            *found,
            f"It is asked by {prompt}, for at most {self.max_new_tokens} tokens. The original's "
            "prompt is not known to us.",
            "A model is dead once it has lost over a tenth of its clean score.",
            "The tapes are our own, so the numbers compare only as distributions.",
        ]


PUBLISHED = Protocol(formats=QUANTIZED)
SMALL = replace(
    PUBLISHED,
    model="hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    chat=False,
    max_new_tokens=128,
    only_solved=True,
)


def has_enough_gpu_memory() -> bool:
    return torch.cuda.is_available() and torch.cuda.mem_get_info()[0] >= GPU_MEMORY_NEEDED


def protocol_for(model: str | None, *, full: bool) -> Protocol:
    if model is None:
        return PUBLISHED if full or has_enough_gpu_memory() else SMALL
    if model == SMALL.model:
        return replace(SMALL, only_solved=not full)
    return replace(PUBLISHED, model=model)
