import json

import numpy as np
import pytest
from support import random_batch, small_model

from rltrain import DirectSampler, DirectSamplerCore, ReplayBuffer, load_policy
from rltrain.envs.builders import GymEnvs
from rltrain.networks.normalizer import Normalizer
from rltrain.replay.rollout import RolloutBuffer
from rltrain.sampler.direct import StepsHook
from rltrain.sampler.random_play import random_legal_actions
from rltrain.utils.errors import EnvError


def played(steps, against_opponent=False, num_envs=1, **script):
    core = DirectSamplerCore.build(GymEnvs("boards:Script", script), num_envs=num_envs)
    if against_opponent:
        core.play_against(lambda out, random: np.ones(num_envs, np.int64), -1.0)
    DirectSampler(core, StepsHook(steps)).collect(lambda observations, masks: np.zeros(num_envs, np.int64))
    return core


def replayed(core, n_step):
    spec = core.spec
    buffer = ReplayBuffer(spec.observation_space, spec.action_space, 99, None, 0, core.num_envs, n_step, gamma=1)
    buffer.add_block(core.block)
    batch = buffer.sample(300)
    columns = (batch.states, batch.rewards, batch.discounts, batch.next_states)
    return sorted(set(zip(*(column.flatten().tolist() for column in columns), strict=True)))


def returns_by_gae(core):
    """With every value 0, gamma 1 and lambda 1."""
    buffer = RolloutBuffer(core.spec.observation_space, core.spec.action_space, 0, 1.0, 1.0, 1, None)
    batch = buffer.empty_batch(1)

    def assess():
        return {"td_errors": batch.rewards.numpy(), "values": np.zeros((1, 1)), "log_probs": np.zeros((1, 1))}

    buffer.assess = assess
    buffer.add_block(core.block)
    return buffer.state_dict()["rows"]["returns"].tolist()


@pytest.mark.parametrize("times_out", [False, True])
@pytest.mark.parametrize("n_step", [1, 3])
def test_a_value_changes_sign_only_with_the_seat_and_a_timeout_loses(n_step, times_out):
    core, values = played(3, times_out=times_out), {3: 1000}
    for state, reward, discount, next_state in reversed(replayed(core, n_step)):
        values[state] = reward + discount * values[next_state]
    assert [values[state] for state in range(3)] == returns_by_gae(core) == [1, 1, -1]


def test_a_fixed_opponent_is_part_of_the_env():
    # Seat 1 moves last and loses. The policy has seat 0, and then seat 1.
    core = played(10, against_opponent=True, movers=(0, 1, 1, 0, 1))
    assert replayed(core, 1) == [(0, 0, 1, 3), (1, 0, 1, 2), (2, 0, 1, 4), (3, 1, 0, 5), (4, -1, 0, 5)]
    assert returns_by_gae(core) == [1, 1, -1, -1, -1]
    (trajectory,) = core.buffers_mut()
    assert not trajectory.actions[~trajectory.dropped].any()
    assert [episode.score for episode in core.drain_episodes()] == [1, -1]


@pytest.mark.parametrize(
    ("overrides", "rates", "score"),
    [
        ("", [0.5, 0, 0.5, 0], 0),
        ("+env.kwargs.times_out=true", [0, 0, 0, 1], -1),
        ("trainer.eval_max_steps=2", [0, 0, 0, 1], -1),
    ],
)
def test_evaluation_alternates_seats_and_keeps_timeouts_apart(train, overrides, rates, score):
    last = train(
        "env.id=boards:Script trainer.total_steps=44 trainer.eval_episodes=8 trainer.compile=eager", overrides
    ).metrics[-1]
    assert [last[f"eval/{outcome}_rate"] for outcome in ("win", "draw", "loss", "timeout")] == rates
    assert last["eval/return"] == score


def test_an_engines_own_fault_is_counted_and_never_stored(train):
    core = played(200, num_envs=2, fault_every=50)
    assert core.faults.engine_faults == 4
    assert {reward for _, reward, _, _ in replayed(core, 3)} == {-1, 0, 1}
    run = train("env.id=boards:Script +env.kwargs.fault_every=50 trainer.compile=eager")
    assert (run.status, run.metrics[-1]["train/engine_faults"]) == (0, 2)
    with pytest.raises(EnvError, match=r"(?s)engine_status is 4.*10 of \d+ episodes.*max_fault_rate"):
        played(200, fault_every=7)


def test_a_decision_id_that_stands_still_names_the_action():
    with pytest.raises(EnvError, match="ignored the action 0: its decision_id stands still"):
        played(3, ignores=0)


@pytest.mark.parametrize("agent", ["rainbow", "ppo"])
def test_self_play_learns_nim(train, agent):
    # With a lambda of 0 and 1-step returns, all but the last move is learned by bootstrapping.
    pace = (
        "trainer.total_steps=1600 agent.entropy_weight=0.2 buffer.gae_lambda=0"
        if agent == "ppo"
        else "trainer.total_steps=1000 trainer.updates_per_step=0.5 agent.target_every_updates=10 buffer.n_step=1 "
        "buffer.capacity=1000 agent.epsilon_final=0.5"
    )
    run = train(
        f"env=pettingzoo env.id=boards:Nim agent={agent} agent.lr=1e-2 trainer.eval_every=null trainer.log_every=2000",
        pace,
    )
    policy = load_policy(run.folder)
    assert [policy.act(stones, [1, stones > 1]) for stones in (1, 2, 4, 5, 7)] == [1, 2, 1, 2, 1]


def test_random_play_is_uniform_over_legal_actions():
    masks = np.tile(np.uint8([[0, 1, 0, 1, 1], [1, 0, 0, 0, 0]]), (3000, 1))
    actions = random_legal_actions(masks, np.random.default_rng(0))
    assert np.bincount(actions) / 3000 == pytest.approx([1, 1 / 3, 0, 1 / 3, 1 / 3], abs=0.03)


def test_a_timeout_replaces_what_the_game_pays_at_its_limit():
    core = DirectSamplerCore.build(GymEnvs("boards:PaidAtTheLimit", {"times_out": True}))
    DirectSampler(core, StepsHook(3)).collect(lambda *_: np.zeros(1, np.int64))
    assert (core.block.rewards[:3, 0].tolist(), core.drain_episodes()[0].score) == ([0, 0, -1], -1)


def test_reward_scaling_follows_the_seat():
    block, normalizer = played(2, movers=(0, 1, 0)).block, Normalizer(False, False, True, 10)
    block.rewards[:2, 0] = 1, -1
    normalizer.observe_rewards(state := normalizer.initial_state(None), block, gamma=1, reward_clip=9)
    assert state["returns"]["largest"] == 2


def test_a_state_with_no_legal_action_is_worth_nothing():
    model = small_model("agent=dqn", masks=True)
    batch = random_batch(model)
    batch.discounts[:] = 0.5
    assert model.prepare_batch(model.state, batch).discounts[:2, 0].tolist() == [0, 0.5]


def test_a_saved_policy_obeys_masks_that_its_env_has_gained_and_needs_none(train, rltrain):
    def score(run, was, now):
        config = run.folder / "config.yaml"
        config.write_text(config.read_text().replace(was, now))
        return json.loads(rltrain("eval", run.folder, "--json").out)["return_mean"]

    learned = "agent.lr=1e-2 agent.gamma=0 trainer.total_steps=400 trainer.eval_every=null"
    assert score(train("env.id=toys:Wide +env.kwargs.way=open", learned), "way: open", "way: none") == 15
    assert score(train("env.id=toys:Wide +env.kwargs.way=none", learned), "way: none", "way: narrow") == -5
