"""Our verdicts on flips in a Q4_K_M file, against llama.cpp's on a corrupted copy of it.

`llama-quantize` and `llama-perplexity` must be on the path.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from common import CACHE
from language import TEXT
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitflip as bf
from bitflip.api.models import open_model
from bitflip.tasks.language.model import tokenizer_from

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from gguf_writer import write_gguf

MODEL, WINDOW, EACH = "HuggingFaceTB/SmolLM2-135M-Instruct", 128, 10


def quantized():
    if not (path := CACHE / "smollm2-q4_k_m.gguf").exists():
        model, tokenizer = (k.from_pretrained(MODEL) for k in (AutoModelForCausalLM, AutoTokenizer))
        with tempfile.TemporaryDirectory() as folder:
            plain = write_gguf(model, tokenizer, Path(folder, "f16.gguf"), pre="smollm")
            command = ["llama-quantize", plain, path, "Q4_K_M"]
            subprocess.run(command, check=True, capture_output=True)
    return path


def their_perplexity(path, text):
    """It scores only the second half of each window, so only verdicts can be compared."""
    options = ["-c", WINDOW, "--chunks", 2, "-t", torch.get_num_threads()]
    command = ["llama-perplexity", "-m", path, "-f", text, *map(str, options)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.search(r"\[2\]([^,]+),", printed)[1])


@torch.inference_mode()
def ours_as_theirs(model, tokens):
    windows = torch.tensor(tokens[: 2 * WINDOW]).view(2, -1)
    scored = windows.masked_fill(torch.arange(WINDOW) <= WINDOW // 2, -100)
    return float(model(windows, labels=scored).loss.exp())


def high_flips(backend, count):
    """In each kind of field of each type equally often."""
    kinds, random = {}, np.random.default_rng(0)
    rows = bf.tensors(backend, scales=True).to_pylist()
    types = {row["name"]: row["dtype"] for row in rows}
    for row in rows:
        owner, _, field = row["name"].partition(":")
        kinds.setdefault((types[owner], field), []).append(row)
    for rows in (list(kinds.values()) * count)[:count]:
        row = random.choice(rows)
        size = int(np.prod(row["shape"]))
        bit = row["bits"] // size - 1 - ("float" in row["dtype"])
        yield row["name"], int(random.integers(size)), bit


if __name__ == "__main__":
    backend = open_model(path := quantized())
    held = {weight.name: weight.tensor.detach().numpy() for weight in backend.weights}
    entries = gguf.GGUFReader(path).tensors
    equal = sum(
        np.array_equal(held[e.name], gguf.dequantize(e.data, e.tensor_type)) for e in entries
    )
    print(f"{equal} of {len(entries)} tensors equal the package's.")
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text.txt")).write_text(TEXT.read_text()[:4000])
        task = bf.load_task(text, path, tokens=2 * WINDOW, window=WINDOW)
        run = bf.scan(backend, task, flips=list(high_flips(backend, 6 * EACH)))
        rows, clean, agreed = run.table.to_pylist(), their_perplexity(path, text), 0
        ours = ours_as_theirs(backend.module, tokenizer_from(path).encode(text.read_text()))
        print(f"Clean, on the tokens that llama.cpp scores: {ours:.2f}, and {clean:.2f} by it.")
        for critical in True, False:
            for row in [row for row in rows if row["critical"] == critical][:EACH]:
                flip = row["tensor"], row["index"], row["bit"]
                copy = bf.corrupt(backend, [flip], out=Path(folder, "faulty.gguf"))
                theirs = their_perplexity(copy, text)
                agreed += critical != (theirs <= 1.1 * clean)
                print(f"  {flip!s:50}{row['score']:12.5g}{theirs:12.5g}  {row['evidence']}")
    print(f"{agreed} verdicts agree.")
