"""GGUF files, against the `gguf` package and the model that a file was written from."""

import hashlib
import math

import gguf
import numpy as np
import pytest
import torch
from command import bitflip
from gguf_writer import KIND, write_gguf
from small_language import TEXT, tokenizer, trained

import bitflip as bf
from bitflip.api.models import open_model
from bitflip.backends.storage import Storage

FIELDS = {
    "F32": {"": 32},
    "F16": {"": 16},
    "BF16": {"": 16},
    "Q8_0": {"": 8, ":scale": 16},
    "Q4_0": {"": 4, ":scale": 16},
    "Q5_0": {"": 5, ":scale": 16},
    "Q4_K": {"": 4, ":scale": 16, ":min": 16, ":subscale": 6, ":submin": 6},
    "Q5_K": {"": 5, ":scale": 16, ":min": 16, ":subscale": 6, ":submin": 6},
    "Q6_K": {"": 6, ":scale": 16, ":subscale": 8},
}
TENSOR, TOKENS = "blk.1.attn_k.weight", torch.tensor([tokenizer().encode(TEXT)])


def quantized(kind):
    """The package cannot encode every type, so one tensor gets random bytes of it."""

    def stored(name, values):
        if name != TENSOR:
            own = KIND.Q8_0 if values.ndim > 1 else KIND.F32
            return gguf.quantize(values, own), own
        if kind.name[-1] != "K":
            return gguf.quantize(values, kind), kind
        shape = gguf.quant_shape_to_byte_shape(values.shape, kind)
        return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), kind

    return stored


def decoded_by_the_package(path):
    with np.errstate(all="ignore"):
        entries = gguf.GGUFReader(path).tensors
        return {own.name: gguf.dequantize(own.data, own.tensor_type) for own in entries}


@pytest.fixture(scope="module")
def wide():
    return trained(width=256, steps=0)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    (folder / "book.txt").write_text(TEXT)
    (folder / "tokenizer.json").write_text("{}")  # Some other model's, which must not be read.
    model = trained(tie_word_embeddings=True)
    return write_gguf(model, tokenizer(), folder / "small.gguf", quantized(KIND.Q5_0))


@pytest.mark.parametrize("kind", FIELDS)
def test_values_and_flips_are_the_packages(kind, wide, tmp_path):
    path = write_gguf(wide, tokenizer(), tmp_path / "model.gguf", quantized(KIND[kind]))
    storage, original = Storage(backend := open_model(path)), path.read_bytes()
    for name, values in decoded_by_the_package(path).items():
        np.testing.assert_array_equal(storage[name].weight.tensor.detach(), values)
    rows = bf.tensors(backend).to_pylist()
    own = [row for row in rows if row["name"].startswith(TENSOR)]
    assert [row["name"] for row in own] == [TENSOR + field for field in FIELDS[kind]]
    assert sum(row["bits"] for row in rows) == 8 * sum(
        entry.n_bytes for entry in gguf.GGUFReader(path).tensors
    )
    random = np.random.default_rng(0)
    for row, bits in zip(own, FIELDS[kind].values(), strict=True):
        places = random.choice(row["bits"], 400, replace=False)
        flips = [(row["name"], int(n // bits), int(n % bits)) for n in places]
        copy = bf.corrupt(backend, flips, out=tmp_path / f"{bits}-{len(row['name'])}.gguf")
        different = np.frombuffer(original, np.uint8) ^ np.fromfile(copy, np.uint8)
        assert np.bitwise_count(different).sum() == len(flips)
        with storage.flipped(flips):
            found = storage[TENSOR].weight.tensor.detach()
            np.testing.assert_array_equal(found, decoded_by_the_package(copy)[TENSOR])
    assert path.read_bytes() == original


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("llama", {"attention_bias": True}), ("qwen2", {})],
)
def test_it_computes_what_its_source_does(family, settings, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    model = trained(family, rope_parameters=rope, **settings)
    path = write_gguf(model, tokenizer(), tmp_path / "model.gguf")
    with torch.no_grad():
        torch.testing.assert_close(bf.load_model(path)(TOKENS).logits, model(TOKENS).logits)


def test_factors_stretch_the_positions(tmp_path):
    model = trained(rope_parameters={"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0})
    factors = {"rope_freqs.weight": np.full(4, 4, np.float32)}
    path = write_gguf(model, tokenizer(), tmp_path / "model.gguf", more=factors)
    with torch.no_grad():
        torch.testing.assert_close(bf.load_model(path)(TOKENS).logits, model(TOKENS).logits)
    assert not bf.tensors(path).to_pylist()[-1]["exposed"]


def test_a_rows_score_is_that_of_the_corrupted_copy(small, tmp_path):
    task = bf.load_task(small.with_name("book.txt"), small)
    flips = [("blk.0.ffn_down.weight:scale", 3, 14), ("token_embd.weight", 77, 7), (TENSOR, 9, 4)]
    flips += [("output_norm.weight", 2, 30)]
    run = bf.scan(small, task, flips=flips, method="exact")
    assert 0 < run.summary.critical < len(flips)
    for number, (flip, score) in enumerate(zip(flips, run.table["score"].to_pylist(), strict=True)):
        model = bf.load_model(bf.corrupt(small, [flip], out=tmp_path / f"{number}.gguf"))
        with torch.no_grad():
            expected = float(model(TOKENS, labels=TOKENS).loss.double().exp())
        assert score == pytest.approx(expected, 1e-3, nan_ok=True) or math.isinf(expected)


def test_every_study_from_the_command(small, tmp_path):
    before, book = hashlib.sha256(small.read_bytes()).digest(), small.with_name("book.txt")
    for study, options in {
        "scan": ["--margin", "0.05", "--scales"],
        "sweep": ["--rates", "1e-4,1e-1", "--trials", "2"],
        "tape": ["--seeds", "0-1", "--scales"],
    }.items():
        result = bitflip(study, small, "--data", book, *options, "--out", tmp_path / study)
        assert result.code == 0, result.err
        assert bf.verify(tmp_path / study) == []
    assert "blk." in (tmp_path / "scan" / "report.html").read_text()
    assert hashlib.sha256(small.read_bytes()).digest() == before


def test_other_types_and_families_are_refused_by_name(tmp_path):
    model, extra = trained(steps=0), {"blk.0.ffn_gate_inp.weight": np.zeros(4, np.float32)}
    for options, cause in (
        ({"stored": quantized(KIND.Q4_1)}, f"{TENSOR} as Q4_1"),
        ({"family": "gemma3"}, "family 'gemma3'"),
        ({"more": extra}, "adds blk.0.ffn_gate_inp.weight"),
    ):
        with pytest.raises(bf.BitflipError, match=cause):
            bf.tensors(write_gguf(model, tokenizer(), tmp_path / "model.gguf", **options))


@pytest.mark.parametrize("length", [0, 3, 200, -40])
def test_a_file_that_is_cut_short(small, length, tmp_path):
    (path := tmp_path / "cut.gguf").write_bytes(small.read_bytes()[:length])
    with pytest.raises(bf.BitflipError, match=r"Cannot read .*cut\.gguf"):
        bf.tensors(path)
