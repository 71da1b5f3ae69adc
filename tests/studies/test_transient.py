"""Faults in activations, against plain forward hooks, hand-edited caches and bare runtimes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import small_language
import torch
from ai_edge_litert.interpreter import Interpreter
from command import bitflip
from deployed import onnx_file
from reference import INTEGERS, diff, snapshot
from torch import nn

import bitflip as bf


class Awkward(nn.Module):
    """It works in place, calls two modules twice, and hands a value on unchanged."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(2, 16, 3, padding=1), nn.BatchNorm2d(16)
        self.conv, self.relu = nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(inplace=True)
        self.skip, self.pool, self.fc = nn.Identity(), nn.MaxPool2d(2), nn.Linear(64, 5)

    def forward(self, x):
        x = self.relu(self.norm(self.stem(x)))
        y = self.conv(self.relu(self.conv(x)))
        y += self.skip(x)
        return self.fc(self.pool(y).flatten(1))


class Branching(Awkward):
    def forward(self, x):
        return super().forward(x if x.isfinite().all() or x.sum() else -x)


class Sequences(nn.Module):
    """Its layers see the inputs along the second axis, and then flattened with the positions."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(9, 6), nn.GRU(6, 6)
        self.each, self.fc = nn.Linear(6, 4), nn.Linear(20, 3)

    def forward(self, tokens):
        states, _ = self.gru(self.embed(tokens).transpose(0, 1))
        each = self.each(states.flatten(0, 1)).unflatten(0, (5, -1))
        return self.fc(each.transpose(0, 1).flatten(1))


def inverted(tensor, index, bit):
    tensor = tensor.clone().contiguous()
    mask = -(1 << bit) if bit == 8 * tensor.itemsize - 1 else 1 << bit
    tensor.view(INTEGERS[tensor.itemsize]).view(-1)[index] ^= mask
    return tensor


@torch.no_grad()
def with_a_hook(model, one, name, index, bit):
    if name == "input":
        return model(inverted(one, index, bit))
    path, _, call = name.partition(":output")
    calls = []

    def hook(module, args, output):
        calls.append(None)
        if len(calls) - 1 == int(call[1:] or 0):
            if isinstance(output, tuple):
                return inverted(output[0], index, bit), *output[1:]
            return inverted(output, index, bit)
        return None

    with model.get_submodule(path).register_forward_hook(hook):
        return model(one.clone())


def outcomes_by_hooks(model, inputs, faults):
    clean, outcomes = model(inputs).argmax(1), []
    for number, *address in faults:
        try:
            output = with_a_hook(model, inputs[number : number + 1], *address)
        except IndexError:
            outcomes.append(("due", True))
            continue
        changed = bool(output.argmax() != clean[number])
        kind = "sdc" if changed else "masked"
        outcomes.append((kind if output.isfinite().all() else "due", changed))
    return outcomes


def outcomes_in(run):
    return list(zip(*(run.table[name].to_pylist() for name in ("outcome", "changed")), strict=True))


def random_faults(sizes, inputs, count, bits=(*range(0, 32, 5), *range(23, 32), 30, 30)):
    random = np.random.default_rng(0)
    return [
        (int(random.integers(inputs)), name, int(random.integers(sizes[name])), int(bit))
        for name, bit in zip(
            random.choice(list(sizes), count).tolist(), random.choice(bits, count), strict=True
        )
    ]


SIZES = {"input": 32, "pool:output": 64, "fc:output": 5, ":output": 5}
SIZES |= {f"{name}:output": 256 for name in ("stem", "norm", "relu", "conv", "skip")}
SIZES |= {"relu:output:1": 256, "conv:output:1": 256}


@pytest.fixture
def subject():
    model, inputs = Awkward().eval(), 3 * torch.randn(40, 2, 4, 4)
    return model, bf.Classification(inputs), inputs


@pytest.mark.parametrize(("kind", "method"), [(Awkward, "cached"), (Branching, "hooks")])
def test_named_faults_give_what_forward_hooks_do(kind, method):
    model, inputs = kind().eval(), 3 * torch.randn(40, 2, 4, 4)
    before, faults = snapshot(model), random_faults(SIZES, 40, 2000)
    run = bf.transient(model, bf.Classification(inputs), flips=faults)
    expected = outcomes_by_hooks(model, inputs, faults)
    assert outcomes_in(run) == expected
    assert {kind for kind, _ in expected} == {"masked", "sdc", "due"}
    assert method in run.summary.method
    share = np.mean([kind == "sdc" for kind, _ in expected])
    assert run.summary.outcomes.sdc.interval == (share, share)
    assert run.faults(7) == faults[7:8]
    assert not diff(before, model)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_other_axes_tuples_and_tokens_that_crash():
    model, inputs = Sequences().eval(), torch.randint(9, (30, 5))
    sizes = {"input": 5, "embed:output": 30, "gru:output": 30, "each:output": 20}
    faults = random_faults(sizes, 30, 300)
    run = bf.transient(model, bf.Classification(inputs), flips=faults)
    assert outcomes_in(run) == outcomes_by_hooks(model, inputs, faults)


@pytest.mark.parametrize(
    ("pattern", "reached"),
    [
        ("strided", lambda at: np.arange(at, 256, 32)),
        ("channel", lambda at: at // 16 * 16 + np.arange(16)),
        ("block", lambda at: np.arange(256).reshape(16, 16)[at // 16 :, at % 16 :][:4].flatten()),
    ],
)
def test_patterns(subject, pattern, reached):
    model, task, inputs = subject
    faults = random_faults({"norm:output": 256}, 40, 100)
    spread = [(number, name, reached(at), bit) for number, name, at, bit in faults]
    run = bf.transient(model, task, flips=faults, pattern=pattern)
    assert outcomes_in(run) == outcomes_by_hooks(model, inputs, spread)


def test_samples_cover_the_share_of_all_faults():
    model = nn.Sequential(nn.Linear(4, 24), nn.ReLU(), nn.Flatten(), nn.Linear(24, 3)).eval()
    task = bf.Classification(2 * torch.randn(50, 4))
    sizes = {"input": 4, "0:output": 24, "1:output": 24, "3:output": 3}
    every = [(n, name, *at) for name, s in sizes.items() for n, *at in np.ndindex(50, s, 32)]
    truth = bf.transient(model, task, flips=every).summary.outcomes
    runs = [bf.transient(model, task, margin=0.002, seed=seed) for seed in range(6)]
    uniform = bf.transient(model, task, samples=5000, pattern="single")
    covered = []
    for run in *runs, uniform:
        found = run.summary.outcomes
        assert list(found.by_tensor) == list(sizes)
        groups = [(truth, found)] + [(truth.by_tensor[n], found.by_tensor[n]) for n in sizes]
        for real, own in groups + [(truth.by_bit[b], found.by_bit[b]) for b in (5, 26, 30)]:
            for name in "masked", "sdc", "due":
                low, high = getattr(own, name).interval
                covered.append(low - 1e-12 <= getattr(real, name).share <= high + 1e-12)
    assert np.mean(covered) > 0.93
    for run in runs:
        sdc = run.summary.outcomes.sdc
        assert max(abs(np.array(sdc.interval) - sdc.share)) <= 0.002
        assert len(run.table) < sdc.share * (1 - sdc.share) * (1.96 / 0.002) ** 2  # A uniform one.
    assert len(uniform.table) == 5000
    assert uniform.summary.exposure.exposed_bits == 32 * sum(sizes.values())


def test_a_gpus_mix_and_the_batch_size_changes_no_fault(subject):
    model, task, _ = subject
    one, other = (
        bf.transient(model, task, samples=1000, pattern="gpu", batch_size=n).table for n in (7, 64)
    )
    assert one["index"] == other["index"]
    assert one["pattern"].to_pylist().count("strided") == pytest.approx(450, abs=50)


def test_a_fault_in_one_window_of_a_clip():
    model, clips = nn.Sequential(nn.Linear(4, 4)).eval(), torch.randn(6, 3, 4)
    task = bf.Anomaly(clips, [0, 1] * 3, threshold=1e6)
    run = bf.transient(model, task, flips=[(4, "0:output", 9, bit) for bit in (3, 30)])
    assert run.table["old_value"][0].as_py() == pytest.approx(model(clips)[4, 2, 1].item())
    assert run.table["changed"].to_pylist() == [False, True]


def test_it_resumes_runs_on_workers_and_verifies(subject, tmp_path, interrupt_after):
    model, task, inputs = subject
    torch.export.save(torch.export.export(model, (inputs[:3],)), file := tmp_path / "net.pt2")
    stored, out = interrupt_after(1), tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        bf.transient(file, task, margin=0.003, out=out)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        run = bf.transient(file, task, margin=0.003, out=out, executor=pool)
    assert len(stored) == len(set(stored)) > 1
    assert run.table["index"] == bf.transient(file, task, margin=0.003).table["index"]
    assert "nodes.conv2d_2:output" in run.summary.outcomes.by_tensor
    assert bf.verify(out) == []
    assert "By layer" in (out / "report.html").read_text()


def test_refusals(subject):
    model, task, _ = subject
    for options, message in [
        ({"flips": [(0, "conv:output:2", 0, 0)]}, "Name one of: conv:output:1"),
        ({"flips": [(0, "fc:output", 5, 0)]}, "Choose from 0 to 4"),
        ({"flips": [(40, "input", 0, 0)]}, "Choose from 0 to 39"),
        ({"flips": [(0, "input", 0, 32)]}, "Choose from 0 to 31"),
        ({"flips": [("fc.weight", 0, 0)]}, r"\(input, tensor, index, bit\)"),
        ({"tensors": "fc.weight"}, "no activation 'fc.weight'"),
        ({"samples": 5, "margin": 0.1}, "Give one of them"),
        ({"scales": True}, "strikes no weight"),
    ]:
        with pytest.raises(bf.BitflipError, match=message):
            bf.transient(model, task, **options)
    with pytest.raises(bf.BitflipError, match="can only run whole"):
        bf.transient(model, lambda _: 1.0)


def test_risk(subject):
    run = bf.transient(*subject[:2], samples=500)
    options = {"upset_rate": "1e-9 /bit/hour", "activation_time": "2 ms"}
    (scenario,) = bf.risk(run, inference_interval="40 ms", **options).scenarios
    wrong = np.mean(np.array(run.table["outcome"]) != "masked")
    assert scenario.fit == pytest.approx(run.summary.exposure.exposed_bits * wrong / 20, rel=1e-3)
    assert scenario.fit_interval[0] < scenario.fit < scenario.fit_interval[1]
    with pytest.raises(bf.BitflipError, match="activation_time"):
        bf.risk(run, upset_rate="alsat-1-sram")


def test_an_onnx_file_in_float_and_in_integers(tmp_path):
    random = np.random.default_rng(0)
    first, second, inputs = (random.normal(size=s).astype("f") for s in ((6, 8), (8, 8), (30, 6)))
    nodes = [
        ("MatMul", "x first", "a", {}),
        ("QuantizeLinear", "a scale zero", "codes", {}),
        ("DequantizeLinear", "codes scale zero", "b", {}),
        ("MatMul", "b second", "c", {}),
        ("Add", "c a", "y", {}),
    ]
    constants = {"first": first, "second": second, "scale": np.float32(0.125), "zero": np.int8(0)}
    file = onnx_file(tmp_path / "net.onnx", nodes, constants, ["batch", 6])
    np.save(tmp_path / "inputs.npy", inputs)
    faults = random_faults({"codes": 8}, 30, 60, range(8)) + random_faults({"c": 8}, 30, 60)
    lines = ["input,tensor,index,bit", *(",".join(map(str, fault)) for fault in faults)]
    (tmp_path / "faults.csv").write_text("\n".join(lines))
    flags = "--data", tmp_path / "inputs.npy", "--flips", tmp_path / "faults.csv"
    result = bitflip("transient", file, *flags, "--out", tmp_path / "run")
    assert result.code == 0, result.err

    def answer(number, name=None, index=0, bit=0):
        a = torch.from_numpy(inputs[number] @ first)
        codes = (a * 8).round().clamp(-128, 127).to(torch.int8)
        c = (inverted(codes, index, bit) if name == "codes" else codes) / 8 @ torch.tensor(second)
        return int(((inverted(c, index, bit) if name == "c" else c) + a).argmax())

    changed = [answer(*fault) != answer(fault[0]) for fault in faults]
    assert bf.load(tmp_path / "run").table["changed"].to_pylist() == changed
    assert 10 < sum(changed) < 110


def test_an_int8_tflite_file(shared):
    file = shared / "data" / "mlperf-tiny" / "kws_ref_model.tflite"
    interpreter = Interpreter(str(file))
    interpreter.allocate_tensors()
    (port,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    inputs = np.random.default_rng(0).integers(60, 110, (20, *port["shape"][1:]), np.int8)

    def answer(one):
        interpreter.set_tensor(port["index"], one[None])
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])[0]

    task = bf.Classification(inputs)
    faults = random_faults({port["name"]: 490, result["name"]: 12}, 20, 200, [6, 7])
    expected = []
    for number, name, *at in faults:
        one, clean = torch.from_numpy(inputs[number]), answer(inputs[number])
        faulty = answer(inverted(one, *at).numpy()) if name == port["name"] else None
        faulty = inverted(torch.from_numpy(clean), *at).numpy() if faulty is None else faulty
        expected.append(faulty.argmax() != clean.argmax())
    assert bf.transient(file, task, flips=faults).table["changed"].to_pylist() == expected
    assert any(expected)
    outcomes = bf.transient(file, task, margin=0.01).summary.outcomes
    assert (list(outcomes.by_bit), len(outcomes.by_tensor)) == (list(range(8)), 13)


def test_perplexity_with_a_fault_in_a_layer_or_in_the_cache():
    model, tokenizer = small_language.trained(), small_language.tokenizer()
    task = bf.Perplexity(tokenizer, small_language.TEXT, tokens=41, window=21)
    tokens = torch.tensor([tokenizer.encode(small_language.TEXT)[:20]])
    clean = model(tokens).logits.argmax(2)
    sizes = {"model.layers.0.mlp:output": 20 * 32, "cache:1:values": 2 * 20 * 8}
    faults, expected = random_faults(sizes, 1, 40, [3, 29, 30, 30]), []
    for _, name, index, bit in faults:
        if name.startswith("model"):
            logits = with_a_hook(model, tokens, name, index, bit).logits
        else:
            head, position, channel = np.unravel_index(index, (2, 20, 8))
            cache, steps = None, []
            for at in range(20):
                steps.append(model(tokens[:, at : at + 1], past_key_values=cache))
                cache = steps[-1].past_key_values
                if at == position:
                    own = cache.layers[1].values[0, head, at]
                    own.copy_(inverted(own, channel, bit))
            logits = torch.cat([step.logits for step in steps], 1)
        expected.append(bool((logits.argmax(2) != clean).any()))
    assert bf.transient(model, task, flips=faults).table["changed"].to_pylist() == expected
    assert 5 < sum(expected) < 35
    assert len(bf.transient(model, task, samples=30, tensors="cache:*").table) == 30
