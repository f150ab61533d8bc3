"""The closing advice, on made-up measurements."""

import numpy as np
import pytest
from gymnasium import spaces

from rltrain.replay.buffer import ReplayBuffer
from rltrain.sampler.episodes import Episode
from rltrain.specs.spaces import EnvSpec
from rltrain.specs.team import team_spec
from rltrain.specs.trajectory import TrajectoryBlock
from rltrain.training.advice import Evidence, closing_advice
from rltrain.training.diagnosis import TrainingCurve
from rltrain.training.recent_steps import Steps, recent_steps
from rltrain.training.verdicts import Score, has_failed, late_rise

SPEC = EnvSpec(spaces.Box(-np.inf, np.inf, (4,)), spaces.Box(np.float32([0, 5]), np.float32([1, 80])))
N = 4000
TIME = np.linspace(0, 1, 200)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def changed(array, where, value):
    array[where] = value
    return array


def curve(returns):
    return [Score(100 * (number + 1), float(value)) for number, value in enumerate(returns)]


def advice(final=0.0, error=0.3, earlier=(), returns=None, spec=SPEC, random=None, evaluates_alike=True, **columns):
    """By default, of a run that stays at the level of random play, for no visible reason."""
    usual = {"observations": [noise(N, 4)], "actions": noise(N, 2).clip(-1, 1) / 2, "rewards": noise(N)}
    means = [*earlier, final]
    evidence = Evidence(
        spec=spec,
        random=list(noise(20)) if random is None else random,
        episodes=curve(noise(200) + final if returns is None else returns),
        evaluations=[Score(20_000 * (i + 1) // len(means), mean, error, 10) for i, mean in enumerate(means)],
        steps=Steps(**usual | {"terminated": np.zeros(N, bool)} | columns),
        evaluates_alike=evaluates_alike,
    )
    is_warning, sentences = closing_advice(evidence)
    return "Warning: " * is_warning + " ".join(sentences)


WILD = {"observations": [changed(noise(N, 4), np.s_[::500, 3], -32768)]}
AT_A_BOUND = {"actions": changed(noise(N, 2).clip(-1, 1) / 2, np.s_[N // 2 :, 1], 1)}
PENALTIES = {"rewards": changed(noise(N), np.s_[::400], -5e5)}
CAUSES = {
    "No likely cause was found": {},
    "No reward was seen: all of the last 4,000 steps paid 0.": {"rewards": np.zeros(N), "terminated": noise(N) > 2},
    "Rewards are very rare: all but 2 of the last 4,000 steps paid -1.": {"rewards": changed(-np.ones(N), [5, 9], 0)},
    "The observation never changed": {"observations": [np.ones((N, 4))]},
    "observation[3] has wild readings: as far out as -32768, on 8 of the last 4,000 steps": WILD,
    "action[1] is stuck at or near its upper bound, 80, in 100% of the last 1,000 steps": AT_A_BOUND,
    "Huge penalties are still incurred: down to -500000, on 2 of the last 1,000 steps": PENALTIES,
    "action is stuck on -1 in 100%": {
        "spec": EnvSpec(SPEC.observation_space, spaces.Discrete(3, start=-2)),
        "actions": np.ones((N, 1)),
    },
    "While exploring it scores 50.0": {"returns": np.full(200, 50)},
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_failed_run_names_its_cause_and_no_other(cause):
    text = advice(**CAUSES[cause])
    assert text.startswith("Warning: The final score, 0.0, is not clearly better than")
    assert [other for other in CAUSES if other[:15] in text] == [cause]
    assert cause in text and "longer" not in text


@pytest.mark.parametrize(
    "columns",
    [
        {"rewards": np.ones(N), "terminated": noise(N) > 2},
        {"observations": [changed(np.zeros((N, 4)), np.s_[::100], 500)]},
        {"actions": np.sign(noise(N, 2))},
        {"rewards": changed(noise(N), np.s_[: N // 2 : 100], -5e5)},
    ],
    ids=["paid to survive", "contact forces", "bang-bang", "penalties that have ceased"],
)
def test_what_only_resembles_a_cause_is_not_named(columns):
    assert "No likely cause" in advice(**columns)


def test_a_healthy_run_gets_no_advice_whatever_its_steps_show():
    assert advice(final=50, **WILD, **AT_A_BOUND, **PENALTIES) == ""


def test_penalties_that_reach_the_evaluation_are_named_even_if_it_beats_random_play():
    assert advice(-5e4, 5e4, random=[-5e5] * 9, **PENALTIES).startswith("Warning: Huge penalties")


def test_a_few_random_episodes_fail_a_run_only_if_they_are_conclusive():
    assert not has_failed(Score(0, -90), [-300, -20])
    assert not has_failed(Score(0, -1000), [0])
    assert has_failed(Score(0, 0), [0, 0])
    assert has_failed(Score(0, -900), [-200, -210, -190])
    text = advice(-90, random=[-300, -20], **WILD)
    assert text.startswith("The final score may be no better than random play") and "wild readings" in text


def test_one_catastrophe_of_random_play_does_not_hide_a_lead():
    assert not has_failed(Score(0, -20, 1, 10), [-5e5, *(-2000 + 300 * noise(19))])


def test_an_evaluation_on_another_env_is_not_compared_with_random_play():
    assert advice(final=-10, returns=noise(200) + 50, evaluates_alike=False) == ""


def test_a_collapse_points_to_the_best_policy():
    assert "The score fell from 100.0 to 30.0. The best policy is kept" in advice(final=30, earlier=[20, 100])
    assert advice(final=90, earlier=[20, 100]) == ""
    assert advice(final=60, earlier=[20, 100], error=15) == ""


def test_a_run_that_still_rises_is_told_to_train_for_longer_with_no_warning():
    text = advice(final=100, earlier=[50], returns=100 * TIME + 5 * noise(200))
    assert text.startswith("The score was still rising") and text.endswith("with a higher trainer.total_steps.")


@pytest.mark.parametrize(
    ("shape", "least", "most"),
    [
        (0 * TIME, 0, 2),
        (np.minimum(TIME / 0.7, 1), 0, 2),
        (1 - np.exp(-8 * TIME), 0, 2),
        (-TIME, 0, 0),
        (TIME, 98, 100),
    ],
    ids=["flat", "levelled off late", "converged", "falling", "rising"],
)
def test_how_many_of_100_noisy_curves_count_as_rising(shape, least, most):
    assert least <= sum(bool(late_rise([], curve(shape + 0.07 * noise(200, seed=s)))) for s in range(100)) <= most


def test_fading_exploration_is_no_rise():
    episodes = curve(np.minimum(550 * TIME, 500))
    assert late_rise([Score(10_000, 250), Score(20_000, 490)], episodes)
    assert not late_rise([Score(10_000, 485), Score(20_000, 490)], episodes)
    assert not late_rise([Score(20_000, 500)], episodes)


def test_frequent_evaluations_show_a_rise_without_training_episodes():
    assert late_rise(curve(np.arange(20)), []) == (15, 18)


def test_the_training_curve_stays_small_and_evenly_spaced():
    kept = TrainingCurve()
    for number in range(1, 5001):
        kept.add(Episode(0, number, number, 3, False, False))
    assert kept.points == [(3 * number, number) for number in range(8, 5001, 8)]


def test_the_newest_steps_are_read_in_order_from_a_ring_that_has_wrapped():
    replay = ReplayBuffer(SPEC.observation_space, SPEC.agent_action_space, capacity=6, num_envs=2)
    for numbers in np.arange(20, dtype=np.float32).reshape(10, 2):
        states = np.tile(numbers[:, None], 4)
        replay.add(states, states[:, :2] / 32, numbers, states + 2, numbers == 17, [False, False])
    steps = recent_steps(SPEC, replay, TrajectoryBlock(SPEC, 2, False))
    for column in (steps.rewards, steps.observations[0][:, 3], 32 * steps.actions[:, 1]):
        assert column.tolist() == [14, 15, 16, 17, 18, 19]
    assert steps.rewards[steps.terminated].tolist() == [17]


def test_an_absent_agents_placeholder_and_unused_action_are_no_causes():
    spec = team_spec(dict.fromkeys(("pump", "fan"), EnvSpec(spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(0, 1, (1,)))))

    def causes(is_absent, fault=300):
        present = changed(np.ones((N, 2), np.int8), np.s_[is_absent, 1], 0)
        readings = changed(changed(300 + noise(N, 1), 1, fault), is_absent, 0)
        actions = changed(noise(N, 2).clip(-1, 1) / 2, np.s_[is_absent, 1], 1)
        return advice(spec=spec, observations=[noise(N, 1), readings, present], actions=actions)

    for is_absent in (np.arange(N) % 50 == 0, np.arange(N) % 10 != 1, np.ones(N, bool)):
        assert "No likely cause was found" in causes(is_absent)
    assert "observation['fan'][0] has wild readings: as far out as 9, on 1 of" in causes(np.arange(N) % 10 != 1, 9)
