import ast
import copy
import inspect
import json
import math
import re
import shutil
import textwrap

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from command import bitflip
from reference import diff, snapshot

import bitflip as bf
from bitflip.api.models import open_model
from bitflip.backends.storage import Storage
from bitflip.reproduce.cosmic_rays import experiment
from bitflip.reproduce.cosmic_rays.protocol import Protocol
from bitflip.tasks.language import stopping
from bitflip.zoo.humaneval import official_problems

LEARNT = [23, 27, 28, 45, 53, 60]
PROBLEMS = [*LEARNT, 55, 83]
LIMIT = 40
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<reply>"


@pytest.fixture(scope="module")
def problems(shared):
    return official_problems(shared / "data", False)


@pytest.fixture(scope="module")
def coder(problems, tmp_path_factory):
    """The folder of a small Llama in bfloat16, which has learnt some solutions by heart."""
    texts = [problems[n].prompt + problems[n].canonical_solution + "\ndef f" for n in LEARNT]
    pieces = tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, 420, 1, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces._tokenizer, eos_token="<end>", pad_token="<end>"
    )
    tokenizer.chat_template = TEMPLATE
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    starts = [tokenizer.encode(problems[n].prompt.rstrip()) for n in LEARNT]
    rows = [
        start + tokenizer.encode(text[len(problems[n].prompt.rstrip()) :])
        for n, start, text in zip(LEARNT, starts, texts, strict=True)
    ]
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    optimiser = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(120):
        optimiser.zero_grad()
        model(tokens, labels=tokens.masked_fill(tokens == 0, -100)).loss.backward()
        optimiser.step()
    folder = tmp_path_factory.mktemp("coder")
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def task(coder, shared):
    return bf.HumanEval(
        coder, problems=PROBLEMS, max_new_tokens=LIMIT, batch_size=3, data=shared / "data"
    )


def by_transformers(model, tokenizer, problem):
    tokens = torch.tensor([tokenizer.encode(problem.prompt.rstrip())])
    new = model.generate(tokens, max_new_tokens=LIMIT, do_sample=False)[0, tokens.shape[1] :]
    return re.split(r"\n(?:class|def|#|if|print|assert)|<end>", tokenizer.decode(new))[0]


def test_some_problems_alone_give_their_records_among_all(coder, task):
    backend, some = open_model(bf.load_model(coder).float()), np.array([1, 4, 6])
    flips = [("model.layers.1.mlp.down_proj.weight", index, 31) for index in range(0, 4608, 5)]
    with backend.evaluating():
        task, _ = task.baseline(backend, 3, False)
        with Storage(backend).flipped(flips):
            whole, part = task.evaluate(backend, 3).records, task.records_in(backend, 3, some)
    assert all(torch.equal(part[name], column[some]) for name, column in whole.items())


def test_completions_are_those_of_transformers(coder, task, problems):
    model, tokenizer = bf.load_model(coder), transformers.AutoTokenizer.from_pretrained(coder)
    flips = [("model.layers.1.mlp.down_proj.weight", index, 15) for index in range(0, 4608, 5)]
    rows = bf.explain(model, task, flips).to_pylist()
    assert [row["passed_before"] for row in rows] == [n in LEARNT for n in PROBLEMS]
    assert {row["changed"] for row in rows} == {False, True}
    for side, own in ("before", []), ("after", flips):
        with bf.inject(model, own, arithmetic="float32"):
            for number, row in zip(PROBLEMS, rows, strict=True):
                expected = by_transformers(model, tokenizer, problems[number])
                # Only what cannot pass may be cut short.
                assert expected.startswith(row[side].rstrip())
                assert expected == row[side] or not row[f"passed_{side}"]
                assert len(row[side]) >= min(len(expected), 10)


@pytest.mark.filterwarnings("ignore:The clean model solves")
def test_a_tape_on_code_replays_and_shows_the_output(coder, task, tmp_path):
    model = bf.load_model(coder)
    before, options = snapshot(model), {"seeds": [1], "format": "float16", "tolerance": 0.4}
    run = bf.tape(model, task, **options, out=tmp_path)
    assert diff(before, model) == set()
    assert "computed in float32" in str(run.summary)
    exact = bf.tape(model, task, **options, method="exact")
    assert run.table["flips"] == exact.table["flips"]
    for number, fate in enumerate(run.summary.fates):
        with run.inject(model, number):
            assert task(model) == fate.score_after
        with bf.inject(model, run.faults(number)[:-1], format="float16", arithmetic="float32"):
            assert task(model) == fate.score_before
        assert "return" in fate.example.before != fate.example.after
    assert "what the model wrote for HumanEval/" in (tmp_path / "report.html").read_text()
    recorded = json.loads((tmp_path / "run.json").read_text())["task"]
    assert (recorded["max_new_tokens"], list(map(len, recorded["batches"]))) == (LIMIT, [3, 3, 2])


