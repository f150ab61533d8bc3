import copy
import json
import pickle
import xmlrpc.client
from functools import partial

import edits
import gymnasium as gym
import numpy as np
import pytest
import rigs
import torch
import toys
import yaml
from sampling import play, resume, sampled

from rltrain import DirectSamplerCore, RltrainError
from rltrain.envs.arcade import AtariEnvs
from rltrain.envs.builders import GymEnvs
from rltrain.sampler import episodes

LEVEL = [1]


class GlobalCurriculum(toys.Toy):
    """Its level is a module global, and shows only in the reward of an episode's last step."""

    def __init__(self):
        super().__init__()
        LEVEL[0] = 1

    def pay(self, action):
        LEVEL[0] += self.t == 4
        return float(LEVEL[0] if self.t == 4 else 1)


@pytest.mark.parametrize(
    ("builder", "mode"),
    [
        (GymEnvs("rigs:SavedDays"), "inline"),
        (GymEnvs("rigs:SavedDays", frame_stack=2), "threads"),
        (GymEnvs("toys:Match", wrappers=[gym.wrappers.NormalizeReward]), "inline"),
        (GymEnvs("rigs:Unseeded"), "inline"),
        (GymEnvs("rigs:wrapped_vector", vectorized=True), "inline"),
        (GymEnvs("rigs:wrapped_vector", vectorized=True, wrappers=[rigs.CountsBatches]), "inline"),
    ],
)
def test_cross_episode_state_and_every_generator_resume_exactly(builder, mode):
    assert resume(builder, 52, mode, num_envs=1 if builder.wrappers else 2) == ("", True)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ("rigs:Curriculum", "Curriculum.episodes came back different"),
        ("rigs:HiddenLength", "HiddenLength.length came back different"),
        ("rigs:HalfSaved", "HalfSaved.wins came back different"),
        ("rigs:annealed", "TransformReward.func came back different"),
        ("rigs:BadlySavedDays", "could not be restored"),
        (f"{__name__}:GlobalCurriculum", "LEVEL came back different"),
    ],
)
def test_env_state_that_was_not_saved_is_named(env, reason):
    assert reason in resume(GymEnvs(env))[0]


@pytest.mark.parametrize("env", ["CartPole-v1", "rigs:SavedDays"])
def test_a_checkpoint_with_no_digests_is_exact_only_for_an_env_with_no_state_of_a_users(env):
    state = sampled(GymEnvs(env), 2).state_dict()
    for saved in state["envs"].values():
        saved["salt"] = None
    with DirectSamplerCore.build(GymEnvs(env), num_envs=2) as core:
        core.reset_all_envs()
        assert ["cannot be checked" in reason for reason in core.load_state_dict(state)] == [True] * ("rigs" in env)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("optimizer._target_=edits.CountingOptimizer", "CountingOptimizer.count is kept outside"),
        ("network._target_=edits.Hooked network.hidden=null", "Fading.calls is kept outside"),
        ("agent._target_=edits.OwnOptimizer", "OwnOptimizer.optimizer is kept outside the agent's state"),
        ("buffer.priority._target_=edits.by_clock env.id=rigs:Curriculum", "Clock.ticks (of the class) is in no state"),
    ],
)
def test_a_resume_names_what_was_not_saved(train, stopping_after, overrides, reason):
    overrides += " trainer.total_steps=80 trainer.eval_episodes=0 trainer.compile=eager"
    with stopping_after(70):
        assert train(overrides, folder="stopped").summary["status"] == "interrupted"
    edits.forget()
    run = train(overrides, folder="stopped")
    assert (run.status, run.summary["resume_exact"]) == (0, False)
    assert reason in run.err
    assert ("Curriculum.episodes came back different" in run.err) == ("Curriculum" in overrides)


def test_an_episode_that_is_too_long_to_replay_is_cut_at_once(monkeypatch):
    monkeypatch.setattr(episodes, "REPLAY_LIMIT", 10)
    with DirectSamplerCore.build(partial(toys.Toy, 0)) as first, DirectSamplerCore.build(toys.Toy) as second:
        play(first, 15)
        second.reset_all_envs()
        monkeypatch.setattr(second.engine, "step", pytest.fail)
        assert "was cut as a truncation" in second.load_state_dict(first.state_dict())[0]


