"""Fast scans of a detector, a sentence encoder and an anomaly detector, against the plain loop."""

import sys
import tempfile

import numpy as np
import torch
from agreement import compare
from common import CACHE, DATA, measured, report, seconds, uniform_sample_size
from files import Onnx, TFLite, best_settings
from pyarrow import csv
from transformers import AutoModel, AutoTokenizer

import bitflip as bf
from bitflip.zoo.mlperf_tiny import BENCHMARKS

MARGIN = 0.003


def yolox():
    """The model, its task, and a timer of one pass. The plain loop gets its scores for free."""
    path = DATA / "deployed" / "yolox_nano.onnx"
    task = bf.load_task(DATA / "coco", path, decoder="yolox")
    images = np.ascontiguousarray(task.inputs.args[0], np.float32)
    return path, task, lambda: best_settings(Onnx(path, images), [1], repeats=2)[1]


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    lines = (DATA / "text" / "sst2-dev.tsv").read_text().splitlines()[1:201]
    sentences = [max(line.split("\t"), key=len) for line in lines]
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    tokens = dict(tokenizer(sentences, padding=True, return_tensors="pt"))
    by_length = sorted(sentences, key=lambda sentence: len(tokenizer.tokenize(sentence)))
    parts = (by_length[start : start + 25] for start in range(0, 200, 25))
    batches = [tokenizer(part, padding=True, return_tensors="pt") for part in parts]

    @torch.inference_mode()
    def one_pass():
        return seconds(lambda: [model(**batch) for batch in batches], 3)

    return model, bf.Regression(tokens, metric="cosine"), lambda: one_pass


def anomaly():
    path, data = DATA / "mlperf-tiny" / "ad01_fp32.tflite", BENCHMARKS["ad"].read(DATA, False)
    windows = np.asarray(data.inputs).reshape(-1, 640)
    task = bf.Anomaly(data.inputs, data.labels)
    return path, task, lambda: best_settings(TFLite(path, windows), [49, 196, 784])[1]


def share(name):
    model, task, timer = globals()[name]()
    before = (one_pass := timer())()
    with measured() as ours:
        summary = bf.scan(model, task, margin=MARGIN, progress=True).summary
    print(summary)
    flips = uniform_sample_size(summary.critical_share, MARGIN)
    plain = {f"plain loop on {flips:,.0f} flips (scaled)": min(before, one_pass()) * flips}
    report(f"{name}: the critical share, within {ours.gib:.2f} GiB", ours.seconds, plain)


def census(name, every=1):
    """With `every`, of all bits of every so many words."""
    model, task, timer = globals()[name]()
    rows, flips = [row for row in bf.tensors(model).to_pylist() if row["exposed"]], None
    if (every := int(every)) > 1:
        words = ((row["name"], i) for row in rows for i in range(0, row["bits"] // 32, every))
        flips = [(*word, bit) for word in words for bit in range(32)]
    before = (one_pass := timer())()
    with tempfile.TemporaryDirectory() as folder, measured() as ours:
        summary = bf.scan(model, task, flips=flips, out=folder, progress=True).summary
    print(summary)
    plain = {"plain loop (scaled)": min(before, one_pass()) * summary.flips}
    report(f"{name}: {summary.flips:,} flips, within {ours.gib:.2f} GiB", ours.seconds, plain)


def agreement(name, each=75):
    """On any bit, on bit 30, and on high bits. For the last two, all tensors are equally likely."""
    model, task, _ = globals()[name]()
    if not (cached := CACHE / f"{name}-flips.csv").exists():
        rows = [row for row in bf.tensors(model).to_pylist() if row["exposed"]]
        sizes, random = np.array([row["bits"] // 32 for row in rows]), np.random.default_rng(0)
        by_size, high = sizes / sizes.sum(), range(23, 32)
        flips = [
            (rows[at]["name"], int(random.integers(sizes[at])), int(random.choice(bits)))
            for chances, bits in ((by_size, range(32)), (by_size, [30]), (None, [30]), (None, high))
            for at in random.choice(len(rows), int(each), p=chances)
        ]
        table = bf.scan(model, task, flips=flips, method="exact", progress=True).table
        csv.write_csv(table.select(["tensor", "index", "bit", "score", "critical"]), cached)
    names = csv.ConvertOptions(column_types={"tensor": "string"})
    truth = csv.read_csv(cached, convert_options=names)
    run = bf.scan(model, task, flips=truth)
    compare(name, run.table["critical"].to_numpy(), truth["critical"].to_numpy())


if __name__ == "__main__":
    jobs = ["share:yolox", "share:minilm", "census:anomaly"]
    jobs += [f"agreement:{job.partition(':')[2]}" for job in jobs]
    for job in sys.argv[1:] or jobs:
        kind, *arguments = job.split(":")
        globals()[kind](*arguments)
