"""From the DATA of a command line to a task for a language model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitflip.api.humaneval import HumanEval
from bitflip.backends.huggingface import is_hugging_face
from bitflip.decoding import decoded, start_of
from bitflip.errors import BitflipError
from bitflip.files import read_bytes
from bitflip.tasks.base import Task
from bitflip.tasks.language.lm_eval import LMEval
from bitflip.tasks.language.model import is_gguf
from bitflip.tasks.language.perplexity import Perplexity

HUMANEVAL, LM_EVAL = "humaneval", "lm-eval"
OPTIONS = {
    "perplexity": ("tokens", "window"),
    HUMANEVAL: ("problems", "chat", "max_new_tokens", "sandbox"),
    LM_EVAL: ("limit", "include_path"),
}


def language_task_for(model: str, data: str) -> str | None:
    name = Path(data).name.lower()
    if data.startswith(f"{LM_EVAL}:"):
        return LM_EVAL
    if name == HUMANEVAL or (
        name.endswith((".jsonl", ".jsonl.gz")) and _holds_problems(Path(data))
    ):
        return HUMANEVAL
    return "perplexity" if name.endswith((".txt", ".md")) and _brings_a_tokenizer(model) else None


def _brings_a_tokenizer(model: str) -> bool:
    return is_hugging_face(model) or is_gguf(model)


def _holds_problems(path: Path) -> bool:
    """Any other file of JSON lines is a table."""
    return bool(re.search(rb'"(entry_point|canonical_solution)"\s*:|"HumanEval/', start_of(path)))


def language_task(
    task: str, model: str, data: str, batch_size: int | None, options: Mapping[str, Any]
) -> Task:
    """It needs only the tokenizer, so a mistake shows before the model is fetched."""
    if not _brings_a_tokenizer(model):
        raise BitflipError(
            f"The {task} task needs a tokenizer, and {model} brings none. Give hf:org/name, a "
            "Hugging Face folder or a .gguf file, or build the task in Python."
        )
    options = dict(options) | ({} if batch_size is None else {"batch_size": batch_size})
    if task == LM_EVAL:
        name, _, metric = data.removeprefix(f"{LM_EVAL}:").partition(",")
        return LMEval(model, name, metric=metric or None, **options)
    if task == HUMANEVAL:
        is_named = data.lower() == HUMANEVAL and not Path(data).exists()
        return HumanEval(model, data=None if is_named else data, **options)
    if "\0" in (text := decoded(read_bytes(Path(data)), data)):
        raise BitflipError(f"{data} is not a text file. Give one, in UTF-8.")
    return Perplexity(model, text.replace("\r\n", "\n"), **options)
