import json
import sys
from pathlib import Path

import numpy as np
import pytest

from rltrain import DirectSampler, DirectSamplerCore
from rltrain.envs.builders import GymEnvs
from rltrain.envs.pettingzoo import PettingZooEnvs
from rltrain.run.envs import build_opponent
from rltrain.sampler.hooks import StepsHook
from rltrain.sampler.random_play import random_legal_actions

DECKS = ["starter_deck_ws02_v1"] * 2
needs_weiss = pytest.mark.skipif(sys.version_info >= (3, 13), reason="weiss-sim has no wheels for Python 3.13")


@pytest.mark.parametrize(
    ("overrides", "mode"),
    [
        ("env=tictactoe buffer.n_step=3", "threads"),
        ("env=connect_four agent=ppo trainer.opponent=random", "inline"),
        pytest.param(
            "env=weiss trainer.opponent=heuristic +env.kwargs.max_decisions=70", "processes", marks=needs_weiss
        ),
    ],
)
def test_games_resume_exactly_in_any_mode(train, stopping_after, overrides, mode):
    with stopping_after(171):
        assert train(overrides, f"sampler={mode}", folder="stopped").summary["status"] == "interrupted"
    resumed = train(overrides, folder="stopped")
    assert (resumed.weights, resumed.summary["resume_exact"]) == (train(overrides).weights, True)


def test_minimax_never_loses_and_draws_with_itself():
    def scores(name):
        envs = PettingZooEnvs("pettingzoo.classic.tictactoe.tictactoe:env")
        core, random = DirectSamplerCore.build(envs, num_envs=4), np.random.default_rng(0)
        core.play_against(build_opponent("", "minimax", core), -1.0)
        policy = build_opponent("", name, core)
        DirectSampler(core, StepsHook(150)).collect(lambda *_: policy(core.out, random))
        return {episode.score for episode in core.drain_episodes()}

    assert (scores("random"), scores("minimax")) == ({-1, 0}, {0})


def test_a_run_is_an_opponent(train, trained, rltrain):
    first = trained("env=tictactoe", folder="first")
    assert train("env=tictactoe trainer.opponent=first", folder="second").status == 0
    scores = json.loads(rltrain("eval", first.folder, "--opponent", "first", "--episodes", 6, "--json").out)
    assert scores["win_rate"] == scores["loss_rate"] == (1 - scores["draw_rate"]) / 2
    assert "--opponent: this game's engine has no heuristic" in rltrain("eval", "first", "--opponent", "heuristic").err
    assert "trainer.opponent: The env's spec_hash has changed" in train("env=connect_four trainer.opponent=first").err
    train("env=tictactoe trainer.total_steps=260", folder="first")
    longer = train("env=tictactoe trainer.opponent=first trainer.total_steps=260", folder="second")
    assert "the opponent's run has trained on" in longer.err


@needs_weiss
def test_weiss_blocks_free_actions_and_reports_an_illegal_one():
    envs = GymEnvs("rltrain.envs.weiss:Weiss", {"decks": DECKS, "blocked_actions": [[1, 50], [402, 421]]})
    core, random = DirectSamplerCore.build(envs, num_envs=8), np.random.default_rng(0)
    DirectSampler(core, StepsHook(400)).collect(lambda observations, masks: random_legal_actions(masks, random))
    steps = core.block.state_dict()
    assert not steps["masks"][..., np.r_[1:51, 402:422]].any()
    assert 0.7 < steps["same_seat"].mean() < 0.95
    # A reset in one row must not wipe another row's reward.
    assert (steps["rewards"] != 0).sum() == steps["terminated"].sum() >= 8
    actions = random_legal_actions(core.out.masks, random)
    actions[3] = 351
    core.step(actions)
    assert (core.faults.engine_faults, np.flatnonzero(core.block.dropped[400]).tolist()) == (1, [3])


@needs_weiss
def test_an_engines_own_layout_guards_checkpoints(train, monkeypatch):
    overrides = "env=weiss trainer.eval_max_steps=5 trainer.compile=eager"
    train(overrides, "trainer.total_steps=20", folder="run")
    monkeypatch.setattr("weiss_sim.SPEC_HASH", 7)
    assert "spec_hash has changed" in train(overrides, folder="run").err


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("env=pettingzoo env.id=boards:AtOnce", "is a ParallelEnv"),
        ("env=pettingzoo env.id=pettingzoo.classic.rps.rps:env", "simultaneous moves"),
        ("env=pettingzoo env.id=boards:Nim +env.kwargs.players=3", "has 3 players"),
        ("env=pettingzoo env.id=boards:Nim +env.kwargs.uneven=true", "different spaces"),
        ("env=pettingzoo env.id=boards:Nim +env.kwargs.shared_reward=true", "paid its players 1 and 1"),
        ("env.id=boards:Nim", "Add env=pettingzoo"),
        ("env=connect_four trainer.eval_opponent=minimax", "trainer.eval_opponent: minimax plays only"),
        ("env=tictactoe trainer.opponent=randm", "Did you mean random?"),
        ("env=tictactoe agent=rainbow agent.v_min=0", "agent.v_min: must be -10.0 in self-play"),
        ("env=tictactoe env.frame_stack=2", "env.frame_stack: would show"),
        ("trainer.opponent=random", "trainer.opponent: is unused"),
    ],
)
def test_what_is_no_such_game_is_refused_by_name(train, overrides, words):
    run = train(overrides)
    assert (run.status, len(run.err.splitlines())) == (1, 1)
    assert words in run.err


def test_a_pettingzoo_games_own_method_gives_masks(train):
    assert train("env=pettingzoo env.id=boards:NimWithMethod").status == 0


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("masks", 0, "Set has_masks"), ("spec_hash", 1, "`layout`"), ("obs", 9, "outside its space")],
)
def test_what_an_engine_writes_in_vain_is_an_error(train, field, value, words):
    assert words in train(f"env.id=boards:Careless +env.kwargs.field={field} +env.kwargs.value={value}").err


def test_a_run_goes_on_after_its_opponent_has_moved(train, trained, rltrain):
    trained("env=tictactoe", folder="first")
    second = train("env=tictactoe trainer.opponent=first", folder="second")
    Path("first").rename("moved")
    assert rltrain("resume", "second", "trainer.opponent=moved", "trainer.total_steps=260").status == 0
    assert (second.summary["env_steps"], second.summary["resume_exact"]) == (260, True)
