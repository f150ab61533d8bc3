"""`env.max_action_change`. The plants in `valves` fail a run in which an action moves too fast."""

import csv
import json
from pathlib import Path

import minari
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from valves import JUMPS, MOST, Valves

from rltrain import load_policy
from rltrain.learning.action_window import ActionWindow
from rltrain.learning.model import Model
from rltrain.specs.action_limit import ActionLimit
from rltrain.specs.actions import ActionMap
from rltrain.utils.errors import SettingError

LIMITED = "env=gym env.id=valves:Valves env.max_action_change=[0.1,7] trainer.compile=eager trainer.total_steps=80"
AUTO = f"{LIMITED} agent=auto"


@pytest.mark.parametrize(
    ("space", "most"),
    [
        (spaces.Box(0, 12, (1,)), 0.5),
        (spaces.Box(1000.3, 1003.1, (1,)), 0.1),
        (spaces.Box(-3e5, 1e6, (1,)), 33.3),
        (spaces.Box(1e9, 1e9 + 1, (1,), np.float64), 0.001),
        (spaces.Box(-3, 5, (1,), np.float16), 0.7),
        (spaces.Box(-50, 1000, (1,), np.int32), 3.9),
    ],
)
def test_rounding_never_breaks_the_limit_and_little_of_it_goes_unused(space, most):
    actions, random = ActionMap(space), torch.Generator().manual_seed(0)
    window = ActionWindow(ActionLimit(actions, most), slice(1), squashes=False)
    previous = 2 * torch.rand(20_000, 1, generator=random) - 1
    taken = window.taken(3 * torch.randn(20_000, 1, generator=random), torch.cat([previous, previous * 0 + 1], dim=1))
    changes = np.abs(np.float64(actions.to_env(taken.numpy())) - actions.to_env(previous.numpy()))
    assert (3 if space.dtype == np.int32 else 0.97 * most) <= changes.max() <= most


@pytest.mark.parametrize("squashes", [False, True])
def test_the_agents_range_is_the_window_and_a_first_action_is_free(squashes):
    actions = ActionMap(spaces.Tuple([spaces.Box(0, 10, (2,)), spaces.Discrete(4)]))
    window = ActionWindow(ActionLimit(actions, [1, None]), slice(3), squashes)
    carry = torch.tensor([[0, 0, 0, 0], [1, 0, 0.5, 1], [2, 0.9, 0.5, 1]])
    points = torch.tensor([[0.5, -0.5]] * 3)
    chosen = torch.cat([torch.full((3, 1), 3.0), points.atanh() if squashes else points], dim=1)
    taken = window.taken(chosen, carry)
    np.testing.assert_allclose(actions.to_env(taken.numpy())[0], [[7.5, 2.5], [5.5, 2.5], [9.625, 2.5]], atol=1e-4)
    np.testing.assert_allclose(window.chosen(taken, carry), chosen, atol=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [
        "agent=auto +env.kwargs.has_switch=true env.frame_stack=2 sampler=threads",
        "agent=auto network.memory=gru trainer.eval_envs=0",
        "agent=auto env.id=valves:GoalValves buffer.hindsight=0.5",
        "agent=auto +limits.wear.per_step=0.05 trainer.verdict_steps=40",
        "agent=sac",
        "agent=td3 network.history=[2,1] trainer.eval_stochastic=true",
        "agent=ppo +env.kwargs.has_switch=true trainer.compile=false",
        "agent=ppo network.memory=gru",
    ],
)
def test_it_holds_in_training_and_the_agent_learns_from_what_it_chose(train, monkeypatch, overrides):
    prepare, batches = Model.prepare_batch, []

    def spy(model, state, batch):
        batches.append((batch, prepare(model, state, batch)))
        return batches[-1][1]

    if "compile" not in overrides:
        monkeypatch.setattr(Model, "prepare_batch", spy)
    settings = dict(word.split("=") for word in f"{LIMITED} {overrides}".split())
    run = train(*map("=".join, settings.items()))
    assert run.status == 0, run.err
    for given, seen in batches[-1:]:
        # A window is at most a seventh of the range, so an agent's actions differ from those that were taken.
        assert (seen.actions - given.actions)[:, -2:].abs().mean() > 0.2
    if "ppo" in overrides:
        assert 0 < max(line.get("agent/kl", 0) for line in run.metrics) < 0.01