@pytest.mark.parametrize("arithmetic", ["float32", "native"])
def test_an_unchanged_model_generates_nothing_and_a_dead_one_stops(coder, shared, arithmetic):
    model, calls = bf.load_model(coder), []
    task = bf.HumanEval(coder, problems=LEARNT, batch_size=3, data=shared / "data")
    model.register_forward_pre_hook(lambda _, given: calls.append(len(given[0])))

    def cost(flips):
        calls.clear()
        rows = bf.explain(model, task, flips, arithmetic=arithmetic)
        return sum(calls), sum(rows["passed_after"].to_pylist())

    harmless, passed = cost([("model.norm.weight", 0, 0)])
    assert (passed, calls[-6:]) == (6, [1] * 6)
    dead, passed = cost([("model.norm.weight", index, 15) for index in range(48)])
    assert passed == 0
    assert dead - harmless < 6 * 512 / 4


def test_the_experiment_reports_both_tapes(coder, shared, tmp_path, monkeypatch):
    protocol = Protocol(str(coder), (23, 53), False, LIMIT, seeds=1, length=100)
    monkeypatch.setattr(experiment, "protocol_for", lambda model, full: protocol)
    with pytest.warns(bf.BitflipWarning, match="solves 2 of 2 problems, so losing a single one"):
        result = experiment.run(data=shared / "data", out=tmp_path, progress=False)
    bare, shielded = (bf.load(tmp_path / name).faults(0) for name in ("unshielded", "shielded"))
    assert [flip for flip in bare if flip.bit != 14][:5] == shielded[:5]
    assert (
        result.shielded.exposure.exposed_bits * 16 == result.unshielded.exposure.exposed_bits * 15
    )
    assert "2 short problems" in (tmp_path / "report.html").read_text()
    assert bf.verify(tmp_path) == []
    shutil.rmtree(tmp_path / "shielded")
    assert bf.verify(tmp_path) == ["shielded/manifest.json is missing."]

    # As the first release left its folders: with fewer settings, and other problems than today's.
    plan = json.loads((tmp_path / "plan.json").read_text())
    del plan["protocol"]["only_solved"], plan["protocol"]["formats"]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    today = Protocol(str(coder), only_solved=True, formats=("q8_0",))
    monkeypatch.setattr(experiment, "protocol_for", lambda model, full: today)
    with pytest.warns(bf.BitflipWarning, match="solves 2 of 2"):
        again = experiment.run(data=shared / "data", out=tmp_path, progress=False)
    assert (again.protocol, again.shielded.fates) == (protocol, result.shielded.fates)
    assert bf.verify(tmp_path) == []


@pytest.mark.filterwarnings("ignore:The clean model solves")
def test_the_experiment_finds_its_problems_and_plays_quantized_tapes(
    coder, shared, problems, tmp_path, monkeypatch
):
    monkeypatch.setattr("bitflip.api.humaneval.official_problems", lambda *_: problems[22:30])
    sizes = {"seeds": 1, "length": 50, "only_solved": True, "formats": ("q8_0",)}
    protocol = Protocol(str(coder), None, False, LIMIT, **sizes)
    monkeypatch.setattr(experiment, "protocol_for", lambda model, full: protocol)
    result = experiment.run(out=tmp_path, progress=False)
    assert result.protocol.problems == (23 - 22, 27 - 22, 28 - 22)
    assert bf.load(tmp_path / "q8_0").summary.format == "q8_0"
    assert "in Q8_0" in result.headline()
    assert bf.verify(tmp_path) == []


def test_no_beginning_of_real_code_is_given_up_on(problems):
    programs = [p.prompt + p.canonical_solution for p in problems[::4]]
    own = [inspect.getsource(thing) for thing in (textwrap.dedent, ast.literal_eval, json.loads)]
    for program in programs + own:
        for line in re.finditer(r"\w+|\n|[^\w\s]", program):
            assert not stopping.is_beyond_repair(program[: line.end()]), program[: line.end()]


