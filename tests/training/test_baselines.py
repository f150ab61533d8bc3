"""Most of these play in this process, as the command does in a fresh one."""

import functools
import json
from pathlib import Path

import numpy as np
import plants
import pytest
from support import composed

from rltrain.run.baselines import build_baseline
from rltrain.run.comparison import difference, play_in_turn
from rltrain.run.envs import EvaluationPlan, build_sampler
from rltrain.training.step_limit import StepLimit
from rltrain.utils.errors import SettingError
from rltrain.utils.seeding import episode_seed


@functools.cache
def config_and_spec(overrides):
    config = composed("tuned=none", *overrides.split())
    with build_sampler(config, 0, 1, inline=True).core as core:
        return config, core.spec


def play(name, overrides, episodes=10, limit=None):
    config, spec = config_and_spec(overrides)
    plan = EvaluationPlan(config, episodes, 0, spec)
    return play_in_turn(plan, build_baseline(str(name), config, 0), episodes, StepLimit(limit))


def returns(played):
    return [episode.score for episode in played.episodes]


def played_alone(controller_for):
    """The ten episodes of an evaluation on five envs, in a plain loop."""
    scores, env = [], plants.Heater()
    for row, number in np.ndindex(5, 2):
        observation, _ = env.reset(seed=episode_seed(0, row, number, evaluation=True))
        controller, truncated = controller_for(env), False
        scores.append(0)
        while not truncated:
            observation, reward, _, truncated, _ = env.step(controller(observation))
            scores[-1] += reward
    return pytest.approx(scores, rel=1e-6)


@pytest.mark.parametrize("more", ["", "sampler=processes env.frame_stack=3 env.max_episode_steps=99"])
def test_a_controller_scores_as_it_does_alone(monkeypatch, more):
    config, alone = f"env.id=plants:Heater {more}", plants.PI()
    monkeypatch.setattr(plants, "never_reset", plants.PI())
    assert returns(play("plants:never_reset", config)) == played_alone(lambda _: alone)
    assert plants.never_reset.integral == alone.integral
    assert returns(play("plants:PI", config)) == played_alone(lambda _: plants.PI())
    assert returns(play("plants:Feedforward", config)) == played_alone(plants.Feedforward)


@pytest.mark.parametrize(
    ("given", "more", "warns"),
    [
        (np.float64([0.1]), "", False),
        (np.float32([1e-9]), "", False),
        (np.float32([1.5]), "env.action_bounds=[-1,1]", False),
        (np.float32([3]), "", True),
    ],
)
def test_an_action_reaches_the_env_as_it_was_given(monkeypatch, given, more, warns):
    warnings = []
    monkeypatch.setattr("rltrain.run.baselines.log.warning", lambda *parts: warnings.append(parts))
    monkeypatch.setattr(plants, "GIVEN", given)
    monkeypatch.setattr(plants.Echo, "actions", [])
    play("plants:constant", f"env.id=plants:Echo {more}", episodes=1)
    assert {(action.dtype, action.tobytes()) for action in plants.Echo.actions} == {(given.dtype, given.tobytes())}
    assert len(warnings) == warns


def test_a_batched_engine_gets_its_own_dtype(monkeypatch):
    monkeypatch.setattr(plants, "GIVEN", np.float64([0.25]))
    assert returns(play("plants:constant", "env.id=plants:RawBatch env.max_episode_steps=4", episodes=1)) == [1]


def test_a_rule_that_breaks_the_rules_is_refused():
    with pytest.raises(SettingError, match=r"gave 7, but it is outside Discrete\(2\)"):
        play("rigs:out_of_range", "env.id=toys:Match")
    with pytest.raises(SettingError, match=r"plants:Long needs a method __call__"):
        play("plants:Long", "env.id=toys:Match")
    with pytest.raises(SettingError, match=r"or a run's folder, and there is no runs/gone\.1"):
        play("runs/gone.1", "env.id=toys:Match")
    assert play("rigs:worst_legal", "env.id=toys:Masked").figures["episodes"] == 10


@pytest.mark.parametrize(
    "env", ["env.id=plants:QuitsOnOne +env.kwargs.coins=global", "env.id=CartPole-v1 env.vectorized=true"]
)
def test_players_get_the_same_episodes_however_long_they_last(env):
    short, long = play("plants:one", env), play("random", env)
    assert returns(short) != returns(long)
    assert short.first_observations == long.first_observations
    assert len(set(short.first_observations)) == 10


def test_an_env_that_ignores_its_seed_is_not_called_paired():
    env = "env.id=plants:Guess +env.kwargs.coins=unseeded"
    assert difference(play("plants:zero", env), play("plants:one", env), False)["paired"] is False


def test_in_a_game_a_rule_takes_both_seats_and_only_its_own_moves(monkeypatch):
    stones = []

    def first_legal(observation, mask):
        stones.append(9 - mask.sum())
        return mask.argmax()

    pytest.importorskip("pettingzoo")
    monkeypatch.setattr(plants, "constant", first_legal)
    played = play("plants:constant", "env=pettingzoo env.id=pettingzoo.classic.tictactoe_v3:env", episodes=5)
    assert [count for count in stones if count < 2] == [0, 1, 0, 1, 0]
    assert played.copies is None


