"""Hardened models, against exact scans, bare runtimes and a process without bitflip."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import small_language
import torch
from ai_edge_litert.interpreter import Interpreter
from command import bitflip
from deployed import onnx_file
from onnxruntime import quantization
from reference import diff, snapshot
from torch import nn

import bitflip as bf
from bitflip import zoo
from bitflip.zoo.mlperf_tiny import BENCHMARKS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

WITHOUT_BITFLIP = """
import sys, torch
sys.modules["bitflip"] = None
inputs, expected = torch.load("io.pt")
for model in torch.load("safer.pt", weights_only=False), torch.export.load("safer.pt2").module():
    torch.testing.assert_close(model(inputs), expected)
"""


@pytest.fixture(scope="module")
def subject():
    torch.manual_seed(0)
    data = zoo.load_dataset("fashion-mnist-1k")
    inputs = nn.functional.adaptive_avg_pool2d(torch.as_tensor(data.inputs), 8)
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
        *(nn.Conv2d(32, 32, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)),
    )
    optimiser, labels = torch.optim.Adam(model.parameters(), 0.01), torch.as_tensor(data.labels)
    for _ in range(40):
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval(), bf.Classification(inputs[:200], labels[:200]), inputs[:200]


def as_onnx(subject, path, opset=13):
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": opset}
    torch.onnx.export(subject[0], (subject[2][:2],), path, dynamo=False, **options)
    return path


def critical(model, task, each=12, **options):
    """By the plain loop's rules, of the top bits of some words of all that the model stores."""
    flips = [
        (row["name"], int(index), bit)
        for row in bf.tensors(model).to_pylist()
        if row["dtype"] in ("float32", "int32") and row["role"] not in ("scale", "zero_point")
        if row["exposed"] or row["name"].endswith(("_var", "_spare1"))
        for index in np.unique(np.linspace(0, np.prod(row["shape"]) - 1, each).astype(int))
        for bit in (30, 31)
    ]
    return bf.scan(model, task, flips=flips, method="exact", **options).summary.critical


