"""The confidence bound on a limit, and the search that leaves room for it."""

import numpy as np
import pytest

from rltrain.report.limits import Measurement, describe_limit, excess
from rltrain.specs.info import InfoTotals
from rltrain.specs.limits import Limit
from rltrain.training.limit_search import OffsetSearch


def measured(limit, episodes):
    """Each episode is a list of its steps' values."""
    infos = [InfoTotals({f"info/{limit.key}": [sum(e), len(e), min(e), max(e)]}) for e in episodes]
    return Measurement.of(limit, infos, list(map(len, episodes)))


@pytest.mark.parametrize(("crashes", "clopper_pearson"), [(0, 0.2589), (1, 0.3942), (3, 0.6066)])
def test_for_one_event_an_episode_it_is_the_exact_binomial_bound(crashes, clopper_pearson):
    episodes = [[0, 0, float(number < crashes)] for number in range(10)]
    assert measured(Limit("crash", "episode", 0.1), episodes).upper_bound() == pytest.approx(clopper_pearson, abs=1e-3)


@pytest.mark.parametrize("kind", ["normal", "rare bursts", "uneven lengths"])
def test_the_bound_covers_the_mean(kind):
    random = np.random.default_rng(0)
    draw, mean = {
        "normal": (lambda: [random.normal(5, 2)], 5),
        "rare bursts": (lambda: [1e-6 * (random.random() < 0.05)] * 10 + [0] * 10, 2.5e-8),
        "uneven lengths": (lambda: [1.0] * 9 if random.random() < 0.5 else [0.0], 0.9),
    }[kind]
    limit = Limit("cost", "step", 1, event_size=1e-5 if kind == "rare bursts" else 0)
    bounds = np.array([measured(limit, [draw() for _ in range(20)]).upper_bound() for _ in range(300)])
    assert (bounds >= mean).mean() > 0.93
    assert np.median(bounds) < 5 * mean


def test_the_bound_covers_the_mean_of_a_skewed_cost():
    samples, limit = np.random.default_rng(0).lognormal(0, 1, (400, 20, 1)).tolist(), Limit("cost", "episode", 1)
    assert np.mean([measured(limit, episodes).upper_bound() >= np.exp(0.5) for episodes in samples]) > 0.95


def test_a_heavy_tail_widens_the_bound_and_a_fixed_penalty_does_not():
    random, limit = np.random.default_rng(0), Limit("cost", "episode", 1)

    def bounds(samples):
        return np.array([Measurement(limit, own, np.ones(200), 0, 1, 1, 0).upper_bound() for own in samples])

    assert (bounds(random.lognormal(0, 2, (400, 200))) >= np.exp(2)).mean() > 0.95
    assert np.median(bounds(random.normal(1, 0.01, (50, 200)) + 100 * (random.random((50, 200)) < 0.05))) < 11


def test_a_limit_of_zero_is_met_until_a_violation_is_seen():
    clean, spoilt = (
        measured(Limit("leak", "step", 0), [[0] * 50, [0] * 49 + [last]]).verdict(False) for last in (0, 1e-9)
    )
    assert (clean["met"], clean["ci_high"] > 0, spoilt["met"]) == (True, True, False)
    assert describe_limit("leak", clean).endswith("no violation was seen in 100 steps.")


def test_a_mean_within_the_limit_is_not_enough():
    verdicts = [measured(Limit("heat", "step", 0.5), [[0], [high]]).verdict(False) for high in (0.8, 3)]
    assert (verdicts[0]["value"], verdicts[0]["met"]) == (0.4, False)
    assert "not shown to be met" in describe_limit("heat", verdicts[0])
    assert 0 < excess({"heat": verdicts[0]}) < excess({"heat": verdicts[1]})


@pytest.mark.parametrize(
    ("rate_at", "least"),
    [(lambda x: 0.5 * np.exp(-x), 0.24), (lambda x: 0.9 if x < 0.37 else 0.1, 0.1), (lambda x: 0.1 - 0.1 * x, 0.2)],
    ids=["smooth", "jump", "slack"],
)
def test_the_search_ends_a_little_inside_the_limit(rate_at, least):
    limit = Limit("heat", "step", 0.3)
    for seed in range(4):
        random = np.random.default_rng(seed)

        def play(offsets, count, random=random):
            return [measured(limit, (random.random((count, 20)) < rate_at(offsets[0])).astype(float).tolist())]

        offsets, episodes = OffsetSearch([limit], play, 5, 5000, 10).run(np.zeros(1))
        assert least <= rate_at(offsets[0]) < 0.29
        assert play(offsets, episodes)[0].verdict(False)["met"]


def test_the_search_goes_on_until_a_cost_that_responds_weakly_has_fallen():
    limit, random = Limit("heat", "step", 0.02), np.random.default_rng(0)

    def rate_at(offsets):
        return 0.02 * np.exp(-0.08 * offsets[0])

    def play(offsets, count):
        bursts = random.negative_binomial(1.3, 1.3 / (1.3 + 60 * rate_at(offsets)), count)
        return [Measurement(limit, bursts.astype(float), np.full(count, 60), 0, 1, 60 * count, 0)]

    rates = [rate_at(OffsetSearch([limit], play, 5, 21_600, 10).run(np.zeros(1))[0]) for _ in range(60)]
    assert np.mean(rates) < 0.015


def test_one_unlucky_check_does_not_drive_the_search_far_out():
    """The cost is all but flat just below its target of about 0.014, so nothing is gained by going further."""
    limit, counts = Limit("heat", "step", 0.02), []

    def play(offsets, count):
        counts.append(count)
        is_first_check = count > 100 and max(counts[:-1]) < 100
        rate = 0.03 if is_first_check else max(0.016 - 0.01 * offsets[0], 0.013 - 1e-5 * offsets[0])
        noise = np.resize([-1.3, 1.3], count)
        return [Measurement(limit, 60 * rate + noise - noise.mean(), np.full(count, 60), -1, 1, 60 * count, 0)]

    offsets, _ = OffsetSearch([limit], play, 5, 21_600, 10).run(np.zeros(1))
    assert max(counts) > 100
    assert offsets[0] < 1
