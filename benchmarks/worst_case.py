"""The fewest flips that bring ResNet-20 in int8 to 11%, for five batches of training images."""

import statistics
import sys

import numpy as np
from common import DATA, correct, measured, resnet20

import bitflip as bf
from bitflip.zoo.datasets import prepare_images

BATCH, LINE = 128, 0.11

model, inputs, labels = resnet20()
training = np.load(DATA / "cifar10" / "cifar10-train-first10k.npz")["images"]
counts = []
for number in map(int, sys.argv[1:] or range(5)):
    batch = prepare_images("cifar10", training[number * BATCH :][:BATCH])
    task = bf.Classification(inputs, labels)
    with measured() as ours:
        run = bf.worst_case(model, task, format="int8", threshold=LINE, search_inputs=batch)
    with bf.inject(model, run.faults(-1), format="int8"):
        replayed = correct(model, inputs, labels, 100) / len(labels)
    counts.append(run.summary.flips if run.summary.reached else np.inf)
    scores = ", ".join(f"{score:.1%}" for score in run.table["score"].to_pylist())
    print(
        f"{counts[-1]} flips in {ours.seconds:.0f} s: {scores}; replayed {replayed:.1%}", flush=True
    )
print(f"median {statistics.median(counts)}")
