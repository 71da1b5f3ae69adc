"""Tasks of lm-evaluation-harness, against the harness run on its own."""

import json
import pickle
import random

import lm_eval
import pytest
import yaml
from command import bitflip
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from small_language import TEXT, tokenizer, trained

import bitflip as bf

WORDS = TEXT.split()[:14]
DOCUMENTS = [
    {"start": " ".join(WORDS[:n]), "next": WORDS[n + (n % 5 == 0)], "right": 1 + (n % 4 == 0)}
    | {"choices": [WORDS[0], WORDS[n], WORDS[n - 2]]}
    for n in range(3, 13)
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "next",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "metric_list": [{"metric": "exact_match"}],
        "filter_list": [
            {
                "name": "word",
                "filter": [
                    {"function": "regex", "regex_pattern": r"(\S+)"},
                    {"function": "take_first"},
                ],
            }
        ],
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "start", "doc_to_text": ""},
}
TASKS["shots"] = TASKS["choose"] | {"num_fewshot": 2, "fewshot_split": "test"}
TASKS["unsafe"] = TASKS["write"] | {"unsafe_code": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (data := folder / "documents.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    for name, own in TASKS.items():
        task = {"task": name, "doc_to_text": "start"} | common | own
        (folder / f"{name}.yaml").write_text(yaml.dump(task))
    return folder


@pytest.fixture(scope="module")
def model():
    return trained(steps=60)


def harness_score(model, folder, name, key, limit=None):
    runner = HFLM(model, tokenizer=tokenizer())
    tasks = TaskManager(include_path=folder, include_defaults=False)
    found = lm_eval.simple_evaluate(runner, tasks=[name], task_manager=tasks, limit=limit)
    return found["results"][name][key]


@pytest.mark.parametrize(
    ("name", "metric", "key"),
    [
        ("choose", None, "acc,none"),
        ("shots", "acc_norm", "acc_norm,none"),
        ("write", None, "exact_match,word"),
        ("read", "byte_perplexity", "byte_perplexity,none"),
    ],
)
def test_the_score_is_the_harnesss_own(model, folder, name, metric, key):
    state = random.getstate()
    task = bf.LMEval(tokenizer(), folder / f"{name}.yaml", metric=metric, limit=9)
    scores = task(model), task(model), pickle.loads(pickle.dumps(task))(model)
    assert random.getstate() == state
    assert scores == (harness_score(model, folder, name, key, 9),) * 3
    assert scores[0] not in (0, 1)
    assert task.higher_is_better == (name != "read")


@pytest.mark.parametrize(("name", "key"), [("choose", "acc,none"), ("write", "exact_match,word")])
def test_a_scan(model, folder, name, key):
    flips = [("model.norm.weight", 0, 0), ("model.layers.0.input_layernorm.weight", 1, 30)]
    task = bf.LMEval(tokenizer(), folder / f"{name}.yaml")
    harmless, fatal = bf.scan(model, task, flips=flips).table.to_pylist()
    with bf.inject(model, flips[1:]):
        assert fatal["score"] == harness_score(model, folder, name, key)
    assert (harmless["critical"], harmless["changed"], harmless["nonfinite"]) == (False, 0, 0)
    assert fatal["critical"]
    assert min(fatal["changed"], fatal["nonfinite"]) > 0.5


def test_the_command_finds_a_task_by_its_name(model, folder, tmp_path):
    model.save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    data = "--data", "lm-eval:choose,acc_norm", "--include-path", folder, "--limit", "6"
    result = bitflip("tape", tmp_path / "model", *data, "--seeds", "0", "--out", tmp_path / "run")
    assert result.code == 0, result.err
    clean = harness_score(model, folder, "choose", "acc_norm,none", 6)
    assert bf.load(tmp_path / "run").summary.clean_score == clean


def test_what_is_refused(folder):
    for name, options, cause in (
        ("humaneval", {}, "outside any sandbox"),
        (folder / "unsafe.yaml", {}, "outside any sandbox"),
        (folder / "choose.yaml", {"metric": "bleu"}, "acc_norm"),
        (folder / "documents.jsonl", {}, "cannot load"),
    ):
        with pytest.raises(bf.BitflipError, match=cause):
            bf.LMEval(tokenizer(), name, **options)
