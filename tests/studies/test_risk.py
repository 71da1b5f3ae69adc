import itertools
import json
from datetime import timedelta

import numpy as np
import pytest
import torch
from command import bitflip

import bitflip as bf
from bitflip.api.drill import drill
from bitflip.studies.risk import protection
from bitflip.studies.risk.critical import critical_bits
from bitflip.studies.risk.summary import Position
from bitflip.studies.risk.units import upset_rate_from
from bitflip.studies.scan.summary import Audit, AuditedStratum

WEIGHTS, BITS = 16, 16 * 32
HOURLY = "1 /bit/hour"
LIVES = 3000


def subject(is_broken):
    """A layer, and a task that fails on a rule over which of its bits are wrong."""
    model = torch.nn.Linear(WEIGHTS, 1, bias=False)
    clean = model.weight.detach().numpy().view(np.uint8).copy()

    def score(model):
        wrong = model.weight.detach().numpy().view(np.uint8) ^ clean
        return 1.0 - float(is_broken(np.unpackbits(wrong, bitorder="little")))

    return model, score


CRITICAL = np.zeros(BITS, bool)
CRITICAL[30::32] = CRITICAL[29:200:32] = CRITICAL[3] = True


def any_critical(wrong):
    return wrong[CRITICAL].any()


def six_wrong(wrong):
    return wrong.sum() >= 6


# The same rules, as the moment of failure given the moment at which each bit goes wrong.
def first_of(bits):
    return lambda times: times[:, bits].min(1, initial=np.inf)


def nth(count):
    return lambda times: np.partition(times, count - 1)[:, count - 1]


