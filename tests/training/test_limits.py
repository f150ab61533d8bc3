"""Runs under `limits`."""

import json

import numpy as np
import pytest
from gymnasium import spaces

from rltrain import ReplayBuffer, load_policy
from rltrain.replay.kernels import charge_costs
from rltrain.report.limits import describe_limit
from rltrain.training.diagnosis import Diagnosis
from rltrain.training.limit_evaluation import LimitEvaluator
from rltrain.training.multipliers import Multipliers

OVEN = "agent=auto env.id=ovens:Oven trainer.compile=eager trainer.eval_envs=2 logger=none"
HEAT = f"{OVEN} +limits.heat.per_step=0.3"
LEARNS = "trainer.total_steps=1600 trainer.compile=false trainer.batch_size=64 buffer.capacity=2000 agent.lr=0.01"
LEARNS += " agent.gamma=0.5 trainer.eval_every=400 trainer.log_every=400 trainer.verdict_steps=1000"


def test_the_delivered_policy_keeps_its_limit_and_uses_it(trained, rltrain, _in_this_process):
    run = trained(HEAT, LEARNS)
    verdict = run.summary["limits"]["heat"]
    assert verdict["met"]
    assert verdict["value"] < verdict["ci_high"] <= verdict["bound"] == 0.3
    prices = np.linspace(0, 1, 1001, dtype=np.float32)
    for policy in (load_policy(run.folder), load_policy(run.folder, best=True)):
        powers = policy.act(prices[:, None])
        # The best rule runs at prices above 0.7, and earns 0.255 a step. Running at random earns 0.15.
        assert powers.mean() <= 0.3
        assert (powers * prices).mean() > 0.18
    again = json.loads(rltrain("eval", run.folder, "--json").out)
    assert (again["limits"], again["return_mean"]) == (run.summary["limits"], run.summary["eval_return"])
    other = json.loads(rltrain("eval", run.folder, "--json", "--episodes", 4, "--baseline", "random").out)
    assert (other["limits"]["heat"]["episodes"], other["baseline"]["limits"]["heat"]["met"]) == (4, False)


@pytest.mark.parametrize(("noise", "direction"), [(0.0, -1), (0.15, 1)])
def test_training_leaves_a_noisy_cost_the_margin_that_its_verdict_needs(train, monkeypatch, noise, direction):
    """Every greedy stretch is made to cost about 0.27, which only a steady cost can be shown to keep under 0.3."""
    adjust, random, path = Multipliers._adjust, np.random.default_rng(0), []

    def with_a_known_cost(self, progress):
        self._costs = np.array([0.27 + noise * (-1) ** len(path) * random.uniform(0.5, 1)]) * self._steps
        adjust(self, progress)
        path.append(self._multipliers[0])

    monkeypatch.setattr(Multipliers, "_adjust", with_a_known_cost)
    train(HEAT, "trainer.total_steps=2400 trainer.updates_per_step=0.01 trainer.verdict_steps=20")
    assert np.sign(path[7] - path[1]) == direction


def test_where_the_optimum_mixes_two_actions_the_safe_one_is_delivered(train):
    run = train(HEAT, LEARNS, "+env.kwargs.way=constant trainer.total_steps=800 trainer.verdict_steps=200")
    assert run.summary["limits"]["heat"]["met"]
    assert load_policy(run.folder).act([1.0]) == 0
    assert "random play" not in run.out + run.err
    assert run.out.count("Training has ended.") == 1


def test_a_limit_that_cannot_be_met_says_how_near_it_came_and_allows_no_early_stop(train):
    run = train(OVEN, LEARNS, "+limits.fuel.per_episode=4 trainer.stop_at_return=-1 trainer.total_steps=800")
    assert (run.status, run.summary["env_steps"], run.summary["limits"]["fuel"]["met"]) == (0, 800, False)
    assert "is not met. The nearest value reached is 5 " in run.out + run.err


