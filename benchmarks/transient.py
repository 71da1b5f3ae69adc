"""Faults in activations, against forward hooks and against a cache that is edited by hand."""

import sys

import numpy as np
import torch
from common import (
    DATA,
    best_settings,
    correct,
    measured,
    report,
    resnet20,
    seconds,
    uniform_sample_size,
)

import bitflip as bf

MARGIN = 0.0002


def share():
    model, inputs, labels = resnet20()
    with measured() as ours:
        summary = bf.transient(model, bf.Classification(inputs, labels), margin=MARGIN).summary
    print(summary)
    faults = uniform_sample_size(summary.outcomes.sdc.share, MARGIN)
    arranged, size = best_settings(model, inputs, labels)
    each = seconds(lambda: correct(model, arranged, labels, size), 5) / len(inputs)
    plain = {f"a batched inference for each of {faults:,.0f} faults (scaled)": each * faults}
    report(f"The SDC share, within {ours.gib:.2f} GiB", ours.seconds, plain)


@torch.no_grad()
def agreement():
    """On 2,000 rows of a sample, which is rich in wide steps."""
    model, inputs, labels = resnet20()
    task, clean = bf.Classification(inputs, labels), model(inputs).argmax(1)
    table = bf.transient(model, task, margin=0.0005, tensors="*:output").table
    rows = table.take(np.random.default_rng(0).choice(len(table), 2000, replace=False)).to_pylist()
    agreed = 0
    for row in rows:

        def hook(module, args, output, row=row):
            output = output.clone()
            output.numpy().view(np.uint32).flat[row["index"]] ^= np.uint32(1 << row["bit"])
            return output

        with model.get_submodule(row["tensor"].removesuffix(":output")).register_forward_hook(hook):
            logits = model(inputs[row["input"]][None])
        outcome = "sdc" if logits.argmax() != clean[row["input"]] else "masked"
        agreed += row["outcome"] == (outcome if logits.isfinite().all() else "due")
    unmasked = sum(row["outcome"] != "masked" for row in rows)
    print(f"{agreed} of {len(rows)} outcomes agree; {unmasked} are not masked")


@torch.no_grad()
def cache():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, limit = "HuggingFaceTB/SmolLM2-135M-Instruct", 24
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    task = bf.HumanEval(name, problems=[23, 53], max_new_tokens=limit, data=DATA)
    drawn = bf.transient(model, task, samples=20, tensors="cache:*", tolerance=0.6).table
    faults = [(r["input"], r["tensor"], r["index"], 30) for r in drawn.to_pylist()]
    rows, agreed = bf.transient(model, task, flips=faults, tolerance=0.6).table.to_pylist(), 0
    for row in rows:
        _, layer, kind = row["tensor"].split(":")
        output, tokens = model(torch.tensor([task.openings[row["input"]]])), []
        kept = output.past_key_values
        values = getattr(kept.layers[int(layer)], kind).numpy()
        values.view(np.uint32).flat[row["index"]] ^= np.uint32(1 << row["bit"])
        for _ in range(limit):
            tokens.append(int(output.logits[0, -1].argmax()))
            output = model(torch.tensor([tokens[-1:]]), past_key_values=kept)
        agreed += tokenizer.decode(tokens).startswith(row["text"])
    changed = sum(row["changed"] for row in rows)
    print(f"{agreed} of {len(rows)} texts agree up to their stop; {changed} have changed")


if __name__ == "__main__":
    for job in sys.argv[1:] or ["share", "agreement", "cache"]:
        globals()[job]()