def test_a_resume_is_exact_and_keeps_the_limit_while_it_restores_the_envs(train, stopping_after):
    overrides = f"{AUTO.replace('steps=80', 'steps=480')} sampler.num_envs=16 trainer.updates_per_step=0.03"
    with stopping_after(38):
        stopped = train(overrides, "trainer.eval_every=null", folder="run")
    assert 200 < stopped.summary["env_steps"] < 480
    resumed, whole = (train(overrides, "trainer.eval_every=null", folder=name) for name in ("run", "whole"))
    assert (resumed.weights, resumed.summary["resume_exact"], JUMPS) == (whole.weights, True, [])


@pytest.mark.parametrize(("history", "is_relabelled"), [("auto", True), ("[1,0]", False)])
def test_steps_are_relabelled_as_first_ones_unless_the_plant_may_depend_on_the_last_action(
    train, monkeypatch, history, is_relabelled
):
    prepare, begun = Model.prepare_batch, []

    def spy(model, state, batch):
        begun.append(batch.extras["memories"][::4, -1].any().item())
        return prepare(model, state, batch)

    monkeypatch.setattr(Model, "prepare_batch", spy)
    assert train(AUTO, f"network.history={history}").status == 0
    assert any(begun) != is_relabelled


def test_it_holds_when_auto_adds_history(train):
    sizes = "trainer.learning_starts=800 trainer.total_steps=830 buffer.capacity=1000 trainer.eval_every=null"
    run = train("agent=auto env=gym env.id=valves:SlowPipe env.max_action_change=1.5 trainer.compile=eager", sizes)
    assert run.status == 0 and "So the inputs gain the last 3 actions" in run.out + run.err, run.err


def test_it_holds_in_a_loaded_policy_and_an_exported_file(trained, rltrain, _one_table_of_onnx_operators):
    folder, env = trained(AUTO).folder, Valves()
    with pytest.raises(ValueError, match=r"env\.max_action_change.* policy\.start\(\)"):
        load_policy(folder).act(np.zeros(2))
    assert rltrain("export", folder, "--output", "policy.onnx").status == 0
    session, memory = onnxruntime.InferenceSession("policy.onnx"), np.zeros((1, 3), np.float32)
    actor, explorer = load_policy(folder).start(), load_policy(folder, seed=0).start(stochastic=True)
    env.reset(seed=0)
    steps = []
    for observation in (env.observe() for _ in range(60)):
        action, memory = session.run(None, {"observation": observation[None], "memory": memory})
        steps.append([action[0], actor(observation), explorer(observation)])
    steps = np.float64(steps)
    np.testing.assert_allclose(steps[:, 0], steps[:, 1], atol=0.01)
    changes = np.abs(np.diff(steps, axis=0))
    assert (changes <= MOST).all() and (changes[:, 2].max(axis=0) > MOST / 2).all()


def test_baselines_are_clipped_and_their_records_can_be_learned_from(trained, train, rltrain):
    folder = trained(AUTO).folder
    for number, baseline in enumerate(["random", "valves:bang_bang"]):
        result = rltrain("record", folder, "--baseline", baseline, "--episodes", 20, "--output", f"data{number}")
        assert result.status == 0, result.err
    assert "valves:bang_bang moves faster than env.max_action_change" in result.err
    episodes = list(minari.MinariDataset("data0/data"))
    assert np.ptp([episode.actions[0] for episode in episodes], axis=0)[1] > 50
    changes = np.concatenate([np.abs(np.diff(np.float64(episode.actions), axis=0)) for episode in episodes])
    np.testing.assert_allclose(changes.max(axis=0), MOST, rtol=1e-3)
    mixed = train(AUTO, "data.source=data1 data.updates=4")
    assert mixed.status == 0 and "break" not in mixed.err, mixed.err