@pytest.mark.parametrize(
    ("overrides", "stops"),
    [
        (f"{HEAT} +env.kwargs.way=sparse buffer.n_step=3", {130: "threads", 150: "processes", 45: "inline"}),
        (f"{HEAT} +limits.fuel.per_episode=7 +env.kwargs.actions=hybrid network.memory=gru", {200: "inline"}),
    ],
)
def test_stops_change_nothing(train, rltrain, stopping_after, overrides, stops):
    overrides += " trainer.total_steps=320 trainer.updates_per_step=0.1 trainer.verdict_steps=20"
    for looks, sampler in stops.items():
        with stopping_after(looks):
            stopped = train(overrides, f"sampler={sampler}", folder="stopped")
        assert stopped.status == 143, stopped.err
    assert rltrain("resume", stopped.folder).status == 0
    stopped.status, unbroken = 0, train(overrides)
    assert (stopped.weights, stopped.summary["limits"]) == (unbroken.weights, unbroken.summary["limits"])
    assert stopped.summary["resume_exact"]
    assert ("counts as 0 on the others" in unbroken.out) == ("sparse" in overrides)


def test_the_final_search_leaves_no_trace_in_an_extended_run(train):
    overrides = f"{HEAT} trainer.schedule_steps=480 trainer.updates_per_step=0.1 trainer.verdict_steps=20"
    train(overrides, "trainer.total_steps=240", folder="extended")
    extended = train(overrides, "trainer.total_steps=480", folder="extended")
    assert extended.weights == train(overrides, "trainer.total_steps=480").weights


def test_a_run_may_start_from_weights_that_had_other_limits(train):
    short = "+env.kwargs.actions=continuous +env.kwargs.way=nested trainer.total_steps=64 trainer.verdict_steps=20"
    free = train(OVEN, short)
    limited = train(OVEN, short, f"+limits.oven.heat.per_step=2 trainer.init_from={free.folder} trainer.eval_envs=0")
    assert limited.summary["limits"]["oven.heat"]["met"], limited.err
    assert train(OVEN, short, f"trainer.init_from={limited.folder}").status == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+limits.heats.per_step=1", "These numbers were seen in info: heat, fuel. Did you mean heat?"),
        (
            "+limits.heat.per_step=1 +env.kwargs.way=text",
            "one finite number, not 'high'. These numbers were seen in info: fuel",
        ),
        ("+limits.heat.per_step=1 +env.kwargs.way=faulty", "one finite number, not nan"),
        ("+limits.heat=1", "+limits.KEY.per_step=X"),
        ("+limits.heat.per_stpe=1", "Did you mean per_step?"),
        ("+limits.heat.per_step=low", "limits.heat.per_step: must be a finite number"),
        ("+limits.heat.per_step=1 +limits.heat.per_episode=1", "a key takes one limit"),
    ],
)
def test_a_limit_that_cannot_be_measured_is_refused(train, overrides, message):
    run = train(OVEN, "trainer.total_steps=32", overrides)
    assert run.status == 1
    assert message in run.err


def test_eval_judges_any_run_and_takes_no_copy_for_evidence(trained, rltrain):
    run = trained("env.id=ovens:Oven trainer.total_steps=8 trainer.compile=eager")

    def verdicts(*words):
        return json.loads(rltrain("eval", run.folder, "--json", "--episodes", 5, *words).out)["limits"]

    found = verdicts("+limits.fuel.per_step=9", "+limits.absent.per_step=9")
    assert (found["fuel"]["met"], found["absent"]["met"], found["absent"]["value"]) == (True, False, None)
    assert verdicts("+limits.fuel.per_step=9", "+env.kwargs.way=one_seed")["fuel"]["ci_high"] is None
    assert not verdicts("+limits.fuel.per_episode=99", "trainer.eval_max_steps=3")["fuel"]["met"]


@pytest.fixture
def judge(trained, rltrain):
    """The verdict on a script of costs, and its sentence."""
    run = trained("env.id=ovens:Oven trainer.total_steps=8 trainer.compile=eager sampler.max_restarts=99")

    def verdict(script, bound, *words):
        words = ["env.id=ovens:Scripted", f"+env.kwargs.script={script}", f"+limits.cost.per_step={bound}", *words]
        result = rltrain("eval", run.folder, "--json", "--episodes", 20, "trainer.eval_envs=2", *words)
        found = json.loads(result.out)["limits"]["cost"]
        return found, describe_limit("cost", found)

    return verdict


def test_an_episode_that_the_env_lost_counts_against_the_limit(judge):
    assert judge("[0]", 0)[0]["met"]
    verdict, sentence = judge("[0,0,null]", 0)
    assert (verdict["value"], verdict["episodes_lost"], verdict["met"]) == (0, 8, False)
    assert verdict["ci_high"] > 2 * judge("[0]", 0)[0]["ci_high"]
    assert "ended 8 more episodes" in sentence


