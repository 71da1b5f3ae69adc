"""Timing, baselines and peers that the benchmarks share."""

import copy
import os
import statistics
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import torch
from torch import nn

from bitflip import zoo
from bitflip.engine.allocator import keep_freed_memory

FILES = Path(os.environ.get("BITFLIP_TEST_FILES", Path(__file__).parents[2] / "shared"))
DATA = FILES / "data" if FILES.is_dir() else None
CACHE = Path(__file__).parents[1] / "runs" / "benchmarks"
CACHE.mkdir(parents=True, exist_ok=True)
LAYOUTS = torch.contiguous_format, torch.channels_last

keep_freed_memory()  # bitflip does this for itself, and the baselines gain as much from it.


def resnet20():
    data = zoo.load_dataset("cifar10-1k", folder=DATA)
    return zoo.load_model("resnet20", folder=DATA), data.inputs, data.labels


def seconds(work, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@contextmanager
def measured():
    """The block's time, and the largest resident memory of the process and its children."""
    result, done, process = SimpleNamespace(gib=0.0), threading.Event(), psutil.Process()

    def watch():
        while not done.wait(0.25):
            with suppress(psutil.NoSuchProcess):
                resident = sum(own.memory_info().rss for own in (process, *process.children()))
                result.gib = max(result.gib, resident / 2**30)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        yield result
    finally:
        result.seconds = time.perf_counter() - start
        done.set()
        watcher.join()


@torch.inference_mode()
def correct(model, inputs, labels, batch_size):
    answers = torch.cat([model(batch).argmax(1) for batch in inputs.split(batch_size)])
    return int((answers == labels).sum())


def best_settings(model, inputs, labels, sizes=(32, 64, 128, 256), layouts=LAYOUTS):
    """The memory layout of the inputs, and the batch size, at which a plain pass is fastest."""
    layouts = (
        [inputs.contiguous(memory_format=f) for f in layouts] if inputs.ndim == 4 else [inputs]
    )
    options = [(layout, size) for layout in layouts for size in sizes]
    # Taking turns, and each option's best time, keeps a busy moment from deciding.
    times = [
        [seconds(lambda o=o: correct(model, o[0], labels, o[1])) for o in options] for _ in range(2)
    ]
    return options[np.min(times, 0).argmin()]


def random_flips(model, count, prefix=""):
    sizes = {n: p.numel() for n, p in model.named_parameters() if n.startswith(prefix)}
    random = np.random.default_rng(0)
    names = random.choice(list(sizes), count, p=np.array([*sizes.values()]) / sum(sizes.values()))
    return [(str(n), int(random.integers(sizes[n])), int(random.integers(32))) for n in names]


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def plain_loop(model, evaluate, flips):
    tensors, results = tensors_of(model), []
    for name, index, bit in flips:
        words = tensors[name].detach().numpy().view(np.uint32)
        words.flat[index] ^= np.uint32(1 << bit)
        results.append(evaluate(model))
        words.flat[index] ^= np.uint32(1 << bit)
    return results


def mrfi_loop(model, evaluate, flips):
    """Returns the seconds a flip, without the time that MRFI takes to set itself up."""
    from mrfi import MRFI, EasyConfig

    total = 0.0
    for name, index, bit in flips:
        module, _, kind = name.rpartition(".")
        fault = {
            "type": "weight",
            "name": [kind],
            "module_fullname": [module],
            "selector": {"method": "FixPosition", "position": index},
            "error_mode": {"method": "FloatFixedBitFlip", "bit": bit, "floattype": "float32"},
        }
        faulty = MRFI(copy.deepcopy(model), EasyConfig({"faultinject": [fault]}))
        total += seconds(lambda faulty=faulty: evaluate(faulty))
    return total / len(flips)


def pytorchfi_for(model, shape):
    from pytorchfi.core import fault_injection

    return fault_injection(model, 1, input_shape=list(shape), layer_types=[nn.Conv2d, nn.Linear])


def uniform_sample_size(share, margin):
    """That gives a share to this margin, with 95% confidence."""
    return share * (1 - share) * (statistics.NormalDist().inv_cdf(0.975) / margin) ** 2


def report(title, ours, others):
    print(f"\n{title}\n  {'bitflip':58}{ours:14,.3f} s")
    for name, theirs in others.items():
        print(f"  {name:58}{theirs:14,.3f} s {theirs / ours:12,.1f} times as long", flush=True)
