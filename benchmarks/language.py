"""Fast scans of a language model by its perplexity, against the plain loop."""

import sys
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from agreement import compare
from common import CACHE, DATA, measured, report, seconds, uniform_sample_size
from pyarrow import csv
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitflip as bf

MARGIN, TOKENS = 0.002, 256
TEXT = DATA / "text" / "wikitext-2-test.txt"


def subject(size):
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name).encode(TEXT.read_text()[:9999]))
    return name, bf.Perplexity(name, TEXT.read_text(), tokens=TOKENS), tokens[None, :TOKENS]


def in_float16(name):
    """Stored in float16, and computing in float32, which is the quickest here."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.half().float()
    return model


@torch.inference_mode()
def perplexity(model, tokens):
    return float(model(tokens, labels=tokens, use_cache=False).loss.double().exp())


def share(size="135M"):
    name, task, tokens = subject(size)
    with measured() as ours:
        summary = bf.scan(f"hf:{name}", task, format="float16", margin=MARGIN).summary
    print(summary)
    flips = uniform_sample_size(summary.critical_share, MARGIN)
    one_pass = seconds(partial(perplexity, in_float16(name), tokens), 7)
    plain = {f"plain loop on {flips:,.0f} flips (scaled)": one_pass * flips}
    report(f"{size}: the critical share, within {ours.gib:.2f} GiB", ours.seconds, plain)


def agreement(size="135M", each=75):
    """On any bit, on bit 14, and on high bits. For the last two, all tensors are equally likely."""
    name, task, tokens = subject(size)
    if not (cached := CACHE / f"smollm2-{size}-flips.csv").exists():
        model, random, rows = in_float16(name), np.random.default_rng(0), []
        named = list(model.named_parameters())
        by_size = np.array([own.numel() for _, own in named]) / model.num_parameters()
        kinds = (by_size, range(16)), (by_size, [14]), (None, [14]), (None, range(10, 16))
        for chances, bits in kinds:
            for at in random.choice(len(named), int(each), p=chances):
                values = named[at][1].detach().view(-1).numpy()
                index, bit = int(random.integers(len(values))), int(random.choice(bits))
                old = values[index]
                values[index] = (np.float16(old).view("u2") ^ np.uint16(1 << bit)).view("f2")
                score, values[index] = perplexity(model, tokens), old
                rows.append((named[at][0], index, bit, score))
        columns = zip(("tensor", "index", "bit", "score"), zip(*rows, strict=True), strict=True)
        csv.write_csv(pa.table(dict(columns)), cached)
    truth = csv.read_csv(cached)
    run = bf.scan(f"hf:{name}", task, format="float16", flips=truth)
    critical = ~(truth["score"].to_numpy() <= run.summary.threshold)
    compare(size, run.table["critical"].to_numpy(), critical)


if __name__ == "__main__":
    for job in sys.argv[1:] or ["share", "agreement", "share:360M"]:
        kind, *arguments = job.split(":")
        globals()[kind](*arguments)