def test_a_module_is_safer_and_runs_without_bitflip(subject, tmp_path):
    model, task, inputs = subject
    before = snapshot(model)
    safer = bf.harden(model, task, out=tmp_path / "safer.pt2", margin=None)
    assert not diff(before, model)
    assert not {p.data_ptr() for p in model.parameters()} & {
        p.data_ptr() for p in safer.parameters()
    }
    assert type(safer) is nn.Sequential
    assert not any(own._forward_hooks for own in safer.modules())
    assert model.state_dict().keys() < safer.state_dict().keys()
    assert safer[6].in_features == 128
    assert torch.equal(safer(inputs).argmax(1), model(inputs).argmax(1))
    assert critical(model, task) > 40 > 2 >= critical(safer, task)

    torch.save(safer, tmp_path / "safer.pt")
    torch.save((inputs[:7], safer(inputs[:7])), tmp_path / "io.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_BITFLIP], cwd=tmp_path, check=True)


def test_its_constants_are_exposed_and_outliers_become_the_mean(subject):
    model, _, inputs = subject
    safer = bf.harden(model, bf.Classification(inputs), profile_inputs=inputs)
    rows = {row["name"]: row for row in bf.tensors(safer).to_pylist()}
    added = {"3.output_ceiling", "3.output_mean", "6.weight_spare1", "1.bias_spare2"}
    assert all(rows[name]["exposed"] for name in added)
    assert "0.output_ceiling" not in rows  # The batch norm's covers it.
    features = model[:3](inputs)
    clean = model[3](features)
    past_the_vote = [("3.bias", 5, 30), ("3.bias_spare2", 5, 30)]
    with bf.inject(safer, past_the_vote), bf.inject(model, past_the_vote[:1]):
        assert model[3](features)[:, 5].abs().min() > 1e30
        clean[:, 5] = clean[:, 5].mean()
        torch.testing.assert_close(safer[3](features), clean)
    shares = [bf.transient(own, bf.Classification(inputs), margin=0.003) for own in (model, safer)]
    assert shares[1].summary.outcomes.sdc.interval[1] < shares[0].summary.outcomes.sdc.interval[0]


def test_a_tiny_model_outvotes_every_flip():
    model, inputs = nn.Linear(4, 3), torch.randn(40, 4)
    model.weight.data[0, 0] = 1.5  # Its bit 30 gives NaN.
    with torch.inference_mode():
        safer = bf.harden(model, task := bf.Regression(inputs))
    assert bf.scan(safer, task, method="exact").summary.critical == 0
    with bf.inject(safer, [("weight", 0, 30), ("weight_spare2", 0, 30)]):
        assert not safer(inputs).isfinite().all()  # No fourth copy hides anywhere.


def test_an_exported_file(subject, tmp_path):
    model, task, inputs = subject
    program = torch.export.export(
        model, (inputs[:3],), dynamic_shapes=[[torch.export.Dim.AUTO, *[None] * 3]]
    )
    torch.export.save(program, file := tmp_path / "net.pt2")
    safer = bf.harden(file, task, out=tmp_path / "safer.pt2", margin=None)
    torch.testing.assert_close(torch.export.load(safer).module()(inputs), model(inputs))
    assert critical(safer, task) <= 2


@pytest.mark.parametrize("opset", [9, 18])
def test_an_onnx_file_stays_safe_once_it_is_optimised(subject, tmp_path, opset):
    file, task = as_onnx(subject, tmp_path / "net.onnx", opset), subject[1]
    safer = bf.harden(file, task, out=tmp_path / "safer.onnx", margin=None)
    onnx.checker.check_model(safer, full_check=True)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(optimised := tmp_path / "optimised.onnx")
    (logits,) = onnxruntime.InferenceSession(safer, options).run(None, {"x": subject[2].numpy()})
    torch.testing.assert_close(torch.tensor(logits), subject[0](subject[2]), atol=1e-4, rtol=0)
    assert critical(file, task) > 25 > 2 >= critical(optimised, task)


def test_integer_biases_of_an_onnx_file(subject, tmp_path):
    file, batches = as_onnx(subject, tmp_path / "net.onnx"), iter([{"x": subject[2].numpy()}])
    reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
    quantization.quantize_static(file, file := tmp_path / "int8.onnx", reader, per_channel=True)
    safer = bf.harden(file, subject[1], out=tmp_path / "safer.onnx", margin=None)
    assert critical(file, subject[1]) > 10 > 0 == critical(safer, subject[1])


@pytest.mark.parametrize(
    ("benchmark", "name"), [("kws", "kws_ref_model"), ("ic", "pretrainedResnet")]
)
def test_a_tflite_file(shared, tmp_path, benchmark, name):
    folder = shared / "data" / "mlperf-tiny"
    inputs = BENCHMARKS[benchmark].read(shared / "data", False).inputs[:40]
    file, task = folder / f"{name}.tflite", bf.Classification(inputs)
    safer = bf.harden(file, task, out=tmp_path / "safer.tflite", margin=None)
    ports = [Interpreter(str(own)).get_output_details()[0] for own in (file, safer)]
    assert ports[0]["name"] == ports[1]["name"]
    assert critical(file, task, 3) > 3 * critical(safer, task, 3) + 10
    biases = [row["name"] for row in bf.tensors(safer).to_pylist() if row["role"] == "bias"]
    assert any(name.endswith("_spare2") for name in biases)


def test_a_language_model_still_writes():
    model, tokenizer = small_language.trained(), small_language.tokenizer()
    safer = bf.harden(model, task := bf.Perplexity(tokenizer, small_language.TEXT, tokens=60))
    prompt = torch.tensor([tokenizer.encode(small_language.TEXT)[:5]])
    texts = [own.generate(prompt, max_new_tokens=9, do_sample=False) for own in (model, safer)]
    assert torch.equal(*texts)
    assert critical(safer, task, 3) < critical(model, task, 3) / 2


def test_shared_layers_and_fused_attention():
    shared = nn.Linear(32, 32)
    encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(shared, encoder, shared, nn.Flatten(), nn.Linear(96, 2)).eval()
    with pytest.warns(bf.BitflipWarning, match=r"cannot protect 1\.self_attn\.in_proj_weight"):
        safer = bf.harden(model, bf.Regression(inputs := torch.randn(60, 3, 32)))
    assert safer[0] is safer[2]
    with torch.no_grad():
        torch.testing.assert_close(safer(inputs), model(inputs))
        with bf.inject(safer, [("1.linear1.weight", 0, 30)]):
            assert safer(inputs).isfinite().all()


def test_the_command_and_its_page(subject, tmp_path):
    file = as_onnx(subject, tmp_path / "net.onnx")
    np.save(tmp_path / "inputs.npy", subject[2].numpy())
    flags = "--data", tmp_path / "inputs.npy", "--out", tmp_path / "safer.onnx"
    done = bitflip("harden", file, *flags, "--json")
    assert done.code == 0, done.err
    result = json.loads(done.out)
    assert (result["held_out"], result["warnings"]) == (100, [])
    assert result["after"]["score"] >= 0.98
    assert result["still_critical"] < result["retried"] / 5
    assert "Hardening takes the critical bits" in (tmp_path / "safer.html").read_text()
    assert "time for the task" in bitflip("harden", file, *flags, "--margin", 0).out


def test_it_says_what_it_costs_and_where_it_cannot_help(subject, tmp_path):
    model, task, inputs = subject
    with pytest.warns(bf.BitflipWarning, match="raise headroom"):
        bf.harden(model, task, profile_inputs=inputs[:1] * 0)
    codes = {"w": np.ones((4, 2), np.uint8)}
    nodes = [("Cast", "x", "q", {"to": 2}), ("MatMulInteger", "q w", "p", {})]
    file = onnx_file(
        tmp_path / "int.onnx", [*nodes, ("Cast", "p", "y", {"to": 1})], codes, ["n", 4]
    )
    (tmp_path / "mine.pt2").write_text("mine")
    for source, options, message in [
        (file, {"out": tmp_path / "safer.onnx"}, "cannot help"),
        (file, {}, r"out='safer\.onnx'"),
        (file, {"out": file}, "left as it is"),
        (model, {"out": tmp_path / "mine.pt2"}, "left as it is"),
        (model, {"triple": "9.*"}, "No tensor that can be tripled"),
        (model, {"headroom": 0.5}, "1 or more"),
        (bf.harden(model, task), {}, "hardened already"),
        (torch.jit.script(model), {}, "TorchScript"),
    ]:
        own = bf.Regression(9 * torch.rand(8, 4)) if source is file else task
        with pytest.raises(bf.BitflipError, match=message):
            bf.harden(source, own, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["int.onnx", "mine.pt2"]