def test_a_chat_prompt_goes_through_the_template(coder, shared, problems):
    task = bf.HumanEval(coder, problems=[53], chat=True, data=shared / "data")
    text = transformers.AutoTokenizer.from_pretrained(coder).decode(task.prompts[0].tokens)
    assert text.startswith("<user>Complete")
    assert text.endswith("<reply>```python\n" + problems[53].prompt.rstrip())


def test_perplexity_is_that_of_transformers_and_works_in_every_study(coder, problems):
    model, tokenizer = bf.load_model(coder), transformers.AutoTokenizer.from_pretrained(coder)
    text = problems[53].prompt + problems[23].prompt
    task = bf.Perplexity(tokenizer, text, window=32, batch_size=2)
    windows = torch.tensor([tokenizer.encode(text)]).split(32, 1)
    with bf.inject(model, [], arithmetic="float32"), torch.no_grad():
        losses = [
            model(w, labels=w).loss.item() * (w.shape[1] - 1) for w in windows if w.numel() > 1
        ]
    expected = math.exp(sum(losses) / sum(w.shape[1] - 1 for w in windows))

    tape = bf.tape(model, task, seeds=range(3), format="float16", shield=[14])
    assert tape.summary.clean_score == pytest.approx(expected, rel=1e-4)
    with tape.inject(model, 0):
        assert task(model) == tape.summary.fates[0].score_after > 1.1 * expected
    sweep = bf.sweep(model, task, rates=[1e-9, 0.1], trials=2)
    assert sweep.table["critical"].to_pylist() == [False, False, True, True]
    scan = bf.scan(model, task, tensors="model.norm.weight", margin=0.1)
    assert 0 < scan.summary.critical < len(scan.table) < 48 * 16
    with pytest.raises(bf.BitflipError, match="fixes its own batches"):
        bf.tape(model, task, batch_size=5)


def test_smollm_dies_of_bit_14(shared):
    text = shared / "data" / "text" / "wikitext-2-test.txt"
    flags = "--data", text, "--tokens", 48, "--format", "float16", "--seeds", "0", "--look-back", 0
    done = bitflip("tape", "hf:HuggingFaceTB/SmolLM2-135M-Instruct", *flags, "--json")
    summary = json.loads(done.out)
    assert summary["exposure"]["exposed_bits"] == 134_515_008 * 16
    assert [(fate["bit"], fate["flips"] < 200) for fate in summary["fates"]] == [(14, True)]


def test_what_cannot_work_is_said_before_the_long_part(coder, shared, tmp_path):
    def error(model, *flags):
        done = bitflip("tape", model, "--data", shared / "data/text/HumanEval.jsonl.gz", *flags)
        assert done.code == 2
        return done.err

    assert "solves 0 of 2 problems" in error(coder, "--problems", 2, "--max-new-tokens", 4)
    assert "Cannot load a tokenizer" in error(f"hf:{tmp_path}/no/such")
    assert "has no option --tokens" in error(coder, "--tokens", 9)
    assert "numbers from 0 to 163" in error(coder, "--problems", "3,164")

    for file in coder.glob("[ct]*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert "Cannot load the model" in error(tmp_path)  # As after a download that broke off.
    config = json.loads((coder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 10**10}))
    assert re.search(r"take 5.2 TiB, and .* free", error(tmp_path))


class Adapter(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask=None, **keywords):
        return self.inner(input_ids, attention_mask=attention_mask, **keywords)


def test_wrapped_models_and_those_made_for_inference(coder, task, problems):
    model = bf.load_model(coder)
    assert task(Adapter(model)) == task(model) > 0
    perplexity = bf.Perplexity(coder, problems[23].prompt)
    with torch.inference_mode():
        twin = copy.deepcopy(model)
    runs = [bf.tape(m, perplexity, seeds=0, tolerance=1, look_back=0) for m in (model, twin)]
    assert runs[0].table.equals(runs[1].table)
    assert not runs[0].table["score_after"][0].as_py() <= 2 * runs[0].summary.clean_score


def test_a_completion_ends_with_the_context(coder, shared):
    task = bf.HumanEval(coder, problems=[23], data=shared / "data")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 420}
    config = transformers.GPT2Config(n_positions=len(task.prompts[0].tokens) + 1, **sizes)
    task.prompts[0].is_over = lambda new, ends: False
    assert task(transformers.GPT2LMHeadModel(config).eval()) == 0