@pytest.mark.parametrize(
    ("builder", "message"),
    [
        (GymEnvs("rigs:one_object_twice", vectorized=True), "it gave the same object twice"),
        (GymEnvs("rigs:Overflowing"), "observation holds 300, which its space's dtype uint8 cannot"),
        (GymEnvs("rigs:Mission"), "in observation['mission']. To leave it out, add \"env.drop_keys=[mission]\""),
        (GymEnvs("MinAtar-Pong-v9"), "If the package minatar registers it, write env.id=minatar:MinAtar-Pong-v9"),
        (GymEnvs("pettingzoo.classic.rps.rps:env"), "For a team, name its parallel_env"),
        (AtariEnvs("pong", {"episodic_life": True}), "life_loss_info"),
        (GymEnvs("Blackjack-v1", wrappers=[gym.wrappers.ClipAction]), "gymnasium/wrappers/transform_action.py, line"),
    ],
)
def test_an_env_that_cannot_work_is_refused_with_the_place_and_the_fix(builder, message):
    with pytest.raises(RltrainError) as caught:
        sampled(builder)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.wrappers=[gymnasium.wrappers.NormalizeObservation]", "saved policy. Use normalizer.observations=true"),
        ("env.id=rigs:Boundless agent=sac", "needs bounded actions"),
    ],
)
def test_an_env_that_the_run_cannot_use_is_refused(train, overrides, message):
    run = train(overrides)
    assert (run.status, message in run.err) == (1, True), run.err


@pytest.mark.parametrize(
    ("builder", "mode"),
    [
        (GymEnvs("rigs:OldHabits-v0"), "inline"),
        (GymEnvs("rigs:OldHabits", max_episode_steps=5), "processes"),
        (GymEnvs("toys:Remote"), "inline"),
        (GymEnvs("toys:Toy", wrappers=[partial(rigs.WantsTuple, shape=[1, 2])]), "inline"),
        (GymEnvs("rigs:Mission", drop_keys=["mission"]), "inline"),
    ],
)
def test_envs_written_for_other_trainers_work(builder, mode):
    assert [episode.length for episode in sampled(builder, 5, mode, num_workers=1).drain_episodes()] == [5, 5]


def test_a_discrete_action_serves_as_an_int_and_as_a_numpy_integer():
    class Keeps(toys.Toy):
        action_space = gym.spaces.Discrete(1, start=2)

        def pay(self, action):
            moves.append(action)
            return 0.0

    moves = []
    sampled(Keeps, 1)
    move = moves[0]
    assert isinstance(move, int) and move == 2 and move > 1 and ("abc"[move], {2: "c"}[move]) == ("c", "c")
    assert (json.dumps([move]), yaml.safe_dump([move]), f"{move} {move!r}") == ("[2]", "- 2\n", "2 2")
    assert xmlrpc.client.loads(xmlrpc.client.dumps((move,)))[0] == (2,)
    for same in (move, pickle.loads(pickle.dumps(move)), copy.deepcopy(move)):
        assert (same.item(), same.sum(), same.shape, same.astype(np.uint8).dtype) == (2, 2, (), np.uint8)
    assert (np.asarray(move).dtype, np.eye(3)[move].tolist(), np.clip(move, 0, 1)) == (np.int64, [0, 0, 1], 1)
    # As with a plain int, NumPy keeps the other operand's dtype.
    products = np.ones(2, np.float32) * move, move * np.float32(1), np.float32(1) * move, np.ones(1, np.uint8) + move
    assert [product.dtype for product in products] == [np.float32] * 3 + [np.uint8]


def test_an_env_may_change_torchs_settings(train):
    short = "trainer.total_steps=60 trainer.eval_episodes=0"
    plain = train("env.id=toys:Match", short).weights
    try:
        for mode in ("eager", "false"):
            assert train(f"env.id=rigs:Meddling trainer.compile={mode}", short).weights == plain
            assert (torch.get_default_dtype(), torch.get_num_threads()) == (torch.float64, 1)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)


@pytest.mark.parametrize(
    ("builder", "source", "warning"),
    [
        (GymEnvs("toys:Masked"), "info['action_mask']", ""),
        (GymEnvs("toys:Masked", {"way": "observation"}), "observation['action_mask']", ""),
        (GymEnvs("rigs:misnamed_vector", vectorized=True), "action_masks()", "from beneath Same"),
        (GymEnvs("toys:Masked", {"way": "method"}, [rigs.Same]), "action_masks()", "from beneath Same"),
        (GymEnvs("CartPole-v1", wrappers=[rigs.Centring]), None, "Centring changes observations and keeps state"),
        (GymEnvs("rigs:Misnamed"), None, "info['mask'] looks like an action mask"),
    ],
)
def test_the_mask_is_found_or_a_warning_says_what_was_missed(builder, source, warning):
    with DirectSamplerCore.build(builder) as core:
        core.reset_all_envs()
    assert (core.traits.mask_source, [warning in said for said in core.traits.warnings]) == (
        source,
        [True] * bool(warning),
    )


def test_start_up_says_where_the_mask_is_and_passes_warnings_on(train):
    run = train("env.id=toys:Masked +env.kwargs.way=method env.wrappers=[rigs.Same] trainer.total_steps=44")
    assert "Action mask: from action_masks()." in run.out and "from beneath Same" in run.err


def test_gymnasiums_own_seeding_is_left_as_it_was():
    sampled(GymEnvs("rigs:Unseeded"), 1)
    assert gym.spaces.Box(0, 1).sample() != gym.spaces.Box(0, 1).sample()