@pytest.mark.parametrize(
    ("coins", "episodes", "other", "distinct", "has_interval"),
    [
        ("own", 20, "plants:one", 4, True),
        ("own", 20, "random", 4, True),
        ("own", 5, "plants:one", 1, False),
        ("own", 5, "random", 1, False),
        ("fixed", 10, "plants:one", 1, False),
        ("fixed", 10, "random", None, True),
        ("seeded", 20, "plants:one", None, True),
        # These have only two possible episodes, which are independent draws all the same.
        ("seeded +env.kwargs.length=1", 20, "plants:one", None, True),
    ],
)
def test_copies_are_no_evidence(coins, episodes, other, distinct, has_interval):
    config = f"env.id=plants:Guess +env.kwargs.coins={coins}"
    ours, theirs = play("plants:zero", config, episodes), play(other, config, episodes)
    gap = difference(ours, theirs, is_sampled=other == "random")
    assert (gap.get("distinct_episodes"), gap["ci_low"] is not None) == (distinct, has_interval)
    if distinct == 4:
        samples = np.subtract(returns(ours), returns(theirs)).reshape(5, 4).mean(axis=0)
        # Student's t for three degrees of freedom.
        assert gap["ci_high"] - gap["mean"] == pytest.approx(3.182 * samples.std(ddof=1) / 2, rel=1e-3)


def test_cut_episodes_give_no_interval():
    ours, theirs = (play(name, "env.id=plants:Guess", limit=4) for name in ("plants:zero", "plants:one"))
    assert (ours.figures["episodes_cut"], difference(ours, theirs, False)["ci_low"]) == (10, None)


@pytest.mark.parametrize(
    "more",
    ["env.frame_stack=3 env.action_bounds=[-1,1] env.wrappers=[plants.Doubled]", "agent=auto network.memory=gru"],
)
def test_another_run_scores_as_in_its_own_evaluation(train, more):
    run = train(
        f"env.id=plants:Heater agent=sac trainer.compile=eager trainer.total_steps=44 trainer.eval_every=null {more}"
    )
    played = play(run.folder, "env.id=plants:Heater env.frame_stack=2 sampler.num_envs=2", episodes=2)
    assert played.figures["return_mean"] == pytest.approx(run.summary["eval_return"], rel=1e-5)
    with pytest.raises(SettingError, match=r"trained with other env\.wrappers \(plants\.Negated\)"):
        play(run.folder, "env.id=plants:Heater env.wrappers=[plants.Negated]")
    for other in ("Pendulum-v1", "plants:Guess"):
        with pytest.raises(SettingError, match="but this env"):
            play(run.folder, f"env.id={other}")


def test_a_run_ties_with_itself_and_keeps_its_score(train, rltrain, _in_this_process):
    run = train("env.id=plants:Heater agent=sac trainer.compile=eager trainer.total_steps=44 trainer.eval_episodes=7")
    scores = json.loads(rltrain("eval", run.folder, "--baseline", run.folder, "--json").out)
    assert scores["return_mean"] == run.summary["eval_return"]
    assert scores["difference"]["ci_low"] <= 0 <= scores["difference"]["ci_high"] < 1e-6


def test_neither_player_inherits_the_others_module_globals(train, rltrain, monkeypatch):
    run = train("env.id=plants:Wearing trainer.total_steps=8 trainer.compile=eager trainer.eval_episodes=7")
    monkeypatch.setitem(plants.SHIFT, "episodes", 0)
    scores = json.loads(rltrain("eval", run.folder, "--baseline", "plants:reads_the_hint", "--json").out)
    assert scores["difference"] == {"mean": 0, "ci_low": 0, "ci_high": 0}
    assert (scores["baseline"]["info"], Path("calls").read_text()) == ({"right": 1}, "." * 7)


def test_the_command_warns_of_copies_and_gives_no_verdict(trained, rltrain, _in_this_process):
    run = trained(
        "env.id=plants:Guess +env.kwargs.coins=own trainer.total_steps=8 trainer.compile=eager trainer.eval_episodes=10"
    )
    assert "repeat each other's episodes: of 10, only 2 are distinct" in run.err
    result = rltrain("eval", run.folder, "--baseline", "plants:one", "--episodes", 5)
    assert "repeat each other's episodes" in result.err
    assert "Every episode was the same" in result.out
    assert "95%" not in result.out


def test_a_baseline_that_ends_its_process_is_explained(trained, rltrain):
    run = trained(
        "env.id=plants:Guess +env.kwargs.coins=own trainer.total_steps=8 trainer.compile=eager trainer.eval_episodes=10"
    )
    result = rltrain("eval", run.folder, "--baseline", "plants:dies")
    assert (result.status, result.err) == (1, "Error: The process of the baseline plants:dies ended with status 3.\n")
