"""The search for the fewest flips, against brute force and against replaying its answer."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from command import bitflip
from reference import diff, snapshot
from torch import nn

import bitflip as bf

OPTIONS = {"format": "int8", "threshold": 0.4, "beam": 2, "tries": 40}


@pytest.fixture(scope="module")
def subject():
    torch.manual_seed(0)
    labels = torch.arange(300) % 3
    inputs = torch.randn(3, 6)[labels] * 1.5 + torch.randn(300, 6) / 2
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval(), inputs[:200], labels[:200], inputs[200:]


def search(subject, **options):
    model, inputs, labels, others = subject
    task = bf.Classification(inputs, labels)
    return bf.worst_case(model, task, **OPTIONS | {"search_inputs": others} | options)


def accuracy_with(subject, flips):
    model, inputs, labels, _ = subject
    with bf.inject(model, flips, format="int8"):
        return int((model(inputs).argmax(1) == labels).sum()) / len(labels)


def test_replaying_the_flips_gives_every_score(subject):
    before, run = snapshot(subject[0]), search(subject)
    assert not diff(before, subject[0])
    scores = run.table["score"].to_pylist()
    assert scores == [accuracy_with(subject, run.faults(row)) for row in range(len(scores))]
    assert scores[-1] < 0.4 <= min(scores[:-1])
    assert (run.summary.reached, run.summary.flips) == (True, len(scores))
    assert "upper bound" in run.summary.headline()


def test_it_needs_no_more_than_a_greedy_search_of_every_bit_with_the_labels(subject):
    every = [
        (name, n, 7) for name, size in (("0.weight", 72), ("2.weight", 36)) for n in range(size)
    ]
    flips = []
    while accuracy_with(subject, flips) >= 0.4:
        flips.append(min(every, key=lambda flip: accuracy_with(subject, [*flips, flip])))
        every.remove(flips[-1])
    assert search(subject, beam=4, tries=512).summary.flips <= len(flips)


def test_a_budget_that_runs_out_gives_the_best_found(subject):
    run = search(subject, threshold=0.01, max_flips=2)
    assert not run.summary.reached
    assert run.table["score"][-1].as_py() == accuracy_with(subject, run.faults(-1)) < 1
    assert "No sequence of up to 2 flips" in str(run)


def test_one_flip_ruins_float32_by_any_kind_of_task(subject):
    model, inputs, labels, _ = subject

    def accuracy(model):
        return float((model(inputs).argmax(1) == labels).double().mean())

    for task in bf.Classification(inputs, labels), bf.Regression(inputs), accuracy:
        (row,) = bf.worst_case(model, task, tries=16).table.to_pylist()
        flip = row["tensor"], row["index"], row["bit"]
        assert bf.scan(model, task, flips=[flip], method="exact").summary.critical == 1
    with pytest.raises(bf.BitflipError, match="Leave out search_inputs"):
        bf.worst_case(model, accuracy, search_inputs=inputs)


def test_search_inputs_that_do_not_fit(subject):
    with pytest.raises(bf.BitflipError, match="cannot run on inputs"):
        search(subject, search_inputs=torch.zeros(9, 5))


def test_it_resumes_runs_on_workers_and_verifies(subject, tmp_path, interrupt_after):
    stored = interrupt_after(2)
    with pytest.raises(KeyboardInterrupt):
        search(subject, out=tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        search(subject, out=tmp_path, executor=pool)
    assert len(stored) == len(set(stored)) > 2
    assert bf.load(tmp_path).table == search(subject).table
    assert bf.verify(tmp_path) == []
    assert "The flips, in order" in (tmp_path / "report.html").read_text()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_command_on_a_file(subject, tmp_path):
    model, inputs, labels, others = subject
    axes, file = {"x": {0: "batch"}}, tmp_path / "net.onnx"
    torch.onnx.export(model, (inputs,), file, dynamo=False, input_names=["x"], dynamic_axes=axes)
    np.savez(tmp_path / "test.npz", inputs=inputs.numpy(), labels=labels.numpy())
    np.save(tmp_path / "search.npy", others.numpy())
    data = "--data", tmp_path / "test.npz", "--search-inputs", tmp_path / "search.npy"
    result = bitflip("worst-case", file, *data, "--tries", 16, "--out", tmp_path / "run")
    assert result.code == 0, result.err
    assert "1 flip suffices" in result.out
    assert "100 other inputs" in result.out