@pytest.fixture(scope="module")
def upsets():
    """When each bit is first struck in many lives, and when it first gets past SECDED."""
    times = np.random.default_rng(0).exponential(size=(LIVES, BITS // 64, 72))
    second = np.partition(times, 1)[..., 1:2]
    bare, coded = times[..., :64], np.maximum(times, second)[..., :64]
    return {False: bare.reshape(LIVES, -1), True: coded.reshape(LIVES, -1), "pair": second}


def simulated(failures, scrub=np.inf):
    """Play the lives as one scrub interval after another: hours a failure, and share broken."""
    alive = np.minimum(failures, scrub)
    return alive.sum() / (failures < scrub).sum(), 1 - alive.mean() / scrub


def scanned(rule, **options):
    return bf.scan(*subject(rule), **options)


@pytest.fixture(scope="module")
def census():
    return scanned(any_critical, rows="critical")


def test_a_scan_agrees_with_a_simulation(census, upsets):
    result = bf.risk(census, upset_rate=HOURLY, scrub_interval="0.03 h")
    assert [s.memory for s in result.scenarios][1:] == ["scrubbed", "SECDED", "SECDED, scrubbed"]
    for scenario in result.scenarios:
        scrub, times = 0.03 if scenario.scrubbed else np.inf, upsets[scenario.secded]
        hours, broken = simulated(first_of(CRITICAL)(times), scrub)
        assert scenario.hours == pytest.approx(hours, rel=0.06)
        assert scenario.fit == pytest.approx(1e9 / hours, rel=0.06)
        assert scenario.broken_share == (
            pytest.approx(broken, rel=0.08) if scenario.scrubbed else None
        )
        worst = np.minimum(first_of(CRITICAL)(times), nth(2)(times))
        worst = upsets["pair"].min((1, 2)) if scenario.secded else worst
        assert scenario.worst_case_hours == pytest.approx(simulated(worst, scrub)[0], rel=0.05)
    packed = first_of(np.arange(CRITICAL.sum()))(upsets[True])
    assert result.scenarios[2].hours_interval[1] == pytest.approx(packed.mean(), rel=0.05)


def test_real_rates_lose_no_precision(census):
    bare, scrubbed, _, both = bf.risk(
        census, upset_rate="1000 FIT/Mbit", scrub_interval=timedelta(seconds=1)
    ).scenarios
    rate, interval, critical = 1e-12, 1 / 3600, CRITICAL.sum()
    assert bare.fit == pytest.approx(critical / 1000, rel=1e-4)
    assert scrubbed.fit == pytest.approx(bare.fit, rel=1e-4)
    assert scrubbed.broken_share / (critical * rate * interval / 2) == pytest.approx(1, rel=1e-4)
    spread = np.bincount(np.arange(critical) % 8)
    pairs = sum(first < n for n in spread for first, _ in itertools.combinations(range(72), 2))
    assert both.hours == pytest.approx(1 / (pairs * rate**2 * interval), rel=1e-4)


def test_no_critical_flip_gives_a_bound(upsets):
    result = bf.risk(scanned(six_wrong), upset_rate=HOURLY)
    bare = result.scenarios[0]
    assert (bare.hours, bare.fit) == (None, None)
    assert bare.hours_interval == pytest.approx((nth(2)(upsets[False]).mean(), np.inf), rel=0.05)
    assert "at least" in result.headline()


def test_a_sample_stands_for_all_bits_and_a_list_only_for_itself():
    sample = scanned(any_critical, margin=0.08)
    low, high = bf.risk(sample, upset_rate=HOURLY).scenarios[0].hours_interval
    assert sample.summary.flips < BITS
    assert low < 1 / CRITICAL.sum() < high < np.inf
    with pytest.raises(bf.BitflipError, match="without margin="):
        bf.risk(sample, upset_rate=HOURLY, target="1 FIT")

    flips = [("weight", 0, 30), ("weight", 1, 30), ("weight", 0, 0)]
    result = bf.risk(scanned(any_critical, flips=flips), upset_rate=HOURLY)
    assert result.scenarios[0].hours == pytest.approx(1 / 2, rel=1e-4)
    assert "Only the 3 listed bits" in str(result)
    with pytest.raises(bf.BitflipError, match="repeats an address"):
        bf.risk(scanned(any_critical, flips=flips * 2), upset_rate=HOURLY)


def test_the_audit_adds_what_a_fast_scan_missed(census):
    strata = [
        AuditedStratum(name="screened, tiny step", flips=400, audited=10, wrong=0),
        AuditedStratum(name="sampled and cleared, large step", flips=50, audited=10, wrong=1),
        AuditedStratum(name="sampled and critical", flips=20, audited=10, wrong=0),
    ]
    audit = Audit(strata=strata, missed_share=0, missed_share_bound=0, large_step_bound=0)
    summary = census.summary.model_copy(update={"audit": audit})
    bits = critical_bits(summary)
    assert bits.likely == pytest.approx(summary.critical + 4)
    assert bits.fewest < summary.critical < bits.likely < bits.most

    fast = type(census)(census._record, summary, None, None, None)
    plans = [bf.risk(fast, upset_rate=HOURLY, target=f"{h} h").protection for h in (0.2, 0.3)]
    assert [(plan.met, plan.assured) for plan in plans] == [(True, False), (False, False)]
    assert "probably missed" in plans[1].lines()[0]


RATES = {"rates": [0, 0.003, 0.007, 0.012, 0.02, 0.035, 0.06, 0.15, 1]}
COUNTS = {"counts": [1, 3, 5, 6, 12, 30, 90]}


@pytest.mark.parametrize(
    ("rule", "moment", "options"),
    [
        (any_critical, first_of(CRITICAL), RATES),
        (any_critical, first_of(CRITICAL), COUNTS),
        (six_wrong, nth(6), RATES),
        (six_wrong, nth(6), COUNTS),
        (six_wrong, nth(6), RATES | {"faults": "secded"}),
    ],
)
def test_a_sweep_brackets_a_simulation(rule, moment, options, upsets):
    run = bf.sweep(*subject(rule), trials=300, **options)
    result = bf.risk(run, upset_rate=HOURLY, scrub_interval="0.02 h")
    assert len(result.scenarios) == (2 if "faults" in options else 4)
    for scenario in result.scenarios:
        scrub = 0.02 if scenario.scrubbed else np.inf
        hours, broken = simulated(moment(upsets[scenario.secded]), scrub)
        low, high = scenario.hours_interval
        assert hours / 3 < low < hours * 1.03
        assert hours / 1.03 < high < hours * 4
        assert scenario.hours == pytest.approx(hours, rel=0.25)
        if scenario.scrubbed:
            assert scenario.broken_share == pytest.approx(broken, rel=0.35)


def test_a_sweep_gives_no_estimate_beyond_its_rates():
    short = bf.sweep(*subject(six_wrong), rates=[1e-4], trials=20)
    for scenario in bf.risk(short, upset_rate=HOURLY).scenarios:
        assert (scenario.hours, scenario.hours_interval[1]) == (None, np.inf)
    high = bf.sweep(*subject(any_critical), rates=[0.02, 0.2], trials=20)
    bare, scrubbed = bf.risk(high, upset_rate=HOURLY, scrub_interval="1 s").scenarios[:2]
    assert scrubbed.hours is None
    assert bare.hours_interval[0] * 0.999 < scrubbed.hours_interval[0] < 1 / CRITICAL.sum()


@pytest.mark.parametrize("levels", [{"rates": [0.1, 0.3]}, {"counts": [50, 100]}])
def test_a_sweep_in_which_all_failed_gives_only_a_ceiling(levels, upsets):
    run = bf.sweep(*subject(six_wrong), trials=20, **levels)
    result = bf.risk(run, upset_rate=HOURLY, scrub_interval="1 s")
    for scenario in result.scenarios:
        assert (scenario.hours, scenario.broken_share) == (None, None)
        assert (scenario.hours_interval[0], scenario.fit_interval[1]) == (0, np.inf)
    assert nth(6)(upsets[False]).mean() < result.scenarios[0].hours_interval[1] < 1
    assert "is at most" in result.headline()
    assert "sweep lower rates" in result.headline()
    assert result.scenarios[0].show_fit().startswith("at least")
    assert json.loads(result.model_dump_json())["scenarios"][0]["fit_interval"][1] == "Infinity"


def test_a_count_of_one_that_always_fails_gives_an_estimate():
    result = bf.risk(bf.sweep(*subject(np.any), counts=[1, 4], trials=40), upset_rate=HOURLY)
    assert result.scenarios[0].hours == pytest.approx(1 / BITS, rel=0.05)
    assert "lower rates" not in result.headline()


@pytest.mark.parametrize("states", [protection.MOST_STATES, 1])
def test_the_protected_set_against_brute_force(states, monkeypatch):
    monkeypatch.setattr(protection, "MOST_STATES", states)
    random, proven = np.random.default_rng(0), []
    subsets = np.array(list(itertools.product([0, 1], repeat=10)))
    for _ in range(60):
        bits = random.integers(1, 200, 10)
        critical = random.integers(0, bits + 1)
        allowed = int(random.integers(critical.sum() * 1.1))
        positions = [
            Position(tensor="w", bit=n, bits=bits[n], critical=critical[n]) for n in range(10)
        ]
        chosen, bound = protection.smallest_cover(positions, allowed)
        fewest = (subsets @ bits)[(1 - subsets) @ critical <= allowed].min()
        assert critical.sum() - sum(p.critical for p in chosen) <= allowed
        assert bound <= fewest <= sum(p.bits for p in chosen)
        proven.append(bound == sum(p.bits for p in chosen))
    assert all(proven) == (states > 1)


@pytest.mark.parametrize(
    ("target", "bits"), [("1 s", []), ("0.125 h", [30]), ("6.9e9 FIT", [29, 30])]
)
def test_a_target_is_met(census, target, bits):
    plan = bf.risk(census, upset_rate=HOURLY, target=target).protection
    assert len(plan.positions) == len(bits)
    assert [p.bit for p in plan.positions if p.bit == 30] == bits[-1:]
    assert (plan.met, plan.proven_smallest) == (True, True)
    assert plan.assured == (not bits)  # The longer targets leave time for flips to pile up.
    left = CRITICAL.reshape(WEIGHTS, 32).copy()
    left[:, [p.bit for p in plan.positions]] = False
    assert plan.remaining.hours == pytest.approx(1 / left.sum(), rel=1e-4)


def test_units():
    for text in ("1,000 FIT/Mbit", "1e6 fit / Gbit", "2.4e-11/bit/day", "1e-6 upsets/Mbit/h"):
        assert upset_rate_from(text).per_bit_hour * 1e12 == pytest.approx(1)
    assert "second hand" in upset_rate_from("ground-embedded").source
    for bad in (1e-9, "1000", "1000 FIT", "1 FIT/MB", "1,5 FIT/Mbit", "0 /bit/s", "-1 /bit/s", ""):
        with pytest.raises(bf.BitflipError, match="with its unit"):
            upset_rate_from(bad)


def test_refusals(census):
    def swept(**options):
        return bf.sweep(*subject(six_wrong), trials=1, **options)

    for run, options, message in [
        (census, {"scrub_interval": 60}, "time with its unit"),
        (census, {"target": "10"}, "'10 FIT'"),
        (census.summary, {}, "or its folder"),
        (swept(rates=0.1), {"target": "1 FIT"}, "give a scan"),
        (swept(rates=[0, 1]), {}, "no rate above 0"),
        (swept(rates=0.1, faults="burst-2"), {}, "faults='flip'"),
        (swept(counts=2, faults="secded"), {}, "rates= instead"),
        (bf.tape(*subject(six_wrong), seeds=[0], length=10), {}, "is a tape"),
    ]:
        with pytest.raises(bf.BitflipError, match=message):
            bf.risk(run, upset_rate=HOURLY, **options)


def test_the_command(tmp_path):
    run = scanned(any_critical, flips=[("weight", 0, 30), ("weight", 0, 0)], out=tmp_path)
    flags = ["--upset-rate", "alsat-1-sram", "--scrub-interval", "1 day", "--target", "1 FIT"]
    expected = bf.risk(run, upset_rate="alsat-1-sram", scrub_interval="1 day", target="1 FIT")
    printed = json.loads(bitflip("risk", tmp_path, *flags, "--json").out)
    assert printed["scenarios"][3]["fit"] == expected.scenarios[3].fit
    assert printed["protection"]["remaining"]["hours_interval"][1] == "Infinity"
    text = bitflip("risk", tmp_path, *flags).out
    assert "Alsat-1" in text
    assert "no hardware qualification" in text
    assert bitflip("risk", tmp_path, "--upset-rate", "1000").code == 2


def test_the_chance_of_a_failure_in_a_mission(census, upsets):
    result = bf.risk(census, upset_rate=HOURLY, scrub_interval="0.02 h", mission="0.05 h")
    for scenario in result.scenarios:
        failures = first_of(CRITICAL)(upsets[scenario.secded])
        spans = [0.02, 0.02, 0.01] if scenario.scrubbed else [0.05]
        chance = 1 - np.prod([(failures > span).mean() for span in spans])
        low, high = scenario.mission_failure_interval
        assert low <= scenario.mission_failure == pytest.approx(chance, rel=0.05)
        assert scenario.mission_failure < high <= 1
    assert "chance in the mission" in str(result)
    (tiny, *_) = bf.risk(census, upset_rate="1e-20 /bit/hour", mission="1 h").scenarios
    assert tiny.mission_failure / 1e-20 == pytest.approx(CRITICAL.sum())


def trained(*layers):
    model, inputs = torch.nn.Sequential(*layers), torch.randn(100, 6)
    labels, optimiser = inputs[:, :3].argmax(1), torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(60):
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model, bf.Classification(inputs, labels)


def mean_life(model, task, shield=None):
    """In hours at one upset for each bit and hour: a tape's strikes over its bits."""
    run = bf.tape(model, task, seeds=range(40), length=3000, shield=shield, method="exact")
    bits = 32 * sum(parameter.numel() for parameter in model.parameters())
    return np.mean([fate.strikes for fate in run.summary.fates]) / bits


@pytest.mark.parametrize("hidden", [None, torch.nn.ReLU, torch.nn.Tanh])
def test_intervals_cover_the_lives_of_small_models_with_and_without_a_plan(hidden):
    linear = torch.nn.Linear
    model, task = trained(*([linear(6, 8), hidden(), linear(8, 3)] if hidden else [linear(6, 3)]))
    result = bf.risk(bf.scan(model, task, method="exact"), upset_rate=HOURLY, target="10 h")
    low, high = result.scenarios[0].hours_interval
    assert low < mean_life(model, task) < 1.4 * high  # The mean of 40 lives is good to 16%.
    plan = result.protection
    low, high = plan.remaining.hours_interval
    assert low < mean_life(model, task, plan) < min(high, plan.target_hours)
    assert (plan.met, plan.assured) == (True, False)


def test_scrubs_assure_a_plan(census):
    options = {"upset_rate": "1e-6 /bit/day", "target": "1000 years"}
    plan = bf.risk(census, **options).protection
    assert not plan.assured
    assert "with a scrub every" in " ".join(" ".join(plan.lines()).split())
    scrubbed = bf.risk(census, scrub_interval=f"{plan.assuring_scrub_hours} h", **options)
    assert scrubbed.protection.assured
    assert scrubbed.protection.remaining.hours_interval[0] >= plan.target_hours


def test_a_sweep_tries_a_plan_or_bits_for_each_tensor(tmp_path):
    model, task = trained(torch.nn.Linear(6, 3))
    result = bf.risk(bf.scan(model, task), upset_rate=HOURLY, target="1000 h")
    (tmp_path / "plan.json").write_text(result.model_dump_json())

    def spared(shield):
        struck = bf.sweep(model, task, rates=1, trials=1, shield=shield).faults(0)
        every = set(itertools.product(["0.weight", "0.bias"], range(32)))
        return every - {(flip.tensor, flip.bit) for flip in struck}

    planned = {(position.tensor, position.bit) for position in result.protection.positions}
    assert spared(result) == spared(result.protection) == spared(tmp_path / "plan.json") == planned
    chosen = spared({"*": 0, "role:bias": ["sign"], "0.weight": [30]})
    assert chosen == {("0.weight", 0), ("0.weight", 30), ("0.bias", 0), ("0.bias", 31)}
    for shield, message in [
        ({"0.wieght": 3}, "No tensor matches"),
        ({"0.weight": 32}, "no such bit"),
        (result.model_copy(update={"protection": None}), "has no plan"),
    ]:
        with pytest.raises(bf.BitflipError, match=message):
            spared(shield)


def test_diagnostic_coverage_weighs_the_drill_by_the_scan(tmp_path):
    model, task = trained(torch.nn.Linear(6, 3))
    run = bf.scan(model, task, method="exact")
    drill(model, task, samples=40, out=tmp_path)
    result = bf.risk(run, upset_rate=HOURLY, drill=tmp_path)
    coverage = {own.defence: own for own in result.coverage}
    critical = run.table.filter(run.table["critical"])
    seen = 1 - np.isfinite(critical["new_value"].to_numpy()).mean()
    low, high = coverage["isfinite on weights"].interval
    assert low <= seen <= high < 0.5
    assert coverage["parity"].share > 0.9
    left = (1 - coverage["monitor: range"].share) * result.scenarios[0].fit
    assert coverage["monitor: range"].undetected_fit == pytest.approx(left)
    assert "diagnostic coverage" in str(result)
    with pytest.raises(bf.BitflipError, match="other weights"):
        bf.risk(scanned(any_critical), upset_rate=HOURLY, drill=tmp_path)
