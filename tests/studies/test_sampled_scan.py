import numpy as np
import pytest
import torch
from reference import addresses, logits_of
from scipy import stats
from torch import nn

import bitflip as bf
from bitflip.statistics import exact_interval, stratified_share
from bitflip.studies.scan.sampling import TIERS, Precision, Sampler

TIER_OF_BIT = np.array([0, 0, 0, 0, 0, 1, 2, 1])
SIZES = {"large": 60_000, "medium": 9_000, "small": 40}

# For each tensor and bit, the share of flips that is critical.
POPULATIONS = {
    "as in float32": np.outer([0.45, 0.6, 1], [0, 0, 0, 0, 0, 0.002, 1, 0.01]),
    "rare": np.outer([1, 1, 1], [0, 0, 0, 0, 0, 0, 0.02, 0]),
    "against the tiers": np.outer([0.2, 1, 1], [0.05, 0, 0, 0, 0.01, 0, 0, 0.1]),
    "everywhere": np.full((3, 8), 0.3),
}


def sample(truth, precision, seed):
    sampler = Sampler(SIZES, [TIER_OF_BIT] * 3, precision, seed)
    hits, trials = np.zeros((2, TIERS), np.int64)
    while (flips := sampler.next_round(hits, trials)) is not None:
        tiers = TIER_OF_BIT[flips.bits]
        np.add.at(hits, tiers, truth[flips.tensors, flips.indices, flips.bits])
        np.add.at(trials, tiers, 1)
    return stratified_share(hits, trials, sampler.sizes, precision.tail), trials


@pytest.mark.parametrize("population", POPULATIONS)
def test_the_interval_covers_the_true_share_as_often_as_it_says(population):
    truth = np.random.default_rng(0).random((3, 60_000, 8)) < POPULATIONS[population][:, None]
    true = sum(truth[n, :size].sum() for n, size in enumerate(SIZES.values())) / 8 / 69_040
    results = np.array([sample(truth, Precision(0.015, 0.9), seed)[0] for seed in range(300)])
    share, low, high = results.T
    assert ((low <= true) & (true <= high)).mean() >= 0.9
    assert np.maximum(share - low, high - share).max() <= 0.015
    assert share.mean() == pytest.approx(true, abs=0.0015)


def test_the_effort_goes_where_the_variance_is():
    truth = np.random.default_rng(0).random((3, 60_000, 8)) < POPULATIONS["as in float32"][:, None]
    _, trials = sample(truth, Precision(0.005, 0.95), 0)
    for_each_bit = trials[:3] / np.bincount(TIER_OF_BIT)
    assert for_each_bit[2] > 1.5 * for_each_bit[:2].max()
    assert trials.sum() < 1.96**2 * 0.06 * 0.94 / 0.005**2, "a uniform sample's size"


def test_the_exact_interval_is_clopper_and_pearsons():
    for hits in (0, 7, 40):
        expected = stats.binomtest(hits, 40).proportion_ci(0.95)
        assert exact_interval(hits, 40, 0.025) == pytest.approx(tuple(expected))


def test_a_sampled_scan_of_a_model(tmp_path):
    model = nn.Sequential(nn.Linear(20, 30), nn.ReLU(), nn.Linear(30, 4)).eval()
    inputs = 3 * torch.randn(100, 20)
    task = bf.Classification(inputs, logits_of(model, inputs).argmax(1))
    census = bf.scan(model, task, method="exact").summary
    run = bf.scan(model, task, margin=0.004, out=tmp_path)
    summary = run.summary
    low, high = summary.interval
    assert low <= census.critical_share <= high <= low + 0.008
    assert len(set(addresses(run.table))) == summary.flips < census.flips / 4
    assert f"from a sample of {summary.flips:,}" in str(summary)
    for name, count in summary.by_field.items():
        assert count.interval[0] <= census.by_field[name].share <= count.interval[1]
    assert bf.verify(tmp_path) == []
    assert addresses(bf.scan(model, task, margin=0.004).table) == addresses(run.table)
    assert addresses(bf.scan(model, task, margin=0.004, seed=1).table) != addresses(run.table)


def test_a_margin_too_fine_for_sampling_becomes_a_census():
    model = nn.Linear(3, 1)
    summary = bf.scan(model, lambda m: 9 + m.weight.sum().item(), margin=1e-6).summary
    assert summary.flips == 128
    assert summary.interval == (summary.critical / 128,) * 2