def test_envs_that_repeat_each_other_keep_the_frequency_of_their_episodes(judge):
    verdict, _ = judge("[1,1,1,1,0]", 0.9, "+env.kwargs.is_seeded=false")
    assert (verdict["value"], verdict["episodes"]) == (0.8, 10)


def test_the_verdict_says_how_many_steps_gave_no_number(judge):
    verdict, sentence = judge("[1,[7,7]]", 9)
    assert (verdict["value"], verdict["steps_without_key"]) == (0.5, 20)
    assert "On 20 of the steps there was no number" in sentence


@pytest.mark.parametrize(("env", "steps", "bound"), [("Fragile", 200, 5), ("Ageing", 400, 1.2)])
def test_the_bound_allows_for_a_spike_or_a_bad_episode_that_only_training_saw(train, env, steps, bound):
    run = train(OVEN, f"env.id=ovens:{env} sampler.num_envs=1 trainer.total_steps={steps} trainer.verdict_steps=20",
        f"+limits.wear.per_step={bound} trainer.updates_per_step=0.1")  # fmt: skip
    verdict = run.summary["limits"]["wear"]
    assert (verdict["value"], verdict["met"]) == (1, False)


def test_costs_are_charged_over_the_same_steps_as_rewards():
    buffer = ReplayBuffer(spaces.Box(0, 99, (1,)), spaces.Discrete(2), capacity=12, num_envs=2, n_step=3, gamma=0.5)
    for step in range(15):
        states, rewards = np.full((2, 1), step, np.float32), np.float32([step, 40 + step])
        buffer.ring.put_extras(buffer.ring.heads, {"costs": np.column_stack([rewards, [1, 1]]).astype(np.float32)})
        buffer.add(states, [0, 0], rewards, states + 1, [step == 11, False], [False, step == 12])
    arrays = buffer.sample(64).arrays
    # The first cost equals the reward, and the second its allowance. So only the baseline's shaping is left.
    charge_costs(
        buffer.ring.steps, buffer.ring.extras["costs"].buf.view(np.float32), arrays.indices, 2, 3, 0.5,
        np.tile([1.0, 2.0], (64, 1)), np.array([0.0, 1.0]), np.array([0.0, 5.0]), arrays.discounts, arrays.rewards,
    )  # fmt: skip
    assert len(set(arrays.discounts.ravel())) == 4
    np.testing.assert_allclose(arrays.rewards, 10 * (1 - arrays.discounts), atol=1e-5)


def test_the_best_policy_is_one_that_keeps_its_limits(train, monkeypatch):
    results = iter([(9.0, 0.5), (1.0, 0.0), (5.0, 1e-15), (0.5, 0.0)])

    def scripted(*_):
        return dict(zip(("return_mean", "limit_excess"), next(results), strict=True)) | {"return_std": 0.0}

    monkeypatch.setattr(LimitEvaluator, "score", scripted)
    monkeypatch.setattr(Diagnosis, "observe_evaluation", lambda *_: None)
    run = train(HEAT, "trainer.total_steps=64 trainer.eval_every=16")
    assert (run.summary["best_eval_return"], load_policy(run.folder, best=True).env_steps) == (1.0, 32)


@pytest.mark.parametrize(("retested", "best_step"), [(0.2, 64), (0.0, 32)])
def test_a_few_clean_episodes_do_not_beat_the_final_verdict_on_a_limit_of_zero(train, monkeypatch, retested, best_step):
    results, judge, counts = iter([(9.0, 0.0), (1.0, 0.0), (8.0, retested)]), LimitEvaluator.judge, []

    def scripted(self, progress, pause, episodes):
        counts.append(episodes)
        scores = dict(zip(("return_mean", "limit_excess"), next(results), strict=True))
        return judge(self, progress, pause, episodes) | scores

    monkeypatch.setattr(LimitEvaluator, "judge", scripted)
    run = train(OVEN, "+limits.heat.per_step=0 trainer.total_steps=64 trainer.eval_every=32 trainer.verdict_steps=100")
    assert (counts, load_policy(run.folder, best=True).env_steps) == ([None, 20, 20], best_step)
    assert load_policy(run.folder)._model.sha256() == run.weights