@pytest.mark.parametrize("bounds", ["", "env.action_bounds=[-10,1002]"])
def test_a_baseline_that_overshoots_its_range_leaves_the_stop_at_once(trained, rltrain, _in_this_process, bounds):
    folder = trained(AUTO, bounds).folder
    result = rltrain("eval", folder, "--baseline", "valves:Overshoot", "--trace", "steps.csv", "--html", "page.html")
    assert "It is clipped." in result.err
    rows = [row for row in csv.DictReader(Path("steps.csv").read_text().splitlines()) if row["player"] == "baseline"]
    assert [float(row["action_1"]) for row in rows[:3]] == [-70, -63, -56]
    assert "for each in turn, 0.1, 7. The baseline is held to the same." in Path("page.html").read_text("utf-8")


def test_a_policy_has_no_lead_on_itself(trained, rltrain, _in_this_process):
    folder = trained(AUTO).folder
    options = ("trainer.eval_envs=6", "--episodes", 6, "--baseline", folder, "--html", "page.html", "--json")
    assert json.loads(rltrain("eval", folder, *options).out)["difference"] == {"mean": 0, "ci_low": 0, "ci_high": 0}
    assert "ahead in 0 of 6 episodes, and behind in 0." in Path("page.html").read_text("utf-8")


def test_cloning_logs_gives_their_ramp_and_rare_jumps_begin_episodes(train):
    """Each episode starts at 0 and rises by half of the limit. One also falls back, which the limit forbids."""
    actions = np.tile(np.arange(10) / 2, 30)[:, None]
    ends = (np.arange(300) % 10 == 9) & (np.arange(300) != 19)
    flags = {"terminals": ends & False, "timeouts": ends, "rewards": np.zeros(300)}
    np.savez("logs.npz", observations=np.ones((300, 1)), next_observations=np.ones((300, 1)), actions=actions, **flags)
    offline = "agent=bc env=none data.source=logs.npz env.action_bounds=[-5,10] trainer.total_steps=0 agent.lr=0.02"
    run = train(offline, "env.max_action_change=1 data.updates=300")
    assert "1 of the 300 logged actions break env.max_action_change" in run.err
    actor = load_policy(run.folder).start()
    np.testing.assert_allclose([actor(np.ones(1))[0] for _ in range(5)], np.arange(5) / 2, atol=0.3)
    assert "the logs show another task" in train(offline, "env.max_action_change=0.4 data.updates=1").err


@pytest.mark.parametrize(
    ("space", "most", "problem"),
    [
        (spaces.Discrete(3), 1, "all discrete"),
        (spaces.Box(-np.inf, np.inf, (1,)), 1, "env.action_bounds"),
        (spaces.Box(0, 1, (3,)), [1, 1], "a list of 3"),
        (spaces.Box(1e6, 2e6, (1,)), 0.01, "too small for the precision"),
        (spaces.Box(0, 99, (1,), np.int64), 0.5, "It needs 1 or more"),
    ],
)
def test_a_limit_that_does_not_fit_the_actions_is_refused(space, most, problem):
    with pytest.raises(SettingError, match=problem):
        ActionLimit(ActionMap(space), most)


def test_a_policy_keeps_the_limit_that_it_learned_under(trained, train, rltrain):
    folder = trained(AUTO).folder
    assert "is part of the policy" in rltrain("eval", folder, "env.max_action_change=1").err
    free = AUTO.replace("[0.1,7]", "null")
    assert "in both runs or in neither" in train(free, f"trainer.init_from={folder}").err
    assert "above 0" in train(AUTO.replace("[0.1,7]", "0")).err
    assert json.loads(rltrain("eval", folder, "--json").out)["return_mean"] > 0
