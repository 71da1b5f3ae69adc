"""Hardened models against their originals, with Ranger's clamp beside them."""

import sys
from contextlib import contextmanager

import numpy as np
import onnxruntime
import torch
from beyond_classifiers import yolox
from common import CACHE, DATA, best_settings, correct, resnet20, seconds
from files import bare_file, case
from files import best_settings as best_for_a_file
from language import TEXT
from transformers import AutoModelForCausalLM

import bitflip as bf
from bitflip import zoo

MARGINS = {"resnet20": 1.2e-4, "onnx": 1.2e-4, "kws": 3e-4, "yolox": 1.5e-3, "smollm2": 2e-3}


def optimised(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(out := CACHE / f"{path.stem}-{level.lower()}.onnx")
    onnxruntime.InferenceSession(path, options)
    return out


def subjects(name):
    """The original, the hardened model, and a task on which neither was profiled, or only half."""
    if name == "smollm2":
        hub = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model, text = (
            AutoModelForCausalLM.from_pretrained(hub, dtype=torch.float32),
            TEXT.read_text(),
        )
        safer = bf.harden(model, bf.Perplexity(hub, text[10**5 :], tokens=2048), progress=True)
        return model, safer, bf.Perplexity(hub, text, tokens=256)
    if name == "yolox":
        path, task, _ = yolox()
        return (
            path,
            bf.harden(path, task, out=CACHE / "yolox-safer.onnx", margin=None, progress=True),
            task,
        )
    if name == "kws":
        path, inputs, labels = case("kws-int8")
        task = bf.Classification(inputs, labels)
        return (
            path,
            bf.harden(path, task, out=CACHE / "kws-safer.tflite", margin=None, progress=True),
            task,
        )
    model, inputs, labels = resnet20()
    training = np.load(DATA / "cifar10" / "cifar10-train-first10k.npz")["images"][:1000]
    task = bf.Classification(inputs, labels)
    options = {"profile_inputs": zoo.datasets.prepare_images("cifar10", training), "margin": None}
    if name == "resnet20":
        return model, bf.harden(model, task, **options), task
    path = case("resnet20")[0]
    safer = bf.harden(path, task, out=CACHE / "resnet20-safer.onnx", **options)
    return path, safer, task


@contextmanager
def ranger(model):
    """Each batch norm's and each block's output is clamped to the range that it had."""
    layers = ["*bn?", "*downsample.1", "layer?.?", "avgpool"]
    with bf.Monitor(model, resnet20()[1], layers=layers, clamp=True, margin=0, raise_on=()):
        yield


def everything(model):
    kept = (
        row for row in bf.tensors(model).to_pylist() if row["role"] not in ("scale", "zero_point")
    )
    return [row["name"] for row in kept if row["exposed"] or "running_" in row["name"]]


def scanned(model, task, margin, **options):
    """With the verdicts of some critical rows, and of the widest harmless steps, run in full."""
    run = bf.scan(model, task, margin=margin, tensors=everything(model), progress=True, **options)
    summary, table, random = run.summary, run.table, np.random.default_rng(0)
    bits = summary.exposure.exposed_bits
    ends = [round(bits * share) for share in summary.interval or ()]
    print(summary, f"\n{round(bits * summary.critical_share):,} {ends} of {bits:,} are critical")
    is_critical = table["critical"].to_numpy()
    step = np.nan_to_num(
        abs(table["new_value"].to_numpy() - table["old_value"].to_numpy()), nan=9e9
    )
    groups = (is_critical, 10), (~is_critical & (step > 100), 30)
    rows = np.concatenate([random.permutation(np.flatnonzero(own))[:n] for own, n in groups])
    exact = bf.scan(model, task, flips=table.take(rows), method="exact", **options).table
    agreed = (exact["critical"].to_numpy() == is_critical[rows]).sum()
    print(f"{agreed} of {len(rows)} verdicts hold on every input", flush=True)


def bits(name, which="both"):
    model, safer, task = subjects(name)
    options = {"format": "float16"} if name == "smollm2" else {}
    if name == "onnx":  # It has folded constants. The operators of later levels have no twin.
        model, safer = (optimised(own, "ORT_ENABLE_BASIC") for own in (model, safer))
    if which == "both":
        scanned(
            model, task, {"resnet20": 1e-3, "onnx": 1e-3, "kws": None}.get(name, 3e-3), **options
        )
    scanned(safer, task, MARGINS[name], **options)


def cost(name):
    model, safer, _ = subjects(name)
    data = zoo.load_dataset("cifar10", folder=DATA)
    inputs, labels = data.inputs, data.labels
    if name == "resnet20":
        settings = [best_settings(own, inputs[:1000], labels[:1000]) for own in (model, safer)]
        timers = [
            lambda m=m, s=s: seconds(lambda: correct(m, s[0], labels[:1000], s[1]), 3)
            for m, s in zip((model, safer), settings, strict=True)
        ]
        scores = [correct(own, inputs, labels, 100) / len(labels) for own in (model, safer)]
    else:
        arrays = inputs.contiguous().numpy()
        timers = [
            best_for_a_file(bare_file(own, arrays[:1000]), repeats=3)[1] for own in (model, safer)
        ]
        answers = (
            np.concatenate([*bare_file(own, arrays).outputs(2, 20)]) for own in (model, safer)
        )
        scores = [(own.argmax(1) == labels.numpy()).mean() for own in answers]
    before, after = np.min([[timer() for timer in timers] for _ in range(3)], 0)
    print(
        f"{name}: accuracy {scores[0]:.2%} to {scores[1]:.2%}; {after / before:.2f} times as long"
    )


def tolerated(model, task, rates="auto", trials=100):
    options = {"method": "fast", "tensors": everything(model), "progress": True}
    print(bf.sweep(model, task, rates=rates, trials=trials, **options).summary, flush=True)


def passing(model, task):
    summary = bf.transient(model, task, margin=5e-4).summary
    bits = summary.exposure.exposed_bits
    print(
        summary.headline(),
        f"SDC bits: {summary.outcomes.sdc.share * bits:,.0f} of {bits:,}",
        flush=True,
    )


def rate(name):
    """A hardened model fades slowly, so a search near its line takes every input of every trial."""
    *models, task = subjects(name)
    model, safer = (optimised(own, "ORT_ENABLE_ALL") if name == "onnx" else own for own in models)
    tolerated(model, task)
    tolerated(safer, task, [1e-5, 2e-5], trials=300 if name == "onnx" else 100)


def transient(name):
    *models, task = subjects(name)
    for model in models:
        passing(model, task)


def clamp():
    model, inputs, labels = resnet20()
    task = bf.Classification(inputs, labels)
    arranged, size = best_settings(model, inputs, labels)
    before = seconds(lambda: correct(model, arranged, labels, size), 5)
    with ranger(model):
        after = seconds(lambda: correct(model, arranged, labels, size), 5)
        print(f"Ranger: {after / before:.2f} times as long")
        scanned(model, task, 1e-3)
        tolerated(model, task)
        passing(model, task)


if __name__ == "__main__":
    jobs = [f"{kind}:{n}" for kind in ("cost", "rate", "transient") for n in ("resnet20", "onnx")]
    for job in sys.argv[1:] or [*jobs, "clamp", *(f"bits:{name}" for name in MARGINS)]:
        kind, *arguments = job.split(":")
        print(f"\n== {job}", flush=True)
        globals()[kind](*arguments)
