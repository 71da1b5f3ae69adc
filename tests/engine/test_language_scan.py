"""Scans by perplexity, against flipping a word by hand and running the whole text."""

import numpy as np
import pytest
import torch
import transformers
from reference import diff, snapshot
from torch import nn

import bitflip as bf

WORDS, WINDOW = 40, 70
TOKENS = torch.arange(7 * 20).remainder(20).mul(7).remainder(WORDS)[:131]


class Numbers:
    def encode(self, text):
        return list(map(int, text.split()))


TASK = bf.Perplexity(Numbers(), " ".join(map(str, TOKENS.tolist())), window=WINDOW)


@pytest.fixture(scope="module")
def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=WORDS, num_hidden_layers=3, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(25):
        optimiser.zero_grad()
        model(TOKENS[None], labels=TOKENS[None]).loss.backward()
        optimiser.step()
    optimiser.zero_grad()
    return model.half().float().eval()


@torch.no_grad()
def by_hand(model):
    """The perplexity, the likeliest tokens, and which logits are finite."""
    windows = TOKENS.split(WINDOW)
    outputs = [model(window[None, :-1]) for window in windows]
    logits = torch.cat([getattr(own, "logits", own)[0] for own in outputs])
    losses = nn.functional.cross_entropy(
        logits, torch.cat([w[1:] for w in windows]), reduction="none"
    )
    return float(losses.double().mean().exp()), logits.argmax(1), logits.isfinite().all(1)


def brute_force(model, flips, **storage):
    with bf.inject(model, [], **storage):
        _, clean, _ = by_hand(model)
    for flip in flips:
        with bf.inject(model, [flip], **storage):
            score, answers, finite = by_hand(model)
        yield score, float((answers != clean).double().mean()), 1 - float(finite.double().mean())


def hard_flips(model, count, **storage):
    rows = [row for row in bf.tensors(model, **storage).to_pylist() if row["exposed"]]
    random, flips = np.random.default_rng(0), []
    for row in random.choice(rows, count):
        size = int(np.prod(row["shape"]))
        width = row["bits"] // size
        bit = random.choice([width - 2, random.integers(width // 2, width), random.integers(width)])
        flips.append((row["name"], int(random.integers(size)), int(bit)))
    return list(dict.fromkeys(flips))


def assert_rows_are_true(run, truth):
    exact = np.array(run.table["evidence"].to_pylist()) == "exact"
    for name, expected in zip(("score", "changed", "nonfinite"), truth.T, strict=True):
        found = run.table[name].to_numpy()[exact]
        np.testing.assert_allclose(found, expected[exact], rtol=1e-3, atol=1e-9)
    critical = ~(truth[:, 0] <= run.summary.threshold)
    assert run.table["critical"].to_pylist() == critical.tolist()
    assert 0 < critical.mean() < 1


@pytest.mark.parametrize(
    ("method", "format"), [("exact", "float32"), ("fast", "float16"), ("fast", "q8_0")]
)
def test_the_verdicts_are_those_of_brute_force(llama, method, format):
    flips, before = hard_flips(llama, 120, format=format, scales=True), snapshot(llama)
    run = bf.scan(llama, TASK, flips=flips, format=format, method=method)
    assert not diff(before, llama)
    assert not any("forward" in vars(module) for module in llama.modules())
    assert_rows_are_true(run, np.array(list(brute_force(llama, flips, format=format))))
    expected = {"exact"} if method == "exact" else {"exact", "sampled", "screened"}
    assert set(run.table["evidence"].to_pylist()) == expected
    assert "plain loop" not in str(run)


def test_blocks_before_the_flip_do_not_run(llama):
    calls, flips = [], [("model.layers.2.mlp.up_proj.weight", n, 29) for n in range(40)]
    with llama.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1)):
        bf.scan(llama, TASK, flips=flips, method="exact")
    assert 0 < len(calls) < 10


def test_an_unlikely_token_that_a_flip_makes_likely_is_not_screened(llama):
    model = transformers.LlamaForCausalLM(llama.config).eval()
    model.load_state_dict(llama.state_dict())
    unused = min(set(range(WORDS)) - set(TOKENS.tolist()))
    with torch.no_grad():
        hidden = model.model(TOKENS[None]).last_hidden_state[0]
        row = torch.linalg.lstsq(hidden, torch.full((len(hidden), 1), -40.0)).solution[:, 0]
        model.lm_head.weight[unused] = row
    flips = [("lm_head.weight", unused * 32 + n, bit) for n in range(32) for bit in (23, 24, 31)]
    assert_rows_are_true(bf.scan(model, TASK, flips=flips), np.array([*brute_force(model, flips)]))


class Block(nn.Linear):
    def forward(self, x, notes):
        notes.append(super().forward(x).tanh())
        return x + notes[0] * notes[-1]


class Odd(nn.Module):
    """Its blocks leave notes for each other, and it may look ahead."""

    def __init__(self, looks_ahead):
        super().__init__()
        self.looks_ahead, self.words = looks_ahead, nn.Embedding(WORDS, 8)
        self.blocks = nn.ModuleList(Block(8, 8) for _ in range(3))

    def forward(self, tokens):
        x, notes = self.words(tokens), type("Notes", (list,), {})()
        for block in self.blocks:
            x = block(x, notes)
        return (x + x.mean(1, True) * self.looks_ahead) @ self.words.weight.T


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_models_that_break_the_assumptions(looks_ahead):
    torch.manual_seed(0)
    flips = hard_flips(model := Odd(looks_ahead), 60)
    run = bf.scan(model, TASK, flips=flips)
    assert_rows_are_true(run, np.array(list(brute_force(model, flips))))
    assert ("depends on later ones" in str(run)) == looks_ahead


def test_a_sample_of_the_bits(llama, tmp_path):
    run = bf.scan(llama, TASK, format="float16", margin=0.02, out=tmp_path / "run")
    critical = run.table.filter(run.table["critical"]).to_pylist()
    flips = [(row["tensor"], row["index"], row["bit"]) for row in critical]
    scores = np.array(list(brute_force(llama, flips, format="float16")))[:, 0]
    assert len(scores) > 20
    assert not (scores <= run.summary.threshold).any()
    assert bf.verify(tmp_path / "run") == []
