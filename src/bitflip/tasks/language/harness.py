"""Loading and running a task of lm-evaluation-harness."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bitflip.errors import BitflipError, brief
from bitflip.extras import import_extra
from bitflip.spelling import option
from bitflip.text import nearest

EXTRA = "lm-eval"
PYTHON_SEED, OTHER_SEED = 0, 1234
"""The harness's own."""


def loaded(name: str, include_path: str | None) -> dict[str, Any]:
    """The harness's dict of `tasks` and `groups`, with their data."""
    library, is_file = import_extra("lm_eval.tasks", EXTRA), Path(name).is_file()
    manager = library.TaskManager(include_path=include_path, include_defaults=not is_file)
    if not is_file and name not in manager.task_index:
        raise BitflipError(
            f"The harness has no task {name!r}. Choose one such as "
            f"{nearest(name, manager.all_tasks)}, or give a YAML file, or a folder of them with "
            f"{option('include_path')}."
        )
    if not is_file and (manager.task_index[name].cfg or {}).get("unsafe_code"):
        raise _runs_code(name)  # Such a task tries out its code runner as it loads.
    try:
        with _seeded():
            found: dict[str, Any] = manager.load(name)
    except Exception as error:
        raise BitflipError(
            f"The harness cannot load {name} ({brief(error)}). Check the task, and that its data "
            "is on this machine or can be downloaded."
        ) from error
    for task in found["tasks"].values():
        if getattr(task, "UNSAFE_CODE", False):
            raise _runs_code(task.task_name)
        if task.get_config("num_fewshot") is None:
            task.set_config(key="num_fewshot", value=0)
    return found


def evaluated(
    tasks: dict[str, Any], model: Any, tokenizer: Any, limit: int | None, batch_size: int
) -> tuple[dict[str, Any], set[str]]:
    """The harness's results, and the prompts after which it generated from broken logits."""
    watched = _Watched(model)
    runner = import_extra("lm_eval.models.huggingface", EXTRA).HFLM(
        watched, tokenizer=tokenizer, backend="causal", batch_size=batch_size
    )
    runner.set_cache_hook(watched)
    for task in tasks["tasks"].values():
        task.set_fewshot_seed(OTHER_SEED)
    with _seeded():
        evaluate = import_extra("lm_eval.evaluator", EXTRA).evaluate
        return evaluate(runner, tasks, limit=limit, bootstrap_iters=0), watched.broken_prompts


class _Watched:
    """The model, but not as a module: the harness would tie a module's weights anew."""

    def __init__(self, model: Any) -> None:
        self.broken_prompts: set[str] = set()
        self._module, self._was_finite = model, True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        def watch(_: Any, __: Any, output: Any) -> None:
            self._was_finite &= bool(output.logits[:, -1].isfinite().all())

        self._was_finite = True
        with self._module.register_forward_hook(watch):
            return self._module.generate(*args, **kwargs)

    def add_partial(self, kind: str, request: tuple[Any, ...], _: Any) -> None:
        """The harness calls this for each request of the batch that has just run."""
        if kind == "generate_until" and not self._was_finite:
            self.broken_prompts.add(request[0])


@contextmanager
def _seeded() -> Iterator[None]:
    """As the harness's own command seeds them. The caller's generators are put back."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            random.seed(PYTHON_SEED)
            np.random.seed(OTHER_SEED)
            torch.manual_seed(OTHER_SEED)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _runs_code(name: str) -> BitflipError:
    return BitflipError(
        f"{name} runs the code that the model writes, outside any sandbox, so bitflip refuses it. "
        "Use bf.HumanEval, or --data humaneval, which has one."
    )
