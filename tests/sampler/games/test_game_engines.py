import json
import sys
from pathlib import Path

import numpy as np
import pytest
from sampling import resume, sampled

from rltrain import DirectSampler, DirectSamplerCore, RltrainError
from rltrain.envs.builders import GymEnvs
from rltrain.envs.pettingzoo import PettingZooEnvs
from rltrain.run.envs import build_opponent
from rltrain.sampler.direct import StepsHook
from rltrain.sampler.random_play import random_legal_actions

DECKS = ["starter_deck_ws02_v1"] * 2
needs_weiss = pytest.mark.skipif(sys.version_info >= (3, 13), reason="weiss-sim has no wheels for Python 3.13")


@pytest.mark.parametrize(
    ("builder", "opponent", "mode"),
    [
        (PettingZooEnvs("pettingzoo.classic.tictactoe.tictactoe:env"), None, "threads"),
        (PettingZooEnvs("pettingzoo.classic.connect_four.connect_four:env"), "random", "inline"),
        pytest.param(
            GymEnvs("rltrain:Weiss", {"decks": DECKS, "max_decisions": 70}), "heuristic", "processes", marks=needs_weiss
        ),
    ],
)
def test_games_resume_exactly_in_any_mode(builder, opponent, mode):
    def seat_opponent(core):
        core.play_against(opponent and build_opponent("", opponent, core), -1.0)

    assert resume(builder, 85, mode, prepare=seat_opponent) == ("", True)


def test_minimax_never_loses_and_draws_with_itself():
    def scores(name):
        envs = PettingZooEnvs("pettingzoo.classic.tictactoe.tictactoe:env")
        core, random = DirectSamplerCore.build(envs, num_envs=4), np.random.default_rng(0)
        core.play_against(build_opponent("", "minimax", core), -1.0)
        policy = build_opponent("", name, core)
        DirectSampler(core, StepsHook(150)).collect(lambda *_: policy(core.out, random))
        return {episode.score for episode in core.drain_episodes()}

    assert (scores("random"), scores("minimax")) == ({-1, 0}, {0})


def test_a_run_is_an_opponent_that_may_move_or_train_on(train, rltrain):
    game = "env=tictactoe trainer.compile=eager trainer.eval_episodes=0 trainer.total_steps="
    first, second = train(f"{game}60", folder="first"), train(f"{game}100 trainer.opponent=first", folder="second")
    scores = json.loads(rltrain("eval", first.folder, "--opponent", "first", "--episodes", 6, "--json").out)
    assert scores["win_rate"] == scores["loss_rate"] == (1 - scores["draw_rate"]) / 2
    assert "--opponent: this game's engine has no heuristic" in rltrain("eval", "first", "--opponent", "heuristic").err
    assert "trainer.opponent: The env's spec_hash has changed" in train("env=connect_four trainer.opponent=first").err
    Path("first").rename("moved")
    assert rltrain("resume", "second", "trainer.opponent=moved", "trainer.total_steps=110").status == 0
    assert (second.summary["env_steps"], second.summary["resume_exact"]) == (110, True)
    train(f"{game}70", folder="moved")
    assert "the opponent's run has trained on" in rltrain("resume", "second", "trainer.total_steps=120").err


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
        ("env=connect_four trainer.eval_opponent=minimax", "trainer.eval_opponent: minimax plays only"),
        ("env=tictactoe trainer.opponent=randm", "Did you mean random?"),
        ("env=tictactoe agent=rainbow agent.v_min=0", "agent.v_min: must be -10.0 in self-play"),
        ("trainer.opponent=random", "trainer.opponent: is unused"),
    ],
)
def test_a_setting_that_does_not_suit_the_game_is_refused_by_name(train, overrides, words):
    run = train(overrides)
    assert (run.status, len(run.err.splitlines())) == (1, 1)
    assert words in run.err


@pytest.mark.parametrize(
    ("builder", "words"),
    [
        (PettingZooEnvs("boards:AtOnce"), "is a ParallelEnv"),
        (PettingZooEnvs("pettingzoo.classic.rps.rps:env"), "simultaneous moves"),
        (PettingZooEnvs("boards:Nim", {"players": 3}), "has 3 players"),
        (PettingZooEnvs("boards:Nim", {"uneven": True}), "different spaces"),
        (PettingZooEnvs("boards:Nim", {"shared_reward": True}), "paid its players 1 and 1"),
        (PettingZooEnvs("boards:Nim", frame_stack=2), "env.frame_stack: would show"),
        (GymEnvs("boards:Nim"), "Add env=pettingzoo"),
        (GymEnvs("boards:Careless", {"field": "masks", "value": 0}), "Set has_masks"),
        (GymEnvs("boards:Careless", {"field": "spec_hash", "value": 1}), "`layout`"),
        (GymEnvs("boards:Careless", {"field": "obs", "value": 9}), "outside its space"),
    ],
)
def test_a_game_or_an_engine_that_breaks_the_rules_is_refused_by_name(builder, words):
    with pytest.raises(RltrainError, match=words):
        sampled(builder)


def test_a_pettingzoo_games_own_method_gives_masks():
    core = sampled(PettingZooEnvs("boards:NimWithMethod"), 40)
    steps = core.buffers_mut()[0]
    assert (core.traits.mask_source, 1 in steps.states) == ("action_masks()", True)
    assert steps.masks.tolist() == [[1, stones > 1] for stones in steps.states]
