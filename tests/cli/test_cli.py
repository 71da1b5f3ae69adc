import inspect
import json
import pydoc
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from command import bitflip
from reference import small_classifier

import bitflip as bf

FACTORY = """
from torch import nn

def build():
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 3))
"""
SCAN = ["scan", "net.py:build", "--weights", "net.pt", "--data", "data.npz", "--tensors", "2.*"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, inputs, labels = small_classifier()
    state = model.state_dict()
    (tmp_path / "net.py").write_text(FACTORY)
    torch.save(state, "net.pt")
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, "last.ckpt"
    )
    safetensors.torch.save_file(state, "net.safetensors")
    torch.save(model, "pickled.pt")
    torch.save(model[0].state_dict(), "other.pt")
    np.savez("data.npz", inputs=inputs, labels=labels)
    np.savez("short.npz", inputs=inputs, labels=labels[1:])
    np.savez("keys.npz", a=inputs, b=labels)
    for name in ("net.pt", "net.safetensors", "data.npz"):
        (tmp_path / f"cut-{name}").write_bytes((tmp_path / name).read_bytes()[:300])
    (tmp_path / "far.csv").write_text("tensor,index,bit\n2.bias,3,0\n")
    return bf.scan(model, bf.Classification(inputs, labels), tensors="2.*").summary


def test_help_does_not_import_torch():
    code = "import sys, bitflip.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert "scan" in bitflip("--help").out


@pytest.mark.parametrize("weights", ["net.pt", "last.ckpt", "net.safetensors"])
def test_scan_of_a_users_own_files(project, weights):
    done = bitflip(*SCAN, "--weights", weights, "--json")
    assert done.code == 0
    summary = json.loads(done.out)
    assert (summary["critical"], summary["clean_score"]) == (project.critical, 0.9)


def test_verify_exits_with_1_on_a_finding(project, tmp_path):
    assert bitflip(*SCAN, "--out", "run").out.startswith(project.headline())
    assert bitflip("verify", "run").code == 0
    (tmp_path / "run" / "report.html").write_text("")
    assert bitflip("verify", "run").code == 1
    assert bitflip("verify", ".").code == 2


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--weights", "cut-net.pt"], "is truncated"),
        (["--weights", "cut-net.safetensors"], "is truncated"),
        (["--weights", "pickled.pt"], "torch.save(model.state_dict()"),
        (["--weights", "other.pt"], "missing: 0.weight"),
        (["--weights", "absent.pt"], "no file absent.pt"),
        (["--data", "cut-data.npz"], "is truncated"),
        (["--data", "short.npz"], "60 inputs, but the labels"),
        (["--data", "keys.npz"], "has the arrays a, b"),
        (["--data", "cifar"], "cifar10"),
        (["--tensors", "fc.*"], "No tensor matches"),
        (["--flips", "far.csv"], "Index 3 is out of range"),
        (["--out", "."], "something other than a bitflip run"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(project, more, message):
    done = bitflip(*SCAN, *more)
    assert (done.code, done.out) == (2, "")
    assert done.err.startswith("Error: ")
    assert message in done.err


@pytest.mark.parametrize(
    ("model", "message"),
    [("net.py:other", "defines no 'other'"), ("no.py:f", "no file"), ("resnet", "resnet20")],
)
def test_a_model_that_cannot_be_found(project, model, message):
    done = bitflip("scan", model, "--data", "data.npz")
    assert done.code == 2
    assert message in done.err


def test_bits_of_the_published_weight():
    table = json.loads(bitflip("bits", "0.3143", "--format", "float16", "--json").out)
    assert table["word"] == 0x3507
    assert table["flips"][1] == {"bit": 14, "field": "exponent", "word": 0x7507, "value": 20592}
    lines = bitflip("bits", "-0.30925", "--format", "int8", "--largest", "1.510564").out.split("\n")
    assert "0xe6" in lines[0]
    assert lines[2].split()[-2:] == ["0x66", "1.21320891"]


def test_the_demo_is_a_real_scan(tmp_path):
    done = bitflip("demo", "--out", tmp_path)
    run = bf.load(tmp_path)
    assert done.code == 0
    assert run.summary.clean_score > 0.88
    assert run.summary.worst[0].score < 0.2
    assert bf.verify(tmp_path) == []
    assert "Hardening takes the critical bits from" in done.out
    assert "helps this model little" not in (tmp_path / "hardening.html").read_text()


@pytest.mark.parametrize("study", ["scan", "sweep", "tape"])
def test_the_shared_options_appear_one_by_one_in_both_kinds_of_help(study):
    call = getattr(bf, study)
    in_python, on_the_command_line = pydoc.render_doc(call), bitflip(study, "--help").out
    for name in "tensors", "encode", "scales", "arithmetic", "tolerance", "batch_size", "device":
        assert inspect.signature(call).parameters[name].kind == inspect.Parameter.KEYWORD_ONLY
        assert f"        {name}: " in in_python
        assert f"--{name.replace('_', '-')} " in on_the_command_line
    with pytest.raises(TypeError, match=rf"{study}\(\) got an unexpected keyword argument 'ot'"):
        call("fashion-cnn", len, ot="runs/typo")


def test_an_option_is_named_as_the_caller_wrote_it():
    with pytest.raises(bf.BitflipError, match=r"^batch_size is 0\."):
        bf.scan("fashion-cnn", len, batch_size=0)
    done = bitflip("scan", "fashion-cnn", "--data", "fashion-mnist-1k", "--batch-size", 0)
    assert done.err.startswith("Error: --batch-size is 0.")
